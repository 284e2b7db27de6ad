"""Writes a scheduled batch down as arrays, for the executor."""

from hashlib import blake2b
from math import inf
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..executor.step import (
    Beams,
    Biases,
    Draws,
    Forced,
    ForwardInput,
    Masks,
    Penalties,
    SamplingInput,
    Scoring,
    StepInput,
    ints,
)
from ..text.token_rules import TokenRules
from .beams import num_candidates
from .scheduler import Batch
from .sequence import Sequence

Array = NDArray[Any]


# A row's number in the step's logits, its sequence, and the position after which it gives a token.
_Row = tuple[int, Sequence, int]


def build_step_input(batch: Batch) -> StepInput:
    copies = batch.block_copies.values(), batch.state_copies.values()
    snapshots = batch.snapshot_loads.values(), batch.snapshot_saves.items()
    forward = ForwardInput.of(batch.chunks.values(), *copies, batch.freed_states, *snapshots)
    rows, in_prompt, number = list[_Row](), list[_Row](), 0
    for sequence, chunk in batch.chunks.items():
        if sequence.plan.is_plain_greedy:
            number += chunk.num_logits
            continue
        end, last_of_prompt = chunk.start + len(chunk.token_ids), len(sequence.plan.prompt) - 1
        for position in range(end - chunk.num_logits, end):
            (in_prompt if position < last_of_prompt else rows).append((number, sequence, position))
            number += 1
    return StepInput(forward, _sampling(rows, in_prompt) if rows or in_prompt else SamplingInput())


def _sampling(rows: list[_Row], in_prompt: list[_Row]) -> SamplingInput[Array]:
    requests = [sequence.plan.request for _, sequence, _ in rows + in_prompt]
    return SamplingInput(
        num_top_log_probs=max([request.num_top_log_probs for request in requests]),
        with_ranks=any(request.describe_tokens for request in requests),
        scoring=_scoring(in_prompt),
        beams=_beams([row for row in rows if row[1].plan.request.beam_width > 1]),
        biases=_biases([row for row in rows if row[1].plan.has_biases]),
        penalties=_penalties([row for row in rows if row[1].plan.has_penalties]),
        forced=_forced(rows),
        masks=_masks(rows),
        draws=_draws([row for row in rows if row[1].plan.sampling.temperature]),
    )


def _numbers(rows: list[_Row]) -> Array:
    return ints([number for number, _, _ in rows])


def _scoring(rows: list[_Row]) -> Scoring[Array] | None:
    token_ids = [sequence.tokens[position + 1] for _, sequence, position in rows]
    return Scoring(_numbers(rows), ints(token_ids)) if rows else None


def _beams(rows: list[_Row]) -> Beams[Array] | None:
    if not rows:
        return None
    widths = [num_candidates(sequence.plan) for _, sequence, _ in rows]
    renormalized = [row for row in rows if (rules := _rules(row[1])) and rules.renormalize]
    return Beams(_numbers(rows), max(widths), _numbers(renormalized) if renormalized else None)


def _rules(sequence: Sequence) -> TokenRules | None:
    """No rule holds while token healing has the model write the prompt's end again."""
    return None if sequence.plan.healed and sequence.guide else sequence.plan.rules


def _forced(rows: list[_Row]) -> Forced[Array] | None:
    cells = [
        (number, token)
        for number, sequence, position in rows
        if _rules(sequence)
        for token in sequence.plan.forced(position + 1)
    ]
    return Forced(*map(ints, zip(*cells, strict=True))) if cells else None


def _biases(rows: list[_Row]) -> Biases[Array] | None:
    """`logit_bias`, the plan's rules, and the bans from bad words and from `min_tokens`."""
    entries: list[tuple[int, int, float]] = []
    for number, sequence, position in rows:
        plan = sequence.plan
        if plan.request.logit_bias:
            entries += [(number, token, bias) for token, bias in plan.request.logit_bias.items()]
        for length, banned_after in plan.banned.items():
            recent = (
                sequence.tokens[-length:] + _drafts_before(sequence, position) if length else []
            )
            entries += [
                (number, token, -inf) for token in banned_after.get(tuple(recent[-length:]), ())
            ]
        if position + 1 - len(plan.prompt) < plan.request.min_tokens:
            entries += [(number, token, -inf) for token in plan.eos_ids]
        if rules := _rules(sequence):
            biases = rules.biases(position + 1, _recent(sequence, position, rules.lookback))
            entries += [(number, token, amount) for token, amount in biases]
    if not entries:
        return None
    numbers, token_ids, amounts = zip(*entries, strict=True)
    return Biases(ints(numbers), ints(token_ids), np.array(amounts, np.float32))


def _recent(sequence: Sequence, position: int, lookback: int) -> list[int]:
    """That many of the prompt's last tokens and the output up to `position`, or none for 0."""
    if not lookback:
        return []
    start = max(0, len(sequence.plan.prompt) - lookback)
    return sequence.tokens[start:] + _drafts_before(sequence, position)


def _drafts_before(sequence: Sequence, position: int) -> list[int]:
    """The drafts that the row at `position` takes to be right."""
    return sequence.drafts[: position + 1 - len(sequence.tokens)]


def _penalties(rows: list[_Row]) -> Penalties[Array] | None:
    """Sends only the tokens that the executor has not counted, so history costs nothing."""
    if not rows:
        return None
    states, cleared, amounts = list[int](), list[int](), list[float]()
    prompts, outputs, drafts = list[int](), list[int](), list[int]()  # pairs, one after another
    for index, (_, sequence, position) in enumerate(rows):
        plan, state = sequence.plan, sequence.slot
        assert state is not None
        states.append(state)
        amounts += plan.penalties
        if not sequence.num_counted:
            cleared.append(state)
            prompts += [x for token in set(plan.prompt) for x in (state, token)]
            sequence.num_counted = len(plan.prompt)
        for token in sequence.tokens[sequence.num_counted :]:
            outputs += state, token
        sequence.num_counted = len(sequence.tokens)
        if sequence.drafts:
            drafts += [x for token in _drafts_before(sequence, position) for x in (index, token)]
    repetition, presence, frequency = np.array(amounts, np.float32).reshape(-1, 3).T.copy()
    return Penalties(
        rows=_numbers(rows),
        slots=ints(states),
        repetition=repetition,
        presence=presence,
        frequency=frequency,
        cleared_states=ints(cleared),
        prompt_tokens=ints(prompts).reshape(-1, 2),
        output_tokens=ints(outputs).reshape(-1, 2),
        draft_tokens=ints(drafts).reshape(-1, 2),
    )


def _masks(rows: list[_Row]) -> Masks[Array] | None:
    masks = {number: sequence.guide.mask() for number, sequence, _ in rows if sequence.guide}
    return Masks(ints(masks), np.stack([*masks.values()])) if masks else None


def _draws(rows: list[_Row]) -> Draws[Array] | None:
    """A row's seed comes from its request's seed, its sequence and its position, and no more."""
    if not rows:
        return None
    keys = (f"{each.plan.seed} {each.index} {position}".encode() for _, each, position in rows)
    seeds = np.frombuffer(b"".join(blake2b(key, digest_size=8).digest() for key in keys), "<i8")
    settings = [sequence.plan.sampling for _, sequence, _ in rows]
    columns = np.array([*zip(*settings, strict=True)], np.float32)
    return Draws(_numbers(rows), seeds, **dict(zip(settings[0]._fields, columns, strict=True)))
