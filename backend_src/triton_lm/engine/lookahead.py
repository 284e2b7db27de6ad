"""Follows a guide through a sequence's drafts, so that each draft's logit row has its own mask."""

import numpy as np
from numpy.typing import NDArray

from ..api.errors import RequestError
from ..text.guides import Guide


class Lookahead:
    """It leaves the sequence's own guide where it is, and holds until that one advances."""

    def __init__(self, guide: Guide) -> None:
        self.masks = [guide.mask()]  # for the next token, and for the one after each of `_drafts`
        self._guide = guide
        self._drafts: list[int] = []
        self._ahead: Guide | None = None  # a copy of the guide that has seen `_drafts`

    def follow(self, drafts: list[int]) -> int:
        """How many of these the guide allows. `masks` then has an entry for each, and one more."""
        if drafts[: len(self._drafts)] != self._drafts:
            self._start_over()
        for token in drafts[len(self._drafts) :]:
            if not _allows(self.masks[-1], token):
                break
            try:
                self._advance(token)
            except RequestError:  # a limit, which counts only if the model itself gets there
                allowed = list(self._drafts)
                self._start_over()
                return self.follow(allowed)
        return len(self._drafts)

    def _advance(self, token: int) -> None:
        ahead = (self._ahead or self._guide.copy()).advance(token)
        assert ahead  # only token healing has a guide that ends, and it gets no drafts
        mask = ahead.mask()
        ahead.advance(None)  # raises if computing that mask hit a limit
        self._ahead = ahead
        self._drafts.append(token)
        self.masks.append(mask)

    def _start_over(self) -> None:
        del self.masks[1:]
        self._drafts = []
        self._ahead = None


def _allows(mask: NDArray[np.uint8], token: int) -> bool:
    return bool(mask[token // 8] >> token % 8 & 1)
