"""Blocks for sliding-window layers, which give back those that lie behind the window.

These layers are divided into G groups, and each group takes a block for 16 tokens. So a sequence's
`window_table` has G entries for each of its block numbers, from `window_start` on. A block that is
given back stays in the pool's index, and a prefix can be reused wherever a whole window is there.
"""

from array import array

from ...executor.cache_spec import Windows
from ...kernels.blocks import BLOCK_SIZE, blocks_for
from ..batch import Batch
from ..sequence import Sequence
from .allocator import Allocator
from .pool import BlockPool


class WindowAllocator(Allocator):
    def __init__(self, pool: BlockPool, windows: Windows) -> None:
        self._pool = pool
        self._window = windows.size
        self._groups = windows.num_groups
        self._span = windows.span

    def can_resume(self, prefix: list[bytes]) -> bool:
        visible = self._visible(prefix)
        return all(key in self._pool.block_of for digest in visible for key in self._keys(digest))

    def blocks_to_admit(self, sequence: Sequence, prefix: list[bytes]) -> int:
        end = self._reserved_end(sequence, len(prefix) * BLOCK_SIZE)
        keys = [key for digest in self._visible(prefix) for key in self._keys(digest)]
        return (end - len(prefix)) * self._groups + self._pool.count_unused(keys)

    def admit(self, sequence: Sequence, prefix: list[bytes], batch: Batch) -> None:
        visible = self._visible(prefix)
        blocks = [block for digest in visible for block in self.cached_blocks(digest)]
        sequence.window_table = array("q", blocks)
        sequence.window_start = len(prefix) - len(visible)
        self._pool.share(blocks)

    def blocks_to_grow(self, sequence: Sequence) -> int:
        # Accepted drafts have moved its window, so this may be what makes room.
        self._slide(sequence, sequence.num_computed)
        end = self._reserved_end(sequence, sequence.num_computed)
        return max(0, end - self._table_end(sequence)) * self._groups

    def grow(self, sequence: Sequence) -> None:
        self._extend(sequence, self._reserved_end(sequence, sequence.num_computed))
        sequence.capacity = min(sequence.capacity, self._table_end(sequence) * BLOCK_SIZE)

    def blocks_to_fork(self, parent: Sequence) -> int:
        return self._groups if parent.num_computed % BLOCK_SIZE else 0

    def fork(self, parent: Sequence, child: Sequence, batch: Batch) -> None:
        last = parent.num_computed // BLOCK_SIZE
        child.window_start = parent.window_start
        child.window_table = parent.window_table[: (last - parent.window_start) * self._groups]
        self._pool.share(child.window_table)
        if self.blocks_to_fork(parent):
            self._extend(child, last + 1)
            copies = zip(self._blocks(parent, last), self._blocks(child, last), strict=True)
            batch.block_copies[child].extend(copies)

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        """A chunk may go beyond what was reserved for it, as far as blocks are available."""
        farthest = self._table_end(sequence) + self._pool.available // self._groups
        return min(end, farthest * BLOCK_SIZE)

    def on_chunk(self, sequence: Sequence, end: int, batch: Batch) -> None:
        self._extend(sequence, blocks_for(end))

    def cached_blocks(self, digest: bytes) -> list[int]:
        index = self._pool.block_of
        return [index[key] for key in self._keys(digest) if key in index]

    def on_full_block(self, sequence: Sequence, number: int, batch: Batch) -> None:
        if (
            number < sequence.window_start
        ):  # a window of a few tokens can pass it before it is known
            return
        keys = self._keys(sequence.block_hashes[number])
        for key, block in zip(keys, self._blocks(sequence, number), strict=True):
            if self._pool.index(key, block):
                batch.indexed_blocks.append(block)

    def on_batch(self, batch: Batch) -> None:
        """Only now, since no other chunk of this batch may write to what these still read."""
        for sequence, chunk in batch.chunks.items():
            self._slide(sequence, chunk.end)

    def free(self, sequence: Sequence, batch: Batch) -> None:
        self._pool.release(reversed(sequence.window_table))

    def _first_block(self, position: int) -> int:
        """The number of the earliest block that the token at `position` sees."""
        return max(0, position + 1 - self._window) // BLOCK_SIZE

    def _visible(self, prefix: list[bytes]) -> list[bytes]:
        return prefix[self._first_block(len(prefix) * BLOCK_SIZE) :]

    def _keys(self, digest: bytes) -> list[bytes]:
        return [digest + bytes([group]) for group in range(self._groups)]

    def _blocks(self, sequence: Sequence, number: int) -> "array[int]":
        start = (number - sequence.window_start) * self._groups
        return sequence.window_table[start : start + self._groups]

    def _table_end(self, sequence: Sequence) -> int:
        return sequence.window_start + len(sequence.window_table) // self._groups

    def _reserved_end(self, sequence: Sequence, position: int) -> int:
        """It holds a whole span from the start, or it would be admitted only to be preempted."""
        end = max(
            self._first_block(position) + self._span, blocks_for(sequence.end_of_run(position))
        )
        return min(blocks_for(sequence.cached_length), end)

    def _extend(self, sequence: Sequence, end: int) -> None:
        missing = (end - self._table_end(sequence)) * self._groups
        sequence.window_table.extend(self._pool.take() for _ in range(missing))

    def _slide(self, sequence: Sequence, position: int) -> None:
        # Drafts may be taken back, and then its last token is computed again.
        first = self._first_block(min(position, len(sequence.tokens) - 1))
        count = (first - sequence.window_start) * self._groups
        if count > 0:
            self._pool.release(sequence.window_table[:count])
            sequence.window_table = sequence.window_table[count:]  # a chunk keeps the old one
            sequence.window_start = first
