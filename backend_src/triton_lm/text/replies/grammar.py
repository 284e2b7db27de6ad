"""Writes the grammar of a whole reply, in llguidance's Lark dialect.

The reasoning is free. The answer after it follows the request's own guide, which is `@answer`
here, or it is tool calls, spelled as the model's template spells them.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...api.chat import Json
from ...api.errors import RequestError, brief
from ...api.request import Request
from ..schemas import alternatives, check_size, for_guide, part_of, properties
from .formats import SPACE, Pairs, ReasoningTags, Spelling

if TYPE_CHECKING:  # it imports transformers, which the sandbox must not wait for
    from .markup import Markup, Stage

MAX_GRAMMAR_BYTES = 1 << 20
_ANY = "(?s:.*)"
_PYTHON_CHARACTER = r"""(?:[^'\\\n\r]|\\[\\'"nrt])"""  # in a string with single quotes
# Outside JSON, we write the grammar of the arguments' object and of its strings ourselves, and
# enforce none of these.
_NOT_ENFORCED = {
    *("not", "if", "dependentRequired", "dependentSchemas"),
    *("minProperties", "maxProperties", "propertyNames"),
}
_NO_PARAMETERS = {"type": "object", "additionalProperties": False}


@dataclass(frozen=True)
class ReplyGrammar:
    """All that a reply's grammar depends on. It is a key of the cache, and goes to the sandbox."""

    atoms: tuple[tuple[str, int], ...]  # as `_Lark` describes
    tags: ReasoningTags | None  # None if the reply can have no reasoning
    reasoning_start: str | None  # None if the prompt has begun the reasoning
    spelling: Spelling | None  # None if the reply can have no calls
    functions: str  # a list, as JSON
    must_call: bool
    allows_several_calls: bool
    has_answer_guide: bool

    def write(self) -> str:
        lark = _Lark(dict(self.atoms))
        answer = _answer_or_calls(lark, self, self.spelling) if self.spelling else "@answer"
        if not self.tags:
            return lark.grammar(answer)
        close = self.tags.close
        reasoning = lark.text_until(f"/{_ANY}/", close, [_escaped(close)]) + r" /\n{1,2}/?"
        if self.reasoning_start is not None:
            reasoning = f"({lark.literal(self.reasoning_start)} {reasoning})?"
        return lark.grammar(f"{reasoning} ({answer})")


def reply_grammar(
    request: Request, markup: "Markup", stage: "Stage", atoms: Mapping[str, int]
) -> ReplyGrammar | None:
    """None if the request's own guide is all there is."""
    tags = markup.reasoning if stage != "answer" else None
    if not (tags or request.guided_tools):
        return None
    spelling = None
    if request.guided_tools:
        assert markup.tool_format and markup.tool_format.spelling
        spelling = markup.tool_format.spelling
    named = isinstance(request.tool_choice, dict)  # which asks for exactly one call
    return ReplyGrammar(
        atoms=tuple(atoms.items()),
        tags=tags,
        reasoning_start=markup.reasoning_start if stage == "start" else None,
        spelling=spelling,
        functions=json.dumps([tool["function"] for tool in request.guided_tools]),
        must_call=request.must_call,
        allows_several_calls=request.parallel_tool_calls and not named,
        has_answer_guide=bool(request.guided_decoding_guide_type),
    )


class _Lark:
    """A grammar under construction. Each method returns an expression for use in a rule.

    `atoms` has the tokens that llguidance matches only by id, such as <tool_call>, by name.
    """

    def __init__(self, atoms: Mapping[str, int]) -> None:
        self._atoms = atoms
        names = sorted(atoms, key=len, reverse=True)
        self._atom = re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")
        self._definitions: list[str] = []
        self._size = 0

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._definitions])

    def define(self, kind: str, body: str, options: str = "") -> str:
        """A rule if `kind` is in lower case, and a terminal if it is in capitals."""
        name = f"{kind}_{len(self._definitions)}"
        self._definitions.append(f"{name}{options}: {body}")
        self._size += len(body)
        if self._size > MAX_GRAMMAR_BYTES:
            problem = f"their grammar is larger than the limit of {MAX_GRAMMAR_BYTES} bytes"
            raise RequestError("tools", problem)
        return name

    def literal(self, text: str) -> str:
        parts = filter(None, self._atom.split(text))
        written = (f"<[{self._atoms[p]}]>" if p in self._atoms else _quoted(p) for p in parts)
        return " ".join(written) or '""'

    def text_until(self, body: str, end: str, excluded: Iterable[str]) -> str:
        """Text that matches the terminal `body` and none of the `excluded` patterns, then `end`."""
        if patterns := "|".join(excluded):
            body = f"({body}) & ~/{_ANY}(?:{patterns}){_ANY}/"
        text = self.define("TEXT", body)
        # The lexer never backs up, so it must know the ordinary text that ends this one.
        if plain := self._atom.split(end)[0]:
            text = self.define("text", text, f"[suffix={_quoted(plain)}]")
        return f"{text} {self.literal(end[len(plain) :])}"

    def json(self, schema: Json, strict: bool) -> str:
        return self.define("json", f"%json {json.dumps(for_guide(schema, lenient=not strict))}")


