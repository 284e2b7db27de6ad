"""How forwarding models and the gateway reach an engine: our own types as JSON.

A call to the engine's model carries the parameter `relay` with a verb, and JSON in `text_input`.
Each reply is JSON in `text_output`. Errors travel that way too, because in decoupled BLS an error
after the first response is lost or reaches another request, and error codes are dropped.
"""

import json
from typing import Any

from ..api.errors import RequestError
from ..api.output import Output, Token, ToolCall, Update
from ..api.request import MAX_PROMPT_BYTES, MAX_ROWS, Request, check_call
from ..api.rules import MAX_JSON_DEPTH, choice, json_object, json_text, many, parse_json, text

PARAMETER = "relay"
GENERATE = "generate"  # answered by an acknowledgement, any updates, and the ending
START = "start"  # the same, but the updates wait for PULLs; the ending brings what is left
PULL = "pull"  # answered by one update, or by a final Update once there will be no more
CANCEL = "cancel"
HEALTH = "health"
# As the text of a health check, it asks for the names of the version's LoRAs as a JSON list.
# An engine of an earlier release answers "ok", and its LoRAs are those in config.pbtxt.
LIST_LORAS = b"loras"

_MAX_BYTES = 3 * MAX_PROMPT_BYTES
_MAX_DEPTH = MAX_JSON_DEPTH + 3  # a field lies in its row, in the list of rows, in the call

# A gateway or forwarding model can be of another release than its engine. So the gateway's own
# defaults travel beside the rows, where an engine of the first release overlooks them, and later
# fields of an Output travel only when they are set. `inherits` has a list of its own there, since
# an engine refuses a preference that it does not know.
_PREFERENCES = ("return_reasoning", "fill_context")
_SPARSE = ("reasoning", "num_reasoning_tokens", "tool_calls", "truncated", "context")

Emission = Update | RequestError | None  # None acknowledges a call


def _dump(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(
        errors="surrogatepass"
    )


def pack_call(ticket: str, requests: list[Request]) -> bytes:
    """`ticket` is an unguessable name for the call, which a PULL or CANCEL repeats."""
    rows = [request.changed() for request in requests]
    preferences = [[name for name in _PREFERENCES if row.pop(name, False)] for row in rows]
    inherits = [row.pop("inherits", Request.inherits) for row in rows]
    call = {"ticket": ticket, "requests": rows, "preferences": preferences, "inherits": inherits}
    data = _dump(call)
    try:
        json_text(PARAMETER, data, _MAX_BYTES)
    except RequestError as error:  # the engine would blame `relay`, which the client never sent
        fields = {name for row in rows for name in row}
        largest = max(fields, key=lambda name: len(_dump([row.get(name) for row in rows])))
        raise RequestError(largest, f"is too large: as JSON, the call {error.problem}") from None
    return data


def unpack_call(data: bytes) -> tuple[str, list[Request]]:
    """Any client can send this, so nothing in it is trusted."""
    call = json_object(PARAMETER, parse_json(PARAMETER, data, _MAX_BYTES, _MAX_DEPTH))
    rows = many(json_object, MAX_ROWS)(PARAMETER, call.get("requests"))
    preferences = many(_preferences, MAX_ROWS)(PARAMETER, call.get("preferences", ()))
    for row, preferred in zip(rows, preferences, strict=False):
        row.update(preferred)
    inherits = many(_inherits, MAX_ROWS)(PARAMETER, call.get("inherits", ()))
    for row, inherited in zip(rows, inherits, strict=False):
        row.update(inherited)
    requests = [Request.of(row) for row in rows]
    if requests:
        check_call(requests)
    return text(128)(PARAMETER, call.get("ticket")), requests


def _preferences(name: str, value: Any) -> dict[str, bool]:
    return dict.fromkeys(many(choice(*_PREFERENCES), len(_PREFERENCES))(name, value), True)


def _inherits(name: str, value: Any) -> dict[str, Any]:
    return {"inherits": value}  # the Request checks it


def pack_reply(reply: Emission) -> bytes:
    if isinstance(reply, RequestError):
        return _dump({"error": [reply.field, reply.problem, reply.code]})
    if reply is None:
        return _dump({})
    # Output by output, because json.dumps keeps the GIL from start to end.
    rows = (b"[%b]" % b",".join(map(_dump_output, row)) for row in reply.grid)
    return b'{"grid":[%b],"final":%b}' % (b",".join(rows), _dump(reply.final))


def _dump_output(output: Output) -> bytes:
    values = {name: v for name, v in vars(output).items() if v or name not in _SPARSE}
    return _dump(values | {"pieces": {i: piece.hex() for i, piece in output.pieces.items()}})


def unpack_reply(data: bytes) -> Emission:
    reply = json.loads(data)
    if "error" in reply:
        return RequestError(*reply["error"])
    if not reply:
        return None
    return Update([[_output(each) for each in row] for row in reply["grid"]], reply["final"])


def _output(values: dict[str, Any]) -> Output:
    for name in ("tokens", "prompt"):
        values[name] = [
            Token(i, p, tuple(map(tuple, top)), rank) for i, p, top, rank in values[name]
        ]
    values["pieces"] = {int(i): bytes.fromhex(piece) for i, piece in values["pieces"].items()}
    values["tool_calls"] = tuple(ToolCall(*call) for call in values.get("tool_calls", ()))
    return Output(**values)
