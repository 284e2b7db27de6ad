"""A batch's input: a request on each line. It is read once to be checked, and once to be run."""

import hashlib
import io
import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..api.errors import RequestError, SetupError, brief, suggest
from ..api.images import MAX_BODY_BYTES, text_size
from ..api.rules import MAX_JSON_BYTES, check_limit, json_object, text
from .identity import DIGEST_LENGTH

_KEYS = ("custom_id", "method", "url", "body")
_MAX_ID_BYTES = 4096
_FORM = 'each line must be one whole object, as in {"custom_id": ..., "url": ..., "body": ...}'


class Fault(NamedTuple):
    """Why a line is no request."""

    code: str
    error: RequestError


class Line(NamedTuple):
    number: int  # from 1, as an editor counts
    size: int
    custom_id: str | None = None  # no two lines have the same
    url: Any = None
    body: Any = None
    fault: Fault | None = None


class InputFile:
    def __init__(self, stream: io.TextIOWrapper, name: str) -> None:
        self._stream = stream
        self._name = name
        self._version = self._current_version()
        self.num_requests = 0
        self.last_number = 0
        digest = hashlib.sha256()
        has_object = False
        for number, source in self._sources():
            if not self.num_requests and source in ("[", "{"):
                raise SetupError(f"{name} spreads its JSON over several lines; {_FORM}")
            digest.update(f"{number} {source}\n".encode(errors="backslashreplace"))
            self.num_requests += 1
            self.last_number = number
            with suppress(RequestError):
                has_object = has_object or bool(_parse(source))
        if not has_object:
            raise SetupError(f"{name} holds no request; {_FORM}")
        self.digest = digest.hexdigest()[:DIGEST_LENGTH]

    def lines(self) -> Iterator[Line]:
        with closing(sqlite3.connect("")) as ids:  # it spills to a temporary file
            ids.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID")
            for number, source in self._sources():
                yield _read_line(number, source, ids)

    def _sources(self) -> Iterator[tuple[int, str]]:
        """The lines that are not blank, with their numbers. One that is too long is cut."""
        self._stream.seek(0)
        number = 0
        while source := self._read(MAX_BODY_BYTES + 1):
            number += 1
            rest = source
            while rest and not rest.endswith("\n"):
                rest = self._read(MAX_JSON_BYTES)
            if source := source.lstrip("\ufeff").strip():  # joined files keep their BOMs
                yield number, source

    def _read(self, limit: int) -> str:
        try:
            source = self._stream.readline(limit)
        except UnicodeError:
            raise SetupError(f"{self._name} is not text; save it as UTF-8") from None
        if self._current_version() != self._version:
            raise SetupError(f"{self._name} has changed during the run; restore it to go on")
        return source

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._stream.fileno())
        return status.st_size, status.st_mtime_ns


@contextmanager
def open_input(path: Path) -> Iterator[InputFile]:
    name = f"the input {str(path)!r}"
    if not path.is_file():
        problem = "must be a regular file, to be read twice" if path.exists() else "does not exist"
        raise SetupError(f"{name} {problem}")
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.peek(4)[:4])
        # A byte that is not UTF-8 fails only its own line, when that is parsed.
        yield InputFile(io.TextIOWrapper(file, encoding, errors="surrogateescape"), name)


def _parse(source: str) -> dict[str, Any]:
    check_limit("line", "has {} bytes without its images", text_size(source), MAX_JSON_BYTES)
    return json_object("line", source, MAX_BODY_BYTES)


def _read_line(number: int, source: str, ids: sqlite3.Connection) -> Line:
    line = Line(number, len(source))
    try:
        values = _parse(source)
    except RequestError as error:
        return line._replace(fault=Fault("invalid_json_line", error))
    try:
        custom_id = _custom_id(values)
    except RequestError as error:
        return line._replace(fault=Fault("invalid_custom_id", error))
    if not ids.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (custom_id, number)).rowcount:
        (first,) = ids.execute("SELECT line FROM ids WHERE id = ?", (custom_id,)).fetchone()
        repeated = RequestError("custom_id", f"{brief(custom_id)} is taken by line {first}")
        return line._replace(fault=Fault("duplicate_custom_id", repeated))
    line = line._replace(custom_id=custom_id, url=values.get("url"), body=values.get("body"))
    try:
        _check_envelope(values)
    except RequestError as error:
        return line._replace(fault=Fault("invalid_request", error))
    return line


def _custom_id(values: dict[str, Any]) -> str:
    if values.get("custom_id") in (None, ""):
        raise RequestError("custom_id", "is required")
    return text(_MAX_ID_BYTES)("custom_id", values["custom_id"])


def _check_envelope(values: dict[str, Any]) -> None:
    for key in sorted(values.keys() - _KEYS):
        raise RequestError(key[:64], f"is not a key of a line; {suggest(key, _KEYS)}")
    if values.get("method", "POST") != "POST":
        raise RequestError("method", f"must be POST, got {brief(values['method'])}")
    if not isinstance(values.get("url"), str):
        raise RequestError("url", f"must be a string, got {brief(values.get('url'))}")
    if not isinstance(values.get("body"), dict):
        raise RequestError("body", f"must be a JSON object, got {brief(values.get('body'))}")
