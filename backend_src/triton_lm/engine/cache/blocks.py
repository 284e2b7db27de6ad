"""Hands out the KV cache's blocks, and finds those that already hold a prefix.

When a block fills, it is indexed by a hash of all tokens up to its end, so that a later sequence
with the same prefix can reuse it. Only full blocks are shared, so nobody writes to a shared one.
A block that nobody uses stays in the index until its memory is needed, and the least recently
used one goes first.
"""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from hashlib import blake2b
from itertools import takewhile

from ...kernels.blocks import BLOCK_SIZE, blocks_for
from ..batch import Batch
from ..sequence import Sequence
from .allocator import Allocator


class BlockAllocator(Allocator):
    def __init__(self, size: int, is_shareable: bool, keeps_unused: bool) -> None:
        self.size = size
        self.users: list[int] = []  # by block; blocks beyond its end have never been handed out
        self._is_shareable = is_shareable
        self._keeps_unused = keeps_unused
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

    def match(self, sequence: Sequence, prefix: Iterable[bytes]) -> list[bytes]:
        return list(takewhile(self._block_of.__contains__, prefix))

    def can_admit(self, sequence: Sequence, prefix: list[bytes]) -> bool:
        num_new = blocks_for(sequence.cached_length) - len(prefix)
        num_revived = sum(self._block_of[digest] in self._evictable for digest in prefix)
        return num_new + num_revived <= self.available

    def admit(self, sequence: Sequence, prefix: list[bytes], batch: Batch) -> None:
        sequence.block_table = array("q", [self._block_of[digest] for digest in prefix])
        sequence.block_hashes = list(prefix)
        self._share(sequence.block_table)
        self.grow(sequence)

    def grow(self, sequence: Sequence) -> bool:
        """Give a running sequence blocks for all its tokens. False if there are too few."""
        missing = blocks_for(sequence.cached_length) - len(sequence.block_table)
        if missing > self.available:
            return False
        sequence.block_table.extend(self._take() for _ in range(missing))
        return True

    def can_fork(self, parent: Sequence) -> bool:
        return self.available > 0 or parent.num_computed % BLOCK_SIZE == 0

    def fork(self, parent: Sequence, child: Sequence, batch: Batch) -> None:
        num_full, num_in_last = divmod(parent.num_computed, BLOCK_SIZE)
        child.block_table = parent.block_table[:num_full]
        child.block_hashes = list(parent.block_hashes)
        self._share(child.block_table)
        if num_in_last:
            child.block_table.append(self._take())
            batch.block_copies[child] = parent.block_table[num_full], child.block_table[num_full]

    def on_chunk(self, sequence: Sequence, end: int, batch: Batch) -> None:
        """Index the blocks that fill.

        Another sequence may use them in the same step, as a layer writes all keys before it reads.
        """
        hashes = sequence.block_hashes
        num_full = min(end, sequence.num_known) // BLOCK_SIZE
        while self._is_shareable and len(hashes) < num_full:
            block = sequence.block_table[len(hashes)]
            digest = _next_hash(sequence, hashes)
            hashes.append(digest)
            if digest not in self._block_of and block not in self._hash_of:
                self._block_of[digest] = block
                self._hash_of[block] = digest
                batch.indexed_blocks.append(block)

    def free(self, sequence: Sequence, batch: Batch) -> None:
        batch.block_copies.pop(sequence, None)
        for block in reversed(sequence.block_table):  # a prefix's tail is evicted before its head
            self.users[block] -= 1
            if not self.users[block]:
                self._evictable[block] = None
                if not (self._keeps_unused and block in self._hash_of):
                    self.unindex([block])

    def undo(self, failed: Batch, batch: Batch) -> None:
        self.unindex(failed.indexed_blocks)

    def unindex(self, blocks: Iterable[int]) -> None:
        """Let no new sequence reuse these blocks."""
        for block in blocks:
            if digest := self._hash_of.pop(block, None):
                del self._block_of[digest]
            if block in self._evictable:
                del self._evictable[block]
                self._free.append(block)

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
        block = self._free.pop()
        self.users[block] = 1
        return block


def reusable_prefix(sequence: Sequence) -> Iterator[bytes]:
    """The hashes of the full blocks whose logits it does not need."""
    hashes: list[bytes] = []
    for _ in range(sequence.next_logit // BLOCK_SIZE):
        hashes.append(_next_hash(sequence, hashes))
        yield hashes[-1]


def _next_hash(sequence: Sequence, hashes: list[bytes]) -> bytes:
    """Chained, so it names the whole prefix; cryptographic, so no client can forge another's."""
    start = len(hashes) * BLOCK_SIZE
    previous = hashes[-1] if hashes else blake2b(b"salt:" + sequence.salt, digest_size=16).digest()
    tokens = array("i", sequence.tokens[start : start + BLOCK_SIZE])
    return blake2b(previous + tokens.tobytes(), digest_size=16).digest()
