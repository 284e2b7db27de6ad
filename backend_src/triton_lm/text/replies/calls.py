"""Reads the tool calls in one marked region of a reply."""

import ast
import json
import re
import secrets
import string
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from transformers.utils.chat_parsing.content_parsers import process_field
from transformers.utils.chat_parsing.response_templates import ResponseTemplateField

from ...api.chat import Json
from ...api.output import ToolCall
from ..schemas import JSON_TYPES, alternatives, properties

_UNREADABLE = (ValueError, TypeError, KeyError, SyntaxError, RecursionError, MemoryError)
_SEPARATOR = re.compile(r"[\s;]*")


def read_calls(
    region: dict[str, str], field: ResponseTemplateField, schemas: Mapping[str, Json]
) -> tuple[list[ToolCall], str]:
    """The calls that can be read, and the text that cannot, as it was written.

    `region` has the region's body, its opening and closing markup, and what the opening captured.
    """
    body, end = region["body"], 0
    calls: list[ToolCall] = []
    with suppress(*_UNREADABLE):
        for start, stop in _spans(region, field):
            value = process_field(body[start:stop], field, region)
            values = value if isinstance(value, list) else [value]
            calls += [_call(v, schemas if field.content == "xml-inline" else {}) for v in values]
            end = stop
    if not calls:
        return [], region["opening"] + body + region["closing"]
    rest = len(body) - len(body[end:].lstrip())
    if rest == len(body) or (field.close_re and field.close_re.fullmatch(body, rest, partial=True)):
        return calls, ""  # nothing follows them, or only a closing tag that was cut short
    return calls, body[end:] + region["closing"]


def _spans(region: dict[str, str], field: ResponseTemplateField) -> Iterator[tuple[int, int]]:
    """The parts of the body that each hold a call or a list of calls."""
    body = region["body"]
    if field.content == "json" and not field.content_args:
        # Formats with no closing tag can go on with text, or with further JSON values.
        stop = 0
        while (gap := _SEPARATOR.match(body, stop)) and gap.end() < len(body):
            stop = json.JSONDecoder().raw_decode(body, gap.end())[1]
            yield gap.end(), stop
            if field.transform:  # the opening has named the one function
                return
    elif field.content == "xml-inline":
        # The parser of tags skips what it cannot match, which would lose part of a call.
        skipped = re.sub(field.content_args["tag_pattern"], "", body, flags=re.DOTALL)
        if region["closing"] and not skipped.strip():
            yield 0, len(body)
    else:
        yield 0, len(body)


def _call(value: Any, schemas: Mapping[str, Json]) -> ToolCall:
    match value:
        case {"function": dict(function)}:
            return _call(function, schemas)
        case {"name": str(name), "arguments": arguments} | {
            "name": str(name),
            "parameters": arguments,
        }:
            if isinstance(arguments, str):
                arguments = json.loads(arguments)
        case {"name": str(name), **rest} if not rest:
            arguments = {}
        case _:
            raise ValueError("it is not a call")
    if not isinstance(arguments, dict):
        raise ValueError("its arguments are not an object")
    if schema := schemas.get(name):
        declared = properties(schema)
        for key in arguments.keys() & declared.keys():
            arguments[key] = _typed(arguments[key], alternatives(declared[key], schema))
    written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    (name + written).encode()  # raises on half a surrogate pair, which no client could read
    return ToolCall(_new_id(), name, written)


def _typed(written: Any, options: list[Json]) -> Any:
    """Between tags a string has no quotes, so only the schema tells 7 from "7"."""
    types = {option["type"] for option in options}
    if types == {"string"} or not isinstance(written, str):
        return written
    for read in (json.loads, ast.literal_eval):  # some templates teach True and None
        with suppress(*_UNREADABLE):
            value = read(written.strip())
            kind = JSON_TYPES[type(value)]
            kinds = {kind, "number"} if kind == "integer" else {kind}
            if not isinstance(value, str) and (kinds & types or "string" not in types):
                return value
    return written


def _new_id() -> str:
    """Nine letters and digits, because Mistral's templates refuse any other id in a history."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
