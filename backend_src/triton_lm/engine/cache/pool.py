"""The KV cache's blocks, with an index of those that hold a part of a prefix.

Only full blocks are shared, so nobody writes to a shared one. A block that nobody uses stays in the
index until its memory is needed, and the least recently used one goes first.
"""

from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    def __init__(self, size: int, keeps_unused: bool) -> None:
        self.size = size
        self.users: list[int] = []  # by block; blocks beyond its end have never been handed out
        self.block_of: dict[bytes, int] = {}  # the index
        self._keeps_unused = keeps_unused
        self._free: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # indexed and unused, oldest first
        self._key_of: dict[int, bytes] = {}

    @property
    def in_use(self) -> int:
        return len(self.users) - len(self._free) - len(self._evictable)

    @property
    def available(self) -> int:
        return self.size - self.in_use

    def count_unused(self, keys: Iterable[bytes]) -> int:
        """How many of these indexed blocks count as available until they are shared."""
        return sum(self.block_of[key] in self._evictable for key in keys)

    def take(self) -> int:
        # Freed blocks go before new ones, so that the OS backs only what was needed.
        if not self._free and len(self.users) < self.size:
            self._free.append(len(self.users))
            self.users.append(0)
        elif not self._free:
            self.unindex([next(iter(self._evictable))])
        block = self._free.pop()
        self.users[block] = 1
        return block

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self.users[block] += 1
            self._evictable.pop(block, None)

    def release(self, blocks: Iterable[int]) -> None:
        """They will be evicted in this order."""
        for block in blocks:
            self.users[block] -= 1
            if not self.users[block]:
                self._evictable[block] = None
                if not (self._keeps_unused and block in self._key_of):
                    self.unindex([block])

    def index(self, key: bytes, block: int) -> bool:
        """False if the key or the block is there already."""
        if key in self.block_of or block in self._key_of:
            return False
        self.block_of[key] = block
        self._key_of[block] = key
        return True

    def unindex(self, blocks: Iterable[int]) -> None:
        """Let no new sequence reuse these blocks."""
        for block in blocks:
            if key := self._key_of.pop(block, None):
                del self.block_of[key]
            if block in self._evictable:
                del self._evictable[block]
                self._free.append(block)
