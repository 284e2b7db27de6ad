"""The sampler against transformers' logits processors."""

import pytest
import torch
from scipy.stats import chisquare
from torch.overrides import TorchFunctionMode
from transformers import (
    MinPLogitsWarper,
    NoBadWordsLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    SequenceBiasLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from tests.support.tiny import VOCAB, byte_level_tokenizer
from triton_lm.decoding import filters, generation
from triton_lm.decoding.drafts import Drafter
from triton_lm.decoding.sampler import Sampler
from triton_lm.request import Request
from triton_lm.scheduling.sequence import Batch, Chunk
from triton_lm.text.planning import Planner
from triton_lm.transfer import Upload

PLANNER = Planner(byte_level_tokenizer(), {}, VOCAB, 128, False)
PROMPT = [10, 11, 12, 10]


def random_logits(rows, vocab=VOCAB, spread=3, seed=0):
    return torch.randn(rows, vocab, generator=torch.Generator().manual_seed(seed)) * spread


def sample(logits, requests, generated=()):
    chunks = []
    for request in requests:
        (sequence,) = generation.start(
            PLANNER.plan(Request(input_ids=PROMPT, **request)), PLANNER.vocabulary, True
        )
        sequence.tokens += generated
        sequence.next_logit = len(sequence.tokens) - 1
        chunks.append(Chunk(sequence, sequence.next_logit, len(sequence.tokens)))
    return [
        row.token for row in Sampler(Batch(tuple(chunks)), Upload(logits.device), VOCAB).run(logits)
    ]


def warp(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    warpers = [
        TemperatureLogitsWarper(float(temperature)),
        TopKLogitsWarper(top_k or logits.shape[1]),
    ]
    for warper in (*warpers, TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
        logits = warper(None, logits)
    return logits


@pytest.mark.parametrize("spread", [0.5, 3, 8])
def test_filtered_distributions_equal_transformers(spread):
    settings = [(k, p, m) for k in (0, 2, 50) for p in (1, 0.1, 0.9) for m in (0, 0.05)]
    logits = random_logits(len(settings), 3000, spread)
    k, p, m = map(torch.tensor, zip(*settings, strict=True))
    got = filters.min_p(filters.top_p(filters.top_k(logits, k, 50), p), m)
    expected = torch.cat(
        [warp(row[None], 1, *each) for row, each in zip(logits, settings, strict=True)]
    )
    assert torch.equal(got, expected)


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, op, types, args=(), kwargs=None):
        self.names.append(op.__name__)
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(("spread", "sorts"), [(8, False), (0.1, True)])
def test_top_p_sorts_only_when_the_nucleus_is_wide(spread, sorts):
    with Calls() as calls:
        filters.top_p(random_logits(2, 50_000, spread), torch.tensor([0.9, 1.0]))
    assert ("sort" in calls.names) == sorts


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 2.0, "top_k": 12},
        {"temperature": 1.5, "top_p": 0.8, "min_p": 0.05},
    ],
)
def test_frequencies_pass_a_chi_square_test(settings):
    logits, draws = random_logits(1), 4000
    tokens = sample(logits.expand(draws, -1), [{**settings, "seed": seed} for seed in range(draws)])
    counts = torch.bincount(torch.tensor([token.id for token in tokens]), minlength=VOCAB).double()
    expected = warp(logits, **settings)[0].double().softmax(-1) * draws
    assert counts[expected == 0].sum() == 0
    common = expected >= 5
    observed, wanted = ([*x[common].tolist(), float(x[~common].sum())] for x in (counts, expected))
    bins = len(wanted) - (wanted[-1] == 0)
    assert chisquare(observed[:bins], wanted[:bins]).pvalue > 0.01


@pytest.mark.parametrize("seed", range(20))
def test_penalties_biases_and_bans_equal_transformers_and_openais_formula(seed):
    generated = [13, 13, 14, 11, 13, 15]
    logits = random_logits(1, spread=0.3, seed=seed)
    logits[0, 10:20] += 3 if seed % 2 else -1
    ids = torch.tensor([PROMPT + generated])
    expected = SequenceBiasLogitsProcessor({(10,): 1.5, (16,): -1.0})(ids, logits)
    expected = RepetitionPenaltyLogitsProcessor(1.3)(ids, expected)
    counts = torch.bincount(torch.tensor(generated), minlength=VOCAB)
    expected = expected + 0.3 * counts - 0.2 * (counts > 0)
    expected = NoBadWordsLogitsProcessor([[17], [15, 18], [14, 19]])(ids, expected)
    request = {
        "logit_bias": {10: 1.5, 16: -1},
        "repetition_penalty": 1.3,
        "frequency_penalty": -0.3,
        "presence_penalty": 0.2,
        "bad_sequences": [[17], [15, 18], [14, 19]],
    }
    # Banning the best tokens one after another reads off the order of the edited scores.
    order = expected[0].argsort(descending=True)[:6].tolist()
    requests = [
        request | {"bad_sequences": request["bad_sequences"] + [[t] for t in order[:n]]}
        for n in range(6)
    ]
    *edited, plain = sample(logits.expand(7, -1), [*requests, {}], generated)
    assert [token.id for token in edited] == order
    assert plain.id == logits.argmax()
    assert [t.log_prob for t in edited] == pytest.approx(logits.log_softmax(-1)[0, order].tolist())


def test_a_step_has_one_upload_and_one_download():
    requests = [
        {"temperature": 1, "top_k": 5, "top_p": 0.5, "repetition_penalty": 2},
        {"num_top_log_probs": 3},
    ]
    logits = random_logits(2)
    with Calls() as calls:
        sample(logits, requests)
    assert [name for name in calls.names if name in ("to", "tolist", "item", "cpu")] == [
        "to",
        "tolist",
    ]


def test_impossible_alternatives_stay_finite():
    logits = torch.full((1, VOCAB), -torch.inf)
    logits[0, 7] = 0
    (token,) = sample(logits, [{"num_top_log_probs": 2, "temperature": 1}])
    assert (token.id, [value for _, value in token.top]) == (7, [0, -9999])


def test_drafts_follow_the_last_match_and_back_off_after_misses():
    drafter, tokens = Drafter(), [1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 3, 4]
    assert drafter.propose(tokens[:9], 8) == []
    assert drafter.propose(tokens, 8) == [5, 6, 7]
    assert drafter.propose(tokens, 2) == [5, 6]
    for _ in range(3):
        drafter.learn(0)
    assert drafter.propose(tokens, 8) == []
    drafter.learn(1)
    assert drafter.propose(tokens, 8) == [5, 6, 7]
