"""Random prompts, and the check that an engine answers them as transformers does."""

import random

import pytest

from triton_lm.api.request import Request
from triton_lm.frontend.engine import complete


def random_ids(length, seed=0):
    return random.Random(seed).choices(range(6, 500), k=length)


def require_transformers(engine, reference, prompts, count):
    requests = [Request(input_ids=prompt, max_tokens=count, ignore_eos=True) for prompt in prompts]
    for prompt, (output,) in zip(prompts, complete(engine, requests), strict=True):
        new = [token.id for token in output.tokens]
        expected = reference.log_probs(prompt + new[:-1])[-count:].max(-1)
        assert new == expected.indices.tolist()
        got = [token.log_prob for token in output.tokens]
        assert got == pytest.approx(expected.values.tolist(), abs=1e-3)
