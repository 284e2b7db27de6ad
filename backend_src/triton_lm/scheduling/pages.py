"""Hands out the cache's pages, and finds those that already hold a prefix."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable
from hashlib import blake2b


def page_hash(previous: bytes, tokens: list[int]) -> bytes:
    """Chained, so it names the whole prefix; cryptographic, so no client can forge another's."""
    return blake2b(previous + array("i", tokens).tobytes(), digest_size=16).digest()


class PagePool:
    """A page is untouched, free, in use, or idle: unused but kept for the prefix it holds."""

    def __init__(self, size: int, keep_idle: bool) -> None:
        self.size = size
        self._keep_idle = keep_idle
        self._users: list[int] = []  # by page; the pages beyond its end are untouched
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def in_use(self) -> int:
        return len(self._users) - len(self._free) - len(self._idle)

    @property
    def available(self) -> int:
        return self.size - self.in_use

    def users(self, page: int) -> int:
        return self._users[page]

    def allocate(self) -> int:
        # Free pages go before untouched ones, so that the OS backs only what was needed.
        if self._free:
            page = self._free.pop()
        elif len(self._users) < self.size:
            page = len(self._users)
            self._users.append(0)
        else:
            page, _ = self._idle.popitem(last=False)
            self.withdraw([page])
        self._users[page] = 1
        return page

    def share(self, pages: list[int]) -> None:
        for page in pages:
            self._users[page] += 1
            self._idle.pop(page, None)

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # a prefix's tail is evicted before its head
            self._users[page] -= 1
            if self._users[page]:
                continue
            if self._keep_idle and page in self._hash_of:
                self._idle[page] = None
            else:
                self.withdraw([page])
                self._free.append(page)

    def offer(self, page: int, digest: bytes) -> None:
        if digest not in self._page_of and page not in self._hash_of:
            self._page_of[digest], self._hash_of[page] = page, digest

    def withdraw(self, pages: Iterable[int]) -> None:
        """Stop offering these pages, which must not be idle."""
        for page in pages:
            if digest := self._hash_of.pop(page, None):
                del self._page_of[digest]

    def find(self, digest: bytes) -> int | None:
        return self._page_of.get(digest)
