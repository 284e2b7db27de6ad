"""How the gateway and forwarding models reach an engine: our own types as JSON.

The gateway's calls go through Triton, with a verb in the parameter `relay` and JSON in
`text_input`. Each reply is JSON in `text_output`. A forwarding model sends the same calls and gets
the same replies on a socket. Errors travel as replies, since a stream would lose their codes.

A call's image files follow its JSON as they are, after a null byte. In the JSON, each is its size.
Any `input_embeddings` follow those. In the JSON, they are their size and their width.
"""

import io
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from ..api.errors import Code, RequestError
from ..api.images import MAX_IMAGE_BYTES, MAX_IMAGES
from ..api.output import Update
from ..api.request import MAX_PROMPT_BYTES, MAX_ROWS, Request, check_call
from ..api.rules import (
    MAX_JSON_DEPTH,
    check_limit,
    integer,
    json_object,
    json_text,
    many,
    parse_json,
    text,
)
from ..api.vectors import MAX_EMBEDDING_BYTES, Vectors
from ..tracing import CONTEXT_FIELDS

PARAMETER = "relay"
RUN = "run"  # answered by lists of replies, of which the last has the call's ending
STOP = "stop"  # cancels the stream that has the same session and ticket
DESCRIBE = "describe"  # answered by the names of the engine's LoRAs
HEALTH = "health"
STATUS = "status"  # answered as status.py says, by an engine of any task

_BEFORE_FILES = b"\0"  # which JSON never holds
_file_size = integer(1, MAX_IMAGE_BYTES)
_MAX_BYTES = 3 * MAX_PROMPT_BYTES
_MAX_DEPTH = MAX_JSON_DEPTH + 3  # a field lies in its row, in the list of rows, in the call


class Call(NamedTuple):
    requests: list[Request]
    session: str = ""  # one gateway's secret. Its streams may carry each other's replies
    ticket: str = ""  # the call's name in that session
    trace: Mapping[str, str] = {}  # the context of a forwarding model's span


class Reply(msgspec.Struct, array_like=True):
    """With neither an update nor an error, it says that a stream has gone to the engine."""

    ticket: str
    number: int  # among its call's replies, since those on different streams can pass each other
    update: Update | None = None
    error: tuple[str, str, Code] | None = None

    @classmethod
    def refusal(cls, ticket: str, error: RequestError) -> "Reply":
        return cls(
            ticket, 0, error=(_printable(error.field), _printable(error.problem), error.code)
        )

    def unwrap(self) -> Update | None:
        if self.error:
            raise RequestError(*self.error)
        return self.update


pack_replies = msgspec.json.Encoder().encode
unpack_replies = msgspec.json.Decoder(list[Reply]).decode


def pack_call(call: Call) -> bytes:
    rows = [request.changed() for request in call.requests]
    files = [image for row in rows for image in row.get("images", ()) if isinstance(image, bytes)]
    for row in rows:
        if "images" in row:
            row["images"] = [len(i) if isinstance(i, bytes) else i for i in row["images"]]
        if vectors := row.get("input_embeddings"):
            files.append(vectors.data)
            row["input_embeddings"] = [len(vectors.data), vectors.width]
    data = _dump({"session": call.session, "ticket": call.ticket, "requests": rows, **call.trace})
    try:
        json_text(PARAMETER, data, _MAX_BYTES)
    except RequestError as error:  # the engine would blame `relay`, which the client never sent
        fields = {name for row in rows for name in row}
        largest = max(fields, key=lambda name: len(_dump([row.get(name) for row in rows])))
        raise RequestError(largest, f"is too large: as JSON, the call {error.problem}") from None
    return b"".join([data, _BEFORE_FILES, *files]) if files else data


def unpack_call(data: bytes) -> Call:
    """Any client can send this, so nothing in it is trusted."""
    source, _, files = data.partition(_BEFORE_FILES)
    values = json_object(PARAMETER, parse_json(PARAMETER, source, _MAX_BYTES, _MAX_DEPTH))
    rows = many(json_object, MAX_ROWS)(PARAMETER, values.get("requests"))
    _put_files(rows, files)
    requests = [Request.of(row) for row in rows]
    if requests:
        check_call(requests)
    session = text(128)(PARAMETER, values.get("session"))
    ticket = text(128)(PARAMETER, values.get("ticket"))
    trace = {name: str(values[name]) for name in CONTEXT_FIELDS if name in values}
    return Call(requests, session, ticket, trace)


def _put_files(rows: tuple[dict[str, Any], ...], files: bytes) -> None:
    """Replaces each size among the rows' images and embeddings by that many of the next bytes."""
    stream = io.BytesIO(files)
    num_named = 0
    for images in (row["images"] for row in rows if isinstance(row.get("images"), list)):
        check_limit("images", "has {} images", len(images), MAX_IMAGES)
        for index, image in enumerate(images):
            if not isinstance(image, str):
                num_named += _file_size(PARAMETER, image)
                images[index] = stream.read(image)
    for row in rows:
        if row.get("input_embeddings") is not None:
            size, width = _size_and_width("input_embeddings", row["input_embeddings"])
            num_named += size
            row["input_embeddings"] = Vectors(width, stream.read(size))
    if num_named != len(files):
        raise RequestError(PARAMETER, f"names {num_named} bytes of files, and has {len(files)}")


def _size_and_width(name: str, value: Any) -> tuple[int, ...]:
    numbers = many(integer(1, MAX_EMBEDDING_BYTES), 2)(name, value)
    if len(numbers) != 2:
        raise RequestError(name, "must be a size and a width")
    return numbers


def _dump(value: Any) -> bytes:
    source = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return source.encode(errors="surrogatepass")


def _printable(words: str) -> str:
    """An error may quote a name that is not valid Unicode."""
    return words.encode(errors="backslashreplace").decode()
