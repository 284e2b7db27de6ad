"""Guides the calls of a model that knows its tools only from our prompt.

The request did not ask for this guide, so it must not make the request fail. Where the schemas are
too large or cannot be compiled, it holds the calls to less of them, and no check follows it.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..api.chat import Json
from ..api.errors import RequestError
from ..api.request import Request
from .guides import Grammar
from .replies.grammar import ReplyGrammar
from .schemas import JSON_TYPES


def can_hold(request: Request) -> bool:
    """Whether the request has tools and no guide, and nothing that rules out a guide."""
    clashes = (
        request.beam_width > 1,
        request.min_tokens,
        request.ignore_eos,
        request.token_healing,
    )
    return bool(request.callable_tools) and not request.is_guided and not any(clashes)


def tightest_grammar(
    write: Callable[[str, str, ReplyGrammar], Grammar], frame: ReplyGrammar
) -> Grammar | None:
    """None if even the functions' names cannot be held, as with some tokenizers."""
    for functions in _ever_looser(json.loads(frame.functions)):
        with suppress(RequestError):
            return write("", "", replace(frame, functions=json.dumps(functions)))
    return None


def _ever_looser(functions: list[Json]) -> Iterator[list[Json]]:
    yield functions
    yield [{"name": f["name"], "parameters": _outline(f.get("parameters"))} for f in functions]
    yield [{"name": f["name"], "parameters": {"type": "object"}} for f in functions]


def _outline(schema: Any) -> Json:
    """The arguments' names and types, and which of them are required."""
    match schema:
        case {"properties": dict(described)}:
            required = schema.get("required")
            return {
                "properties": {name: _type_alone(part) for name, part in described.items()},
                "required": [n for n in described if isinstance(required, list) and n in required],
            }
    return {"type": "object"}


def _type_alone(schema: Any) -> Json:
    kind = schema.get("type") if isinstance(schema, dict) else None
    return {"type": kind} if kind in JSON_TYPES.values() else {}
