"""Tells an argument's text from the markup around it, which that text may also hold."""

import re
from collections.abc import Collection

import regex
from transformers.utils.chat_parsing.response_templates import ResponseTemplateField

QUOTES = {"json": ('"',), "python-call-list": ('"', "'")}  # by a field's kind of content


class Quotes:
    """The strings of a format that quotes them. Those of JSON and Python hold no line break."""

    def __init__(self, field: ResponseTemplateField) -> None:
        marks = QUOTES.get(field.content, ())
        # Each kind of string, as patterns for its opening, its text and its closing.
        kinds = [(mark, rf"(?:[^{mark}\\\n]++|\\.?)*+", mark) for mark in marks]
        for delimiters in field.content_args.get("string_delims", ()):
            opening, closing = map(re.escape, delimiters)
            kinds.append((opening, f"(?:(?!{closing}).)*+", closing))
        whole = "|".join(opening + text + closing for opening, text, closing in kinds) or "(?!)"
        unclosed = "|".join(opening + text for opening, text, _ in kinds) or "(?!)"
        any_opening = "|".join(opening for opening, _, _ in kinds) or "(?!)"
        pattern = f"(?:{whole}|(?!{any_opening}).)*+(?:{unclosed})"
        self._ends_in_string = regex.compile(pattern, regex.DOTALL)  # `re` has *+ only from 3.11

    def ends_in_argument(self, body: str) -> bool:
        return bool(self._ends_in_string.fullmatch(body))


class ArgumentTags:
    """The arguments of a format that writes each between two tags, with no escapes.

    A value may hold whole arguments, as an example of the format does. Its own closing tag is
    the first beyond those that the next argument or the end of the call follows.
    """

    def __init__(self, opening: str, closing: str) -> None:
        """Both are patterns, and `opening` has the group `key`."""
        self.opening = opening
        self.closing = closing
        self.source = opening + closing
        self._tag = re.compile(f"{opening}|{closing}")
        self._next = re.compile(rf"\s*(?:{opening}|\Z)")

    def ends_in_argument(self, body: str) -> bool:
        return bool(self._next.match(body)) and self._split(body, ()) is None

    def read(self, body: str, declared: Collection[str]) -> dict[str, str]:
        """Raises ValueError unless the body is nothing but whole arguments."""
        if self._next.match(body):
            # An opening tag with no partner is text, unless it has a declared key: then the model
            # has left the argument before it unclosed.
            for keys in ((), declared):
                if (arguments := self._split(body, keys)) is not None:
                    return arguments
        raise ValueError("it is not a list of arguments")

    def _split(self, body: str, keys: Collection[str]) -> dict[str, str] | None:
        """None if a value stays open. If there are `keys`, only their tags nest inside a value."""
        arguments: dict[str, str] = {}
        opened: list[re.Match[str]] = []  # an argument's opening tag, then those inside its value
        for tag in self._tag.finditer(body):
            if tag["key"] is not None:
                if not opened or not keys or tag["key"] in keys:
                    opened.append(tag)
            elif len(opened) > 1:
                opened.pop()
            elif opened and self._next.match(body, tag.end()):
                opening = opened.pop()
                arguments[opening["key"]] = body[opening.end() : tag.start()]
        return None if opened else arguments
