"""Lets a recursive-descent reader work on text that is still arriving."""

from collections.abc import Generator
from typing import Any, TypeVar

T = TypeVar("T")
Step = Generator[None, None, T]  # it yields whenever it needs more text, and returns a T

_MOST_UNDECIDED = 1024  # characters. They are read again with each token, so this bounds its cost


class Cursor:
    """Keeps only the unread text. Patterns are of `regex`, which can match a part of one.

    A step raises ValueError where it cannot go on.
    """

    def __init__(self) -> None:
        self.text = ""
        self.index = 0
        self._num_dropped = 0

    @property
    def position(self) -> int:
        """In all the text so far."""
        return self._num_dropped + self.index

    def add(self, text: str) -> None:
        self._num_dropped += self.index
        self.text = self.text[self.index :] + text
        self.index = 0

    def advance(self, index: int) -> str:
        passed = self.text[self.index : index]
        self.index = index
        return passed

    def wait(self) -> Step[None]:
        if len(self.text) - self.index > _MOST_UNDECIDED:
            raise ValueError("too much text is undecided")
        yield

    def peek(self, pattern: Any) -> Step[Any]:
        """The match here or None, once no further text can change that."""
        while pattern.fullmatch(self.text, self.index, partial=True):
            yield from self.wait()
        return pattern.match(self.text, self.index)

    def accept(self, pattern: Any) -> Step[Any]:
        if match := (yield from self.peek(pattern)):
            self.index = match.end()
        return match

    def expect(self, pattern: Any) -> Step[Any]:
        if match := (yield from self.accept(pattern)):
            return match
        raise ValueError(f"expected {pattern.pattern}")

    def pass_until(self, pattern: Any) -> tuple[str, bool]:
        """The text up to where the pattern may start, and whether it does start there."""
        match = pattern.search(self.text, self.index, partial=True)
        if not match:
            return self.advance(len(self.text)), False
        return self.advance(match.start()), not match.partial
