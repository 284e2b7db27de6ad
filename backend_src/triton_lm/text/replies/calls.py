"""Reads the tool calls in one marked region of a reply."""

import ast
import json
import re
import secrets
import string
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from transformers.utils.chat_parsing.content_parsers import process_field
from transformers.utils.chat_parsing.response_templates import ResponseTemplateField

from ...api.chat import Json
from ...api.output import ToolCall
from ..schemas import alternatives, properties

_UNREADABLE = (ValueError, TypeError, KeyError, SyntaxError, RecursionError, MemoryError)


def read_calls(
    region: dict[str, str], field: ResponseTemplateField, schemas: Mapping[str, Json]
) -> list[ToolCall]:
    """None if any of the region is malformed. `region` has its body, its markup and captures."""
    body, is_tagged = region["body"], field.content == "xml-inline"
    # JSON shows by itself whether it is whole, while a parser of tags skips what it cannot match.
    if is_tagged:
        skipped = re.sub(field.content_args["tag_pattern"], "", body, flags=re.DOTALL)
        if skipped.strip() or not region["closing"]:
            return []
    try:
        value = process_field(body, field, region)
        calls = value if isinstance(value, list) else [value]
        return [_call(each, schemas if is_tagged else {}) for each in calls]
    except _UNREADABLE:
        return []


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
            kinds = _JSON_TYPES[type(value)]
            if not isinstance(value, str) and (kinds & types or "string" not in types):
                return value
    return written


_JSON_TYPES: dict[type, set[str]] = {
    dict: {"object"},
    list: {"array"},
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    type(None): {"null"},
}


def _new_id() -> str:
    """Nine letters and digits, because Mistral's templates refuse any other id in a history."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
