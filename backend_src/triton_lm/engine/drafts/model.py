"""Drafts from a smaller model, which has an executor and a cache of its own.

Each sequence gets a draft sequence, with the same tokens in the draft model's cache. It samples
with the same settings and seed. Both models then add the same noise to their logits, so they often
draw the same token even at a high temperature.
"""

from itertools import takewhile
from math import prod
from operator import eq

import numpy as np

from ...api.errors import describe_crash
from ...api.settings import Settings
from ...executor.interface import DeviceError, Executor
from ...executor.step import StepOutput
from ...logs import log
from ..batch import Batch
from ..cache.manager import CacheManager
from ..input_batch import InputBatch
from ..request import EngineRequest
from ..sequence import Sequence
from .policy import MOST_LAG, DraftPolicy
from .proposer import DraftRequest


class DraftModel:
    """Below, `target` is a sequence of the served model, and `sequence` is its draft sequence."""

    def __init__(
        self, executor: Executor, policy: DraftPolicy, vocab_size: int, settings: Settings
    ) -> None:
        """`vocab_size` and `settings` are those of the served model."""
        self.executor = executor
        self.policy = policy
        self.needs_last_token = False
        self.accepted = 0  # tokens; those after a rejected one count as neither
        self.rejected = 0
        self._vocab_size = min(vocab_size, executor.info.vocab_size)
        self._cache = CacheManager(
            executor.info.cache, settings.max_sequences, settings.prefix_cache
        )
        self._input_batch = InputBatch(settings.max_sequences)
        self._next = Batch()
        self._sequences: dict[Sequence, Sequence] = {}  # by target
        self._probabilities: dict[Sequence, list[float]] = {}  # of each sequence's drafts

    def propose(self, requests: list[DraftRequest]) -> list[list[int]]:
        self.policy.catch_up_with_time()
        for target in list(self._sequences):
            if target.slot is None:
                self._forget(target)
        self.needs_last_token = False
        if not self.policy.is_worth([1] * len(requests)):
            return [[] for _ in requests]
        sequences = [self._follow(request) for request in requests]
        most = {seq: request.most for seq, request in zip(sequences, requests, strict=True) if seq}
        behind = [seq for seq in most if seq.num_to_compute > MOST_LAG and self._may_prefill(seq)]
        self.needs_last_token = bool(behind) or any(seq.num_to_compute <= MOST_LAG for seq in most)
        # A running step would hold up ours on the same GPU, and its time would count against us.
        if any(len(request.tokens) < len(request.sequence.tokens) for request in requests):
            return [[] for _ in requests]
        try:
            if behind:  # one chunk of one prompt, so that streams do not stall
                end = min(len(behind[0].tokens) - 1, behind[0].capacity)
                size = min(end - behind[0].num_computed, self.executor.info.token_budget)
                self._step({behind[0]: size}, with_logits=False)
            self._draft({seq: most[seq] for seq in most if seq.num_to_compute <= MOST_LAG})
        except DeviceError:
            raise
        except Exception as error:  # the served model needs no drafts, so no request has to fail
            log.warning("a step of the draft model failed: %s", describe_crash(error))
            for target in list(self._sequences):
                self._forget(target)
        return [list(sequence.drafts) if sequence else [] for sequence in sequences]

    def learn(self, sequence: Sequence, accepted: int) -> None:
        # The scheduler may have cut the draft short.
        checked = self._probabilities[self._sequences[sequence]][: len(sequence.drafts)]
        self.policy.learn(checked, accepted)
        self.accepted += accepted
        self.rejected += accepted < len(checked)

    def _follow(self, request: DraftRequest) -> Sequence | None:
        """The draft sequence, with its newest tokens. None if the draft model has no room."""
        target, tokens, most = request
        sequence = self._sequences.get(target)
        new = tokens[len(sequence.tokens) :] if sequence else tokens
        fits = len(tokens) + most <= self.executor.info.context
        if not (fits and max(new, default=0) < self._vocab_size):
            self._forget(target)
            return None
        if sequence is None:
            return self._start(target, tokens)
        right_drafts = list(takewhile(bool, map(eq, sequence.drafts, new)))
        num_valid = len(sequence.tokens) + len(right_drafts)
        sequence.num_computed = min(sequence.num_computed, num_valid, len(tokens) - 1)
        sequence.tokens += new
        sequence.drafts = []
        return sequence

    def _start(self, target: Sequence, tokens: list[int]) -> Sequence | None:
        # Biases and reports are left out. They would cost more time than they win.
        request = EngineRequest(
            prompt=target.request.prompt,
            max_tokens=target.request.max_tokens,
            sampling=target.request.sampling,
            seed=target.request.seed,
            penalties=target.request.penalties,
        )
        sequence = Sequence(request, list(tokens), len(tokens) - 1, target.index, target.salt)
        if not self._cache.admit(sequence, self._next):
            return None
        self._sequences[target] = sequence
        return sequence

    def _forget(self, target: Sequence) -> None:
        if sequence := self._sequences.pop(target, None):
            self._cache.free(sequence, self._next)
            self._probabilities.pop(sequence, None)

    def _may_prefill(self, sequence: Sequence) -> bool:
        tokens_left = sequence.request.length - len(sequence.tokens)
        is_worth = self.policy.may_prefill(sequence.num_to_compute, tokens_left)
        return is_worth and self._cache.grow(sequence)

    def _draft(self, most: dict[Sequence, int]) -> None:
        """Add a token to each sequence's drafts, for as long as that is likely to save time."""
        self._probabilities = {sequence: [] for sequence in most}
        live = list(most)
        while True:
            live = [seq for seq in live if len(seq.drafts) < most[seq]]
            live = [
                seq for seq in live if self._cache.grow(seq) and seq.capacity >= seq.cached_length
            ]
            survivals = [prod(map(self.policy.chance, self._probabilities[seq])) for seq in live]
            if not (live and self.policy.is_worth(survivals)):
                return
            sizes = {sequence: sequence.num_to_compute for sequence in live}
            output = self._step(sizes, with_logits=True)
            last_rows = np.cumsum([*sizes.values()]) - 1
            probabilities = np.exp(np.nan_to_num(output.log_probs[last_rows], nan=-np.inf)).tolist()
            tokens = output.token_ids[last_rows].tolist()
            for sequence, token, probability in zip(sizes, tokens, probabilities, strict=True):
                if token < self._vocab_size:
                    sequence.drafts.append(token)
                    self._probabilities[sequence].append(probability)
                else:
                    live.remove(sequence)

    def _step(self, sizes: dict[Sequence, int], with_logits: bool) -> StepOutput:
        """Compute this many more tokens of each sequence. A decode graph gives logits for all."""
        batch = self._next
        self._next = Batch()
        for sequence, size in sizes.items():
            start = sequence.num_computed
            drafts = sequence.drafts[max(0, start - len(sequence.tokens)) :]
            tokens = (sequence.tokens[start : start + size] + drafts)[:size]
            batch.chunks[sequence] = sequence.chunk_of(tokens, size if with_logits else 0)
        with self.policy.paying(max(sizes.values())):
            output = self.executor.submit(self._input_batch.build(batch))()
        for sequence, chunk in batch.chunks.items():
            sequence.num_computed = chunk.end
            # The last known token may have to be computed again, so its block is not shared yet.
            self._cache.on_chunk(sequence, min(chunk.end, len(sequence.tokens) - 1), batch)
        return output
