"""Finds stop strings in text that arrives in pieces."""

import re
import time
from collections.abc import Mapping
from math import inf

# A stop string can hold a special token, which adds no text. So each such token adds a stand-in
# for the matcher to see. They are surrogates, which no decoded text has.
_STAND_INS = range(0xD800, 0xE000)
WITHOUT_STAND_INS = dict.fromkeys(_STAND_INS)  # for `str.translate`


def with_stand_ins(
    stops: tuple[str, ...], hidden: Mapping[str, int]
) -> tuple[tuple[str, ...], dict[int, str]]:
    """More stops, with a stand-in for each name of a `hidden` token, and the stand-ins by id."""
    mixed = [stop for stop in stops if stop not in hidden]
    joined = "\0".join(mixed)
    names = sorted((name for name in hidden if name in joined), key=len, reverse=True)
    stand_ins = dict(zip(names, map(chr, _STAND_INS), strict=False))
    if not stand_ins:
        return (), {}
    any_name = re.compile("|".join(map(re.escape, stand_ins)))
    more = tuple(any_name.sub(lambda name: stand_ins[name[0]], stop) for stop in mixed)
    return more, {hidden[name]: stand_in for name, stand_in in stand_ins.items()}


class StopMatcher:
    """Releases exactly the text before the earliest stop, however the text was cut.

    It holds only text that may begin a stop, so a piece costs the same however long the text is.
    A whole stop can lie inside an earlier one that is still incomplete ("bc" in "abc" of "abcd").
    Then `match` is set but not `stopped`, until the earlier one completes or fails.
    """

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = stops
        self._first_characters = frozenset(stop[0] for stop in stops)
        self._held = ""
        self._released = 0  # characters
        self.match: int | None = None  # where the earliest whole stop starts, in the whole text
        self.word = ""  # that stop
        self.overshoot = ""  # what came after that stop in the piece that completed it
        self.stopped = False

    def skip(self, piece: str) -> bool:
        """A quick `push` for the usual piece, which no stop touches. False if it is not one."""
        if self._held or not self._first_characters.isdisjoint(piece):
            return False
        self._released += len(piece)
        return True

    def push(self, piece: str, active: bool = True) -> str:
        """Return the text that is now safe to send. Stops that complete count only if `active`."""
        seen = len(self._held)
        held = self._held + piece
        for stop in self._stops if active else ():
            start = held.find(stop, max(0, seen - len(stop) + 1))
            if start >= 0 and (self.match is None or self._released + start < self.match):
                self.match = self._released + start
                self.word = stop
                self.overshoot = held[start + len(stop) :]
        safe = min((_partial_start(held, stop) for stop in self._stops), default=len(held))
        if self.match is not None and self.match - self._released <= safe:
            safe = self.match - self._released
            self.stopped = True
        self._held = held[safe:]
        self._released += safe
        return held[:safe]

    def flush(self) -> str:
        """Release what is held, now that no more text will come."""
        return self._held if self.match is None else self._held[: self.match - self._released]


class LineStops(StopMatcher):
    """Also stops before a new line that is indented too little, or that begins too late."""

    def __init__(self, stops: tuple[str, ...], min_indent: int, seconds: float) -> None:
        super().__init__(stops)
        self._dedent = re.compile(rf"\n[ \t]{{0,{min_indent - 1}}}\S" if min_indent else "(?!)")
        self._seconds = seconds or inf
        self._deadline = inf
        self._new_line = ""  # a line break and an indent that is not yet known to be enough
        self._ended = False

    def skip(self, piece: str) -> bool:
        return False

    def push(self, piece: str, active: bool = True) -> str:
        now = time.monotonic()
        self._deadline = min(self._deadline, now + self._seconds)  # counted from the first piece
        text = self._new_line + super().push(piece, active)
        end = _LINE_BREAK.search(text) if now > self._deadline else self._dedent.search(text)
        if end and active:
            self.stopped = self._ended = True
            return text[: end.start()]
        undecided = _OPEN_LINE.search(text)
        self._new_line = undecided[0] if undecided else ""
        return text.removesuffix(self._new_line)

    def flush(self) -> str:
        return "" if self._ended else self._new_line + super().flush()


_LINE_BREAK = re.compile(r"\n")
_OPEN_LINE = re.compile(r"\n[ \t]*\Z")


def _partial_start(text: str, stop: str) -> int:
    """Where the longest tail of `text` that is a proper prefix of `stop` starts."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
