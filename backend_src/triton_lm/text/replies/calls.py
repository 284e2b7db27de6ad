"""Finds the end of one marked region of a reply, and reads the tool calls in it."""

import json
import re
import secrets
import string
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from transformers.utils.chat_parsing.content_parsers import process_field
from transformers.utils.chat_parsing.response_templates import ResponseTemplateField

from ...api.chat import Json
from ...api.output import ToolCall
from ..schemas import alternatives, properties
from ..stops import WITHOUT_STAND_INS
from .arguments import ArgumentTags, Quotes
from .untyped import UNREADABLE, typed

_NEXT_CALL = re.compile(r"\) *\n(?=\s*\w)")  # where Python calls are on lines, and in no list
_SEPARATOR = re.compile(r"[\s;]*")


class CallSyntax:
    """`tags` are those of a format of ours that writes its arguments between tags."""

    def __init__(self, field: ResponseTemplateField, tags: ArgumentTags | None) -> None:
        self.field = field
        self.tags = tags
        self.ends_in_argument = (tags or Quotes(field)).ends_in_argument


class Unreadable(NamedTuple):
    """What was meant as a call, and comes back in the answer as it was written."""

    text: str


class Ended(NamedTuple):
    found: list[ToolCall | Unreadable]
    rest: str  # what follows the region


class OpenCall:
    """A region whose opening has been written. A closing tag inside an argument does not end it."""

    def __init__(self, syntax: CallSyntax, schemas: Mapping[str, Json], text: str) -> None:
        self._syntax = syntax
        self._schemas = schemas
        self.text = text  # from the start of the opening
        self._searched = self._body_start()  # no closing tag starts before this

    def push(self, text: str, skips_arguments: bool) -> Ended | None:
        # Python grows a string in place only if one local variable holds it. Otherwise each token
        # would copy the whole call.
        grown = self.text
        self.text = ""
        grown += text
        self.text = grown
        return self._close(skips_arguments, is_final=False)

    def finish(self, skips_arguments: bool) -> Ended | None:
        """None if the text ends inside an argument, and those are skipped."""
        if not skips_arguments:
            self._searched = self._body_start()
        if ended := self._close(skips_arguments, is_final=True):
            return ended
        if skips_arguments and self._is_in_argument(len(self.text)):
            return None
        return self._read(len(self.text), len(self.text))

    def cut(self) -> Ended:
        """Give up a region that ends inside an argument."""
        return Ended([Unreadable(self.text)], "")

    def _body_start(self) -> int:
        """It can move: an opening that ends with a name is found before the name is whole."""
        opening = self._syntax.field.open_re.match(self.text)
        return int(opening.end()) if opening else len(self.text)

    def _is_in_argument(self, position: int) -> bool:
        return self._syntax.ends_in_argument(self.text[self._body_start() : position])

    def _close(self, skips_arguments: bool, is_final: bool) -> Ended | None:
        field = self._syntax.field
        while field.close_re and self._searched <= len(self.text):
            closing = field.close_re.search(self.text, self._searched, partial=not is_final)
            if not closing:
                break
            self._searched = closing.start()
            is_fixed = field.close_literals and not field.close_literal_can_extend
            may_grow = closing.end() == len(self.text) and not (is_fixed or is_final)
            if closing.partial or may_grow:
                break
            if not (skips_arguments and self._is_in_argument(closing.start())):
                return self._read(*closing.span())
            self._searched += 1
        return None

    def _read(self, body_end: int, end: int) -> Ended:
        field = self._syntax.field
        rest = self.text[end:]
        if not (opening := field.open_re.match(self.text)):  # it needs the text before it
            return Ended([Unreadable(self.text[:end])], rest)
        body = self.text[opening.end() : body_end].translate(WITHOUT_STAND_INS)
        closing = self.text[body_end:end]
        calls: list[ToolCall | Unreadable] = []
        num_read = 0
        with suppress(*UNREADABLE):
            for start, stop in _spans(body, closing, field):
                calls += self._calls(body[start:stop], opening.groupdict())
                num_read = stop
        if not calls:
            return Ended([Unreadable(self.text[:end])], rest)
        unread = body[num_read:].lstrip()
        if not unread or (field.close_re and self._is_cut_closing(body, len(body) - len(unread))):
            return Ended(calls, rest)
        return Ended([*calls, Unreadable(body[num_read:] + closing)], rest)

    def _is_cut_closing(self, body: str, start: int) -> bool:
        return bool(self._syntax.field.close_re.fullmatch(body, start, partial=True))

    def _calls(self, written: str, captures: dict[str, str]) -> list[ToolCall]:
        field = self._syntax.field
        if tags := self._syntax.tags:
            declared = properties(self._schemas.get(captures["name"], {}))
            value = {"name": captures["name"], "arguments": tags.read(written, declared)}
        elif field.content_args.get("on_lines") and not written.startswith("["):
            value = process_field(f"[{_NEXT_CALL.sub('),', written)}]", field, captures)
        else:
            value = process_field(written, field, captures)
        untyped = self._schemas if field.content == "xml-inline" else {}
        return [_call(call, untyped) for call in (value if isinstance(value, list) else [value])]


def _spans(body: str, closing: str, field: ResponseTemplateField) -> Iterator[tuple[int, int]]:
    """The parts of the body that each hold a call or a list of calls."""
    if field.content == "json" and not field.content_args:
        # Formats with no closing tag can go on with text, or with further JSON values.
        stop = 0
        while (gap := _SEPARATOR.match(body, stop)) and gap.end() < len(body):
            stop = json.JSONDecoder().raw_decode(body, gap.end())[1]
            yield gap.end(), stop
            if field.transform:  # the opening has named the one function
                return
    elif field.content == "xml-inline":
        # transformers' parser of tags skips what it cannot match, which would lose part of a call.
        pattern = field.content_args.get("tag_pattern")
        if closing and not (pattern and re.sub(pattern, "", body, flags=re.DOTALL).strip()):
            yield 0, len(body)
    else:
        yield 0, len(body)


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
            arguments[key] = typed(arguments[key], alternatives(declared[key], schema))
    written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    (name + written).encode()  # raises on half a surrogate pair, which no client could read
    return ToolCall(new_id(), name, written)


def new_id() -> str:
    """Nine letters and digits, because Mistral's templates refuse any other id in a history."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
