"""Writes the grammar of a call's JSON, in which an object's members come in any order.

llguidance's own `%json` allows only the schema's order, so a model that starts with a later
argument can never write an earlier one. We write objects, and the arrays and unions that lead to
them. Every other value is left to `%json`, and so is any schema that we cannot follow exactly.
"""

import json
from typing import Any, NamedTuple

from ...api.chat import Json
from ..schemas import APPROXIMATE, alternatives, for_guide, has_plain_references, is_empty, part_of
from .lark import Lark, quoted

MAX_UNORDERED = 64  # the bits in a rule's parameter
# With no \u and no \/, a name has one spelling, so a declared name cannot pass for another.
_NAME = r'/"(?:[^"\\\x00-\x1f\x7f]|\\["\\bfnrt])*"/'
_LEFT_TO_LLGUIDANCE = {"enum", "patternProperties", "minProperties", "maxProperties", "prefixItems"}
_NO_GRAMMAR_ENFORCES = {  # `%json` refuses them in a strict tool, and skips them in another
    *("not", "if", "then", "else", "$dynamicRef", "$recursiveRef"),
    *("dependencies", "dependentRequired", "dependentSchemas", "propertyNames"),
    *("contains", "minContains", "maxContains", "unevaluatedItems", "unevaluatedProperties"),
}
_CONTENTS = {"object": ("properties", "required", "additionalProperties"), "array": ("items",)}


class Member(NamedTuple):
    rule: str  # for its name and its value
    is_required: bool


def members_in_any_order(
    lark: Lark, members: list[Member], separator: str, undeclared: str | None = None
) -> str:
    """Each at most once. Above MAX_UNORDERED of them, they keep their order.

    `undeclared` is a rule for further members. They wait for the required ones, or else a model
    that does not know what is missing could invent names until max_tokens.
    """
    separator = lark.literal(separator)
    if not 0 < len(members) <= MAX_UNORDERED:
        return _members_in_order(lark, members, separator, undeclared)
    # Bit i of the parameter says that member i has been written. The required ones are lowest.
    members = sorted(members, key=lambda member: not member.is_required)
    num_required = sum(member.is_required for member in members)
    if_complete = f" %if is_ones([0:{num_required}])" if num_required else ""
    if_any_is_left = "" if undeclared else f" %if not(is_ones([0:{len(members)}]))"
    one = lark.new_name("member")
    rest = lark.new_name("rest")
    choices = [
        f"{member.rule} {rest}::set_bit({bit}) %if bit_clear({bit})"
        for bit, member in enumerate(members)
    ]
    if undeclared:
        choices.append(f"{undeclared} {rest}::_{if_complete}")
    lark.add(f"{one}::_", "\n | ".join(choices))
    lark.add(f"{rest}::_", f'""{if_complete}\n | {separator} {one}::_{if_any_is_left}')
    return lark.define("members", f"{one}::0x0" if num_required else f'{one}::0x0 | ""')


def _members_in_order(
    lark: Lark, members: list[Member], separator: str, undeclared: str | None
) -> str:
    # From the last member back: `first` is the rest if none has been written, `later` if one has.
    first = later = '""'
    if undeclared:
        later = lark.define("later", f"({separator} {undeclared})*")
        first = lark.define("first", f'{undeclared} {later} | ""')
    for rule, is_required in reversed(members):
        first = lark.define("first", f"{rule} {later}" + ("" if is_required else f" | {first}"))
        written = f"{separator} {rule} {later}"
        later = lark.define("later", written if is_required else f"{written} | {later}")
    return first


