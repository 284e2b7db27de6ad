"""A batch's output, which is also the only record of its progress.

Each line's id is `batch_req_INPUT_MODEL_NUMBER`: two digests, and the line of the input that it
answers. Lines are only appended, so a run that is killed leaves at most the start of one.
"""

import fcntl
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from ..api.errors import SetupError
from .input_file import InputFile, Line

Json = dict[str, Any]

_START = re.compile(rb'\{"id": "batch_req_([0-9a-f]+)_([0-9a-f]+)_(\d{1,18})"')
_START_BYTES = 128  # enough for that


class OutputFile:
    def __init__(self, file: BinaryIO, name: str, requests: InputFile, model_digest: str) -> None:
        self._file = file
        self._name = name
        self._input_digest = requests.digest
        self._id_prefix = f"batch_req_{requests.digest}_{model_digest}_"
        self._answered = bytearray(requests.last_number + 1)  # by the input's line number
        self.num_answered = 0
        self.num_failed = 0
        self._recover()

    def has(self, line: Line) -> bool:
        return bool(self._answered[line.number])

    def add(self, line: Line, status: int | None, body: Json | None, error: Json | None) -> None:
        """A line that is no request has no status."""
        name = f"{self._id_prefix}{line.number}"
        response = {"status_code": status, "request_id": name, "body": body} if status else None
        record = {"id": name, "custom_id": line.custom_id, "response": response, "error": error}
        # In ASCII, because some readers also break lines at U+2028.
        self._file.write(f"{json.dumps(record)}\n".encode())
        self._file.flush()
        self._count(line.number, bool(error))

    def _count(self, number: int, has_failed: bool) -> None:
        self._answered[number] = True
        self.num_answered += 1
        self.num_failed += has_failed

    def _recover(self) -> None:
        """The file changes only once all of it is known to be this batch's."""
        our_start = f'{{"id": "{self._id_prefix}'.encode()
        self._file.seek(0)
        end = 0  # of the whole lines
        while start := self._file.readline(_START_BYTES):
            if not our_start.startswith(start[: len(our_start)]):
                raise self._refusal(self._whose(start))
            data = start if start.endswith(b"\n") else start + self._file.readline()
            if not data.endswith(b"\n"):
                self._file.truncate(end)
                break
            self._recover_line(data)
            end += len(data)
        self._file.seek(0, os.SEEK_END)

    def _recover_line(self, data: bytes) -> None:
        try:
            record = json.loads(data)
            number = int(record["id"].removeprefix(self._id_prefix))
            is_repeated = self._answered[number]
            self._count(number, bool(record["error"]))
        except (ValueError, LookupError):
            raise self._refusal(f"is damaged at line {self.num_answered + 1}") from None
        if is_repeated:
            raise self._refusal(f"answers line {number} of the input twice")

    def _whose(self, start: bytes) -> str:
        if not (match := _START.match(start)):
            return f"has a line that batch did not write, line {self.num_answered + 1}"
        if match[1].decode() != self._input_digest:
            return "answers another input, or this one before it was edited"
        return "is from another model, or from other settings that change the answers"

    def _refusal(self, problem: str) -> SetupError:
        return SetupError(f"{self._name} {problem}; it is unchanged, so give another --output")


@contextmanager
def open_output(path: Path, requests: InputFile, model_digest: str) -> Iterator[OutputFile]:
    name = f"the output {str(path)!r}"
    if path.exists() and not path.is_file():
        raise SetupError(f"{name} must be a regular file, which a later run can read")
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # it ends with the process
        except BlockingIOError:
            raise SetupError(f"another run is writing {name}; wait for it, or stop it") from None
        yield OutputFile(file, name, requests, model_digest)
        os.fsync(file.fileno())
