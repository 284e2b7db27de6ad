"""The sampler against transformers' logits processors."""

from dataclasses import fields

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
from triton_lm.engine.drafts.lookup import PromptLookup
from triton_lm.engine.drafts.proposer import DraftRequest
from triton_lm.engine.scheduler import Batch
from triton_lm.engine.sequence import first_sequences
from triton_lm.engine.step_input import build_step_input
from triton_lm.engine.step_output import SampledRows
from triton_lm.executor.sampling.sampler import Sampler
from triton_lm.executor.step import Chunk, StepOutput, placeholder
from triton_lm.executor.transfer import Download
from triton_lm.kernels.cpu import sampling as cpu
from triton_lm.kernels.reference import sampling as reference
from triton_lm.kernels.reference.sampling import DrawInput
from triton_lm.kernels.table import Kernels
from triton_lm.text.planner import Planner

PLANNER = Planner(byte_level_tokenizer(), {}, VOCAB, 128, False)
PROMPT = [10, 11, 12, 10]


def random_logits(rows, vocab=VOCAB, spread=3, seed=0):
    return torch.randn(rows, vocab, generator=torch.Generator().manual_seed(seed)) * spread


def step_for(requests, generated=()):
    """One decoding row for each request."""
    chunks = {}
    for index, request in enumerate(requests):
        plan = PLANNER.plan(Request(input_ids=PROMPT, **request))
        (sequence,) = first_sequences(plan, PLANNER.vocabulary, True)
        sequence.tokens += generated
        sequence.slot, last = index, len(sequence.tokens) - 1
        chunks[sequence] = Chunk(sequence.tokens[last:], last, 1, sequence.block_table, index)
    return build_step_input(Batch(chunks))


def sample(logits, requests, generated=(), sampler=None):
    sampler = sampler or Sampler(VOCAB, len(requests), logits.device, Kernels())
    results = sampler.sample(logits, step_for(requests, generated), None)
    rows = SampledRows(StepOutput(**Download(results).wait()))
    return [rows.with_top(i, each.get("num_top_log_probs", 0)) for i, each in enumerate(requests)]


def warp(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    warpers = [
        TemperatureLogitsWarper(float(temperature)),
        TopKLogitsWarper(top_k or logits.shape[1]),
    ]
    for warper in (*warpers, TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
        logits = warper(None, logits)
    return logits


@pytest.mark.parametrize("spread", [0.5, 3, 8])
@pytest.mark.parametrize("ops", [reference, cpu])
def test_filtered_distributions_equal_transformers(ops, spread):
    settings = [(k, p, m) for k in (0, 2, 50) for p in (1, 0.1, 0.9) for m in (0, 0.05)]
    logits = random_logits(len(settings), 3000, spread)
    k, p, m = map(torch.tensor, zip(*settings, strict=True))
    got = ops.keep_likely(logits, DrawInput(None, None, None, k, p, m))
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
    off, p = torch.zeros(2), torch.tensor([0.9, 1.0])
    with Calls() as calls:
        cpu.keep_likely(random_logits(2, 50_000, spread), DrawInput(None, None, None, off, p, off))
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


def test_a_step_has_one_upload_and_one_download(monkeypatch):
    monkeypatch.setattr(cpu, "draw", reference.draw)  # only the CPU's own draw may read values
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
    meta, step = torch.device("meta"), step_for(requests, generated=[13, placeholder(1)])
    logits, sampled = (
        torch.empty(4, VOCAB, device=meta),
        torch.zeros(2, dtype=torch.int64, device=meta),
    )
    results = Sampler(VOCAB, 4, meta, Kernels()).sample(logits, step, sampled)
    assert results.keys() == {field.name for field in fields(StepOutput)}
    assert all(result.is_meta and len(result) == 4 for result in results.values())


def test_impossible_alternatives_stay_finite():
    logits = torch.full((1, VOCAB), -torch.inf)
    logits[0, 7] = 0
    (token,) = sample(logits, [{"num_top_log_probs": 2, "temperature": 1}])
    assert (token.id, [value for _, value in token.top]) == (7, [0, -9999])


def test_drafts_follow_the_last_match_and_back_off_after_misses():
    proposer, tokens = PromptLookup(), [1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 3, 4]

    def propose(tokens, most):
        return proposer.propose([DraftRequest(PLANNER, tokens, most)])[0]

    assert propose(tokens[:9], 8) == []
    assert propose(tokens, 8) == [5, 6, 7]
    assert propose(tokens, 2) == [5, 6]
    for _ in range(3):
        proposer.learn(PLANNER, 0)
    assert propose(tokens, 8) == []
    proposer.learn(PLANNER, 1)
    assert propose(tokens, 8) == [5, 6, 7]
