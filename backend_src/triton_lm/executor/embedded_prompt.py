"""A prompt with stretches that are given as vectors, from which each chunk takes its part."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from hashlib import sha256
from typing import NamedTuple

import numpy as np

from ..kernels.blocks import BLOCK_SIZE
from .step import Embedded, Floats

STAND_IN = 0  # the id of each token in a prompt that is all vectors


class Span(NamedTuple):
    start: int  # in the prompt
    digest: bytes  # of what its vectors were made from
    embedded: Embedded  # whose positions count from its first token's

    @property
    def end(self) -> int:
        return self.start + len(self.embedded.ahead)


class EmbeddedPrompt:
    def __init__(self, spans: Sequence[Span]) -> None:
        """The spans are in order, and do not overlap."""
        self._spans = spans
        self._ends = [span.end for span in spans]
        # The model's count of positions less ours: before each span, and after the last.
        self._shifts = [0]
        self._digests = defaultdict[int, bytes](bytes)
        for span in spans:
            num_positions = int(span.embedded.positions.max()) + 1
            self._shifts.append(self._shifts[-1] + num_positions - (span.end - span.start))
            self._digests[span.start // BLOCK_SIZE] += b"%d:%b" % (span.start, span.digest)

    @property
    def longest_run(self) -> int:
        """The most tokens that see each other, and so must be computed together."""
        return 1 + max(int(span.embedded.ahead.max()) for span in self._spans)

    def digest_in(self, block: int) -> bytes:
        """Names the spans that start in the block of this number."""
        return self._digests.get(block, b"")

    def shift_at(self, position: int) -> int:
        return self._shifts[bisect_right(self._ends, position)]

    def end_of_run(self, position: int) -> int:
        """The earliest end of a chunk that has the token at this position."""
        number = bisect_right(self._ends, position)
        if number == len(self._spans) or position < self._spans[number].start:
            return position + 1
        span = self._spans[number]
        return position + 1 + int(span.embedded.ahead[position - span.start])

    def whole_runs(self, start: int, end: int) -> int:
        """The last end up to `end` that cuts no run, or else that of the run at `start`."""
        while end > start and self.end_of_run(end - 1) > end:
            end -= 1
        return max(end, self.end_of_run(start))

    def cut(self, start: int, end: int) -> Embedded | None:
        """For a chunk of these tokens. None if it has no part of any span."""
        first = bisect_right(self._ends, start)
        if first == len(self._spans) or end <= self._spans[first].start:
            return None
        num_axes = len(self._spans[0].embedded.positions)
        counted = np.arange(start, end)
        shifts = np.array(self._shifts)[np.searchsorted(self._ends, counted, side="right")]
        positions = np.tile(counted + shifts, (num_axes, 1))
        ahead = np.zeros(end - start, np.int64)
        places = []
        vectors = []
        for span, shift in zip(self._spans[first:], self._shifts[first:], strict=False):
            if span.start >= end:
                break
            shared = range(max(start, span.start), min(end, span.end))
            in_chunk = slice(shared.start - start, shared.stop - start)
            in_span = slice(shared.start - span.start, shared.stop - span.start)
            positions[:, in_chunk] = span.embedded.positions[:, in_span] + span.start + shift
            ahead[in_chunk] = span.embedded.ahead[in_span]
            given = slice(*np.searchsorted(span.embedded.places, [in_span.start, in_span.stop]))
            places.append(span.embedded.places[given] + span.start - start)
            vectors.append(span.embedded.vectors[given])
        return Embedded(np.concatenate(places), np.concatenate(vectors), positions, ahead)


def whole_prompt(vectors: Floats) -> EmbeddedPrompt:
    """From [tokens, hidden]. Each block is a span, so prompts that start alike share blocks."""
    spans = []
    for start in range(0, len(vectors), BLOCK_SIZE):
        block = vectors[start : start + BLOCK_SIZE]
        places = np.arange(len(block))
        embedded = Embedded(places, block[:, None], places[None], np.zeros_like(places))
        spans.append(Span(start, sha256(block.data).digest(), embedded))
    return EmbeddedPrompt(spans)
