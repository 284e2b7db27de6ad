"""Reads the file of --api-keys. No message quotes a line, since any part of it may be a key."""

import json
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

MAX_BYTES = 1 << 20
# So that neither a heading such as "name key" nor a surname ever becomes a key.
MIN_KEY_LENGTH = 16

_LINE = re.compile(
    r"""
    ["']? (?P<name> [^\s"',;:=]+ ) ["']?
    [\s,;:=]+
    ["']? (?P<key> [^\s"',;]+ ) ["']?
    [\s,;]* (\s\#.*)?
    """,
    re.VERBOSE,
)
_BLANK = re.compile(r"[\s,;]*(#.*)?")  # a spreadsheet saves an empty row as separators
_NAME = re.compile(r"[\w.@+-]{1,64}")
_KEY = re.compile(r"[A-Za-z0-9._~+/=-]+")  # what RFC 6750 allows in a Bearer token


class Listing(NamedTuple):
    names: dict[str, str]  # by key. A faulty line adds nothing
    faults: list[str]


def read(file: Path) -> bytes | str:
    """Its content, or else why there is none."""
    try:
        if not file.is_file():  # a pipe could not be read again
            return "it is missing, or is not a regular file"
        with file.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        return f"it cannot be read ({error.strerror})"
    return data if len(data) <= MAX_BYTES else f"it is over {MAX_BYTES >> 20} MiB"


def parse(data: bytes) -> Listing:
    text = data.decode(json.detect_encoding(data), errors="replace")  # PowerShell writes UTF-16
    names: dict[str, str] = {}
    first_lines: dict[str, int] = {}  # by key
    faults = []
    for number, line in enumerate(text.splitlines(), 1):
        if _BLANK.fullmatch(line):
            continue
        try:
            name, key = _name_and_key(line)
        except ValueError as error:
            faults.append(f"line {number} {error}")
            continue
        if key in first_lines:
            faults.append(f"line {number} repeats the key of line {first_lines[key]}")
            if names.get(key) != name:  # nobody can tell whose it is
                names.pop(key, None)
            continue
        first_lines[key] = number
        names[key] = name
    if not (names or faults):
        faults.append("it holds no key; write a name and a key on each line")
    return Listing(names, faults)


def _name_and_key(line: str) -> tuple[str, str]:
    match = _LINE.fullmatch(unicodedata.normalize("NFC", line.strip()))
    if not match:
        raise ValueError("must be a name and then a key, each without spaces, or begin with #")
    if not _NAME.fullmatch(match["name"]):
        raise ValueError("must begin with a name of up to 64 letters, digits and ._@+- in UTF-8")
    if len(match["key"]) < MIN_KEY_LENGTH or not _KEY.fullmatch(match["key"]):
        raise ValueError(
            f"must end with a key of at least {MIN_KEY_LENGTH} ASCII letters, digits and ._~+/=- "
            "(`openssl rand -hex 24` makes one), or begin with #"
        )
    # With the columns swapped, a long name would be taken for the key, and the key be logged.
    if len(match["name"]) >= len(match["key"]) and _KEY.fullmatch(match["name"]):
        raise ValueError("must have the name first, and a key that is longer than the name")
    return match["name"], match["key"]
