"""Real checkpoints through the server, against transformers."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.support.reference import GPT2, PYTHIA, SMOL, Reference, reference
from tests.support.server import build, serving
from tests.support.tiny import TEXT

MODELS = {"smollm2-135m-instruct": SMOL, "gpt2": GPT2, "pythia-70m": PYTHIA}
TIGHT = {"smollm2-135m-instruct": "9MiB", "gpt2": "14MiB", "pythia-70m": "5MiB"}  # 12 or 13 blocks
WORDS = TEXT.split()
PROMPTS = [
    ("def fib(n):", 24),
    ("Où est la gare ? 駅はどこですか", 10),
    *((" ".join(WORDS[90 * i : 90 * i + 3 + 5 * i]), 22 - i) for i in range(14)),
]


@pytest.fixture(scope="module")
def more(tmp_path_factory):
    repository = tmp_path_factory.mktemp("exactness") / "repository"
    build(repository, PYTHIA, "--precision", "fp32", "--kv-cache-memory", "1GiB")
    for name, checkpoint in MODELS.items():
        tight = ("--kv-cache-memory", TIGHT[name], "--max-batch-tokens", 48, "--no-streaming")
        build(repository, checkpoint, "--name", f"{name}-tight", "--precision", "fp32", *tight)
    with serving(repository) as client:
        yield client


@functools.cache
def expected(name, answers):
    """For each answer: the greedy choice at each of its positions, log-probs, and a tolerance.

    If every token is the choice after those before it, the answer is transformers' greedy one.
    """

    def rows(model):
        prompts = (model.encode(prompt) for prompt, _ in PROMPTS)
        for prompt, new in zip(prompts, answers, strict=True):
            log_probs = model.log_probs([*prompt, *new[:-1]], last=len(new))
            yield log_probs.argmax(-1).tolist(), log_probs[range(len(new)), new].tolist()

    ids, scores = zip(*rows(reference(MODELS[name])), strict=True)
    if name != "pythia-70m":
        return ids, scores, 1e-3
    # Its logits are so large that transformers' own fp32 rounding exceeds 1e-3. So the values come
    # from fp64, and we may be no further from them than transformers is.
    exact = [values for _, values in rows(Reference(PYTHIA, torch.float64))]
    return ids, exact, max(1e-3, np.abs(np.concatenate(scores) - np.concatenate(exact)).max())


def check(client, model, name, workers):
    def ask(prompt):
        return client.generate(
            model, text_input=prompt[0], max_tokens=prompt[1], return_log_probs=True
        )

    with ThreadPoolExecutor(workers) as pool:
        replies = list(pool.map(ask, PROMPTS))
    answers = tuple(tuple(np.ravel(reply["output_ids"]).tolist()) for reply in replies)
    greedy, log_probs, tolerance = expected(name, answers)
    assert [*map(list, answers)] == [*greedy]
    eos = reference(MODELS[name]).model.generation_config.eos_token_id
    for reply, ids, values, (_, most) in zip(replies, greedy, log_probs, PROMPTS, strict=True):
        assert len(ids) == min(most, [*ids, eos].index(eos) + 1)
        assert np.ravel(reply["output_log_probs"]) == pytest.approx(values, abs=tolerance)


@pytest.mark.parametrize("workers", [16, 1], ids=["together", "alone"])
@pytest.mark.parametrize("name", MODELS)
def test_greedy_output_equals_transformers(server, more, name, workers):
    check(more if name == "pythia-70m" else server, name, name, workers)


@pytest.mark.parametrize("name", MODELS)
def test_it_still_does_when_the_cache_is_so_small_that_it_preempts(more, name):
    check(more, f"{name}-tight", name, workers=16)
    more.wait_until_idle(f"{name}-tight")
    assert more.metric("preemptions_total", f"{name}-tight") > 0


def test_without_streaming_one_model_serves_infer_and_refuses_to_stream(more):
    assert not more.grpc.is_model_ready("gpt2-tight-unary")
    reply = more.infer("gpt2-tight", text_input=PROMPTS[0][0], max_tokens=PROMPTS[0][1])
    assert reply["output_ids"][0, 0].tolist() == reference(GPT2).greedy(*PROMPTS[0])
    assert "stream: must be false" in more.refusal("gpt2-tight", text_input="a", stream=True)
