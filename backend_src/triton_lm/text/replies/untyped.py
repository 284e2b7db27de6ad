"""Finds the type of an argument that a format writes with no quotes."""

import ast
import json
import re
from contextlib import suppress
from math import inf
from typing import Any

from ...api.chat import Json
from ..schemas import JSON_TYPES

UNREADABLE = (ValueError, TypeError, KeyError, SyntaxError, RecursionError, MemoryError)
_LITERAL_START = re.compile(r"\s*(?:[-+.\d\[{]|[Tt]rue|[Ff]alse|null|None)")
_LONGEST_SCALAR = 64  # characters


def stays_text(head: str, options: list[Json]) -> bool:
    """Whether a value that begins like this is a string, however it goes on."""
    types = {option["type"] for option in options}
    length = len(head.strip())
    if types == {"string"} or (length >= len("false") and not _LITERAL_START.match(head)):
        return True
    return length > _LONGEST_SCALAR and "string" in types and types.isdisjoint(("object", "array"))


def typed(written: Any, options: list[Json]) -> Any:
    """Between tags a string has no quotes, so only the schema tells 7 from "7"."""
    types = {option["type"] for option in options}
    if types == {"string"} or not isinstance(written, str):
        return written
    if not _LITERAL_START.match(written):
        return written
    for read in (json.loads, ast.literal_eval):  # some templates teach True and None
        with suppress(*UNREADABLE):
            value = read(written.strip())
            if isinstance(value, str) or type(value) not in JSON_TYPES:
                continue
            if "string" not in types:
                return value
            # As a number, 1.10 or 0x10 would lose its spelling.
            is_respelled = type(value) in (int, float) and str(value) != written
            free = [option for option in options if not option.keys() & {"pattern", "format"}]
            is_text = any(_allows(option, written) for option in free)
            if any(_allows(option, value) for option in options) and not (is_respelled and is_text):
                return value
    return written


def _allows(option: Json, value: Any) -> bool:
    """Whether the value has the option's type, and is among its values and within its bounds."""
    kind = JSON_TYPES[type(value)]
    if option["type"] != kind and (option["type"], kind) != ("number", "integer"):
        return False
    if value not in option.get("enum", [value]):
        return False
    if kind == "string":
        return bool(option.get("minLength", 0) <= len(value) <= option.get("maxLength", inf))
    if kind in ("integer", "number"):
        inclusive = option.get("minimum", -inf) <= value <= option.get("maximum", inf)
        exclusive = (
            option.get("exclusiveMinimum", -inf) < value < option.get("exclusiveMaximum", inf)
        )
        return bool(inclusive and exclusive)
    return True
