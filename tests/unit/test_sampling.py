"""The sampler against transformers' logits processors."""

from dataclasses import fields
from itertools import product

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
from triton_lm.api.request import Request
from triton_lm.engine.batch import Batch
from triton_lm.engine.drafts.lookup import PromptLookup
from triton_lm.engine.drafts.proposer import DraftRequest
from triton_lm.engine.input_batch import InputBatch
from triton_lm.engine.sampled import SampledRows
from triton_lm.engine.sequence import first_sequences
from triton_lm.executor.sampling.sampler import Sampler
from triton_lm.executor.step import StepOutput, placeholder
from triton_lm.executor.transfer import Download
from triton_lm.frontend.input_processor import InputProcessor
from triton_lm.kernels.cpu import sampling as cpu
from triton_lm.kernels.reference import sampling as reference
from triton_lm.kernels.reference.sampling import DrawInput
from triton_lm.kernels.table import Kernels

PROCESSOR = InputProcessor(byte_level_tokenizer(), {}, VOCAB, 128, False)
TEXT_TOOLS = PROCESSOR.text_tools()
PROMPT = [10, 11, 12, 10]


def random_logits(rows, vocab=VOCAB, spread=3, seed=0):
    return torch.randn(rows, vocab, generator=torch.Generator().manual_seed(seed)) * spread


def step_for(requests, generated=()):
    """One decoding row for each of the requests' sequences."""
    batch = Batch()
    for request in requests:
        processed = PROCESSOR.process(Request(input_ids=PROMPT, **request))
        TEXT_TOOLS.prepare(processed.engine)
        for sequence in first_sequences(processed.engine, True):
            sequence.tokens += generated
            sequence.slot = len(batch.chunks)
            sequence.num_computed = sequence.next_logit = len(sequence.tokens) - 1
            batch.started.add(sequence)
            batch.chunks[sequence] = sequence.chunk(len(sequence.tokens))
    step = InputBatch(len(batch.chunks)).build(batch)
    return step, [sequence.request for sequence in batch.chunks]


def sample(logits, requests, generated=(), sampler=None):
    sampler = sampler or Sampler(VOCAB, len(requests), logits.device, Kernels(draw=cpu.draw))
    step, requests = step_for(requests, generated)
    rows = SampledRows(StepOutput(**Download(sampler.sample(logits, step, None)).wait()))
    return [rows.token(row, request) for row, request in enumerate(requests)]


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
    got = reference.keep_likely(logits, DrawInput(None, None, None, k, p, m))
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


@pytest.mark.parametrize("vocab", [5, 1000, 50_257])
@pytest.mark.parametrize("spread", [0.1, 3, 40])
def test_the_cpu_kernel_draws_the_references_tokens(vocab, spread):
    settings = [*product((0.3, 1.4), (0, 2, 4), (1, 0.01, 0.9), (0, 0.05))]
    logits = random_logits(len(settings) + 1, vocab, spread)
    logits[::2] = logits[::2].round()  # ties
    logits[::3, 1] = -torch.inf
    rows = torch.arange(len(settings), 0, -1)
    draws = DrawInput(rows, rows * -(7**20), *torch.tensor(settings).T)
    assert cpu.draw(logits, draws).tolist() == reference.draw(logits, draws).tolist()


@pytest.mark.parametrize("score", [torch.nan, torch.inf, -torch.inf])
def test_the_cpu_kernel_gives_some_token_for_a_row_that_is_not_finite(score):
    logits = torch.full((2, 100), score)
    logits[1, :50] = 0
    settings = torch.tensor([[1.0, 5, 0.5, 0.1]] * 2).T
    tokens = cpu.draw(logits, DrawInput(torch.arange(2), torch.arange(2), *settings))
    assert all(0 <= token < 100 for token in tokens)


def test_a_sequences_positions_get_unrelated_noise():
    request = [{"temperature": 1, "seed": 5}]
    flat = torch.zeros(1, VOCAB)
    tokens = [sample(flat, request, generated=[7] * count)[0].id for count in range(400)]
    steps = torch.tensor(tokens).diff() % 8
    assert chisquare(steps.bincount(minlength=8)).pvalue > 0.01


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 2.0, "top_k": 12},
        {"temperature": 1.5, "top_p": 0.8, "min_p": 0.05},
    ],
)
def test_frequencies_pass_a_chi_square_test(settings):
    logits, draws = random_logits(1), 20_000
    requests = [
        {**settings, "seed": seed, "num_return_sequences": 10} for seed in range(draws // 10)
    ]
    tokens = sample(logits.expand(draws, -1), requests)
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
    logits, sampler = random_logits(2), Sampler(VOCAB, 2, torch.device("cpu"), Kernels())
    with Calls() as calls:
        sample(logits, requests, sampler=sampler)
    copies = [name for name in calls.names if name in ("to", "tolist", "item", "cpu")]
    assert copies == ["to", "to"]


def test_the_sampler_reads_nothing_on_the_host_and_keeps_to_its_device():
    requests = [
        {"temperature": 1, "top_k": 5, "top_p": 0.5, "min_p": 0.1, "repetition_penalty": 2},
        {"num_top_log_probs": 3, "describe_tokens": True, "presence_penalty": 1, "min_tokens": 9},
        {"beam_width": 2, "logit_bias": {7: 1}},
        {"guided_decoding_guide_type": "json"},
    ]
    meta, (step, _) = torch.device("meta"), step_for(requests, generated=[13, placeholder(1)])
    logits, sampled = (
        torch.empty(4, VOCAB, device=meta),
        torch.zeros(2, dtype=torch.int64, device=meta),
    )
    results = Sampler(VOCAB, 4, meta, Kernels()).sample(logits, step, sampled)
    from_the_runner = {"hidden_states", "pooled"}
    assert results.keys() == {field.name for field in fields(StepOutput)} - from_the_runner
    assert all(result.is_meta and len(result) == 4 for result in results.values())


def test_impossible_alternatives_stay_finite():
    logits = torch.full((1, VOCAB), -torch.inf)
    logits[0, 7] = 0
    (token,) = sample(logits, [{"num_top_log_probs": 2, "temperature": 1}])
    assert (token.id, [value for _, value in token.top]) == (7, [0, -9999])


def test_drafts_follow_the_last_match_and_back_off_after_misses():
    proposer, tokens = PromptLookup(), [1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 3, 4]

    def propose(tokens, most):
        return proposer.propose([DraftRequest(PROCESSOR, tokens, most)])[0]

    assert propose(tokens[:9], 8) == []
    assert propose(tokens, 8) == [5, 6, 7]
    assert propose(tokens, 2) == [5, 6]
    for _ in range(3):
        proposer.learn(PROCESSOR, 0)
    assert propose(tokens, 8) == []
    proposer.learn(PROCESSOR, 1)
    assert propose(tokens, 8) == [5, 6, 7]
