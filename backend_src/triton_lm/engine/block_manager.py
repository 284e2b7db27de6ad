"""Hands out the KV cache's blocks, and finds those that already hold a prefix.

When a block fills, it is indexed by a hash of all tokens up to its end, so that a later sequence
with the same prefix can reuse it. A block that nobody uses stays in the index until its memory is
needed, and the least recently used one goes first.
"""

from array import array
from collections import OrderedDict
from collections.abc import Iterable
from hashlib import blake2b

from ..executor.cache_spec import CacheConfig
from ..kernels.blocks import BLOCK_SIZE, blocks_for
from .sequence import Sequence
from .snapshots import Snapshots


class BlockManager:
    def __init__(self, cache: CacheConfig, prefix_cache: bool) -> None:
        self.size = cache.num_blocks
        self.snapshots = Snapshots(cache.num_snapshots) if cache.num_snapshots else None
        # Without snapshots, no sequence with a state could go on from another's blocks.
        self._shareable = cache.shareable and bool(self.snapshots or not cache.num_states)
        self._keeps_unused = prefix_cache
        self.users: list[int] = []  # by block; blocks beyond its end have never been handed out
        self.reused_tokens = 0
        self._free: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # indexed and unused, oldest first
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def in_use(self) -> int:
        return len(self.users) - len(self._free) - len(self._evictable)

    @property
    def available(self) -> int:
        return self.size - self.in_use

    def allocate(self, sequence: Sequence) -> bool:
        """Give a waiting sequence its blocks, reusing those that hold its prefix, if they fit."""
        found: list[int] = []
        hashes: list[bytes] = []
        while len(found) < sequence.next_logit // BLOCK_SIZE:
            digest = _next_hash(sequence, hashes)
            if (block := self._block_of.get(digest)) is None:
                break
            found.append(block)
            hashes.append(digest)
        if self.snapshots:
            sequence.snapshot_points = self.snapshots.points(sequence, len(found))
            reusable = self.snapshots.reusable_blocks(hashes)
            del found[reusable:], hashes[reusable:]
        missing = blocks_for(sequence.cached_length) - len(found)
        if missing + sum(block in self._evictable for block in found) > self.available:
            return False
        self._share(found)
        sequence.block_table = array("q", found + [self._take() for _ in range(missing)])
        sequence.block_hashes, sequence.num_computed = hashes, len(found) * BLOCK_SIZE
        self.reused_tokens += sequence.num_computed
        return True

    def blocks_needed(self, sequence: Sequence) -> int:
        """How many more a running sequence needs before it can compute its tokens and drafts."""
        return _missing_blocks(sequence) + self._writes_to_shared_block(sequence)

    def extend(self, sequence: Sequence) -> tuple[int, int] | None:
        """Hand out `blocks_needed`. Returns any (source, target) pair of blocks to copy first."""
        table, copy = sequence.block_table, None
        if self._writes_to_shared_block(sequence):
            index = sequence.num_computed // BLOCK_SIZE
            source, table[index] = table[index], self._take()
            self.release([source])
            copy = source, table[index]
        table.extend([self._take() for _ in range(_missing_blocks(sequence))])
        return copy

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """The child shares its parent's blocks until it writes to one."""
        child.block_table = parent.block_table[: blocks_for(parent.num_computed)]
        child.block_hashes, child.num_computed = list(parent.block_hashes), parent.num_computed
        self._share(child.block_table)

    def release(self, blocks: "list[int] | array[int]") -> None:
        for block in reversed(blocks):  # a prefix's tail is evicted before its head
            self.users[block] -= 1
            if not self.users[block]:
                self._evictable[block] = None
                if not (self._keeps_unused and block in self._hash_of):
                    self.unindex([block])

    def index(self, sequence: Sequence, end: int) -> list[int]:
        """Index the blocks that are full once the tokens up to `end` are computed. Returns them.

        Another sequence may use them in the same step, as a layer writes all keys before it reads.
        """
        hashes, indexed = sequence.block_hashes, []
        while self._shareable and len(hashes) < min(end, sequence.num_known) // BLOCK_SIZE:
            block, digest = sequence.block_table[len(hashes)], _next_hash(sequence, hashes)
            hashes.append(digest)
            if digest not in self._block_of and block not in self._hash_of:
                self._block_of[digest], self._hash_of[block] = block, digest
                indexed.append(block)
        return indexed

    def unindex(self, blocks: Iterable[int]) -> None:
        """Let no new sequence reuse these blocks."""
        for block in blocks:
            if digest := self._hash_of.pop(block, None):
                del self._block_of[digest]
            if block in self._evictable:
                del self._evictable[block]
                self._free.append(block)

    def _writes_to_shared_block(self, sequence: Sequence) -> bool:
        index, offset = divmod(sequence.num_computed, BLOCK_SIZE)
        return offset > 0 and self.users[sequence.block_table[index]] > 1

    def _share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self.users[block] += 1
            self._evictable.pop(block, None)

    def _take(self) -> int:
        # Freed blocks go before new ones, so that the OS backs only what was needed.
        if not self._free and len(self.users) < self.size:
            self._free.append(len(self.users))
            self.users.append(0)
        elif not self._free:
            self.unindex([next(iter(self._evictable))])
        self.users[block := self._free.pop()] = 1
        return block


def _missing_blocks(sequence: Sequence) -> int:
    """How many blocks its table lacks for its tokens and drafts."""
    return max(0, blocks_for(sequence.cached_length) - len(sequence.block_table))


def _next_hash(sequence: Sequence, hashes: list[bytes]) -> bytes:
    """Chained, so it names the whole prefix; cryptographic, so no client can forge another's."""
    start = len(hashes) * BLOCK_SIZE
    previous = hashes[-1] if hashes else blake2b(b"salt:" + sequence.salt, digest_size=16).digest()
    tokens = array("i", sequence.tokens[start : start + BLOCK_SIZE])
    return blake2b(previous + tokens.tobytes(), digest_size=16).digest()
