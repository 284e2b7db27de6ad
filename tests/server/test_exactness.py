"""Real checkpoints through the server, against transformers."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.support.reference import GPT2, PYTHIA, SMOL, reference
from tests.support.tiny import TEXT

MODELS = {"smollm2-135m-instruct": SMOL, "gpt2": GPT2, "pythia-70m": PYTHIA}
WORDS = TEXT.split()
PROMPTS = [
    ("def fib(n):", 24),
    ("Où est la gare ? 駅はどこですか", 10),
    *((" ".join(WORDS[90 * i : 90 * i + 3 + 5 * i]), 22 - i) for i in range(14)),
]


@functools.cache
def expected(name, prompt, answer, dtype):
    """The greedy choice at each of the answer's positions, and the answer's log-probs.

    If every token is the choice after those before it, the answer is transformers' greedy one.
    """
    model = reference(MODELS[name]) if dtype == torch.float32 else reference(MODELS[name], dtype)
    log_probs = model.log_probs([*model.encode(prompt), *answer[:-1]], last=len(answer))
    return tuple(log_probs.argmax(-1).tolist()), log_probs[range(len(answer)), answer].tolist()


def expected_scores(name, pairs, dtype=torch.float32):
    return np.concatenate([expected(name, prompt, answer, dtype)[1] for prompt, answer in pairs])


def check(server, name, workers):
    def ask(prompt):
        return server.generate(
            name, text_input=prompt[0], max_tokens=prompt[1], return_log_probs=True
        )

    prompts = PROMPTS if workers > 1 else PROMPTS[::5]
    with ThreadPoolExecutor(workers) as pool:
        replies = list(pool.map(ask, prompts))
    eos = reference(MODELS[name]).model.generation_config.eos_token_id
    pairs = []
    for (prompt, most), reply in zip(prompts, replies, strict=True):
        answer = tuple(np.ravel(reply["output_ids"]).tolist())
        assert answer == expected(name, prompt, answer, torch.float32)[0]
        assert len(answer) == min(most, [*answer, eos].index(eos) + 1)
        pairs.append((prompt, answer))

    scores = expected_scores(name, pairs)
    tolerance = 1e-3
    if name == "pythia-70m":
        # Its logits are so large that transformers' own fp32 rounding exceeds 1e-3. So the values
        # come from fp64, and we may be no further from them than transformers is.
        exact = expected_scores(name, pairs, torch.float64)
        tolerance = max(tolerance, np.abs(scores - exact).max())
        scores = exact
    ours = np.concatenate([np.ravel(reply["output_log_probs"]) for reply in replies])
    assert ours == pytest.approx(scores, abs=tolerance)


@pytest.mark.parametrize("workers", [16, 1], ids=["together", "alone"])
@pytest.mark.parametrize("name", ["smollm2-135m-instruct", "gpt2"])
def test_greedy_output_equals_transformers(server, name, workers):
    check(server, name, workers)


def test_it_still_does_when_the_cache_is_so_small_that_it_preempts(server):
    check(server, "pythia-70m", workers=1)
    check(server, "pythia-70m", workers=16)
    server.wait_until_idle("pythia-70m")
    assert server.metric("preemptions_total", "pythia-70m") > 0


def test_without_streaming_one_model_serves_infer_and_refuses_to_stream(server):
    assert not server.grpc.is_model_ready("pythia-70m-unary")
    reply = server.infer("pythia-70m", text_input=PROMPTS[0][0], max_tokens=PROMPTS[0][1])
    assert reply["output_ids"][0, 0].tolist() == reference(PYTHIA).greedy(*PROMPTS[0])
    assert "stream: must be false" in server.refusal("pythia-70m", text_input="a", stream=True)