class JsonValues:
    """Rules for the values in one function's parameters, `root`."""

    def __init__(self, lark: Lark, root: Json, strict: bool, space: str = " ") -> None:
        self._lark = lark
        self._comma = f",{space}"
        self._colon = quoted(f":{space}")
        self.root = root
        self.strict = strict
        self._rules: dict[str, str] = {}  # by schema; this is what ends a recursive one
        self._leaves: dict[str, str] = {}  # by the text after `%json`

    def whole(self) -> str:
        if "x-guidance" in self.root or not has_plain_references(self.root):
            return self._leaf(self.root)
        return self.rule(self.root)

    def rule(self, schema: Any) -> str:
        key = json.dumps(schema)
        if key not in self._rules:
            self._rules[key] = self._lark.new_name("value")
            self._lark.add(self._rules[key], self._body(schema))
        return self._rules[key]

    def _body(self, schema: Any) -> str:
        options = alternatives(schema, self.root)
        ours = [option for option in options if self._can_write(option)]
        if not ours or any(APPROXIMATE in option for option in options):
            return self._part([schema])
        forms = [
            self._object(option) if option["type"] == "object" else self._array(option)
            for option in ours
        ]
        if others := [_of_its_type(option) for option in options if option not in ours]:
            forms.append(self._part(others))
        return " | ".join(forms)

    def _can_write(self, option: Json) -> bool:
        """A malformed keyword is left to llguidance too, which names it."""
        if option.keys() & _LEFT_TO_LLGUIDANCE:
            return False
        if self.strict and option.keys() & _NO_GRAMMAR_ENFORCES:
            return False
        if option["type"] == "array":
            least = option.get("minItems", 0)
            most = option.get("maxItems", 1 << 30)
            are_counts = type(least) is type(most) is int and 0 <= least <= most and most > 0
            items = option.get("items")
            return are_counts and isinstance(items, dict) and not is_empty(items)
        described = option.get("properties", {})
        required = option.get("required", [])
        undeclared = option.get("additionalProperties", True)
        return (
            option["type"] == "object"
            and isinstance(described, dict)
            and isinstance(required, list)
            and all(isinstance(name, str) for name in required)
            and bool(described or required or isinstance(undeclared, dict))
            and ("propertyNames" not in option or bool(described))  # `for_guide` may enforce it
        )

    def _object(self, schema: Json) -> str:
        lark = self._lark
        colon = self._colon
        required = schema.get("required", [])
        undeclared = schema.get("additionalProperties", True)
        described = schema.get("properties", {})
        declared = described | {name: undeclared for name in required if name not in described}
        names = {name: quoted(json.dumps(name, ensure_ascii=False)) for name in declared}
        members = [
            Member(
                lark.define("pair", f"{names[name]} {colon} {self.rule(part)}"), name in required
            )
            for name, part in declared.items()
            if name in required or not is_empty(part)
        ]
        further = None
        if not is_empty(undeclared):
            other_name = f"{_NAME} & ~({' | '.join(names.values())})" if names else _NAME
            name = lark.define("NAME", other_name)
            further = lark.define("pair", f"{name} {colon} {self.rule(undeclared)}")
        return f'"{{" {members_in_any_order(lark, members, self._comma, further)} "}}"'

    def _array(self, schema: Json) -> str:
        item = self.rule(schema["items"])
        least = schema.get("minItems", 0)
        most_further = schema["maxItems"] - 1 if "maxItems" in schema else ""
        items = item
        if most_further != 0:
            items += f" ({quoted(self._comma)} {item}){{{max(least - 1, 0)},{most_further}}}"
        return f'"[" {items} "]"' if least else f'"[" ({items})? "]"'

    def _part(self, options: list[Any]) -> str:
        if options == [self.root]:  # a path in it starts at the right place already
            return self._leaf(self.root)
        return self._leaf(part_of({"anyOf": options}, self.root))

    def _leaf(self, schema: Json) -> str:
        text = json.dumps(for_guide(schema, lenient=not self.strict))
        if text not in self._leaves:
            self._leaves[text] = self._lark.define("json", f"%json {text}")
        return self._leaves[text]


def _of_its_type(option: Json) -> Json:
    """Without the contents of other types, which would be copied and then ignored."""
    foreign = {key for kind, keys in _CONTENTS.items() if kind != option["type"] for key in keys}
    return {keyword: value for keyword, value in option.items() if keyword not in foreign}
