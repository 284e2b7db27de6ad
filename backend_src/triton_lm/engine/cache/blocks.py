"""Blocks for the layers that keep the whole context. A sequence has them for all its tokens."""

from array import array
from collections.abc import Iterable
from itertools import takewhile

from ...kernels.blocks import BLOCK_SIZE, blocks_for
from ..batch import Batch
from ..sequence import Sequence
from .allocator import Allocator
from .pool import BlockPool


class BlockAllocator(Allocator):
    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool

    def match(self, sequence: Sequence, prefix: Iterable[bytes]) -> list[bytes]:
        return list(takewhile(self._pool.block_of.__contains__, prefix))

    def blocks_to_admit(self, sequence: Sequence, prefix: list[bytes]) -> int:
        num_new = blocks_for(sequence.cached_length) - len(prefix)
        return num_new + self._pool.count_unused(prefix)

    def admit(self, sequence: Sequence, prefix: list[bytes], batch: Batch) -> None:
        sequence.block_table = array("q", [self._pool.block_of[digest] for digest in prefix])
        self._pool.share(sequence.block_table)

    def blocks_to_grow(self, sequence: Sequence) -> int:
        return max(0, blocks_for(sequence.cached_length) - len(sequence.block_table))

    def grow(self, sequence: Sequence) -> None:
        missing = self.blocks_to_grow(sequence)
        sequence.block_table.extend(self._pool.take() for _ in range(missing))

    def blocks_to_fork(self, parent: Sequence) -> int:
        return 1 if parent.num_computed % BLOCK_SIZE else 0

    def fork(self, parent: Sequence, child: Sequence, batch: Batch) -> None:
        num_full = parent.num_computed // BLOCK_SIZE
        child.block_table = parent.block_table[:num_full]
        self._pool.share(child.block_table)
        if self.blocks_to_fork(parent):
            copy = self._pool.take()
            child.block_table.append(copy)
            batch.block_copies[child].append((parent.block_table[num_full], copy))

    def cached_blocks(self, digest: bytes) -> list[int]:
        return [self._pool.block_of[digest]] if digest in self._pool.block_of else []

    def on_full_block(self, sequence: Sequence, number: int, batch: Batch) -> None:
        block = sequence.block_table[number]
        if self._pool.index(sequence.block_hashes[number], block):
            batch.indexed_blocks.append(block)

    def free(self, sequence: Sequence, batch: Batch) -> None:
        # A prefix's tail is evicted before its head.
        self._pool.release(reversed(sequence.block_table))
