"""JSON Schemas as clients send them, and as llguidance takes them."""

import json
import re
from collections import deque
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from ..api.chat import Json
from ..api.rules import check_limit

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
_NESTED = (
    *("items", "prefixItems", "additionalItems", "additionalProperties", "propertyNames"),
    *("anyOf", "oneOf", "allOf"),
)
_NESTED_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_OF_THE_DOCUMENT = ("$defs", "definitions", "$id", "$schema")  # a part of it leaves them behind
_ANNOTATIONS = ("title", "description", "default", "examples", "$comment")
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
# Keywords that change the meaning of those beside them, and so cannot move to another schema.
_NEIGHBOURS = {
    "prefixItems": {"prefixItems", "items"},
    "patternProperties": {"patternProperties", "properties", "additionalProperties"},
}
# Of `alternatives`, in keywords and names copied. References can form a cycle, unions multiply,
# and it also runs on the stub's event loop, to read a call.
_MAX_WORK = 20_000
# Marks an alternative that allows more than the schema that it came from.
APPROXIMATE = "x-approximate"


def check_size(field: str, schemas: Any) -> None:
    """The time to compile grows with the square of this count."""
    count = _count_properties(schemas)
    check_limit(field, "has {} properties in all", count, MAX_SCHEMA_PROPERTIES)


def _count_properties(schema: Any) -> int:
    if isinstance(schema, list):
        return sum(map(_count_properties, schema))
    if not isinstance(schema, dict):
        return 0
    return len(_own_properties(schema)) + _count_properties([*schema.values()])


def _own_properties(schema: Json) -> Json:
    """A required name is a property even if it is not described."""
    own = schema.get("properties")
    required = schema.get("required")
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
            pattern = FORMAT_PATTERNS.get(form)
            if pattern and "pattern" in node:
                node |= _joined_keyword("allOf", node.get("allOf", []), [{"pattern": pattern}])
            elif pattern:
                node["pattern"] = pattern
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
        return [_map(part, change) for part in schema]
    if not isinstance(schema, dict):
        return schema
    node = dict(schema)
    for keyword, value in schema.items():
        if keyword in _NESTED:
            node[keyword] = _map(value, change)
        elif keyword in _NESTED_BY_NAME and isinstance(value, dict):
            node[keyword] = {name: _map(part, change) for name, part in value.items()}
    return change(node)


def part_of(part: Json, root: Json) -> Json:
    """A schema from inside `root` as one of its own, with the definitions that it refers to."""
    numbers: dict[str, int] = {}  # by reference

    def renumber(node: Json) -> Json:
        for keyword in _ANNOTATIONS:  # so that parts which differ only in them can share a rule
            node.pop(keyword, None)
        if isinstance(reference := node.get("$ref"), str) and reference.startswith("#"):
            node["$ref"] = f"#/$defs/{numbers.setdefault(reference, len(numbers))}"
        return node

    moved: Json = _map(part, renumber)
    definitions: Json = {}
    while len(definitions) < len(numbers):
        target = _target(list(numbers)[len(definitions)], root) or {}
        own = {key: value for key, value in target.items() if key not in _OF_THE_DOCUMENT}
        definitions[str(len(definitions))] = _map(own, renumber)
    return moved | {"$defs": definitions}


def is_empty(schema: Any) -> bool:
    """Whether it plainly allows no value, as a list of choices that was filled in with none."""
    return schema is False or (isinstance(schema, dict) and schema.get("enum") == [])


def has_plain_references(root: Json) -> bool:
    """Whether each `$ref` is a path from the root to a schema, the only kind that we follow."""
    verdicts = []

    def note(node: Json) -> Json:
        if "$ref" in node:
            is_path = re.match(r"#(/|$)", str(node["$ref"]))
            verdicts.append(is_path and _target(node["$ref"], root) is not None)
        verdicts.append("$id" not in node)  # which would change where paths start
        return node

    _map({keyword: value for keyword, value in root.items() if keyword != "$id"}, note)
    return all(verdicts)


def properties(schema: Json) -> Json:
    """The schemas of a function's arguments, by name."""
    options = alternatives({"type": "object", **schema}, schema)
    return {name: part for option in options for name, part in _own_properties(option).items()}


