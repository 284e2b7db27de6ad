"""Checks on untrusted values. A rule takes a field's name and value and returns the clean value."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

from .errors import RequestError, brief

T = TypeVar("T")
Rule = Callable[[str, Any], T]

MAX_JSON_BYTES = 8 << 20
MAX_JSON_DEPTH = 64
# json.loads keeps the GIL while it builds them, and millions take seconds.
MAX_JSON_CONTAINERS = 1 << 18


def check_limit(name: str, amount: str, count: int, most: int) -> None:
    """Refuse a count above `most`. `amount` words the count, as in "has {} bytes"."""
    if count > most:
        raise RequestError(name, f"{amount.format(count)}; the limit is {most}")


def integer(low: int, high: int) -> Rule[int]:
    def check(name: str, value: Any) -> int:
        if type(value) is not int or not low <= value <= high:
            raise RequestError(name, f"must be an integer from {low} to {high}, got {brief(value)}")
        return value

    return check


def number(low: float, high: float) -> Rule[float]:
    def check(name: str, value: Any) -> float:
        if type(value) not in (int, float) or not low <= value <= high:  # NaN fails the range
            raise RequestError(name, f"must be a number from {low} to {high}, got {brief(value)}")
        return float(value)

    return check


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise RequestError(name, f"must be true or false, got {brief(value)}")
    return value


def text(max_bytes: int) -> Rule[str]:
    def check(name: str, value: Any) -> str:
        if not isinstance(value, str | bytes):
            raise RequestError(name, f"must be a string, got {brief(value)}")
        try:
            data = value.encode() if isinstance(value, str) else value
            check_limit(name, "has {} bytes", len(data), max_bytes)
            return data.decode()
        except UnicodeError as error:
            raise RequestError(name, f"must be valid UTF-8 ({error})") from None

    return check


def choice(*options: str) -> Rule[str]:
    def check(name: str, value: Any) -> str:
        if (word := text(256)(name, value)) not in options:
            listed = ", ".join(filter(None, options))  # "" means unset
            raise RequestError(name, f"must be one of {listed}, got {brief(word)}")
        return word

    return check


def many(item: Rule[T], max_items: int) -> Rule[tuple[T, ...]]:
    """A list of items. Empty items, such as the stop word "", are dropped."""

    def check(name: str, value: Any) -> tuple[T, ...]:
        if not isinstance(value, list | tuple):
            raise RequestError(name, f"must be a list, got {brief(value)}")
        check_limit(name, "has {} items", len(value), max_items)
        cleaned = (item(name, given) for given in value)
        return tuple(clean for clean in cleaned if clean not in ("", ()))

    return check


def json_text(name: str, value: Any, max_bytes: int) -> str:
    """Text that is small enough to parse as JSON."""
    source = outside = text(max_bytes)(name, value)
    if source.count("[") + source.count("{") > MAX_JSON_CONTAINERS:  # some may be inside strings
        outside = "".join(source.replace("\\\\", "").replace('\\"', "").split('"')[::2])
    count = outside.count("[") + outside.count("{")
    check_limit(name, "has {} arrays and objects", count, MAX_JSON_CONTAINERS)
    return source


def parse_json(
    name: str, value: Any, max_bytes: int = MAX_JSON_BYTES, max_depth: int = MAX_JSON_DEPTH
) -> Any:
    """Strict JSON of bounded size and depth."""

    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not JSON")

    too_deep = RequestError(name, f"is nested deeper than the limit of {max_depth} levels")
    try:
        parsed = json.loads(json_text(name, value, max_bytes), parse_constant=refuse)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise RequestError(name, f"must be valid JSON ({error}), got {brief(value)}") from None
    level = [parsed]
    for _ in range(max_depth + 1):
        groups = [x.values() if type(x) is dict else x for x in level if type(x) in (dict, list)]
        if not groups:
            return parsed
        level = [child for group in groups for child in group]
    raise too_deep


def json_object(name: str, value: Any, max_bytes: int = MAX_JSON_BYTES) -> dict[str, Any]:
    """An object, given as such or as JSON text."""
    parsed = parse_json(name, value, max_bytes) if isinstance(value, str | bytes) else value
    if not isinstance(parsed, dict):
        raise RequestError(name, f"must be a JSON object, got {brief(parsed)}")
    return parsed
