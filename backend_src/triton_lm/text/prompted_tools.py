"""Writes tools, calls and results as the text of messages, for a template that prints none."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from ..api.chat import Json
from .replies.formats import Pairs, Spelling
from .turns import INSTRUCTING, joined

DEFAULT_FORMAT = "hermes-list"  # SmolLM2 was trained on it, and other models can follow it
_RESULT = "<tool_response>\n{}\n</tool_response>"
# Given the results alone, SmolLM2 1.7B makes the same call again.
_RESULTS = """\
The tools returned:
{}

Use these results to answer me in plain text. Call a tool only if something is still missing."""
_INSTRUCTION = """\
You can call functions to carry out the user's request. These are the available tools:
<tools>{tools}</tools>

To call them, reply in exactly this format, with one entry for each call that the request needs, \
and give each argument its declared type:
{example}

The results come back in the next message. If the request needs no tool, or once you have the \
results, answer in plain text."""
_EXAMPLE = [
    {"name": "first_function", "arguments": {"parameter": "value"}},
    {"name": "second_function", "arguments": {"parameter": "value"}},
]


def with_tools_listed(
    messages: Sequence[Json], tools: Sequence[Json], spelling: Spelling
) -> list[Json]:
    """The list and the way to call go after the first message if that instructs, or else first."""
    text = _INSTRUCTION.format(tools=_as_json(list(tools)), example=_written(_EXAMPLE, spelling))
    listing = {"role": "system", "content": text}
    if messages[0]["role"] in INSTRUCTING:
        return [joined([messages[0], listing]), *messages[1:]]
    return [listing, *messages]


def with_calls_as_text(message: Json, spelling: Spelling) -> Json:
    if message["role"] != "assistant" or "tool_calls" not in message:
        return message
    calls = {"content": _written(message["tool_calls"], spelling)}
    return joined([{key: message[key] for key in message.keys() - {"tool_calls"}}, calls])


def with_results_as_text(messages: Sequence[Json]) -> list[Json]:
    """Each run of results becomes one message from the user."""
    written: list[Json] = []
    for is_result, run in groupby(messages, key=lambda message: message["role"] == "tool"):
        if is_result:
            results = "\n".join(_RESULT.format(result["content"]) for result in run)
            written.append({"role": "user", "content": _RESULTS.format(results)})
        else:
            written += run
    return written


def _written(calls: Sequence[Json], spelling: Spelling) -> str:
    """As a guide would have the model write them."""
    bodies = []
    for call in calls:
        function = call["function"] if isinstance(call.get("function"), dict) else call
        name = _as_json(str(function.get("name")))[1:-1]  # a history's names are not checked
        bodies.append(spelling.head(name) + _arguments(function.get("arguments"), spelling.pairs))
    start = spelling.opener + spelling.before
    between = spelling.between or f"{spelling.after}\n{start}"
    return start + between.join(bodies) + spelling.after


def _arguments(arguments: Any, pairs: Pairs | None) -> str:
    if not (pairs and isinstance(arguments, dict)):
        return _as_json(arguments or {})
    return pairs.separator.join(
        pairs.before_key + key + pairs.after_key + _value(value, pairs) + pairs.after_value
        for key, value in arguments.items()
    )


def _value(value: Any, pairs: Pairs) -> str:
    if isinstance(value, str) and not pairs.has_escapes:
        return pairs.quote + value + pairs.quote
    return _as_json(value)


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
