"""Checks finished JSON against its schema, for what a grammar cannot enforce or only approximates.

It runs in the sandbox, since a schema can make it arbitrarily slow. jsonschema does the work. Some
keywords are replaced, so that they mean what they mean to the guide, and no right answer fails.
"""

import json
import math
from collections.abc import Iterator
from fractions import Fraction
from functools import cache, partial
from typing import Any

import llguidance
import regex
from jsonschema import Draft4Validator, Draft7Validator, Draft202012Validator, FormatChecker
from jsonschema.exceptions import ValidationError, best_match
from jsonschema.validators import extend, validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable

from ..api.chat import Json
from ..api.errors import RequestError, brief, first_line
from .schemas import FORMAT_PATTERNS, GUIDED_FORMATS

_Errors = Iterator[ValidationError]


def validate(text: str, schema: Json, field: str, subject: str) -> None:
    """`subject` says what the text is, such as "the answer"."""
    try:
        value = json.loads(text)
    except ValueError:
        problem = f"{subject} is not whole JSON, as when a stop word or a stop token cuts it"
        raise RequestError(field, problem) from None
    try:
        dialect = _with_our_keywords(validator_for(schema, default=Draft202012Validator))
        # A reference to the root would bring back the stock keywords of the dialect that it names.
        schema = {keyword: part for keyword, part in schema.items() if keyword != "$schema"}
        # The default registry would fetch a remote reference.
        validator = dialect(schema, registry=Registry(), format_checker=_format_checker())
        error = best_match(validator.iter_errors(value))
    except Unresolvable as unresolved:
        problem = f"the '$ref' {brief(unresolved.ref)} is not in the schema, and none is fetched"
        raise RequestError(field, problem) from None
    except (MemoryError, RecursionError):
        raise
    except Exception as cause:  # a malformed keyword can raise anything
        problem = f"{subject} cannot be checked, as its schema is not valid"
        raise RequestError(field, f"{problem}: {first_line(cause)[:200]}") from None
    if error:
        keyword = error.validator or "false"
        problem = f"{subject} breaks the schema's {keyword!r} at {error.json_path[:200]}"
        raise RequestError(field, f"{problem}, where the model wrote {brief(error.instance)}")


@cache
def _with_our_keywords(dialect: Any) -> Any:
    keywords = {
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        "multipleOf": _multiple_of,
        "items": partial(_items, dialect),
        "exclusiveMinimum": partial(_exclusive, "exclusiveMinimum", "minimum"),
        "exclusiveMaximum": partial(_exclusive, "exclusiveMaximum", "maximum"),
        "minimum": Draft202012Validator.VALIDATORS["minimum"],
        "maximum": Draft202012Validator.VALIDATORS["maximum"],
        "dependencies": Draft7Validator.VALIDATORS["dependencies"],
    }
    return extend(dialect, keywords)


def _matches(pattern: str, text: str) -> bool:
    r"""Python's `re` has no \p{L}, its \d is not ASCII, and its $ also matches before a newline."""
    pattern = llguidance.regex_to_lark(pattern, "dw")
    pattern = regex.sub(r"\\[xu]\{(\w+)\}|\\.|\[(?:\\.|[^\]\\])*\]|(\$)", _respelled, pattern)
    return bool(regex.search(pattern, text, regex.VERSION1))


def _respelled(match: Any) -> str:
    if match[2]:
        return r"\Z"
    return str(regex.sub(r"\\[xu]\{(\w+)\}|\\.", _as_python_escape, match[0]))


def _as_python_escape(match: Any) -> str:
    return rf"\U{match[1]:0>8}" if match[1] else str(match[0])


def _pattern(validator: Any, pattern: str, value: Any, schema: Json) -> _Errors:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError("it does not match")


def _pattern_properties(validator: Any, patterns: Json, value: Any, schema: Json) -> _Errors:
    if not isinstance(value, dict):
        return
    for pattern, part in patterns.items():
        for key in filter(partial(_matches, pattern), value):
            yield from validator.descend(value[key], part, path=key)


def _additional_properties(validator: Any, part: Any, value: Any, schema: Json) -> _Errors:
    if not isinstance(value, dict):
        return
    patterns = schema.get("patternProperties", {})
    for key in value:
        if key in schema.get("properties", {}) or any(_matches(p, key) for p in patterns):
            continue
        if part is False:
            yield ValidationError("it is not allowed", instance=key)
        else:
            yield from validator.descend(value[key], part, path=key)


def _multiple_of(validator: Any, step: float, value: Any, schema: Json) -> _Errors:
    """In decimal, since in binary 0.07 is no multiple of 0.01."""
    if not validator.is_type(value, "number"):
        return
    if abs(value) == math.inf or Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError("it is no multiple")


def _items(dialect: Any, validator: Any, items: Any, value: Any, schema: Json) -> _Errors:
    """A list is an older draft's tuple, which schemas often have without naming that draft."""
    if isinstance(items, list):
        legacy = Draft4Validator.VALIDATORS
        yield from legacy["items"](validator, items, value, schema)
        yield from legacy["additionalItems"](
            validator, schema.get("additionalItems", True), value, schema
        )
    else:
        yield from dialect.VALIDATORS["items"](validator, items, value, schema)


def _exclusive(
    keyword: str, inclusive: str, validator: Any, bound: Any, value: Any, schema: Json
) -> _Errors:
    """In draft 4 and OpenAPI 3.0 it is a flag on the inclusive bound."""
    if isinstance(bound, bool):
        bound = schema.get(inclusive) if bound else None
    if bound is not None:
        yield from Draft202012Validator.VALIDATORS[keyword](validator, bound, value, schema)


@cache
def _format_checker() -> FormatChecker:
    """The stock one skips a format whose optional package is missing."""
    checker = FormatChecker(["ipv6"])  # the guide's lacks the form that ends in an IPv4 address
    for name in {*FORMAT_PATTERNS, *GUIDED_FORMATS} - {"ipv6"}:
        checker.checks(name)(partial(_has_format, name))
    return checker


def _has_format(name: str, value: object) -> bool:
    if not isinstance(value, str):
        return True
    if name in FORMAT_PATTERNS:
        return _matches(FORMAT_PATTERNS[name], value)
    matcher = _format_matcher(name).deep_copy()
    written = list(json.dumps(value).encode())
    return matcher.try_consume_tokens(written) == len(written)


@cache
def _format_matcher(name: str) -> llguidance.LLMatcher:
    """Its tokens are bytes."""
    grammar = llguidance.LLMatcher.grammar_from_json_schema({"type": "string", "format": name})
    return llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0)