def alternatives(schema: Any, root: Json) -> list[Json]:
    """What a value may be, as schemas that each have one `type` and no reference or union."""
    found: list[Json] = []
    pending = deque([_both({}, schema)])
    work = 0
    while pending:
        node = pending.popleft()
        options = [] if "$ref" in node else _options(node)
        work += _weight(node) * (1 + len(options))
        if work > _MAX_WORK and (options or pending or node.keys() & {"$ref", "allOf"}):
            return [{"type": name, APPROXIMATE: True} for name in JSON_TYPES.values()]
        if "$ref" in node:
            target = _target(node.pop("$ref"), root)
            pending.append(_both(_both({}, target), node))
        elif options:
            pending += [_both(node, option) for option in options]
        elif isinstance(parts := node.pop("allOf", None), list) and parts:
            # One part at a time, so that each reference is followed before the next arrives.
            pending.append(_both(node | {"allOf": parts[1:]}, parts[0]))
        elif isinstance(values := node.get("enum"), list):
            for kind, name in JSON_TYPES.items():
                of_kind = [value for value in values if type(value) is kind]
                if of_kind and _common_types(node.get("type"), name):
                    found.append(node | {"type": name, "enum": of_kind})
        else:
            node.pop("enum", None)
            found += [node | {"type": name} for name in _type_names(node.get("type"))]
    return found


def _weight(node: Json) -> int:
    return 1 + sum(len(value) if isinstance(value, list | dict) else 1 for value in node.values())


def _type_names(declared: Any) -> list[str]:
    names = declared if isinstance(declared, list) else [declared]
    return [name for name in JSON_TYPES.values() if name in names or declared is None]


def _common_types(first: Any, second: Any) -> list[str]:
    one = _type_names(first)
    other = _type_names(second)
    common = [name for name in one if name in other]
    numeric = {"integer", "number"}
    if numeric.isdisjoint(common) and numeric.intersection(one) and numeric.intersection(other):
        common.append("integer")
    return common


def _options(node: Json) -> list[Any]:
    """Takes a union out of the node."""
    for keyword in ("anyOf", "oneOf"):
        if isinstance(node.get(keyword), list):
            return list(node.pop(keyword))
    return []


def _both(first: Json, second: Any) -> Json:
    """One schema that allows what both allow, or else a little more, and is marked APPROXIMATE."""
    if not isinstance(second, dict):
        return first | {"enum": []} if second is False else dict(first)
    second = {key: value for key, value in second.items() if key not in _OF_THE_DOCUMENT}
    if "const" in second:
        second["enum"] = [second.pop("const")]
    joined: Json = first | second
    unions = []
    for keyword in sorted(first.keys() & second.keys()):
        one = first[keyword]
        other = second[keyword]
        if keyword in ("anyOf", "oneOf"):
            unions.append({keyword: one})
        elif keyword != "properties" and keyword not in _ANNOTATIONS:
            joined |= _joined_keyword(keyword, one, other)
    if unions:
        joined = _both(joined, {"allOf": unions})
    for keyword, neighbours in _NEIGHBOURS.items():
        if keyword in joined and first.keys() & neighbours and second.keys() & neighbours:
            joined[APPROXIMATE] = True
    if isinstance(joined.get("properties"), dict) and first:
        joined["properties"] = _joined_properties(first, second)
    return joined


def _joined_keyword(keyword: str, one: Any, other: Any) -> Json:
    match keyword, one, other:
        case "type", _, _:
            return {keyword: _common_types(one, other)}
        case "required" | "allOf", list(), list():
            return {keyword: one + other}
        case "enum", list(), list():
            allowed = {json.dumps(value, sort_keys=True) for value in other}
            return {keyword: [v for v in one if json.dumps(v, sort_keys=True) in allowed]}
        case "items" | "additionalProperties", dict() | bool(), dict() | bool():
            return {keyword: _all_of(one, other)}
        case _, int() | float(), int() | float() if keyword in _LOWER_BOUNDS:
            return {keyword: max(one, other)}
        case _, int() | float(), int() | float() if keyword in _UPPER_BOUNDS:
            return {keyword: min(one, other)}
    return {} if one == other else {APPROXIMATE: True}


def _joined_properties(first: Json, second: Json) -> Json:
    """A name that only one of them describes is an additional property of the other."""
    joined: Json = {}
    sides = [(side, side.get("properties")) for side in (first, second)]
    for _, described in sides:
        joined |= dict.fromkeys(described if isinstance(described, dict) else (), True)
    for side, described in sides:
        own = described if isinstance(described, dict) else {}
        rest = True if "patternProperties" in side else side.get("additionalProperties", True)
        joined = {name: _all_of(part, own.get(name, rest)) for name, part in joined.items()}
    return joined


def _all_of(one: Any, other: Any) -> Any:
    if one is True or other is False:
        return other
    if other is True or one is False:
        return one
    return {"allOf": [one, other]}


def _target(reference: Any, root: Json) -> Json | None:
    """None if it leads nowhere."""
    node: Any = root
    for step in unquote(str(reference)).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        if isinstance(node, list):
            is_index = re.fullmatch("[0-9]{1,9}", key) and int(key) < len(node)
            node = node[int(key)] if is_index else None
        else:
            node = node.get(key) if isinstance(node, dict) else None
    return node if isinstance(node, dict) else None
