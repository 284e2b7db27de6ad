"""How the gateway and forwarding models reach an engine: our own types as JSON.

The gateway's calls go through Triton, with a verb in the parameter `relay` and JSON in
`text_input`. Each reply is JSON in `text_output`. A forwarding model sends the same calls and gets
the same replies on a socket. Errors travel as replies, since a stream would lose their codes.
"""

import json
from typing import Any, NamedTuple

import msgspec

from ..api.errors import Code, RequestError
from ..api.output import Update
from ..api.request import MAX_PROMPT_BYTES, MAX_ROWS, Request, check_call
from ..api.rules import MAX_JSON_DEPTH, json_object, json_text, many, parse_json, text

PARAMETER = "relay"
RUN = "run"  # answered by lists of replies, of which the last has the call's ending
STOP = "stop"  # cancels the stream that has the same session and ticket
DESCRIBE = "describe"  # answered by the names of the engine's LoRAs
HEALTH = "health"

_MAX_BYTES = 3 * MAX_PROMPT_BYTES
_MAX_DEPTH = MAX_JSON_DEPTH + 3  # a field lies in its row, in the list of rows, in the call


class Call(NamedTuple):
    requests: list[Request]
    session: str = ""  # one gateway's secret. Its streams may carry each other's replies
    ticket: str = ""  # the call's name in that session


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
    data = _dump({"session": call.session, "ticket": call.ticket, "requests": rows})
    try:
        json_text(PARAMETER, data, _MAX_BYTES)
    except RequestError as error:  # the engine would blame `relay`, which the client never sent
        fields = {name for row in rows for name in row}
        largest = max(fields, key=lambda name: len(_dump([row.get(name) for row in rows])))
        raise RequestError(largest, f"is too large: as JSON, the call {error.problem}") from None
    return data


def unpack_call(data: bytes) -> Call:
    """Any client can send this, so nothing in it is trusted."""
    values = json_object(PARAMETER, parse_json(PARAMETER, data, _MAX_BYTES, _MAX_DEPTH))
    rows = many(json_object, MAX_ROWS)(PARAMETER, values.get("requests"))
    requests = [Request.of(row) for row in rows]
    if requests:
        check_call(requests)
    session = text(128)(PARAMETER, values.get("session"))
    return Call(requests, session, text(128)(PARAMETER, values.get("ticket")))


def _dump(value: Any) -> bytes:
    source = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return source.encode(errors="surrogatepass")


def _printable(words: str) -> str:
    """An error may quote a name that is not valid Unicode."""
    return words.encode(errors="backslashreplace").decode()
