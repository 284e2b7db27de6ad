"""The sampler's CUDA kernels against their references, and the reference's noise."""

import random
from itertools import product

import pytest
import torch
from torch.testing import assert_close

from tests.support.cuda import DEVICE
from triton_lm.kernels.cuda import sampling as cuda
from triton_lm.kernels.reference import sampling as reference
from triton_lm.kernels.reference.sampling import DrawInput, PenaltyInput

pytestmark = pytest.mark.kernel
VOCAB = 128_256 if DEVICE == "cuda" else 5003  # two tiles


def draws_for(settings, rows=None):
    """Each of `settings` is a temperature, top_k, top_p and min_p."""
    rng = random.Random(0)
    seeds = torch.tensor([rng.randrange(-(2**63), 2**63) for _ in settings])
    rows = torch.arange(len(settings)) if rows is None else rows
    return DrawInput(*(x.to(DEVICE) for x in (rows, seeds, *torch.tensor(settings).T.contiguous())))


def random_scores(rows, spread, vocab=VOCAB):
    """Rounded as a model's logits are, so that many tie."""
    scores = torch.randn(rows, vocab, generator=torch.Generator().manual_seed(0)) * spread
    return scores.bfloat16().float().to(DEVICE)


@pytest.mark.parametrize("spread", [0.3, 4])
def test_draws_equal_the_reference_in_any_batch(spread):
    settings = list(product([0.7], (0, 3, 200), (1, 0.05, 0.9), (0, 0.1)))
    settings += [(1e-4, 0, 0.5, 0), (50, VOCAB - 1, 1, 0), (1, 0, 1e-9, 0), (1, 0, 1, 1)]
    scores = random_scores(len(settings) + 1, spread)
    scores[::3, 5:] = -torch.inf  # fewer tokens are allowed than top_k asks for
    draws = draws_for(settings, rows=torch.arange(len(settings), 0, -1))
    tokens = cuda.draw(scores, draws)
    assert tokens.tolist() == reference.draw(scores, draws).tolist()
    assert cuda.draw(scores, DrawInput(*(x[7:9] for x in draws))).tolist() == tokens[7:9].tolist()


def test_broken_rows_end_with_a_token_of_the_vocabulary():
    scores = random_scores(4, 1)
    scores[0], scores[1], scores[2, ::2], scores[3, 9] = -torch.inf, torch.nan, torch.nan, torch.inf
    tokens = cuda.draw(scores, draws_for([(1, 5, 0.5, 0.1)] * 4))
    assert all(0 <= token < VOCAB for token in tokens.tolist())


def test_the_noise_is_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    got = reference.uniform(torch.tensor([1234567]), 3)[0] * 2**24
    assert got.tolist() == [value >> 40 for value in published]


def test_frequencies_pass_a_chi_square_test():
    """The interpreter is too slow for this many rows, and the reference gives the same tokens."""
    scores, count = random_scores(1, 1, vocab=60), 20_000
    draws = draws_for([(1.3, 40, 0.9, 0)] * count, rows=torch.zeros(count, dtype=torch.int64))
    tokens = (cuda if DEVICE == "cuda" else reference).draw(scores, draws)
    kept = reference.keep_likely(scores / 1.3, DrawInput(*(x[:1] for x in draws)))[0].cpu()
    counts = torch.bincount(tokens, minlength=60).cpu()
    assert counts[kept.isinf()].sum() == 0
    expected = kept[kept.isfinite()].double().softmax(-1) * count
    chi_square = ((counts[kept.isfinite()] - expected).square() / expected).sum()
    freedom = chi_square.new_tensor(len(expected) - 1)
    assert torch.special.gammaincc(freedom / 2, chi_square / 2) > 0.01  # the p-value


def test_penalties_equal_the_reference():
    scores, counts = random_scores(4, 3), random_scores(5, 1).flip(1).round()
    scores[:, :9] = -torch.inf
    rows, table_rows = torch.tensor([[3, 0, 1], [4, 2, 2]], device=DEVICE)
    amounts = torch.tensor([[1.3, 1, 0.5], [0, 0.4, -1], [0, -0.2, 2]], device=DEVICE)
    penalties = PenaltyInput(rows, table_rows, counts >= 0, counts.clamp(min=0), *amounts)
    cuda.penalize(got := scores.clone(), penalties)
    reference.penalize(scores, penalties)
    assert_close(got, scores)