def _answer_or_calls(lark: _Lark, reply: ReplyGrammar, spelling: Spelling) -> str:
    functions = json.loads(reply.functions)
    check_size("tools", [function.get("parameters") for function in functions])
    call = lark.define("call", " | ".join(_call(lark, each, spelling) for each in functions))
    calls = f"{lark.literal(spelling.before)} {call}"
    if reply.allows_several_calls and spelling.between:
        calls += f" ({lark.literal(spelling.between)} {call})*"
    ends = " | ".join(lark.literal(spelling.after + space) for space in ("", "\n"))
    calls = lark.define("calls", f"{calls} ({ends})")
    at_once = f"{lark.literal(spelling.opener)} {calls}"
    if reply.must_call:
        return at_once
    if reply.has_answer_guide:
        return f"{at_once} | @answer"
    # Free text must have nothing that the parser would read as markup.
    openers = [_escaped(spelling.opener), *filter(None, [spelling.lookalike])]
    starts = [_escaped(reply.tags.open)] if reply.tags else []
    starts += openers if spelling.whole_reply else []
    free = " & ".join([f"/{_ANY}/", *(f"~/{SPACE}{each}{_ANY}/" for each in starts)])
    if spelling.whole_reply:
        return f"{at_once} | {lark.define('TEXT', free)}"
    return (
        f"{lark.text_until(free, spelling.opener, openers)} {calls}"
        f" | {lark.text_until(free, '', openers)}"
    )


def _call(lark: _Lark, function: Json, spelling: Spelling) -> str:
    schema, strict = function.get("parameters") or _NO_PARAMETERS, bool(function.get("strict"))
    head = lark.literal(function["name"] + spelling.middle)
    if not spelling.pairs:
        return f"{head} {lark.json({'type': 'object', **schema}, strict)}"
    if len(options := alternatives({"type": "object", **schema}, schema)) != 1:
        problem = f"the parameters of {function['name']} must be one object in this model's format"
        raise RequestError("tools", problem)
    _require_enforceable(options[0], strict)
    required, declared = options[0].get("required"), properties(schema)
    keys = sorted(declared, key=str.lower) if spelling.pairs.is_sorted else list(declared)
    # From the last argument back: `first` is the rest if none has been written, `later` if one has.
    first = later = '""'
    separator = lark.literal(spelling.pairs.separator)
    for key in reversed(keys):
        pair = lark.define("pair", _pair(lark, key, declared[key], schema, strict, spelling))
        optional = not (isinstance(required, list) and key in required)
        first = lark.define("first", f"{pair} {later}" + f" | {first}" * optional)
        later = lark.define("later", f"({separator} {pair}){'?' * optional} {later}")
    return f"{head} {first}"


def _pair(
    lark: _Lark, key: str, declared: Json, root: Json, strict: bool, spelling: Spelling
) -> str:
    pairs = spelling.pairs
    assert pairs
    if not re.fullmatch(pairs.key, key):
        raise RequestError("tools", f"this model's format cannot write the argument {brief(key)}")
    end, options = lark.literal(pairs.after_value), alternatives(declared, root)
    unquoted = [each for each in options if each["type"] == "string"]
    values = [_unquoted(lark, each, strict, pairs, spelling) for each in unquoted]
    others = [each for each in options if each not in unquoted]
    if pairs.has_escapes or not unquoted:
        others = [declared]
    if others:
        values.append(f"{lark.json(part_of({'anyOf': others}, root), strict)} {end}")
    return f"{lark.literal(pairs.before_key + key + pairs.after_key)} ({' | '.join(values)})"


def _require_enforceable(schema: Json, strict: bool) -> None:
    for keyword in schema.keys() & _NOT_ENFORCED if strict else ():
        raise RequestError("tools", f"a strict tool cannot use {keyword!r} in this model's format")


def _unquoted(lark: _Lark, schema: Json, strict: bool, pairs: Pairs, spelling: Spelling) -> str:
    """A string as the model writes it outside JSON, and what follows it."""
    _require_enforceable(schema, strict)
    quote, schema = pairs.quote, for_guide(schema, lenient=not strict)
    character = _PYTHON_CHARACTER if pairs.has_escapes else "(?s:.)"
    body = f"/{character}{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}/"
    if "enum" in schema:
        body = f"({' | '.join(map(_quoted, schema['enum']))}) & {body}"
    if isinstance(pattern := schema.get("pattern"), str):
        body += f" & {_as_terminal(pattern)}"
    if pairs.has_escapes:  # an enum or a pattern describes the text without them
        markup = ["\\"] if schema.keys() & {"enum", "pattern"} else []
    elif not quote and schema.keys() & {"maxLength", "pattern"}:
        markup = []  # llguidance runs out of room for a long count beside these exclusions
    else:
        call_end = spelling.after.lstrip("}").split("\n")[0]
        markup = [quote, pairs.before_key, pairs.after_value.strip(), spelling.opener, call_end]
    end = quote + pairs.after_value
    if pairs.has_escapes:  # its first quote may be an escaped one, which must not end it
        text = f"{lark.text_until(body, '', map(_escaped, markup))} {lark.literal(end)}"
    else:
        text = lark.text_until(body, end, map(_escaped, filter(None, markup)))
    return f"{lark.literal(quote)} {text}"


def _as_terminal(pattern: str) -> str:
    """A schema's pattern may match anywhere, and a terminal matches the whole text."""
    before = "" if pattern.startswith("^") else _ANY
    after = "" if pattern.endswith("$") and not pattern.endswith("\\$") else _ANY
    inner = pattern[not before : len(pattern) - (not after)]
    inner = re.sub(r"\\.|[/\n]", lambda m: _IN_LARK_PATTERN.get(m[0], m[0]), inner)
    return f"/{before}(?:{inner}){after}/"


_IN_LARK_PATTERN = {"/": r"\/", "\n": r"\n"}


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _escaped(text: str) -> str:
    return "".join(char if char.isalnum() else rf"\x{{{ord(char):x}}}" for char in text)
