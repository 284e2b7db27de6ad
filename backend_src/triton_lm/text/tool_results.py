"""Puts each tool result where its call is.

Most templates print no ids, so the model takes the first result for that of the first call.
"""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from ..api.chat import Json
from ..api.errors import RequestError, brief
from ..api.rules import json_object


class _Call(NamedTuple):
    message: int  # the index of its message
    number: int  # among that message's calls


def without_cut_calls(messages: Sequence[Json]) -> list[Json]:
    """A stream leaves a bad call unclosed, and a client may send it back but answer only the rest.

    Such a call never ran, and the next call's result would be taken for its own.
    """
    answered = {str(m["tool_call_id"]) for m in messages if m.get("tool_call_id")}
    kept = []
    for message in messages:
        calls = message.get("tool_calls", ())
        if any(str(call.get("id")) in answered for call in calls):
            calls = [call for call in calls if str(call.get("id")) in answered or not _is_cut(call)]
            kept.append({**message, "tool_calls": calls})
        else:
            kept.append(message)
    return kept


def _is_cut(call: Json) -> bool:
    match call:
        case {"function": {"arguments": str(arguments)}} if arguments.startswith("{"):
            try:
                json_object("arguments", arguments)
            except RequestError:
                return True
    return False


def paired_order(messages: Sequence[Json]) -> list[int]:
    """The messages' indices, with the results after their calls, and in the calls' order."""
    calls_by_id: dict[str, list[_Call]] = {}
    latest: dict[_Call, Json] = {}  # the calls of the latest assistant's message
    latest_have_ids = True
    results: dict[_Call, int] = {}  # the index of the message that answers each call
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            calls = message.get("tool_calls", ())
            latest = {_Call(index, number): call for number, call in enumerate(calls)}
            latest_have_ids = not calls or any(call.get("id") for call in calls)
            calls_by_id |= _by_id(latest)  # some clients count their ids anew in each turn
        elif message["role"] == "tool":
            if message.get("tool_call_id") and latest_have_ids:
                place = _named_call(index, str(message["tool_call_id"]), calls_by_id, results)
                results[place] = index
                latest.pop(place, None)
            elif latest:
                place = _likeliest_call(message, latest)
                results[place] = index
                del latest[place]
    for place, index in results.items():
        if place.number and _Call(place.message, place.number - 1) not in results:
            _refuse(
                index,
                f"answers a call of message {place.message}, but the call before that one has no "
                "result, and the model would take this for it",
            )
    places = {index: place for place, index in results.items()}
    return sorted(range(len(messages)), key=lambda index: places.get(index, (index, -1)))


def _by_id(calls: dict[_Call, Json]) -> dict[str, list[_Call]]:
    by_id: dict[str, list[_Call]] = {}
    for place, call in calls.items():
        by_id.setdefault(str(call.get("id")), []).append(place)
    return by_id


def _named_call(
    index: int, call_id: str, calls_by_id: dict[str, list[_Call]], results: dict[_Call, int]
) -> _Call:
    places = calls_by_id.get(call_id, [])
    has_id = f"has the tool_call_id {brief(call_id)}"
    if not places:
        _refuse(index, f"{has_id}, which no earlier call has")
    if len(places) > 1:
        _refuse(index, f"{has_id}, which {len(places)} calls of message {places[0].message} share")
    if places[0] in results:
        _refuse(index, f"{has_id}, and message {results[places[0]]} has already answered that call")
    return places[0]


def _likeliest_call(result: Json, unanswered: dict[_Call, Json]) -> _Call:
    """Without ids, it is the first call of the function that the result names, or the first."""
    for place, call in unanswered.items():
        function = call.get("function", call)
        if isinstance(function, dict) and function.get("name") == result.get("name"):
            return place
    return next(iter(unanswered))


def _refuse(index: int, problem: str) -> NoReturn:
    raise RequestError("messages", f"message {index} {problem}")
