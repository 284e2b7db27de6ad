"""Continuous batching: first come, first served, under a token budget and a pool of pages."""

from collections import deque
from typing import Generic, TypeVar

from .pages import PagePool, page_hash
from .sequence import PAGE_SIZE, Batch, Chunk, Sequence, pages_for

S = TypeVar("S", bound=Sequence)

MAX_SCORED = 128  # prompt positions with logits in one step, which bounds [rows, vocab] tensors


class Scheduler(Generic[S]):
    """Every sequence must fit the pool alone. The oldest then always advances, so all finish.

    Without `paged`, pages only count memory: none is shared, and a prompt is computed whole.
    """

    def __init__(self, pool: PagePool, budget: int, max_sequences: int, paged: bool) -> None:
        self.pool, self.budget = pool, budget
        self._max_sequences, self.paged = max_sequences, paged
        self.running: list[S] = []  # oldest first
        self.waiting: deque[S] = deque()
        self.preemptions = 0
        self.reused_tokens = 0
        self._copies: list[tuple[int, int]] = []

    def add(self, sequence: S) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: S) -> None:
        if sequence.pages:
            self.running.remove(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        self._release(sequence)

    def fork(self, parent: S, child: S) -> None:
        """Add a sequence that continues `parent`, on the parent's pages until it writes to one."""
        if not parent.pages:
            self.waiting.appendleft(child)
            return
        child.pages, child.hashes = list(parent.pages), list(parent.hashes)
        child.num_computed = parent.num_computed
        self.pool.share(child.pages)
        self.running.insert(self.running.index(parent), child)

    def schedule(self) -> Batch[S]:
        self._copies = []
        chunks = self._fill()
        while not chunks and self.running:  # idle beams hold what their siblings wait for
            self._preempt(self.running[-1])
            chunks = self._fill()
        return Batch(tuple(chunks), tuple(self._copies))

    def undo(self, batch: Batch[S]) -> None:
        """Forget a batch whose forward failed, and with it the pages that it should have filled."""
        for chunk in reversed(batch.chunks):
            self.pool.withdraw(chunk.sequence.pages[chunk.start // PAGE_SIZE :])
            self._preempt(chunk.sequence)

    def _fill(self) -> list[Chunk[S]]:
        chunks: list[Chunk[S]] = []
        budget, scored, preemptions = self.budget, MAX_SCORED, self.preemptions

        def take(sequence: S, most: int) -> None:
            nonlocal budget, scored
            start, known = sequence.num_computed, len(sequence.tokens)
            end = known + len(sequence.drafts)
            if self.paged:
                end = min(end, start + most)
            if sequence.next_logit < known - 1:
                end = min(end, sequence.next_logit + max(1, scored))
                scored -= max(0, end - sequence.next_logit)
            budget -= end - start
            chunks.append(Chunk(sequence, start, end))
            self._offer(sequence, min(end, known))

        active = [sequence for sequence in self.running if not sequence.idle]
        for index, sequence in enumerate(active):
            if budget > 0 and sequence.pages and self._make_room(sequence):
                # One token is kept for each later sequence, so a prefill never stalls a stream.
                take(sequence, max(1, budget - (len(active) - index - 1)))
        while (
            self.waiting
            and budget > 0
            and len(self.running) < self._max_sequences
            and (self.preemptions == preemptions or not self.running)
            and self._admit(self.waiting[0])
        ):
            self.running.append(self.waiting.popleft())
            take(self.running[-1], budget)
        return chunks

    def _make_room(self, sequence: S) -> bool:
        """Get pages for all its tokens, preempting the youngest. False if that is itself."""
        pool, pages = self.pool, sequence.pages
        index = sequence.num_computed // PAGE_SIZE  # the first page that it will write to
        while True:
            shared = index < len(pages) and pool.users(pages[index]) > 1
            missing = pages_for(len(sequence.tokens) + len(sequence.drafts)) - len(pages)
            if max(0, missing) + shared <= pool.available:
                break
            if sequence.drafts:
                sequence.drafts = []
                continue
            self._preempt(self.running[-1])
            if not sequence.pages:
                return False
        if shared:
            source, pages[index] = pages[index], pool.allocate()
            pool.release([source])
            self._copies.append((source, pages[index]))
        pages += [pool.allocate() for _ in range(missing)]
        return True

    def _admit(self, sequence: S) -> bool:
        pool = self.pool
        pages: list[int] = []
        hashes: list[bytes] = []
        while self.paged and len(pages) < sequence.next_logit // PAGE_SIZE:
            digest = _next_hash(sequence, hashes)
            if (page := pool.find(digest)) is None:
                break
            pages.append(page)
            hashes.append(digest)
        missing = pages_for(len(sequence.tokens)) - len(pages)
        if missing + sum(pool.users(page) == 0 for page in pages) > pool.available:
            return False
        pool.share(pages)
        sequence.hashes, sequence.num_computed = hashes, len(pages) * PAGE_SIZE
        sequence.pages = pages + [pool.allocate() for _ in range(missing)]
        self.reused_tokens += sequence.num_computed
        return True

    def _offer(self, sequence: S, end: int) -> None:
        """Offer pages before they are computed: a layer writes all its keys before it reads any."""
        hashes = sequence.hashes
        while self.paged and len(hashes) < end // PAGE_SIZE:
            hashes.append(_next_hash(sequence, hashes))
            self.pool.offer(sequence.pages[len(hashes) - 1], hashes[-1])

    def _preempt(self, sequence: S) -> None:
        self.remove(sequence)
        if not sequence.idle:
            self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _release(self, sequence: S) -> None:
        self.pool.release(sequence.pages)
        sequence.pages, sequence.hashes, sequence.drafts = [], [], []
        sequence.num_computed, sequence.state = 0, None


def _next_hash(sequence: Sequence, hashes: list[bytes]) -> bytes:
    start = len(hashes) * PAGE_SIZE
    previous = hashes[-1] if hashes else page_hash(b"salt:" + sequence.salt, [])
    return page_hash(previous, sequence.tokens[start : start + PAGE_SIZE])
