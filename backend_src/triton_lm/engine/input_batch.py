"""Writes a scheduled batch down as arrays, for the executor.

A sequence's sampling values are written once, to its slot, when it starts to run. A step then
gathers them for all its rows at once. Only rows that need more than a draw are visited one by one.
"""

from dataclasses import replace
from hashlib import blake2b
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..api.request import Sampling
from ..executor.step import Cells, Draws, ForwardInput, Ints, SamplingInput, StepInput, ints
from .batch import Batch
from .beams import beam_input
from .guides import mask_input
from .logit_rows import LogitRow, bias_input, forced_input, numbers_of, penalty_input
from .sequence import Sequence

Array = NDArray[Any]


class InputBatch:
    def __init__(self, num_slots: int) -> None:
        self._sampling = np.zeros((num_slots, len(Sampling._fields)), np.float32)
        self._seeds = np.zeros(num_slots, np.uint64)
        self._needs_more = np.zeros(num_slots, bool)
        self._wants_states = np.zeros(num_slots, bool)

    def build(self, batch: Batch) -> StepInput:
        for sequence in batch.started:
            self._write(sequence)
        forward = ForwardInput.of(
            batch.chunks.values(),
            chain(*batch.block_copies.values()),
            batch.state_copies.values(),
            batch.freed_states,
            batch.snapshot_loads.values(),
            batch.snapshot_saves.items(),
        )
        wants_states = self._wants_states[forward.slots]
        if wants_states.any():
            hidden_rows = np.flatnonzero(wants_states.repeat(forward.num_tokens))
            forward = replace(forward, hidden_rows=hidden_rows)
        # For each logit row: its chunk, its slot, and the position after which it gives a token.
        owners = np.arange(len(batch.chunks)).repeat(forward.num_logits)
        slots = forward.slots[owners]
        offsets = forward.starts + forward.num_tokens - forward.num_logits.cumsum()
        positions = np.arange(len(owners)) + offsets[owners]
        draws = self._draws(slots, positions)
        numbers = self._needs_more[slots].nonzero()[0]
        next_token_ids = _next_token_ids(batch, forward)
        if not len(numbers):
            return StepInput(forward, SamplingInput(draws=draws), next_token_ids)
        sequences = list(batch.chunks)
        columns = numbers.tolist(), owners[numbers].tolist(), positions[numbers].tolist()
        rows = [
            LogitRow(number, sequences[owner], position)
            for number, owner, position in zip(*columns, strict=True)
        ]
        return StepInput(forward, _sampling_input(rows, draws), next_token_ids)

    def _write(self, sequence: Sequence) -> None:
        slot = sequence.slot
        request = sequence.request
        self._sampling[slot] = request.sampling
        key = blake2b(f"{request.seed} {sequence.index}".encode(), digest_size=8)
        self._seeds[slot] = int.from_bytes(key.digest(), "little")
        changes_scores = request.penalties or request.rules or request.beams or sequence.guide
        reports = request.scores_prompt or request.num_top_log_probs or request.with_ranks
        self._needs_more[slot] = bool(changes_scores or reports)
        self._wants_states[slot] = sequence.hidden_states is not None

    def _draws(self, slots: Ints, positions: Ints) -> Draws[Array] | None:
        """A row's seed comes from its request's seed, its sequence and its position alone."""
        temperatures = self._sampling[slots, 0]
        rows = temperatures.nonzero()[0]
        if not len(rows):
            return None
        seeds = _scramble(self._seeds[slots[rows]] + positions[rows].astype(np.uint64))
        columns = np.ascontiguousarray(self._sampling[slots[rows]].T)
        return Draws(rows, seeds.view(np.int64), *columns)


def _next_token_ids(batch: Batch, forward: ForwardInput) -> Ints:
    """A placeholder becomes token 0, which can only cost a draft."""
    chunks = () if forward.num_logits.all() else batch.chunks.items()
    return ints(max(0, seq.tokens[chunk.end]) for seq, chunk in chunks if not chunk.num_logits)


def _scramble(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """MurmurHash3's finalizer, which leaves no relation between the seeds of two positions."""
    for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        bits = (bits ^ bits >> np.uint64(33)) * np.uint64(factor)
    return bits ^ bits >> np.uint64(33)


def _sampling_input(rows: list[LogitRow], draws: Draws[Array] | None) -> SamplingInput[Array]:
    requests = [row.sequence.request for row in rows]
    generating = [row for row in rows if not row.is_in_prompt]
    return SamplingInput(
        num_top_log_probs=max(request.num_top_log_probs for request in requests),
        with_ranks=any(request.with_ranks for request in requests),
        scoring=_scoring_input([row for row in rows if row.is_in_prompt]),
        beams=beam_input(generating),
        biases=bias_input(generating),
        penalties=penalty_input(generating),
        forced=forced_input(generating),
        masks=mask_input(generating),
        draws=draws,
    )


def _scoring_input(rows: list[LogitRow]) -> Cells[Array] | None:
    token_ids = [row.sequence.tokens[row.position + 1] for row in rows]
    return Cells(numbers_of(rows), ints(token_ids)) if rows else None
