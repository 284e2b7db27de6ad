"""JSON Schemas as clients send them, and as llguidance takes them."""

import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from ..api.chat import Json
from ..api.errors import RequestError

MAX_SCHEMA_PROPERTIES = 2000
# With free whitespace, a model can pad a value until max_tokens.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
GUIDED_FORMATS = {"duration", "email", "hostname", "ipv4", "ipv6", "uri"}  # by llguidance itself
_LEAP_YEAR = "[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00"
_YEAR = "[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9]"
_DAY = (
    "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
)
_DATE = f"(?:(?:{_YEAR})-(?:{_DAY})|(?:{_LEAP_YEAR})-02-29)"
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](?:\.[0-9]+)?(?:[zZ]|[+-]{_MINUTE})"
_UUID = "^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"
# llguidance's own dates and times have February 29 in any year, the year 0, and a 60th second.
FORMAT_PATTERNS = {
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}[tT]{_TIME}$",
    "uuid": "^[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$",
    **{f"uuid{version}": _UUID.format(version) for version in range(1, 9)},
}
_BEYOND_REGULAR = re.compile(r"\(\?<?[=!]|\\[1-9bB]")  # look-arounds and back-references
JSON_TYPES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
# The keywords whose values are schemas: one or a list, or an object of them by name.
_NESTED = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_NESTED_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_MAX_ALTERNATIVES = 256


def check_size(field: str, schemas: Any) -> None:
    """The time to compile grows with the square of this count."""
    if (count := _count_properties(schemas)) > MAX_SCHEMA_PROPERTIES:
        problem = f"has {count} properties in all; the limit is {MAX_SCHEMA_PROPERTIES}"
        raise RequestError(field, problem)


def _count_properties(schema: Any) -> int:
    if isinstance(schema, list):
        return sum(map(_count_properties, schema))
    if not isinstance(schema, dict):
        return 0
    return len(_own_properties(schema)) + _count_properties([*schema.values()])


def _own_properties(schema: Json) -> Json:
    """A required name is a property even if it is not described."""
    own, required = schema.get("properties"), schema.get("required")
    described = own if isinstance(own, dict) else {}
    names = required if isinstance(required, list) else []
    return described | {n: {} for n in names if isinstance(n, str) and n not in described}


def for_guide(schema: Json, lenient: bool = False) -> Json:
    """The schema with our spacing, and with pydantic's forms in terms that llguidance knows.

    It refuses any other keyword that it cannot enforce, unless it is `lenient`. What is left out
    here is still checked in the finished text, by `validation`.
    """

    def rewrite(node: Json) -> Json:
        node.pop("uniqueItems", None)  # no grammar can say it
        if "discriminator" in node and "oneOf" in node and "anyOf" not in node:
            node["anyOf"] = node.pop("oneOf")  # the discriminator keeps the options apart
        node.pop("discriminator", None)
        if lenient and _BEYOND_REGULAR.search(str(node.get("pattern"))):
            del node["pattern"]
        if isinstance(form := node.get("format"), str) and form not in GUIDED_FORMATS:
            del node["format"]
            if form in FORMAT_PATTERNS and "pattern" in node:
                node = _both(node, {"allOf": [{"pattern": FORMAT_PATTERNS[form]}]})
            elif form in FORMAT_PATTERNS:
                node["pattern"] = FORMAT_PATTERNS[form]
        if "propertyNames" in node and "properties" not in node:
            keys = [option.get("enum") for option in alternatives(node["propertyNames"], schema)]
            if len(keys) == 1 and keys[0] and isinstance(keys[0][0], str):
                del node["propertyNames"]
                node["properties"] = dict.fromkeys(keys[0], node.get("additionalProperties", {}))
                node["additionalProperties"] = False
        return node

    own = schema.get("x-guidance")
    options = _STYLE | {"lenient": lenient} | (own if isinstance(own, dict) else {})
    rewritten: Json = _map(schema, rewrite)
    return rewritten | {"x-guidance": options}


