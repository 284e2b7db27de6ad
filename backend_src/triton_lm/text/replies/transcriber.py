"""Rewrites a call's arguments as JSON while the model is still writing them.

The JSON is spelled as `json.dumps` spells it, so it is the start of what the whole call will give.
This never decides whether a call is good, and never writes the arguments' closing brace. Where it
cannot tell what the text means, it stops, and the rest arrives when the call has ended.
"""

import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import regex
from transformers.utils.chat_parsing.response_templates import ResponseTemplateField

from ...api.chat import Json
from ..schemas import alternatives, properties
from .arguments import QUOTES, ArgumentTags
from .cursor import Cursor, Step
from .untyped import UNREADABLE, stays_text, typed

Write = Callable[[str], object]

_MARK = {mark: regex.compile(rf"\s*{regex.escape(mark)}") for mark in "{}[](),:="}
_GAP = regex.compile(r"[\s;]*")
_WORD = regex.compile(r"\s*([\w.+-]+)")  # a name, a number or a constant
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
# Half a surrogate pair is no character, so a pair counts as one escape.
_ESCAPE = r"\\[^u]|\\u(?i:d[89ab]\w\w)\\u(?i:d[c-f]\w\w)|\\u(?!(?i:d[89a-f]))\w{4}"
_CHARACTERS = {quote: regex.compile(rf"(?:[^{quote}\\\n]++|{_ESCAPE})*+") for quote in "\"'"}
_ESCAPE_OR_QUOTE = regex.compile(r'\\.|"')
_IN_JSON = {'"': '\\"', "\\'": "'"}
_ONLY_TEXT = [{"type": "string"}]  # the options of an undeclared argument
_MOST_HEAD = 256  # characters of an unquoted value that are searched for a sign of its type


class Opened(NamedTuple):
    """A call's arguments begin."""

    name: str


class Passed(NamedTuple):
    """One of several calls has been written, between these positions."""

    start: int
    stop: int


