"""Divides a card's memory among the models on it. All sizes are in bytes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ...api.errors import SetupError

_SPARE_SHARE = 0.9  # the rest stays free, for other programs and for a new process's CUDA context
_CUDA_CONTEXT = 1 << 30  # about the most that a process takes before it has loaded anything


class NoRoomError(SetupError):
    """A load failed for lack of memory."""


class Wants(NamedTuple):
    """Three sizes of one model's cache, in ascending order. All models get one before the next."""

    least: int  # it never shrinks below this
    context: int  # holds one sequence of the model's whole context
    most: int  # holds as many of those as may run at once

    @classmethod
    def exactly(cls, size: int) -> "Wants":
        return cls(size, size, size)

    def capped(self, limit: int) -> "Wants":
        return Wants(*(min(size, limit) for size in self))


@dataclass(frozen=True)
class Holder:
    """One model's part of a card."""

    name: str
    pid: int
    weights: int = 0
    working: int = 0  # what its steps need
    cache: int = 0
    allocated: int = 0  # how much of those two it has taken so far. The rest looks free
    wants: Wants = field(default=Wants(0, 0, 0))
    # While it loads: the sizes to which it asks other holders' caches to shrink, by their keys.
    asks: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Card:
    total: int
    free: int
    holders: Mapping[str, Holder] = field(default_factory=dict)  # by a key that is unique

    @property
    def room(self) -> int:
        """For all the caches, and for any weights that are yet to load."""
        held = self.holders.values()
        return self.free + sum(holder.allocated - holder.working for holder in held)

    @property
    def obtainable(self) -> int:
        """What a new model can have, if every cache shrinks as far as it can."""
        kept = sum(holder.wants.least for holder in self.holders.values())
        return max(0, self.room - kept)

    @property
    def obtainable_alone(self) -> int:
        """What a new model could have, if nothing else used the card."""
        return max(self.obtainable, self.total - _CUDA_CONTEXT)

    def with_holder(self, key: str, holder: Holder) -> "Card":
        return replace(self, holders={**self.holders, key: holder})

    def shares(self) -> dict[str, int]:
        """The fair size of each holder's cache."""
        shares = {key: holder.wants.least for key, holder in self.holders.items()}
        spare = int(_SPARE_SHARE * max(0, self.room - sum(shares.values())))
        for goal in ("context", "most"):
            lacks = {key: getattr(self.holders[key].wants, goal) - shares[key] for key in shares}
            # The smallest goes first, so that the others get what it leaves of its equal part.
            for served, key in enumerate(sorted(lacks, key=lacks.__getitem__)):
                extra = min(lacks[key], spare // (len(lacks) - served))
                shares[key] += extra
                spare -= extra
        return shares

    def available_to(self, key: str) -> int:
        """How much of its share a holder can take while the other caches stay as they are."""
        shares = self.shares()
        others = sum(holder.cache for other, holder in self.holders.items() if other != key)
        unclaimed = min(self.room, sum(shares.values())) - others
        return max(0, min(shares[key], unclaimed))

    def asks_of(self, key: str) -> dict[str, int]:
        """The other caches that must shrink for a holder to get its share, with their new sizes."""
        shares = self.shares()
        return {
            other: shares[other]
            for other, holder in self.holders.items()
            if other != key and holder.cache > shares[other]
        }
