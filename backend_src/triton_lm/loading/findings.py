"""What the checks of a load have found, which lets a later load skip their comparisons."""

from collections.abc import Callable
from typing import Any

import msgspec

from ..logs import log
from ..start_cache import Entry


class Findings:
    """Only those of a load in which nothing failed are kept.

    So a load that takes the same steps may take every comparison for passed. The values are what
    else the checks learn of a model, by name.
    """

    def __init__(self, entry: Entry | None = None) -> None:
        """Without an entry, nothing is known and nothing will be kept."""
        self._entry = entry
        stored = entry.read() if entry else None
        self.are_kept = stored is not None  # whether they come from an earlier load
        self.values: dict[str, Any] = msgspec.msgpack.decode(stored) if stored else {}
        if entry and stored:
            log.info("skipping the checks that an earlier load passed, as kept in %s", entry.path)

    def answer(self, probe: Callable[[], bool]) -> bool:
        """What a probe says. Kept answers are given in the order in which they were found."""
        answers: list[bool] = self.values.setdefault("answers", [])
        if self.are_kept:
            return answers.pop(0)
        answers.append(probe())
        return answers[-1]

    def discard(self) -> None:
        """Something has failed. The next load checks everything."""
        if self._entry:
            self._entry.delete()
        self._entry = None
        self.are_kept = False

    def keep(self) -> None:
        """Call it once every check has run."""
        if not self._entry or self.are_kept:
            return
        if self._entry.write(msgspec.msgpack.encode(self.values)):
            log.info("the checks have passed, and their findings are kept in %s", self._entry.path)
        else:
            log.info("the checks' findings cannot be kept in %s", self._entry.path.parent)
