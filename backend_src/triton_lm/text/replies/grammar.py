"""Writes the grammar of a whole reply, in llguidance's Lark dialect.

The reasoning is free. The answer after it follows the request's own guide, which is `@answer`
here, or it is tool calls, spelled as the model's template spells them.
"""

import json
import re
from dataclasses import dataclass

from ...api.chat import Json
from ...api.errors import RequestError, brief
from ..schemas import alternatives, check_size, for_guide, is_empty, properties
from .channels import Channels
from .formats import NUMBER, SPACE, Pairs, ReasoningTags, Spelling
from .lark import ANY, Lark, escaped, quoted
from .values import JsonValues, Member, members_in_any_order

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

    tags: ReasoningTags | None  # None if the reply can have no reasoning
    reasoning_start: str | None  # None if the prompt has begun the reasoning
    spelling: Spelling | None  # None if the reply can have no calls
    functions: str  # a list, as JSON
    must_call: bool
    allows_several_calls: bool
    has_answer_guide: bool
    channels: Channels | None = None  # then `reasoning_start` is what the first header follows

    def write(self, lark: Lark) -> str:
        if self.channels:
            return lark.grammar(_messages(lark, self, self.channels))
        answer = _answer_or_calls(lark, self, self.spelling) if self.spelling else "@answer"
        if not self.tags:
            return lark.grammar(answer)
        close = self.tags.close
        reasoning = lark.text_until(f"/{ANY}/", close, [escaped(close)]) + r" /\n{1,2}/?"
        if self.reasoning_start is not None:
            reasoning = f"({lark.literal(self.reasoning_start)} {reasoning})?"
        return lark.grammar(f"{reasoning} ({answer})")


def _messages(lark: Lark, reply: ReplyGrammar, channels: Channels) -> str:
    """A reply in a format with channels: reasoning, and then an answer or calls."""
    spelling = reply.spelling
    markup = list(map(escaped, channels.tokens))
    if spelling and spelling.lookalike:
        markup.append(spelling.lookalike)
    start = lark.literal(channels.start)
    text = lark.text_until(f"/{ANY}/", channels.end, markup)
    answer = text if channels.closes_answer else lark.text_until(f"/{ANY}/", "", markup)
    if reply.has_answer_guide:
        answer = f"@answer {lark.literal(channels.end if channels.closes_answer else '')}"
    # A preamble is part of the answer, so it is empty unless the answer is free.
    preamble = lark.literal(channels.end) if reply.must_call or reply.has_answer_guide else text
    if reply.reasoning_start is None:  # the prompt has stopped inside the answer
        reasoning = ""
        before_calls = f"{preamble} {start}"
    else:
        reasoning = lark.literal(reply.reasoning_start)
        reasoning += f" ({lark.literal(channels.reasoning)} {text} {start})?"
        answer = f"{lark.literal(channels.answer)} {answer}"
        before_calls = f"({lark.literal(channels.preamble)} {preamble} {start})?"
    options = [] if reply.must_call else [answer]
    if spelling:
        arguments = _arguments_by_name(lark, reply, spelling)
        for form in filter(None, (spelling, spelling.variant)):
            # The lexer never backs up, so " to=" alone would lose "search" to " to=self".
            first = _call(lark, form, arguments, form.opener + form.before)
            options.append(f"{before_calls} {first} {_after_call(lark, reply, form, arguments)}")
    return f"{reasoning} ({' | '.join(options)})"


def _answer_or_calls(lark: Lark, reply: ReplyGrammar, spelling: Spelling) -> str:
    arguments = _arguments_by_name(lark, reply, spelling)
    first = f"{lark.literal(spelling.before)} {_call(lark, spelling, arguments)}"
    calls = lark.define("calls", f"{first} {_after_call(lark, reply, spelling, arguments)}")
    at_once = f"{lark.literal(spelling.opener)} {calls}"
    if reply.must_call:
        return at_once
    if reply.has_answer_guide:
        return f"{at_once} | @answer"
    # Free text must have nothing that the parser would read as markup.
    openers = [escaped(spelling.opener), *filter(None, [spelling.lookalike])]
    starts = [escaped(reply.tags.open)] if reply.tags else []
    starts += openers if spelling.whole_reply else []
    free = " & ".join([f"/{ANY}/", *(f"~/{SPACE}{start}{ANY}/" for start in starts)])
    if spelling.whole_reply:
        return f"{at_once} | {lark.define('TEXT', free)}"
    return (
        f"{lark.text_until(free, spelling.opener, openers)} {calls}"
        f" | {lark.text_until(free, '', openers)}"
    )


def _call(lark: Lark, spelling: Spelling, arguments: dict[str, str], before: str = "") -> str:
    """The name of any one function, after the text `before`, and then its arguments."""
    calls = []
    for name, rule in arguments.items():
        around_number = (before + spelling.head(name, NUMBER)).split(NUMBER)
        calls.append(" /[0-9]{1,9}/ ".join(map(lark.literal, around_number)) + f" {rule}")
    return lark.define("call", " | ".join(calls))


