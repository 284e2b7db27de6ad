"""Builds a grammar in llguidance's Lark dialect."""

import json
import re
from collections.abc import Iterable, Mapping

from ...api.errors import RequestError

MAX_GRAMMAR_BYTES = 1 << 20
ANY = "(?s:.*)"


class Lark:
    """A grammar under construction. Each method returns an expression for use in a rule.

    `atoms` has the tokens that llguidance matches only by id, such as <tool_call>, by name.
    """

    def __init__(self, atoms: Mapping[str, int]) -> None:
        self._atoms = atoms
        names = sorted(atoms, key=len, reverse=True)
        self._atom = re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")
        self._definitions: list[str] = []
        self._num_names = 0
        self._size = 0

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._definitions])

    def define(self, kind: str, body: str, options: str = "") -> str:
        """A rule if `kind` is in lower case, and a terminal if it is in capitals."""
        name = self.new_name(kind)
        self.add(name + options, body)
        return name

    def new_name(self, kind: str) -> str:
        """For a rule that must be named before its body is known, as a recursive one must."""
        self._num_names += 1
        return f"{kind}_{self._num_names}"

    def add(self, head: str, body: str) -> None:
        self._definitions.append(f"{head}: {body}")
        self._size += len(body)
        if self._size > MAX_GRAMMAR_BYTES:
            problem = f"their grammar is larger than the limit of {MAX_GRAMMAR_BYTES} bytes"
            raise RequestError("tools", problem)

    def literal(self, text: str) -> str:
        parts = filter(None, self._atom.split(text))
        written = (f"<[{self._atoms[p]}]>" if p in self._atoms else quoted(p) for p in parts)
        return " ".join(written) or '""'

    def text_until(self, body: str, end: str, excluded: Iterable[str]) -> str:
        """Text that matches the terminal `body` and none of the `excluded` patterns, then `end`."""
        if patterns := "|".join(excluded):
            body = f"({body}) & ~/{ANY}(?:{patterns}){ANY}/"
        text = self.define("TEXT", body)
        # The lexer never backs up, so it must know the ordinary text that ends this one.
        plain = self._atom.split(end)[0]
        if plain and plain == end:
            text = self.define("text", text, f"[suffix={quoted(plain)}]")
        elif plain:  # only the atom after it ends the text, which may hold `plain` too
            text = self.define("TEXT", f"{text} {quoted(plain)}")
        return f"{text} {self.literal(end[len(plain) :])}"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def escaped(text: str) -> str:
    return "".join(char if char.isalnum() else rf"\x{{{ord(char):x}}}" for char in text)
