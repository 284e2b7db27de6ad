"""Prefix reuse for recurrent layers, whose state cannot be cut back to an earlier token.

A snapshot is a copy of a sequence's state at the end of a block, indexed by that block's hash. A
new sequence can start only where it finds both the cached blocks and a snapshot. Snapshots are
large, so they are taken only where a later request is likely to branch off:

- shortly before a prompt ends, for the next turn of a chat;
- where a prompt left the cached blocks without finding a snapshot, as after a system prompt;
- at the latest block of an output.
"""

from collections import OrderedDict
from collections.abc import Collection

from ..kernels.blocks import BLOCK_SIZE
from .sequence import Sequence

# A chat's prompt ends in a few tokens, such as an opening <think>, that the next turn leaves out.
_PROMPT_TAIL = 8


class Snapshots:
    def __init__(self, count: int) -> None:
        self._free = list(reversed(range(count)))
        self._by_hash: OrderedDict[bytes, int] = OrderedDict()  # least recently used first

    def reusable_blocks(self, hashes: list[bytes]) -> int:
        """How many of a prefix's cached blocks lead up to a snapshot."""
        return max((n + 1 for n, each in enumerate(hashes) if each in self._by_hash), default=0)

    def points(self, sequence: Sequence, cached_blocks: int) -> tuple[int, ...]:
        """Where the prefill of a sequence that starts now should pause, in ascending order."""
        blocks = {cached_blocks, (len(sequence.tokens) - _PROMPT_TAIL) // BLOCK_SIZE}
        return tuple(sorted(count * BLOCK_SIZE for count in blocks))

    def load(self, sequence: Sequence) -> int | None:
        """The snapshot from which a sequence that has just got its blocks goes on, if any."""
        if not sequence.block_hashes or sequence.block_hashes[-1] not in self._by_hash:
            return None
        self._by_hash.move_to_end(sequence.block_hashes[-1])
        return self._by_hash[sequence.block_hashes[-1]]

    def save(self, sequence: Sequence, start: int) -> int | None:
        """The snapshot that is to hold its state before a chunk from `start`, if one is wanted."""
        is_prefill = start in sequence.snapshot_points
        if start % BLOCK_SIZE or not start or not (is_prefill or start == len(sequence.tokens) - 1):
            return None
        digest = sequence.block_hashes[start // BLOCK_SIZE - 1]
        if digest in self._by_hash:
            return None
        if not is_prefill:
            self._drop(sequence.output_snapshot)
            sequence.output_snapshot = digest
        if not self._free:
            self._drop(next(iter(self._by_hash)))
        self._by_hash[digest] = self._free.pop()
        return self._by_hash[digest]

    def discard(self, snapshots: Collection[int]) -> None:
        """Forget those that a failed step should have written."""
        for digest in [digest for digest, each in self._by_hash.items() if each in snapshots]:
            self._drop(digest)

    def _drop(self, digest: bytes) -> None:
        if digest in self._by_hash:
            self._free.append(self._by_hash.pop(digest))
