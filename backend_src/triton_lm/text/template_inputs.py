"""Gives messages and tools the form that a template expects, where that is not OpenAI's."""

import itertools
from collections.abc import Callable, Iterator, Sequence

from ..api.chat import Json

# What tells each family's template from the others.
_HARMONY = "<|channel|>analysis"
_KIMI = "<|tool_call_argument_begin|>"


def efforts_for(template: str, levels: Sequence[str]) -> list[str]:
    if _HARMONY in template:  # which prints any level, though the model knows only these
        return ["low", "medium", "high"]
    return list(levels)


def needed_fields(sample: Json, takes: Callable[[Json], bool]) -> Json:
    """An empty value for each optional field of a function that a template fails without."""
    empty: Json = {"description": "", "parameters": {"type": "object", "properties": {}}}

    def without(name: str) -> Json:
        function = {key: value for key, value in sample["function"].items() if key != name}
        return {**sample, "function": function}

    return {name: value for name, value in empty.items() if not takes(without(name))}


def with_fields(tool: Json, needed: Json) -> Json:
    function = tool["function"]
    missing = {name: value for name, value in needed.items() if function.get(name) is None}
    return {**tool, "function": function | missing}


def messages_for(template: str, messages: Sequence[Json]) -> list[Json]:
    if _HARMONY in template:
        return list(map(_with_thinking, messages))
    if _KIMI in template:
        return list(_with_names_in_ids(messages))
    return list(messages)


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
