"""Prefix reuse for recurrent layers, whose state cannot be cut back to an earlier token.

A snapshot is a copy of a sequence's state at the end of a block, indexed by that block's hash. A
new sequence can start only where it finds both the cached blocks and a snapshot. Snapshots are
large, so they are taken only where a later request is likely to branch off:

- shortly before a prompt ends, for the next turn of a chat;
- where a prompt left the cached blocks without finding a snapshot, as after a system prompt;
- at the latest block of an output.

Accepted drafts may carry a sequence past the end of a block. Its state then still stands before
them and holds what they change, so a copy of it can go on from that block's end too.
"""

from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ...executor.step import Chunk
from ...kernels.blocks import BLOCK_SIZE
from ..batch import Batch
from ..sequence import Sequence
from .allocator import Allocator

# A chat's prompt ends in a few tokens, such as an opening <think>, that the next turn leaves out.
_PROMPT_TAIL = 8


class _Snapshot(NamedTuple):
    number: int
    num_accepted: int  # of the drafts that it holds, to reach the end of its block


class SnapshotAllocator(Allocator):
    def __init__(self, size: int) -> None:
        self._free = list(reversed(range(size)))
        self._by_hash: OrderedDict[bytes, _Snapshot] = OrderedDict()  # least recently used first
        # For each sequence: where its prefill pauses, and the latest snapshot inside its output.
        self._pauses: WeakKeyDictionary[Sequence, set[int]] = WeakKeyDictionary()
        self._latest: WeakKeyDictionary[Sequence, bytes] = WeakKeyDictionary()

    def match(self, sequence: Sequence, prefix: Iterable[bytes]) -> list[bytes]:
        """`prefix` is what the cached blocks hold, which tells where the prompt branches."""
        hashes = list(prefix)
        near_the_end = (len(sequence.tokens) - _PROMPT_TAIL) // BLOCK_SIZE
        self._pauses[sequence] = {len(hashes) * BLOCK_SIZE, near_the_end * BLOCK_SIZE}
        return hashes

    def can_resume(self, prefix: list[bytes]) -> bool:
        return prefix[-1] in self._by_hash

    def admit(self, sequence: Sequence, prefix: list[bytes], batch: Batch) -> None:
        assert sequence.slot is not None
        if prefix:
            self._by_hash.move_to_end(prefix[-1])
            snapshot = self._by_hash[prefix[-1]]
            batch.snapshot_loads[sequence] = snapshot.number, sequence.slot
            sequence.num_settled -= snapshot.num_accepted

    def fork(self, parent: Sequence, child: Sequence, batch: Batch) -> None:
        self._latest[child] = self._latest.get(parent, b"")

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        pauses = self._pauses.get(sequence, ())
        return min([end, *(pause for pause in pauses if pause > sequence.num_computed)])

    def on_batch(self, batch: Batch) -> None:
        """Only now are snapshots saved, so that no load of this step finds them."""
        for sequence, chunk in batch.chunks.items():
            if chunk.start and chunk.start % BLOCK_SIZE <= chunk.num_accepted:
                self._save(sequence, chunk, batch)

    def free(self, sequence: Sequence, batch: Batch) -> None:
        batch.snapshot_loads.pop(sequence, None)

    def undo(self, failed: Batch, batch: Batch) -> None:
        for digest, snapshot in list(self._by_hash.items()):
            if snapshot.number in failed.snapshot_saves:
                self._drop(digest)

    def _save(self, sequence: Sequence, chunk: Chunk, batch: Batch) -> None:
        """Keep its state from the end of the block before the chunk's, if that is wanted."""
        position = chunk.start // BLOCK_SIZE * BLOCK_SIZE
        is_pause = position in self._pauses.get(sequence, ())
        is_decode = chunk.start == len(sequence.tokens) - 1
        digest = sequence.block_hashes[position // BLOCK_SIZE - 1]
        if digest in self._by_hash or not (is_pause or is_decode):
            return
        if not is_pause:
            self._drop(self._latest.get(sequence, b""))
            self._latest[sequence] = digest
        if not self._free:
            self._drop(next(iter(self._by_hash)))
        snapshot = _Snapshot(self._free.pop(), position - sequence.num_settled)
        self._by_hash[digest] = snapshot
        batch.snapshot_saves[snapshot.number] = chunk.slot

    def _drop(self, digest: bytes) -> None:
        if digest in self._by_hash:
            self._free.append(self._by_hash.pop(digest).number)
