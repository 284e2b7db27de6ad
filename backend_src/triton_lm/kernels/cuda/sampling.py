"""Penalties and the draw in one launch each, with the reference's signatures. Nothing is sorted."""

import triton
import triton.language as tl
from torch import Tensor

from ..reference import sampling as reference
from ..reference.sampling import DrawInput, PenaltyInput
from .launch import launch, wait_for_inputs

_TILE = 4096  # tokens of the vocabulary
_INFINITY = tl.constexpr(float("inf"))
_INCREMENT = tl.constexpr(reference.INCREMENT)
_FIRST_FACTOR = tl.constexpr(reference.FIRST_FACTOR + 2**64)
_SECOND_FACTOR = tl.constexpr(reference.SECOND_FACTOR + 2**64)


# The rows' settings are parts of one upload, so their alignment changes from step to step.
@triton.jit(do_not_specialize=["rows", "table_rows", "repetition", "presence", "frequency"])
def penalize_kernel(
    scores: tl.tensor, rows: tl.tensor, table_rows: tl.tensor, seen: tl.tensor, counts: tl.tensor,
    repetition: tl.tensor, presence: tl.tensor, frequency: tl.tensor, vocab: tl.tensor,
    TILE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Few tokens have been seen, and only their scores and counts are touched."""
    wait_for_inputs(PDL)
    index, tokens = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    cells, at = tl.load(table_rows + index) * vocab + tokens, tl.load(rows + index) * vocab + tokens
    is_seen = tl.load(seen + cells, mask=tokens < vocab, other=0) != 0
    score, count = tl.load(scores + at, is_seen, other=0.0), tl.load(counts + cells, is_seen, 0.0)
    factor = tl.load(repetition + index)
    score = tl.where(score < 0, score * factor, score / factor)
    amount = tl.load(presence + index) + count * tl.load(frequency + index)
    tl.store(scores + at, tl.where(count > 0, score - amount, score), mask=is_seen)


def penalize(scores: Tensor, penalties: PenaltyInput) -> None:
    vocab = scores.shape[1]
    grid = (len(penalties.rows), triton.cdiv(vocab, _TILE))
    launch(penalize_kernel, grid, scores, *penalties, vocab, TILE=_TILE, num_warps=8)


@triton.jit
def _load_scores(row: tl.tensor, tokens: tl.tensor, vocab: tl.tensor) -> tl.tensor:
    """NaN and plus infinity count as banned, so that every search below ends."""
    scores = tl.load(row + tokens, mask=tokens < vocab, other=-_INFINITY)
    return tl.where(scores < _INFINITY, scores, -_INFINITY)


@triton.jit
def _split_at(row: tl.tensor, vocab: tl.tensor, pivot: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """How many scores are above the pivot, the least of those, and the greatest of the others."""
    count = tl.zeros([TILE], tl.int32)
    least = tl.full([TILE], _INFINITY, tl.float32)
    greatest = tl.full([TILE], -_INFINITY, tl.float32)
    for start in range(0, vocab, TILE):
        scores = _load_scores(row, start + tl.arange(0, TILE), vocab)
        count += (scores > pivot).to(tl.int32)
        least = tl.minimum(least, tl.where(scores > pivot, scores, _INFINITY))
        greatest = tl.maximum(greatest, tl.where(scores > pivot, -_INFINITY, scores))
    return tl.sum(count), tl.min(least), tl.max(greatest)


@triton.jit
def _kth_best(
    row: tl.tensor, vocab: tl.tensor, k: tl.tensor, high: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """Bisects below the best score, `high`. Both bounds are always scores of the row."""
    _, low, _ = _split_at(row, vocab, -_INFINITY, TILE)
    while low < high:
        middle = low / 2 + high / 2
        middle = tl.where((low < middle) & (middle < high), middle, low)
        count, above, below = _split_at(row, vocab, middle, TILE)
        low, high = tl.where(count >= k, above, low), tl.where(count >= k, high, below)
    return low


@triton.jit
def _gumbel(seed: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """The noise that the reference's `uniform` and `gumbel_max` add."""
    bits = (seed + (tokens + 1).to(tl.int64) * _INCREMENT).to(tl.uint64, bitcast=True)
    bits = (bits ^ (bits >> 30)) * _FIRST_FACTOR
    bits = (bits ^ (bits >> 27)) * _SECOND_FACTOR
    uniform = (bits >> 40).to(tl.int32).to(tl.float32) * 2.0**-24
    return -tl.log(-tl.log(tl.maximum(uniform, 1e-20)))


@triton.jit(do_not_specialize=DrawInput._fields)
def draw_kernel(
    all_scores: tl.tensor, rows: tl.tensor, seeds: tl.tensor, temperature: tl.tensor,
    top_k: tl.tensor, top_p: tl.tensor, min_p: tl.tensor, token_ids: tl.tensor, vocab: tl.tensor,
    TILE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program draws one row's token, without ever finding the edge of the nucleus.

    It takes the candidate with the best noisy score, and adds up the probability of all likelier
    tokens. If that is below top_p, the candidate is in the nucleus, and so is the nucleus's own
    winner. Otherwise only the likelier tokens stay candidates, and it tries again with the same
    noise. A top_p of 0.9 takes 1.1 rounds on average.
    """
    wait_for_inputs(PDL)
    index = tl.program_id(0)
    row, seed = all_scores + tl.load(rows + index) * vocab, tl.load(seeds + index)
    sharpness = 1 / tl.load(temperature + index)
    k = tl.load(top_k + index)
    p = tl.load(top_p + index)
    least_log_ratio = tl.log(tl.maximum(tl.load(min_p + index), 1e-37))

    _, _, best = _split_at(row, vocab, _INFINITY, TILE)
    kth, rejected = tl.full([], -_INFINITY, tl.float32), tl.full([], -_INFINITY, tl.float32)
    if k > 0:
        kth = _kth_best(row, vocab, k, best, TILE)
    token, searching = 0, best > -_INFINITY
    while searching:
        top, winners = tl.full([TILE], -_INFINITY, tl.float32), tl.zeros([TILE], tl.int32)
        for start in range(0, vocab, TILE):
            tokens = start + tl.arange(0, TILE)
            scores = _load_scores(row, tokens, vocab)
            log_ratios = (scores - best) * sharpness  # of each probability to the best one
            is_candidate = (scores >= kth) & (scores > rejected) & (log_ratios >= least_log_ratio)
            noisy = tl.where(is_candidate, log_ratios + _gumbel(seed, tokens), -_INFINITY)
            top, winners = tl.maximum(top, noisy), tl.where(noisy > top, tokens, winners)
        token = tl.min(tl.where(top == tl.max(top), winners, vocab))
        rejected = tl.load(row + token)  # if there is another round
        searching = (p < 1) & (rejected < best)
        if searching:
            total, likelier = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
            for start in range(0, vocab, TILE):
                scores = _load_scores(row, start + tl.arange(0, TILE), vocab)
                weights = tl.where(scores >= kth, tl.exp((scores - best) * sharpness), 0.0)
                total += weights
                likelier += tl.where(scores > rejected, weights, 0.0)
            searching = tl.sum(likelier) >= p * tl.sum(total)
    tl.store(token_ids + index, token)


def draw(scores: Tensor, draws: DrawInput) -> Tensor:
    token_ids = draws.rows.new_empty(len(draws.rows))
    launch(
        *(draw_kernel, (len(token_ids),), scores.contiguous(), *draws, token_ids, scores.shape[1]),
        TILE=_TILE,
        num_warps=16,
    )
    return token_ids
