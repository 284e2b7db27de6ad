"""Drafts from a head, which reads the served model's hidden states and shares its cache.

A head's step stands in for the logit row that the served model would compute next. So it gets that
row's penalties, guide and noise, and often draws the same token even at a high temperature.
"""

from math import prod

import numpy as np
from msgspec.structs import replace

from ...api.errors import describe_crash
from ...executor.interface import DeviceError, Executor
from ...executor.step import StepOutput
from ...logs import log
from ..batch import Batch
from ..input_batch import InputBatch
from ..sequence import Sequence
from .policy import DraftPolicy
from .proposer import DraftRequest


class DraftHead:
    def __init__(self, executor: Executor, policy: DraftPolicy, max_sequences: int) -> None:
        """`executor` is the served model's."""
        self.executor = executor
        self.policy = policy
        self.needs_last_token = False
        self.accepted = 0  # tokens; those after a rejected one count as neither
        self.rejected = 0
        self._input_batch = InputBatch(max_sequences)
        self._probabilities: dict[Sequence, list[float]] = {}  # of each sequence's drafts

    def propose(self, requests: list[DraftRequest]) -> list[list[int]]:
        self.policy.catch_up_with_time()
        self.needs_last_token = self.policy.is_worth([1] * len(requests))
        is_step_running = any(len(tokens) < len(seq.tokens) for seq, tokens, _ in requests)
        if is_step_running or not self.needs_last_token:
            return [[] for _ in requests]
        most = {sequence: min(most, self._room(sequence)) for sequence, _, most in requests}
        try:
            self._draft(most)
        except DeviceError:
            raise
        except Exception as error:  # the served model needs no drafts, so no request has to fail
            log.warning("a step of the draft head failed: %s", describe_crash(error))
            for sequence in most:
                sequence.drafts = []
                sequence.num_counted = 0  # the sampler may have missed its latest tokens
        return [request.sequence.drafts for request in requests]

    def learn(self, sequence: Sequence, accepted: int) -> None:
        # The scheduler or a guide may have cut the draft short.
        checked = self._probabilities[sequence][: len(sequence.drafts)]
        self.policy.learn(checked, accepted)
        self.accepted += accepted
        self.rejected += accepted < len(checked)

    def _room(self, sequence: Sequence) -> int:
        """For drafts. The head writes to the sequence's blocks, and only the scheduler adds any."""
        assert sequence.slot is not None
        if not self.executor.can_draft(sequence.slot, sequence.num_computed):
            return 0
        return sequence.capacity - sequence.num_computed + 1

    def _draft(self, most: dict[Sequence, int]) -> None:
        """Add a token to each sequence's drafts, for as long as that is likely to save time."""
        self._probabilities = {sequence: [] for sequence in most}
        live = list(most)
        for length in range(max(most.values())):
            live = [seq for seq in live if len(seq.drafts) == length < most[seq]]
            survivals = [prod(map(self.policy.chance, self._probabilities[seq])) for seq in live]
            if not (live and self.policy.is_worth(survivals)):
                return
            output = self._step(live, is_first=length == 0)
            # A guide may allow none of the tokens that the head can draft.
            for row in np.flatnonzero(np.isfinite(output.best_scores + output.log_probs)):
                sequence = live[row]
                sequence.drafts.append(int(output.token_ids[row]))
                sequence.cut_drafts_to_guide()
                self._probabilities[sequence].append(float(np.exp(output.log_probs[row])))

    def _step(self, sequences: list[Sequence], is_first: bool) -> StepOutput:
        batch = Batch(started=set(sequences) if is_first else set())
        for sequence in sequences:
            chunk = sequence.chunk_of((sequence.drafts or sequence.tokens)[-1:], 1)
            batch.chunks[sequence] = replace(chunk, start=chunk.start + len(sequence.drafts))
        with self.policy.paying(1):
            return self.executor.draft(self._input_batch.build(batch), is_first)