def _after_call(
    lark: Lark, reply: ReplyGrammar, spelling: Spelling, arguments: dict[str, str]
) -> str:
    """Any further calls, and the end."""
    ends = " | ".join(lark.literal(spelling.after + space) for space in ("", "\n"))
    if reply.allows_several_calls and spelling.between:
        return f"({lark.literal(spelling.between)} {_call(lark, spelling, arguments)})* ({ends})"
    return f"({ends})"


def _arguments_by_name(lark: Lark, reply: ReplyGrammar, spelling: Spelling) -> dict[str, str]:
    functions = json.loads(reply.functions)
    check_size("tools", [function.get("parameters") for function in functions])
    return {function["name"]: _arguments(lark, function, spelling) for function in functions}


def _arguments(lark: Lark, function: Json, spelling: Spelling) -> str:
    schema = function.get("parameters") or _NO_PARAMETERS
    strict = bool(function.get("strict"))
    if not spelling.pairs:
        root = {"type": "object", **schema}
        return JsonValues(lark, root, strict, spelling.json_space).whole()
    if len(options := alternatives({"type": "object", **schema}, schema)) != 1:
        problem = f"the parameters of {function['name']} must be one object in this model's format"
        raise RequestError("tools", problem)
    _require_enforceable(options[0], strict)
    required = options[0].get("required")
    declared = properties(schema)
    keys = sorted(declared, key=str.lower) if spelling.pairs.is_sorted else list(declared)
    values = JsonValues(lark, schema, strict)
    members = []
    for key in keys:
        is_required = isinstance(required, list) and key in required
        if is_required or not is_empty(declared[key]):
            pair = lark.define("pair", _pair(lark, key, declared[key], values, spelling))
            members.append(Member(pair, is_required))
    rule = members_in_any_order(lark, members, spelling.pairs.separator)
    if spelling.pairs.if_none and not any(member.is_required for member in members):
        return f"({rule} | {lark.literal(spelling.pairs.if_none)})"
    return rule


def _pair(lark: Lark, key: str, declared: Json, values: JsonValues, spelling: Spelling) -> str:
    pairs = spelling.pairs
    assert pairs
    if not re.fullmatch(pairs.key, key):
        raise RequestError("tools", f"this model's format cannot write the argument {brief(key)}")
    end = lark.literal(pairs.after_value)
    options = alternatives(declared, values.root)
    unquoted = [option for option in options if option["type"] == "string"]
    if pairs.quote == '"':  # which makes it a JSON string
        unquoted = []
    start = lark.literal(pairs.before_key + key + pairs.after_key)
    forms = [
        f"{start} {_unquoted(lark, option, values.strict, pairs, spelling)}" for option in unquoted
    ]
    others = [option for option in options if option not in unquoted]
    if pairs.has_escapes or not unquoted:
        others = [declared]
    if others:
        start = lark.literal(pairs.before_key + key + (pairs.after_json_key or pairs.after_key))
        forms.append(f"{start} {values.rule({'anyOf': others})} {end}")
    return " | ".join(forms)


def _require_enforceable(schema: Json, strict: bool) -> None:
    for keyword in schema.keys() & _NOT_ENFORCED if strict else ():
        raise RequestError("tools", f"a strict tool cannot use {keyword!r} in this model's format")


def _unquoted(lark: Lark, schema: Json, strict: bool, pairs: Pairs, spelling: Spelling) -> str:
    """A string as the model writes it outside JSON, and what follows it."""
    _require_enforceable(schema, strict)
    quote = pairs.quote
    schema = for_guide(schema, lenient=not strict)
    character = _PYTHON_CHARACTER if pairs.has_escapes else "(?s:.)"
    body = f"/{character}{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}/"
    if "enum" in schema:
        body = f"({' | '.join(map(quoted, schema['enum']))}) & {body}"
    if isinstance(pattern := schema.get("pattern"), str):
        body += f" & {_as_terminal(pattern)}"
    if pairs.has_escapes:  # an enum or a pattern describes the text without them
        markup = ["\\"] if schema.keys() & {"enum", "pattern"} else []
    elif not quote and schema.keys() & {"maxLength", "pattern"}:
        markup = []  # llguidance runs out of room for a long count beside these exclusions
    else:
        call_end = spelling.after.lstrip("}").split("\n")[0]
        opener = spelling.opener if spelling.opener.startswith("<") else ""  # Muse's is plain text
        markup = [quote, pairs.before_key, pairs.after_value.strip(), opener, call_end]
    end = quote + pairs.after_value
    if pairs.has_escapes:  # its first quote may be an escaped one, which must not end it
        text = f"{lark.text_until(body, '', map(escaped, markup))} {lark.literal(end)}"
    else:
        text = lark.text_until(body, end, map(escaped, filter(None, markup)))
    return f"{lark.literal(quote)} {text}"


def _as_terminal(pattern: str) -> str:
    """A schema's pattern may match anywhere, and a terminal matches the whole text."""
    before = "" if pattern.startswith("^") else ANY
    after = "" if pattern.endswith("$") and not pattern.endswith("\\$") else ANY
    inner = pattern[not before : len(pattern) - (not after)]
    inner = re.sub(r"\\.|[/\n]", lambda m: _IN_LARK_PATTERN.get(m[0], m[0]), inner)
    return f"/{before}(?:{inner}){after}/"


_IN_LARK_PATTERN = {"/": r"\/", "\n": r"\n"}
