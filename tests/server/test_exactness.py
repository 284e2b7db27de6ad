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
TIGHT = {"smollm2-135m-instruct": "9MiB", "gpt2": "14MiB", "pythia-70m": "5MiB"}  # 12 or 13 pages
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
def expected(name):
    model = reference(MODELS[name])
    ids = [model.greedy(*prompt) for prompt in PROMPTS]

    def score(model):
        return [model.chosen(prompt, new) for new, (prompt, _) in zip(ids, PROMPTS, strict=True)]

    if name != "pythia-70m":
        return [(*each, 1e-3) for each in zip(ids, score(model), strict=True)]
    # Its logits are so large that transformers' own fp32 rounding exceeds 1e-3. So the values come
    # from fp64, and we may be no further from them than transformers is.
    exact = score(Reference(PYTHIA, torch.float64))
    rounding = np.abs(np.concatenate(score(model)) - np.concatenate(exact)).max()
    return [(*each, max(1e-3, rounding)) for each in zip(ids, exact, strict=True)]


def check(client, model, name, workers):
    def ask(prompt):
        return client.generate(
            model, text_input=prompt[0], max_tokens=prompt[1], return_log_probs=True
        )

    with ThreadPoolExecutor(workers) as pool:
        replies = list(pool.map(ask, PROMPTS))
    for reply, (ids, log_probs, tolerance) in zip(replies, expected(name), strict=True):
        assert np.ravel(reply["output_ids"]).tolist() == ids
        assert np.ravel(reply["output_log_probs"]) == pytest.approx(log_probs, abs=tolerance)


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
    assert reply["output_ids"][0, 0].tolist() == expected("gpt2")[0][0]
    assert "stream: must be false" in more.refusal("gpt2-tight", text_input="a", stream=True)
