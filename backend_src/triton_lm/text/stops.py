"""Finds stop strings in text that arrives in pieces."""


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
        seen, held = len(self._held), self._held + piece
        for stop in self._stops if active else ():
            start = held.find(stop, max(0, seen - len(stop) + 1))
            if start >= 0 and (self.match is None or self._released + start < self.match):
                self.match, self.overshoot = self._released + start, held[start + len(stop) :]
        safe = min((_partial_start(held, stop) for stop in self._stops), default=len(held))
        if self.match is not None and self.match - self._released <= safe:
            safe, self.stopped = self.match - self._released, True
        self._held = held[safe:]
        self._released += safe
        return held[:safe]

    def flush(self) -> str:
        """Release what is held, now that no more text will come."""
        return self._held if self.match is None else self._held[: self.match - self._released]


def _partial_start(text: str, stop: str) -> int:
    """Where the longest tail of `text` that is a proper prefix of `stop` starts."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
