"""Continuous batching: decides which tokens each step computes."""

from collections import Counter, deque

from ..api.settings import MAX_SCORED
from ..kernels.blocks import BLOCK_SIZE
from . import fairness
from .batch import Batch
from .cache.manager import CacheManager
from .sequence import Sequence


class Scheduler:
    """Keeps to a token budget for each step, and to the cache's size.

    Every sequence must fit the cache alone. The oldest then keeps its blocks, so all finish.
    Where a prompt cannot be split, one that is longer than the budget gets a step to itself.
    So may an image whose tokens see each other, since no chunk ends among those.
    A sequence *awaits a token* if it has computed all its tokens, and the next is not yet known.
    """

    def __init__(self, cache: CacheManager, budget: int) -> None:
        self.cache = cache
        self.budget = budget
        self.running: list[Sequence] = []  # oldest first
        self.waiting: deque[Sequence] = deque()
        self.preemptions = 0  # for lack of blocks
        self.reused_tokens = 0
        self._next = Batch()  # being filled, with these two left to spend
        self._tokens_left = 0
        self._scored_left = 0
        self._crowded_out = False  # the last step went to one long prompt that could not be split

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def resume(self, sequence: Sequence) -> None:
        """For one that was running before, and so goes ahead of those that wait."""
        self.waiting.appendleft(sequence)

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """The child goes on from what its parent has computed, or waits if there is no room."""
        if parent.slot is not None and self.cache.fork(parent, child, self._next):
            self.running.insert(self.running.index(parent) + 1, child)
        else:
            self.resume(child)

    def remove(self, sequence: Sequence) -> None:
        if sequence.slot is not None:
            self.running.remove(sequence)
            self.cache.free(sequence, self._next)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self) -> Batch:
        """The next step. From here on, its tokens count as computed."""
        self._fill()
        # Sequences that await a token may hold the very blocks that a waiting sibling needs.
        while not self._next.chunks and self.running and self.waiting:
            self._preempt_for(self.waiting[0], self.running[-1])
            self._fill()
        if not self._next.chunks:
            return Batch()
        batch = self._next
        self._next = Batch()
        self.cache.on_batch(batch)
        for sequence, chunk in batch.chunks.items():
            sequence.mark_computed(chunk)
        return batch

    def undo(self, batches: list[Batch]) -> None:
        """Take back steps that failed. Any sequence may share their blocks, so all start over."""
        to_redo = dict.fromkeys(self.running)
        for batch in reversed(batches):
            self.cache.undo(batch, self._next)
            for sequence, chunk in batch.chunks.items():
                del sequence.tokens[sequence.num_known :]
                if chunk.num_logits:
                    sequence.next_logit = chunk.logit_positions.start
                if not sequence.ended:
                    to_redo[sequence] = None
        for sequence in reversed(to_redo):
            self._preempt(sequence)

    def start_over(self, cache: CacheManager) -> None:
        """Go on with another cache, which is empty. No step may be running."""
        self.undo([])
        self.cache = cache
        self._next = Batch()

    def _fill(self) -> None:
        """Preempts first and adds chunks afterwards, so that no chunk loses its blocks."""
        self._tokens_left = self.budget
        self._scored_left = MAX_SCORED
        earlier_preemptions = self.preemptions
        for sequence in list(self.running):
            if sequence.cached_length > sequence.capacity:
                self._grow(sequence)
        newcomer = self._admit_ahead()
        active = self._active()
        if newcomer and self._least_cost(newcomer) > 1:
            active.remove(newcomer)
            self._take(newcomer, self._tokens_left - len(active))
        self._share_budget(active)
        if self.preemptions == earlier_preemptions or not self.running:
            self._admit_more()

    def _active(self) -> list[Sequence]:
        return [sequence for sequence in self.running if not sequence.awaits_token]

    def _grow(self, sequence: Sequence) -> None:
        """Get blocks for its next tokens. The sequence that has to give them up may be itself."""
        while sequence.slot is not None and not self.cache.grow(sequence):
            if not sequence.shrink():
                self._preempt(fairness.surplus(self.running, 1, self.cache) or self.running[-1])
                self.preemptions += 1

    def _share_budget(self, active: list[Sequence]) -> None:
        """Split the budget equally among calls. What one does not need goes to the others."""
        wanted = [sequence.num_to_compute for sequence in active]
        if sum(wanted) <= self._tokens_left:
            for sequence, count in zip(active, wanted, strict=True):
                start = sequence.num_computed
                is_plain = count == 1 and start == sequence.num_settled
                if is_plain and 0 < start % BLOCK_SIZE < BLOCK_SIZE - 1:
                    # The usual case. One token inside a block concerns no allocator.
                    self._next.chunks[sequence] = sequence.chunk_of(sequence.tokens[-1:], 1)
                    self._tokens_left -= 1
                else:
                    self._take(sequence, self._tokens_left)
            return
        calls = sorted(fairness.by_call(active).values(), key=fairness.wanted_tokens)
        for num_served, sequences in enumerate(calls):
            share = max(1, self._tokens_left // (len(calls) - num_served))
            for_later_calls = self._tokens_left - share
            for index, sequence in enumerate(sequences):
                if self._tokens_left <= max(0, for_later_calls):
                    break
                # One token is kept for each later sequence, so a prefill never stalls a stream.
                for_siblings = len(sequences) - index - 1
                self._take(sequence, self._tokens_left - for_later_calls - for_siblings)

    def _take(self, sequence: Sequence, most: int) -> None:
        """Add a chunk of `most` tokens to the batch, or of as near to that as is possible."""
        start = sequence.num_computed
        end = self.cache.chunk_end(sequence, max(start + most, self._least_end(sequence)))
        is_scored = sequence.next_logit < len(sequence.tokens) - 1  # its prompt wants logits
        if is_scored:
            end = min(end, len(sequence.tokens), sequence.next_logit + max(1, self._scored_left))
        if sequence.request.embedded:
            end = sequence.request.embedded.whole_runs(start, end)
        if is_scored:
            self._scored_left -= max(0, end - sequence.next_logit)
        chunk = sequence.chunk(end)
        self._next.chunks[sequence] = chunk
        self._tokens_left -= chunk.cost
        self.cache.on_chunk(sequence, chunk.end, self._next)

    def _least_end(self, sequence: Sequence) -> int:
        """Where its smallest possible chunk ends."""
        if self.cache.splits_prompts:
            return sequence.end_of_run(sequence.num_computed)
        # A prompt that is being scored also goes in whole, as far as MAX_SCORED allows.
        return max(sequence.next_logit + 1, min(len(sequence.tokens), MAX_SCORED))

    def _least_cost(self, sequence: Sequence) -> int:
        num_encoded = 0 if sequence.num_computed else len(sequence.request.encoder_prompt)
        return self._least_end(sequence) - sequence.num_computed + num_encoded

    def _admit_ahead(self) -> Sequence | None:
        """Admit one sequence before the budget is shared, so that running ones cannot starve it."""
        was_crowded_out = self._crowded_out
        self._crowded_out = False
        if not self.waiting:
            return None
        active = self._active()
        num_active = fairness.count_by_call(active)
        sequence = fairness.next_in_line(self.waiting, num_active)
        call_id = sequence.request.call_id
        crowds = self._least_cost(sequence) > max(1, self.budget - len(active))
        if active and (
            len(num_active) >= self.budget
            or (crowds and was_crowded_out)  # whole prompts and running sequences take turns
            or not fairness.may_pass(sequence, active, num_active)
        ):
            return None
        while not self._admit(sequence):
            other = fairness.surplus(self.running, num_active[call_id] + sequence.width, self.cache)
            if other is None or other.request.call_id == call_id or self._would_start_over(other):
                return None
            self._preempt_for(sequence, other)
        self._crowded_out = crowds
        return sequence

    def _would_start_over(self, sequence: Sequence) -> bool:
        """Whether it would lose a prefill. One that kept giving way would never end."""
        return not (sequence.is_prefilled or self.cache.keeps_prefills)

    def _admit_more(self) -> None:
        """Spend what is left of the budget on waiting sequences."""
        num_active = fairness.count_by_call(self._active()) if self.waiting else Counter()
        while self.waiting and self._tokens_left > 0:
            sequence = fairness.next_in_line(self.waiting, num_active)
            if self._least_cost(sequence) > self._tokens_left or not self._admit(sequence):
                break
            num_active[sequence.request.call_id] += 1
            self._take(sequence, self._tokens_left)

    def _admit(self, sequence: Sequence) -> bool:
        """Start it if it fits. It may take the place of siblings that only await a token."""
        call_id = sequence.request.call_id
        while not self.cache.admit(sequence, self._next):
            siblings = [other for other in self.running if other.request.call_id == call_id]
            idle = [sibling for sibling in siblings if sibling.awaits_token]
            if not idle:
                return False
            self._preempt_for(sequence, idle[-1])
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self.reused_tokens += sequence.num_computed
        if sequence.num_cached is None:  # after a preemption, it would find its own work
            sequence.num_cached = sequence.num_computed
        return True

    def _preempt_for(self, waiting: Sequence, victim: Sequence) -> None:
        """It counts only if blocks are lacking, since the count tells that the cache is small."""
        self.preemptions += self.cache.slots.has_room(waiting)
        self._preempt(victim)

    def _preempt(self, sequence: Sequence) -> None:
        """It gives up all that it holds, and is computed again later."""
        self.remove(sequence)
        if not sequence.awaits_token:
            self.resume(sequence)
