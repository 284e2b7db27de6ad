"""Gives messages and tools the form that a template expects, where that is not OpenAI's."""

import itertools
from collections.abc import Iterator, Sequence

from ..api.chat import Json

# What tells each family's template from the others.
_HARMONY = "<|channel|>analysis"
_KIMI = "<|tool_call_argument_begin|>"


def tools_for(template: str, tools: Sequence[Json]) -> list[Json]:
    if _HARMONY in template:  # which fails on a function that has no description
        return [{**tool, "function": _described(tool["function"])} for tool in tools]
    return list(tools)


def messages_for(template: str, messages: Sequence[Json]) -> list[Json]:
    if _HARMONY in template:
        return list(map(_with_thinking, messages))
    if _KIMI in template:
        return list(_with_names_in_ids(messages))
    return list(messages)


def _described(function: Json) -> Json:
    return {**function, "description": function.get("description") or ""}


def _with_thinking(message: Json) -> Json:
    """Harmony's template calls the reasoning `thinking`."""
    thinking = message.get("thinking") or message.get("reasoning_content")
    if not thinking:
        return message
    if message.get("tool_calls") and message["content"]:
        # It prints either of them as the analysis before a call, and refuses to have both.
        return {**message, "thinking": f"{thinking}\n\n{message['content']}", "content": ""}
    return {**message, "thinking": thinking}


def _with_names_in_ids(messages: Sequence[Json]) -> Iterator[Json]:
    """Kimi's template prints only a call's id, which the model knows as functions.NAME:NUMBER.

    The results follow their calls, in the same order.
    """
    numbers = itertools.count()
    unanswered: list[str] = []
    for message in messages:
        if calls := message.get("tool_calls"):
            unanswered = [f"functions.{_name(call)}:{next(numbers)}" for call in calls]
            renamed = [{**call, "id": new} for call, new in zip(calls, unanswered, strict=True)]
            yield {**message, "tool_calls": renamed}
        elif message["role"] == "tool" and unanswered:
            yield {**message, "tool_call_id": unanswered.pop(0)}
        else:
            yield message


def _name(call: Json) -> object:
    function = call.get("function")
    return (function if isinstance(function, dict) else call).get("name")