def _map(schema: Any, change: Callable[[Json], Json]) -> Any:
    """A copy, with `change` applied to every schema in it. A `const` or `default` is no schema."""
    if isinstance(schema, list):
        return [_map(each, change) for each in schema]
    if not isinstance(schema, dict):
        return schema
    node = dict(schema)
    for keyword, value in schema.items():
        if keyword in _NESTED:
            node[keyword] = _map(value, change)
        elif keyword in _NESTED_BY_NAME and isinstance(value, dict):
            node[keyword] = {name: _map(each, change) for name, each in value.items()}
    return change(node)


def part_of(part: Json, root: Json) -> Json:
    """A schema from inside `root` as one of its own, with the definitions that it refers to."""
    numbers: dict[str, int] = {}  # by reference

    def renumber(node: Json) -> Json:
        if isinstance(reference := node.get("$ref"), str) and reference.startswith("#"):
            node["$ref"] = f"#/$defs/{numbers.setdefault(reference, len(numbers))}"
        return node

    moved: Json = _map(part, renumber)
    definitions: Json = {}
    while len(definitions) < len(numbers):
        target = _target(list(numbers)[len(definitions)], root)
        own = {key: value for key, value in target.items() if key not in ("$defs", "definitions")}
        definitions[str(len(definitions))] = _map(own, renumber)
    return moved | {"$defs": definitions}


def properties(schema: Json) -> Json:
    """The schemas of a function's arguments, by name."""
    options = alternatives({"type": "object", **schema}, schema)
    return {name: each for option in options for name, each in _own_properties(option).items()}


def alternatives(schema: Any, root: Json) -> list[Json]:
    """What a value may be, as schemas that each have one `type` and no reference or union."""
    found: list[Json] = []
    pending = [schema]
    for _ in range(_MAX_ALTERNATIVES):  # references can form a cycle
        if not pending:
            break
        node = pending.pop(0)
        node = dict(node) if isinstance(node, dict) else {}
        if "const" in node:
            node["enum"] = [node.pop("const")]
        if "$ref" in node:
            pending.append(_both(_target(node.pop("$ref"), root), node))
        elif isinstance(parts := node.pop("allOf", None), list) and parts:
            # One part at a time, so that each reference is followed before the next arrives.
            pending.append(_both(node | {"allOf": parts[1:]}, parts[0]))
        elif options := _options(node):
            pending += [_both(node, option) for option in options]
        elif isinstance(values := node.get("enum"), list):
            for kind, name in JSON_TYPES.items():
                if of_kind := [value for value in values if type(value) is kind]:
                    found.append(node | {"type": name, "enum": of_kind})
        else:
            node.pop("enum", None)
            declared = node.get("type")
            names = declared if isinstance(declared, list) else [declared]
            known = [name for name in JSON_TYPES.values() if name in names or declared is None]
            found += [node | {"type": name} for name in known]
    return found


def _options(node: Json) -> list[Any]:
    """Takes a union out of the node."""
    for keyword in ("anyOf", "oneOf"):
        if isinstance(node.get(keyword), list):
            return list(node.pop(keyword))
    return []


def _both(first: Json, second: Any) -> Json:
    """One schema with the keywords of both. Where they cannot be joined, the second's count."""
    if not isinstance(second, dict):
        return first
    joined = first | second
    for keyword in first.keys() & second.keys():
        match keyword, first[keyword], second[keyword]:
            case "properties", dict(one), dict(other):
                joined[keyword] = one | other
            case "required" | "allOf", list(one), list(other):
                joined[keyword] = one + other
    return joined


def _target(reference: Any, root: Json) -> Json:
    """A reference that leads nowhere allows any value."""
    node: Any = root
    for step in unquote(str(reference)).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        if isinstance(node, list):
            node = {str(index): each for index, each in enumerate(node)}
        node = node.get(key) if isinstance(node, dict) else None
    return node if isinstance(node, dict) else {}