class Transcriber:
    """Reads the body of one region. `name` is the function's, if the region's opening has it."""

    def __init__(
        self,
        field: ResponseTemplateField,
        tags: ArgumentTags | None,
        schemas: Mapping[str, Json],
        name: str | None,
    ) -> None:
        self._field = field
        self._schemas = schemas
        self._cursor = Cursor()
        self._events: list[Opened | Passed | str] = []
        self._write: Write = self._events.append
        quotes = QUOTES.get(field.content, ())
        self._raw_quotes = dict(field.content_args.get("string_delims", ()))  # closing by opening
        any_quote = "|".join(map(regex.escape, [*self._raw_quotes, *quotes])) or "(?!)"
        self._quote = regex.compile(rf"\s*({any_quote})")
        if name and tags:
            self._steps = self._tagged_arguments(name, tags)
        elif name:
            self._steps = self._arguments(name)
        elif field.content == "python-call-list":
            self._steps = self._calls(self._python_call)
        else:
            self._steps = self._calls(self._json_call)

    def push(self, text: str) -> list[Opened | Passed | str]:
        """A string is more JSON for the call that was opened last."""
        self._cursor.add(text)
        try:
            next(self._steps)
        except (StopIteration, *UNREADABLE):
            self._cursor.advance(len(self._cursor.text))
        events = self._events.copy()
        self._events.clear()
        return events

    def _calls(self, call: Callable[[], Step[None]]) -> Step[None]:
        """In a list, or one after another."""
        cursor = self._cursor
        is_list = yield from cursor.accept(_MARK["["])
        while True:
            start = cursor.position
            yield from call()
            self._events.append(Passed(start, cursor.position))
            yield from cursor.expect(_MARK[","] if is_list else _GAP)

    def _python_call(self) -> Step[None]:
        name = (yield from self._cursor.expect(_WORD))[1]
        yield from self._cursor.expect(_MARK["("])
        self._events += [Opened(name), "{"]
        yield from self._members("=", ")", self._write)

    def _json_call(self) -> Step[None]:
        """Arguments that come before the name, or as a string, have to wait for the call's end."""
        cursor = self._cursor
        name = None
        yield from cursor.expect(_MARK["{"])
        while True:
            key = yield from self._key(":")
            is_arguments = key in ("arguments", "parameters")
            if is_arguments and name and (yield from cursor.peek(_MARK["{"])):
                yield from self._arguments(name)
                name = None
            elif key == "name":
                name = yield from self._whole_string((yield from cursor.expect(self._quote))[1])
            else:
                yield from self._value(lambda _: None)
            if not (yield from cursor.accept(_MARK[","])):
                break
        yield from cursor.expect(_MARK["}"])

    def _arguments(self, name: str) -> Step[None]:
        yield from self._cursor.expect(_MARK["{"])
        self._events += [Opened(name), "{"]
        yield from self._members(":", "}", self._write)

    def _members(self, after_key: str, closing: str, write: Write) -> Step[None]:
        separator = ""
        while not (yield from self._cursor.accept(_MARK[closing])):
            if separator:
                yield from self._cursor.expect(_MARK[","])
            key = yield from self._key(after_key)
            write(f"{separator}{_dump(key)}: ")
            yield from self._value(write)
            separator = ", "

    def _items(self, write: Write) -> Step[None]:
        separator = ""
        while not (yield from self._cursor.accept(_MARK["]"])):
            if separator:
                yield from self._cursor.expect(_MARK[","])
            write(separator)
            yield from self._value(write)
            separator = ", "

    def _key(self, after_key: str) -> Step[str]:
        if quote := (yield from self._cursor.accept(self._quote)):
            key = yield from self._whole_string(quote[1])
        else:
            key = (yield from self._cursor.expect(_WORD))[1]
        yield from self._cursor.expect(_MARK[after_key])
        return key

    def _value(self, write: Write) -> Step[None]:
        cursor = self._cursor
        if quote := (yield from cursor.accept(self._quote)):
            write('"')
            yield from self._string(quote[1], partial(_write_escaped, write))
            write('"')
        elif (yield from cursor.accept(_MARK["{"])):
            write("{")
            yield from self._members(":", "}", write)
            write("}")
        elif (yield from cursor.accept(_MARK["["])):
            write("[")
            yield from self._items(write)
            write("]")
        else:
            word = (yield from cursor.expect(_WORD))[1]
            write(_dump(json.loads(_PYTHON_CONSTANTS.get(word, word))))

    def _whole_string(self, quote: str) -> Step[str]:
        pieces: list[str] = []
        yield from self._string(quote, pieces.append)
        return "".join(pieces)

    def _string(self, quote: str, write: Write) -> Step[None]:
        """Writes the characters that the string stands for, and passes its closing quote."""
        cursor = self._cursor
        closing = self._raw_quotes.get(quote, quote)
        raw_end = regex.compile(regex.escape(closing)) if quote in self._raw_quotes else None
        while True:
            if raw_end:
                write(cursor.pass_until(raw_end)[0])
            elif run := _CHARACTERS[quote].match(cursor.text, cursor.index):
                write(_unescaped(cursor.advance(run.end())))
            if cursor.text.startswith(closing, cursor.index):
                cursor.advance(cursor.index + len(closing))
                return
            yield from cursor.wait()

    def _tagged_arguments(self, name: str, tags: ArgumentTags) -> Step[None]:
        schema = self._schemas.get(name, {})
        declared = properties(schema)
        opening = regex.compile(rf"\s*(?:{tags.opening})")
        key = (yield from self._cursor.expect(opening))["key"]
        self._events += [Opened(name), "{"]
        while True:
            self._write(f"{_dump(key)}: ")
            options = alternatives(declared[key], schema) if key in declared else _ONLY_TEXT
            value = _UnquotedValue(options, self._write)
            yield from self._tagged_value(tags, opening, value.add)
            value.end()
            key = (yield from self._cursor.expect(opening))["key"]
            self._write(", ")

    def _tagged_value(self, tags: ArgumentTags, opening: Any, write: Write) -> Step[None]:
        """Returns only where another argument follows. The last value ends with the call."""
        cursor = self._cursor
        any_tag = regex.compile(f"{tags.opening}|{tags.closing}")
        call_end = regex.compile(rf"\s*(?:{self._field.close_re.pattern})")
        holds_opening = False
        while True:
            text, is_at_tag = cursor.pass_until(any_tag)
            write(text)
            if not is_at_tag:
                yield from cursor.wait()
                continue
            tag = yield from cursor.expect(any_tag)
            if tag["key"] is not None:
                holds_opening = True
            elif (yield from cursor.peek(opening)):
                if not holds_opening:
                    return
                raise ValueError("only the whole call tells whose closing tag this is")
            elif (yield from cursor.peek(call_end)):
                raise ValueError("the call may end here")
            write(tag[0])


class _UnquotedValue:
    """Holds a value until it is known to be a string. Any other is written when it is whole."""

    def __init__(self, options: list[Json], write: Write) -> None:
        self._options = options
        self._write = write
        self._held: list[str] = []
        self._num_held = 0  # characters
        self._is_text = False

    def add(self, text: str) -> None:
        if self._is_text:
            _write_escaped(self._write, text)
        elif text:
            self._held.append(text)
            if self._num_held < _MOST_HEAD and stays_text("".join(self._held), self._options):
                self._is_text = True
                self._write('"')
                self.add("".join(self._held))
            self._num_held += len(text)

    def end(self) -> None:
        self._write('"' if self._is_text else _dump(typed("".join(self._held), self._options)))


def _dump(value: Any) -> str:
    written = json.dumps(value, ensure_ascii=False, allow_nan=False)
    written.encode()  # raises on half a surrogate pair
    return written


def _write_escaped(write: Write, text: str) -> None:
    write(json.encoder.encode_basestring(text)[1:-1])


def _unescaped(text: str) -> str:
    """Python's escapes are JSON's, but for the quotes."""
    if "\\" not in text:
        return text
    as_json = _ESCAPE_OR_QUOTE.sub(lambda found: _IN_JSON.get(found[0], found[0]), text)
    return str(json.loads(f'"{as_json}"', strict=False))
