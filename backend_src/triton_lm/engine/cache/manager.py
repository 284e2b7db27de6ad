"""A model's allocators as one. A sequence runs only if all of them have room for it."""

from collections.abc import Iterable

from ...executor.cache_spec import CacheConfig
from ...kernels.blocks import BLOCK_SIZE, blocks_for
from ..batch import Batch
from ..sequence import Sequence
from .allocator import Allocator
from .blocks import BlockAllocator
from .pool import BlockPool
from .prefixes import next_hash, prefix_hashes
from .slots import SlotAllocator
from .snapshots import SnapshotAllocator
from .windows import WindowAllocator


class CacheManager:
    def __init__(self, config: CacheConfig, max_sequences: int, prefix_cache: bool) -> None:
        has_states = config.num_states > 0
        self.splits_prompts = config.splittable
        # Through a preemption. With a state or a window, one eviction can lose a whole prefill.
        self.keeps_prefills = prefix_cache and not (has_states or config.windows)
        self.slots = SlotAllocator(min(max_sequences, config.num_states or max_sequences))
        self.blocks = BlockPool(config.num_blocks, keeps_unused=prefix_cache)
        # Without snapshots, no sequence with a state could go on from another's blocks.
        self._is_shareable = config.shareable and (config.num_snapshots > 0 or not has_states)
        self._allocators: list[Allocator] = []
        if config.keeps_whole_context:
            self._allocators.append(BlockAllocator(self.blocks))
        if config.windows:
            self._allocators.append(WindowAllocator(self.blocks, config.windows))
        self._allocators.append(self.slots)
        if config.num_snapshots:
            self._allocators.append(SnapshotAllocator(config.num_snapshots))

    def admit(self, sequence: Sequence, batch: Batch) -> bool:
        """Start a waiting sequence after the longest prefix that is cached, if it fits."""
        if not self.slots.has_room(sequence):  # known without hashing its prompt
            return False
        prefix = self._reusable_prefix(sequence)
        needed = sum(allocator.blocks_to_admit(sequence, prefix) for allocator in self._allocators)
        if needed > self.blocks.available:
            return False
        sequence.block_hashes = prefix
        sequence.num_computed = len(prefix) * BLOCK_SIZE
        sequence.num_settled = sequence.num_computed
        for allocator in self._allocators:
            allocator.admit(sequence, prefix, batch)
        return self.grow(sequence)

    def grow(self, sequence: Sequence) -> bool:
        """Give a running sequence room for its next tokens. False if there are too few blocks."""
        needed = sum(allocator.blocks_to_grow(sequence) for allocator in self._allocators)
        if needed > self.blocks.available:
            return False
        sequence.capacity = blocks_for(sequence.cached_length) * BLOCK_SIZE
        for allocator in self._allocators:
            allocator.grow(sequence)
        return True

    def fork(self, parent: Sequence, child: Sequence, batch: Batch) -> bool:
        """Start a child from all that its running parent has computed, if it fits."""
        needed = sum(allocator.blocks_to_fork(parent) for allocator in self._allocators)
        if needed > self.blocks.available or not self.slots.can_fork(parent):
            return False
        child.block_hashes = list(parent.block_hashes)
        child.num_computed = parent.num_computed
        child.num_settled = parent.num_settled
        for allocator in self._allocators:
            allocator.fork(parent, child, batch)
        return True

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        for allocator in self._allocators:
            end = allocator.chunk_end(sequence, end)
        return end

    def on_chunk(self, sequence: Sequence, end: int, batch: Batch) -> None:
        for allocator in self._allocators:
            allocator.on_chunk(sequence, end, batch)
        hashes = sequence.block_hashes
        num_full = min(end, sequence.num_known) // BLOCK_SIZE if self._is_shareable else 0
        for number in range(len(hashes), num_full):
            hashes.append(next_hash(sequence, hashes))
            for allocator in self._allocators:
                allocator.on_full_block(sequence, number, batch)

    def on_batch(self, batch: Batch) -> None:
        for allocator in self._allocators:
            allocator.on_batch(batch)

    def free(self, sequence: Sequence, batch: Batch) -> None:
        batch.block_copies.pop(sequence, None)
        for allocator in self._allocators:
            allocator.free(sequence, batch)
        sequence.reset()

    def forget(self, sequence: Sequence) -> None:
        """Let no new sequence reuse what was computed for these tokens."""
        for digest in prefix_hashes(sequence, sequence.num_known):
            for allocator in self._allocators:
                self.blocks.unindex(allocator.cached_blocks(digest))

    def undo(self, failed: Batch, batch: Batch) -> None:
        self.blocks.unindex(failed.indexed_blocks)
        for allocator in self._allocators:
            allocator.undo(failed, batch)

    def _reusable_prefix(self, sequence: Sequence) -> list[bytes]:
        """It leaves out the tokens whose logits or hidden states the sequence needs."""
        candidate: Iterable[bytes] = prefix_hashes(sequence, sequence.num_reusable)
        for allocator in self._allocators:
            candidate = allocator.match(sequence, candidate)
        prefix = list(candidate)
        while prefix and not all(allocator.can_resume(prefix) for allocator in self._allocators):
            prefix.pop()
        return prefix
