"""Continuous batching: decides which tokens each step computes."""

from collections import Counter, deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from ..api.settings import MAX_SCORED
from ..executor.cache_spec import CacheConfig
from ..executor.step import Chunk
from ..kernels.blocks import BLOCK_SIZE
from . import fairness
from .block_manager import BlockManager
from .sequence import Sequence


@dataclass
class Batch:
    """What one step will do. See ForwardInput for the copies, snapshots and freed states."""

    chunks: dict[Sequence, Chunk] = field(default_factory=dict)
    block_copies: dict[Sequence, tuple[int, int]] = field(default_factory=dict)
    state_copies: dict[Sequence, tuple[int, int]] = field(default_factory=dict)
    freed_states: set[int] = field(default_factory=set)
    snapshot_loads: dict[Sequence, tuple[int, int]] = field(default_factory=dict)
    snapshot_saves: dict[int, int] = field(default_factory=dict)
    indexed_blocks: list[int] = field(default_factory=list)  # this step fills them

    @property
    def num_tokens(self) -> int:
        return sum(chunk.cost for chunk in self.chunks.values())


class Scheduler:
    """Keeps to a token budget for each step, a number of running sequences, and the cache's size.

    Every sequence must fit the cache alone. The oldest then keeps its blocks, so all finish.
    Where a prompt cannot be split, one that is longer than the budget gets a step to itself.
    """

    def __init__(
        self, cache: CacheConfig, budget: int, max_sequences: int, prefix_cache: bool
    ) -> None:
        self.budget = budget
        self.running: list[Sequence] = []  # oldest first
        self.waiting: deque[Sequence] = deque()
        self.preemptions = 0  # for lack of blocks
        self._sequence_limit, self._prefix_cache = max_sequences, prefix_cache
        self._splits_prompts = cache.splittable
        self._keeps_prefills = prefix_cache and not cache.num_states  # through a preemption
        self._crowded_out = False  # the last step went to one long prompt that could not be split
        self._tokens_left = self._scored_left = 0
        self._use(cache)

    def start_over(self, cache: CacheConfig) -> None:
        """Go on with another cache, which is empty. No step may be running."""
        self.undo([])
        reused_tokens = self.blocks.reused_tokens
        self._use(cache)
        self.blocks.reused_tokens = reused_tokens
        for sequence in self.waiting:
            sequence.width = min(sequence.width, self._max_sequences)

    def _use(self, cache: CacheConfig) -> None:
        self.blocks = BlockManager(cache, self._prefix_cache)
        self._max_sequences = min(self._sequence_limit, cache.num_states or self._sequence_limit)
        self._room = self._max_sequences  # how many more sequences may run
        self._free_states = list(reversed(range(self._max_sequences)))
        self._next = Batch()  # being filled, with `_tokens_left` and `_scored_left` to spend

    def add(self, sequence: Sequence) -> None:
        sequence.width = min(sequence.width, self._max_sequences)
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.slot is not None:
            self.running.remove(sequence)
            self._vacate(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        self._release(sequence)

    def schedule(self) -> Batch:
        """The next step. From here on, its tokens count as computed."""
        self._fill()
        # Beams that wait for a sibling may hold the very blocks that the sibling needs.
        while not self._next.chunks and self.running and self.waiting:
            self._preempt(self.running[-1], for_blocks=self._room > 0)
            self._fill()
        if not self._next.chunks:
            return Batch()
        batch, self._next = self._next, Batch()
        if snapshots := self.blocks.snapshots:  # only now, so that no load of this step finds them
            for sequence, chunk in batch.chunks.items():
                if (snapshot := snapshots.save(sequence, chunk.start)) is not None:
                    batch.snapshot_saves[snapshot] = chunk.slot
        for sequence, chunk in batch.chunks.items():
            sequence.num_computed = end = chunk.start + len(chunk.token_ids) - len(sequence.drafts)
            if end > sequence.next_logit:
                sequence.next_logit = end
        return batch

    def undo(self, batches: list[Batch]) -> None:
        """Take back steps that failed. Any sequence may share their blocks, so all start over."""
        to_redo = dict.fromkeys(self.running)
        for batch in reversed(batches):
            self.blocks.unindex(batch.indexed_blocks)
            if self.blocks.snapshots:
                self.blocks.snapshots.discard(batch.snapshot_saves)
            for sequence, chunk in batch.chunks.items():
                del sequence.tokens[sequence.num_known :]
                if chunk.num_logits:
                    sequence.next_logit = chunk.logit_positions.start
                if not sequence.ended:
                    to_redo[sequence] = None
        for sequence in reversed(to_redo):
            self._preempt(sequence, for_blocks=False)
        self._next.freed_states.update(*(batch.freed_states for batch in batches))

    def branch(self, parents: list[Sequence], children: list[tuple[Sequence, Sequence]]) -> None:
        """Replace `parents` by the children in these (parent, child) pairs.

        Children for which there is no room wait, and take turns with their siblings.
        """
        running = [parent for parent in parents if parent.slot is not None]
        for parent in running:
            self._vacate(parent)
        for parent, child in children:
            if parent.slot is not None and self._room:
                self.blocks.fork(parent, child)
                self._next.state_copies[child] = parent.slot, self._occupy(child)
                child.num_counted = parent.num_counted
                self.running.insert(self.running.index(parent), child)
            else:
                self.waiting.appendleft(child)
        for parent in running:
            self.running.remove(parent)
            self._release(parent)

    def _fill(self) -> None:
        """Preempts first and adds chunks afterwards, so that no chunk loses its blocks."""
        self._tokens_left, self._scored_left = self.budget, MAX_SCORED
        preemptions, forked = self.preemptions, self._next.state_copies
        for each in list(self.running):
            # A quick form of `blocks_needed`. Only a beam that just forked shares its last block.
            outgrown = each.cached_length > BLOCK_SIZE * len(each.block_table)
            if (outgrown or each in forked) and each.slot is not None:
                self._make_room(each)
        newcomer = self._admit_ahead()
        active = self._active()
        if newcomer and self._least_cost(newcomer) > 1:
            active.remove(newcomer)
            self._take(newcomer, self._tokens_left - len(active))
        self._share_budget(active)
        if self.preemptions == preemptions or not self.running:
            self._admit_more()

    def _active(self) -> list[Sequence]:
        return [each for each in self.running if each.next_logit < len(each.tokens)]

    def _share_budget(self, active: list[Sequence]) -> None:
        """Split the budget equally among requests. What one does not need goes to the others."""
        if fairness.wanted_tokens(active) <= self._tokens_left:
            self._take_all(active)
            return
        requests = sorted(fairness.by_request(active).values(), key=fairness.wanted_tokens)
        for number, sequences in enumerate(requests):
            kept = self._tokens_left - max(1, self._tokens_left // (len(requests) - number))
            for index, sequence in enumerate(sequences):
                if self._tokens_left <= max(0, kept):
                    break
                # One token is kept for each later sequence, so a prefill never stalls a stream.
                self._take(sequence, self._tokens_left - kept - (len(sequences) - index - 1))

    def _take_all(self, active: list[Sequence]) -> None:
        """As `_take` for each, with a shortcut for the usual case: one token inside a block."""
        chunks = self._next.chunks
        for each in active:
            start, state = each.num_computed, each.slot
            is_decode = start + 1 == len(each.tokens) and not each.drafts
            if is_decode and 0 < start % BLOCK_SIZE < BLOCK_SIZE - 1 and state is not None:
                table, lora = each.block_table, each.plan.lora
                chunks[each] = Chunk(each.tokens[start:], start, 1, table, state, (), lora)
                self._tokens_left -= 1
            else:
                self._take(each, self._tokens_left)

    def _take(self, sequence: Sequence, most: int) -> None:
        """Add a chunk of `most` tokens to the batch, or of as near to that as is possible."""
        assert sequence.slot is not None
        start, next_logit, known = sequence.num_computed, sequence.next_logit, len(sequence.tokens)
        end = max(start + most, self._least_end(sequence))
        end = min([end, *(point for point in sequence.snapshot_points if point > start)])
        if next_logit < known - 1:  # its prompt is being scored
            end = min(end, known, next_logit + max(1, self._scored_left))
            self._scored_left -= max(0, end - next_logit)
        tokens = sequence.tokens[start:end]
        if sequence.drafts:
            del sequence.drafts[max(0, end - known) :]
            tokens += sequence.drafts
        end, encoder_tokens = start + len(tokens), () if start else sequence.encoder_tokens
        self._next.chunks[sequence] = Chunk(
            tokens,
            start,
            max(0, end - next_logit),
            sequence.block_table,
            sequence.slot,
            encoder_tokens,
            sequence.plan.lora,
        )
        self._tokens_left -= len(tokens) + len(encoder_tokens)
        if end // BLOCK_SIZE > len(sequence.block_hashes):
            self._next.indexed_blocks += self.blocks.index(sequence, end)

    def _least_end(self, sequence: Sequence) -> int:
        """Where its smallest possible chunk ends."""
        if self._splits_prompts:
            return sequence.num_computed + 1
        # A prompt that is being scored also goes in whole, as far as MAX_SCORED allows.
        return max(sequence.next_logit + 1, min(len(sequence.tokens), MAX_SCORED))

    def _least_cost(self, sequence: Sequence) -> int:
        start = sequence.num_computed
        return self._least_end(sequence) - start + (0 if start else len(sequence.encoder_tokens))

    def _admit_ahead(self) -> Sequence | None:
        """Admit one sequence before the budget is shared, so that running ones cannot starve it."""
        crowded_out, self._crowded_out = self._crowded_out, False
        if not self.waiting:
            return None
        active = self._active()
        counts = Counter(sequence.group for sequence in active)
        sequence = fairness.next_in_line(self.waiting, counts)
        crowds = self._least_cost(sequence) > max(1, self.budget - len(active))
        if active and (
            len(counts) >= self.budget
            or (crowds and crowded_out)  # whole prompts and running sequences take turns
            or not fairness.may_pass(sequence, active, counts)
        ):
            return None
        keep = counts[sequence.group] + sequence.width
        while not self._admit(sequence):
            other = fairness.surplus(self.running, keep, self._max_sequences, self.blocks.size)
            if other is None or other.group == sequence.group or self._would_start_over(other):
                return None
            self._preempt(other, for_blocks=self._room >= sequence.width)
        self._crowded_out = crowds
        return sequence

    def _would_start_over(self, sequence: Sequence) -> bool:
        """Whether it would lose a prefill. One that kept giving way would never end."""
        done = sequence.num_computed
        is_prefill = done < sequence.next_logit or done in sequence.snapshot_points
        return is_prefill and not self._keeps_prefills

    def _admit_more(self) -> None:
        """Spend what is left of the budget on waiting sequences."""
        counts: Counter[Hashable] = Counter(
            sequence.group for sequence in (self._active() if self.waiting else ())
        )
        while self.waiting and self._tokens_left > 0:
            sequence = fairness.next_in_line(self.waiting, counts)
            if self._least_cost(sequence) > self._tokens_left or not self._admit(sequence):
                break
            counts[sequence.group] += 1
            self._take(sequence, self._tokens_left)

    def _admit(self, sequence: Sequence) -> bool:
        """Start it if it fits. A beam may take the place of siblings that are waiting for it."""
        while self._room < sequence.width or not self.blocks.allocate(sequence):
            siblings = [s for s in self.running if s.group == sequence.group and s.awaits_token]
            if not siblings:
                return False
            self._preempt(siblings[-1], for_blocks=self._room >= sequence.width)
        self.waiting.remove(sequence)
        self.running.append(sequence)
        state, snapshots = self._occupy(sequence), self.blocks.snapshots
        if snapshots and (snapshot := snapshots.load(sequence)) is not None:
            self._next.snapshot_loads[sequence] = snapshot, state
        return True

    def _make_room(self, sequence: Sequence) -> None:
        """Get blocks for all its tokens. The sequence that has to give them up may be itself."""
        while self.blocks.blocks_needed(sequence) > self.blocks.available:
            if sequence.drafts:
                sequence.drafts = []
                continue
            other = fairness.surplus(self.running, 1, self._max_sequences, self.blocks.size)
            self._preempt(other or self.running[-1])
            if sequence.slot is None:
                return
        if copy := self.blocks.extend(sequence):
            self._next.block_copies[sequence] = copy

    def _preempt(self, sequence: Sequence, for_blocks: bool = True) -> None:
        self.remove(sequence)
        if not sequence.awaits_token:
            self.waiting.appendleft(sequence)
        self.preemptions += for_blocks

    def _occupy(self, sequence: Sequence) -> int:
        self._room -= sequence.width
        sequence.slot = self._free_states.pop()
        return sequence.slot

    def _vacate(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self._room += sequence.width
        self._free_states.append(sequence.slot)
        self._next.freed_states.add(sequence.slot)

    def _release(self, sequence: Sequence) -> None:
        self.blocks.release(sequence.block_table)
        self._next.block_copies.pop(sequence, None)
        self._next.state_copies.pop(sequence, None)
        self._next.snapshot_loads.pop(sequence, None)
        sequence.reset()
