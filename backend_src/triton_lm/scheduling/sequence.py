"""The state that the scheduler and the runners share."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

PAGE_SIZE = 16  # tokens; the kernels are written for it


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_SIZE)


@dataclass(eq=False)
class Sequence:
    """Invariant: num_computed <= next_logit, and next_logit < len(tokens) unless it is idle."""

    tokens: list[int]
    next_logit: int  # the first position whose logits are still wanted
    salt: bytes = b""  # only sequences with the same salt share pages
    encoder_tokens: list[int] = field(default_factory=list)
    drafts: list[int] = field(default_factory=list)  # guesses at what follows `tokens`
    num_computed: int = 0  # positions whose keys and values are in the cache
    pages: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)  # of the full pages offered for sharing
    state: Any = None  # the fallback runner's own cache
    group: Hashable = field(default_factory=object)  # the same for all sequences of one request
    slots: int = 1  # a beam search's first sequence takes the slots of all its beams

    @property
    def idle(self) -> bool:
        """It has all its logits and no next token: a beam that waits for its siblings."""
        return self.next_logit >= len(self.tokens)


S_co = TypeVar("S_co", bound=Sequence, covariant=True)


@dataclass(frozen=True)
class Chunk(Generic[S_co]):
    """The engine's one operation: compute a sequence's positions from `start` up to `end`."""

    sequence: S_co
    start: int
    end: int

    @property
    def tokens(self) -> list[int]:
        known = self.sequence.tokens
        return known[self.start : self.end] + self.sequence.drafts[: max(0, self.end - len(known))]

    @property
    def num_tokens(self) -> int:
        """What it costs. An encoder reads its whole prompt along with the first chunk."""
        return self.end - self.start + (0 if self.start else len(self.sequence.encoder_tokens))

    @property
    def logit_positions(self) -> range:
        return range(max(self.start, self.sequence.next_logit), self.end)


@dataclass(frozen=True)
class Batch(Generic[S_co]):
    chunks: tuple[Chunk[S_co], ...]
    copies: tuple[tuple[int, int], ...] = ()  # (from, to) pages, to copy before the forward

    @property
    def num_tokens(self) -> int:
        return sum(chunk.num_tokens for chunk in self.chunks)
