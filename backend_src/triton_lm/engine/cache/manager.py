"""A model's allocators as one. A sequence runs only if all of them have room for it."""

from collections.abc import Iterable

from ...executor.cache_spec import CacheConfig
from ...kernels.blocks import BLOCK_SIZE
from ..batch import Batch
from ..sequence import Sequence
from .allocator import Allocator
from .blocks import BlockAllocator, reusable_prefix
from .slots import SlotAllocator
from .snapshots import SnapshotAllocator


class CacheManager:
    def __init__(self, config: CacheConfig, max_sequences: int, prefix_cache: bool) -> None:
        has_states = config.num_states > 0
        self.splits_prompts = config.splittable
        self.keeps_prefills = prefix_cache and not has_states  # through a preemption
        self.slots = SlotAllocator(min(max_sequences, config.num_states or max_sequences))
        # Without snapshots, no sequence with a state could go on from another's blocks.
        is_shareable = config.shareable and (config.num_snapshots > 0 or not has_states)
        self.blocks = BlockAllocator(config.num_blocks, is_shareable, keeps_unused=prefix_cache)
        self._allocators: list[Allocator] = [self.blocks, self.slots]
        if config.num_snapshots:
            self._allocators.append(SnapshotAllocator(config.num_snapshots))

    def admit(self, sequence: Sequence, batch: Batch) -> bool:
        """Start a waiting sequence after the longest prefix that is cached, if it fits."""
        if not self.slots.has_room(sequence):  # known without hashing its prompt
            return False
        candidate: Iterable[bytes] = reusable_prefix(sequence)
        for allocator in self._allocators:
            candidate = allocator.match(sequence, candidate)
        prefix = list(candidate)
        if not all(allocator.can_admit(sequence, prefix) for allocator in self._allocators):
            return False
        for allocator in self._allocators:
            allocator.admit(sequence, prefix, batch)
        sequence.num_computed = len(prefix) * BLOCK_SIZE
        return True

    def fork(self, parent: Sequence, child: Sequence, batch: Batch) -> bool:
        """Start a child from all that its running parent has computed, if it fits."""
        if not all(allocator.can_fork(parent) for allocator in self._allocators):
            return False
        for allocator in self._allocators:
            allocator.fork(parent, child, batch)
        child.num_computed = parent.num_computed
        return True

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        for allocator in self._allocators:
            end = allocator.chunk_end(sequence, end)
        return end

    def on_chunk(self, sequence: Sequence, end: int, batch: Batch) -> None:
        for allocator in self._allocators:
            allocator.on_chunk(sequence, end, batch)

    def on_batch(self, batch: Batch) -> None:
        for allocator in self._allocators:
            allocator.on_batch(batch)

    def free(self, sequence: Sequence, batch: Batch) -> None:
        for allocator in self._allocators:
            allocator.free(sequence, batch)
        sequence.reset()

    def undo(self, failed: Batch, batch: Batch) -> None:
        for allocator in self._allocators:
            allocator.undo(failed, batch)
