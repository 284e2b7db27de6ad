"""Continuous batching under a token budget, a number of slots and a pool of pages."""

from collections import Counter, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from . import fairness
from .pages import PagePool, page_hash
from .sequence import PAGE_SIZE, Batch, Chunk, Sequence, pages_for

S = TypeVar("S", bound=Sequence)

MAX_SCORED = 128  # prompt positions with logits in one step, which bounds [rows, vocab] tensors


@dataclass
class _Step(Generic[S]):
    """A batch that is being filled, and the room that is left in it."""

    budget: int
    scored: int = MAX_SCORED
    chunks: list[Chunk[S]] = field(default_factory=list)


class Scheduler(Generic[S]):
    """Every sequence must fit the pool alone. The oldest then keeps its pages, so all finish.

    Without `paged`, pages only count memory: none is shared, and a prompt is computed whole. One
    that is longer than the budget then gets a step to itself.
    """

    def __init__(self, pool: PagePool, budget: int, max_sequences: int, paged: bool) -> None:
        self.pool, self.budget = pool, budget
        self._max_sequences, self.paged = max_sequences, paged
        self.running: list[S] = []  # oldest first
        self.waiting: deque[S] = deque()
        self.preemptions = 0  # for lack of pages
        self.reused_tokens = 0
        self._free_slots = max_sequences
        self._copies: dict[S, tuple[int, int]] = {}
        self._crowded_out = False  # a whole prompt took the running sequences' last step

    def add(self, sequence: S) -> None:
        sequence.slots = min(sequence.slots, self._max_sequences)
        self.waiting.append(sequence)

    def remove(self, sequence: S) -> None:
        if sequence.pages:
            self.running.remove(sequence)
            self._free_slots += sequence.slots
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        self._release(sequence)

    def branch(self, parents: list[S], children: list[tuple[S, S]]) -> None:
        """Replace `parents` by the children in these (parent, child) pairs.

        A child shares its parent's pages until it writes to one. Those that find no slot wait, and
        take turns with their siblings.
        """
        self._free_slots += sum(parent.slots for parent in parents if parent.pages)
        for parent, child in children:
            if parent.pages and self._free_slots:
                child.pages = parent.pages[: pages_for(parent.num_computed)]
                child.hashes, child.num_computed = list(parent.hashes), parent.num_computed
                self.pool.share(child.pages)
                self.running.insert(self.running.index(parent), child)
                self._free_slots -= 1
            else:
                child.state = None
                self.waiting.appendleft(child)
        for parent in parents:
            parent.slots = 0  # they have been passed on
            self.remove(parent)

    def schedule(self) -> Batch[S]:
        self._copies = {}
        chunks = self._fill()
        while not chunks and self.running:  # idle beams hold what the next in line waits for
            self._evict(self.running[-1], for_pages=self._free_slots > 0)
            chunks = self._fill()
        return Batch(tuple(chunks), tuple(self._copies.values()))

    def undo(self, batch: Batch[S]) -> None:
        """Forget a batch whose forward failed, and with it the pages that it should have filled."""
        for chunk in reversed(batch.chunks):
            self.pool.withdraw(chunk.sequence.pages[chunk.start // PAGE_SIZE :])
            self._evict(chunk.sequence)
        for sequence in [each for each, copy in self._copies.items() if copy in batch.copies]:
            self._evict(sequence)

    def _fill(self) -> list[Chunk[S]]:
        """Whatever evicts a sequence that has work comes first, before the batch holds a chunk."""
        step, preemptions = _Step[S](self.budget), self.preemptions
        for sequence in list(self.running):
            if sequence.pages and not sequence.idle:
                self._make_room(sequence)
        newcomer = self._admit_ahead()
        active = self._active()
        if newcomer and not self.paged:
            active.remove(newcomer)
            self._take(step, newcomer, step.budget - len(active))
        self._share_budget(step, active)
        if self.preemptions == preemptions or not self.running:
            self._admit_more(step)
        return step.chunks

    def _active(self) -> list[S]:
        return [sequence for sequence in self.running if not sequence.idle]

    def _share_budget(self, step: _Step[S], active: list[S]) -> None:
        """Each request gets an equal share, and what the modest ones leave goes to the others."""
        requests = sorted(fairness.by_request(active).values(), key=fairness.wanted_tokens)
        for number, sequences in enumerate(requests):
            kept = step.budget - max(1, step.budget // (len(requests) - number))
            for index, sequence in enumerate(sequences):
                if step.budget <= max(0, kept):
                    break
                # One token is kept for each later sequence, so a prefill never stalls a stream.
                self._take(step, sequence, step.budget - kept - (len(sequences) - index - 1))

    def _take(self, step: _Step[S], sequence: S, most: int) -> None:
        start, known = sequence.num_computed, len(sequence.tokens)
        end = max(start + most, self._least_end(sequence))
        end = min(end, known + len(sequence.drafts))
        if sequence.next_logit < known - 1:
            end = min(end, sequence.next_logit + max(1, step.scored))
            step.scored -= max(0, end - sequence.next_logit)
        step.chunks.append(Chunk(sequence, start, end))
        step.budget -= step.chunks[-1].num_tokens
        self._offer(sequence, min(end, known))

    def _least_end(self, sequence: S) -> int:
        """Where its smallest possible chunk ends."""
        if self.paged:
            return sequence.num_computed + 1
        # A prompt that is being scored also goes in whole, as far as MAX_SCORED allows.
        return max(sequence.next_logit + 1, min(len(sequence.tokens), MAX_SCORED))

    def _least_tokens(self, sequence: S) -> int:
        return Chunk(sequence, sequence.num_computed, self._least_end(sequence)).num_tokens

    def _admit_ahead(self) -> S | None:
        """Start the next in line even if the running sequences could use all there is."""
        crowded_out, self._crowded_out = self._crowded_out, False
        if not self.waiting:
            return None
        active = self._active()
        counts = Counter(sequence.group for sequence in active)
        sequence = fairness.next_in_line(self.waiting, counts)
        crowds = not self.paged and self._least_tokens(sequence) + len(active) > self.budget
        if active and (
            len(counts) >= self.budget
            or (crowds and crowded_out)  # whole prompts and running sequences take turns
            or not fairness.may_pass(sequence, active, counts)
        ):
            return None
        keep = counts[sequence.group] + sequence.slots
        while not self._admit(sequence):
            other = fairness.surplus(self.running, keep, self._max_sequences, self.pool.size)
            if other is None or other.group == sequence.group:
                return None
            self._evict(other, for_pages=self._free_slots >= sequence.slots)
        self._crowded_out = crowds
        return sequence

    def _admit_more(self, step: _Step[S]) -> None:
        """Spend what is left of the budget on waiting sequences."""
        counts: Counter[Hashable] = Counter(
            sequence.group for sequence in (self._active() if self.waiting else ())
        )
        while self.waiting and step.budget > 0:
            sequence = fairness.next_in_line(self.waiting, counts)
            if self._least_tokens(sequence) > step.budget or not self._admit(sequence):
                break
            counts[sequence.group] += 1
            self._take(step, sequence, step.budget)

    def _admit(self, sequence: S) -> bool:
        """Start it if it fits. A beam may take the place of siblings that are waiting for it."""
        while self._free_slots < sequence.slots or not self._allocate(sequence):
            idle = [each for each in self.running if each.group == sequence.group and each.idle]
            if not idle:
                return False
            self._evict(idle[-1], for_pages=self._free_slots >= sequence.slots)
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self._free_slots -= sequence.slots
        return True

    def _make_room(self, sequence: S) -> None:
        """Get pages for all its tokens. The sequence that has to give them up may be itself."""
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
            other = fairness.surplus(self.running, 1, self._max_sequences, pool.size)
            self._evict(other or self.running[-1])
            if not sequence.pages:
                return
        if shared:
            source, pages[index] = pages[index], pool.allocate()
            pool.release([source])
            self._copies[sequence] = (source, pages[index])
        pages += [pool.allocate() for _ in range(missing)]

    def _allocate(self, sequence: S) -> bool:
        """Give a waiting sequence its pages, reusing those that hold its prefix."""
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

    def _evict(self, sequence: S, for_pages: bool = True) -> None:
        self.remove(sequence)
        if not sequence.idle:
            self.waiting.appendleft(sequence)
        self.preemptions += for_pages

    def _release(self, sequence: S) -> None:
        self.pool.release(sequence.pages)
        self._copies.pop(sequence, None)
        sequence.pages, sequence.hashes, sequence.drafts = [], [], []
        sequence.num_computed, sequence.state = 0, None


def _next_hash(sequence: Sequence, hashes: list[bytes]) -> bytes:
    start = len(hashes) * PAGE_SIZE
    previous = hashes[-1] if hashes else page_hash(b"salt:" + sequence.salt, [])
    return page_hash(previous, sequence.tokens[start : start + PAGE_SIZE])
