"""Drafts from a smaller model, which has an executor and a cache of its own.

Each sequence gets a *shadow*: a sequence with the same tokens in the draft model's cache. A shadow
samples with its sequence's settings and seed. Both models then add the same noise to their logits,
so they often draw the same token even at a high temperature.
"""

import logging
from dataclasses import replace
from itertools import count, takewhile
from math import prod

import numpy as np

from ...api.errors import describe_crash
from ...api.request import Request
from ...executor.interface import DeviceError, Executor
from ...executor.step import Chunk, StepOutput
from ..block_manager import BlockManager
from ..scheduler import Batch
from ..sequence import Sequence
from ..step_input import build_step_input
from .policy import MOST_LAG, DraftPolicy
from .proposer import DraftRequest

log = logging.getLogger("triton_lm")


class DraftModel:
    def __init__(
        self, executor: Executor, policy: DraftPolicy, vocab_size: int, prefix_cache: bool
    ) -> None:
        """`vocab_size` is that of the served model."""
        self.executor, self.policy = executor, policy
        self.needs_last_token = False
        self.accepted = self.rejected = 0  # tokens; those after a rejected one count as neither
        self._vocab_size = min(vocab_size, executor.info.vocab_size)
        self._blocks = BlockManager(executor.info.cache, prefix_cache)
        self._shadows: dict[Sequence, Sequence] = {}
        self._probabilities: dict[Sequence, list[float]] = {}  # by shadow, of its drafts

    def propose(self, requests: list[DraftRequest]) -> list[list[int]]:
        self.policy.catch_up_with_time()
        for sequence in [each for each in self._shadows if each.slot is None]:
            self._forget(sequence)
        self.needs_last_token = False
        if not self.policy.is_worth([1] * len(requests)):
            return [[] for _ in requests]
        shadows = [self._follow(request) for request in requests]
        most = {it: request.most for it, request in zip(shadows, requests, strict=True) if it}
        behind = [it for it in most if _lag(it) > MOST_LAG and self._may_prefill(it)]
        self.needs_last_token = bool(behind) or any(_lag(it) <= MOST_LAG for it in most)
        # A running step would hold up ours on the same GPU, and its time would count against us.
        if any(len(each.tokens) < len(each.sequence.tokens) for each in requests):
            return [[] for _ in requests]
        try:
            for shadow in behind[:1]:  # one chunk of one prompt, so that streams do not stall
                self._step({shadow: min(_lag(shadow) - 1, self.executor.info.token_budget)}, False)
            self._draft({it: most[it] for it in most if _lag(it) <= MOST_LAG})
        except DeviceError:
            raise
        except Exception as error:  # the served model needs no drafts, so no request has to fail
            log.warning("a step of the draft model failed: %s", describe_crash(error))
            for sequence in list(self._shadows):
                self._forget(sequence)
        return [list(shadow.drafts) if shadow else [] for shadow in shadows]

    def learn(self, sequence: Sequence, accepted: int) -> None:
        # The scheduler may have cut the draft short.
        checked = self._probabilities[self._shadows[sequence]][: len(sequence.drafts)]
        self.policy.learn(checked, accepted)
        self.accepted += accepted
        self.rejected += accepted < len(checked)

    def _follow(self, request: DraftRequest) -> Sequence | None:
        """The sequence's shadow, with its newest tokens. None if the draft model has no room."""
        sequence, tokens, most = request
        shadow = self._shadows.get(sequence)
        new = tokens[len(shadow.tokens) :] if shadow else tokens
        fits = len(tokens) + most <= self.executor.info.context
        if not (fits and max(new, default=0) < self._vocab_size):
            self._forget(sequence)
            return None
        if shadow is None:
            return self._add_shadow(sequence, tokens)
        agreeing = takewhile(lambda pair: pair[0] == pair[1], zip(shadow.drafts, new, strict=False))
        valid = len(shadow.tokens) + len(list(agreeing))
        shadow.num_computed = min(shadow.num_computed, valid, len(tokens) - 1)
        shadow.tokens, shadow.drafts = shadow.tokens + new, []
        return shadow

    def _add_shadow(self, sequence: Sequence, tokens: list[int]) -> Sequence | None:
        # Biases and reports are left out. They would cost more time than they win.
        plan = replace(sequence.plan, request=Request(input_ids=()), banned={}, lora=0)
        shadow = Sequence(list(tokens), len(tokens) - 1, plan, sequence.completion, sequence.index)
        shadow.salt = sequence.salt
        if not self._blocks.allocate(shadow):
            return None
        taken = {each.slot for each in self._shadows.values()}
        shadow.slot = next(index for index in count() if index not in taken)
        self._shadows[sequence] = shadow
        return shadow

    def _forget(self, sequence: Sequence) -> None:
        if shadow := self._shadows.pop(sequence, None):
            self._blocks.release(shadow.block_table)
            self._probabilities.pop(shadow, None)
            shadow.drafts = []

    def _may_prefill(self, shadow: Sequence) -> bool:
        left = len(shadow.plan.prompt) + shadow.plan.max_tokens - len(shadow.tokens)
        return self.policy.may_prefill(_lag(shadow), left) and self._has_room(shadow)

    def _draft(self, most: dict[Sequence, int]) -> None:
        """Add a token to each shadow's drafts, for as long as that is likely to save time."""
        self._probabilities = {shadow: [] for shadow in most}
        live = list(most)
        while live := [it for it in live if len(it.drafts) < most[it] and self._has_room(it)]:
            survivals = [prod(map(self.policy.chance, self._probabilities[it])) for it in live]
            if not self.policy.is_worth(survivals):
                return
            counts = {shadow: _lag(shadow) for shadow in live}
            output, rows = self._step(counts, True), np.cumsum([*counts.values()]) - 1
            probabilities = np.exp(np.nan_to_num(output.log_probs[rows], nan=-np.inf)).tolist()
            tokens = output.token_ids[rows].tolist()
            for shadow, token, probability in zip(counts, tokens, probabilities, strict=True):
                if token < self._vocab_size:
                    shadow.drafts.append(token)
                    self._probabilities[shadow].append(probability)
                else:
                    live.remove(shadow)

    def _has_room(self, shadow: Sequence) -> bool:
        """Whether it could get blocks for all its tokens and drafts, which it then has."""
        if self._blocks.blocks_needed(shadow) > self._blocks.available:
            return False
        # Only full blocks are shared, and no shadow writes to one, so none has to be copied.
        return self._blocks.extend(shadow) is None

    def _step(self, counts: dict[Sequence, int], with_logits: bool) -> StepOutput:
        """Compute this many more tokens of each shadow. A decode graph gives logits for all."""
        batch = Batch()
        for shadow, size in counts.items():
            start, table, state = shadow.num_computed, shadow.block_table, shadow.slot
            assert state is not None
            drafts = shadow.drafts[max(0, start - len(shadow.tokens)) :]
            tokens = (shadow.tokens[start : start + size] + drafts)[:size]
            batch.chunks[shadow] = Chunk(tokens, start, size * with_logits, table, state)
        with self.policy.paying(max(counts.values())):
            output = self.executor.submit(build_step_input(batch)).result()
        for shadow, chunk in batch.chunks.items():
            shadow.num_computed = chunk.end
            # The last known token may have to be computed again, so its block is not shared yet.
            self._blocks.index(shadow, min(chunk.end, len(shadow.tokens) - 1))
        return output


def _lag(shadow: Sequence) -> int:
    """How many of its tokens and drafts it has to compute for the next draft."""
    return shadow.cached_length - shadow.num_computed
