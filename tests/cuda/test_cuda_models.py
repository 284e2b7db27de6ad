"""Whole models on the CUDA kernels and on both kinds of graph."""

import random

import pytest
import torch
import triton

from tests.engine.test_loop import ids, mixed_requests
from tests.support.cuda import DEVICE
from tests.support.platforms import add_kernels, change_platform
from tests.support.reference import Reference
from tests.support.tiny import save_tiny
from triton_lm.api.request import Request
from triton_lm.executor.startup.fast_paths import compile_attention
from triton_lm.frontend.engine import complete
from triton_lm.kernels import table
from triton_lm.kernels.cuda import attention, int8, matvec, sampling
from triton_lm.quantization.precision import TRAITS

pytestmark = pytest.mark.kernel
# The interpreter takes about 10 ms for each program, so these are as small as can be.
ONE_LAYER = {
    "gemma2": {"num_hidden_layers": 1, "num_key_value_heads": 1},
    "codegen": {"n_layer": 1},
}


@pytest.fixture
def cuda_kernels(monkeypatch):
    """A tape cannot record the interpreter, so there the model runs without graphs."""
    if DEVICE == "cpu":
        kernels = table.cuda_kernels
        change_platform(monkeypatch, "cpu", kernels=lambda *_: kernels(), decode_buckets=())
        monkeypatch.setattr(matvec, "_TILE_BYTES", 1 << 16)
        monkeypatch.setattr(attention, "_MAX_SPLITS", 2)
        monkeypatch.setattr(attention, "variant_steps", lambda layer: [(1, 1), (3, 1), (1, 17)])


@pytest.mark.parametrize("name", ONE_LAYER)
def test_the_kernels_drive_a_whole_model_to_the_same_tokens(
    name, tmp_path, start_engine, cuda_kernels
):
    checkpoint = save_tiny(tmp_path, name, **ONE_LAYER[name])
    engine = start_engine(checkpoint, max_batch_tokens=32)
    runner = engine.core.executor.runner
    compile_attention(runner, runner.cache)
    assert runner.loaded.fallbacks == []
    unused = {"experts": table.Kernels.experts, "fp8": table.Kernels.fp8}
    assert runner.loaded.kernels == table.Kernels(**table.cuda_kernels() | unused)
    assert runner.cache.attention_functions == {attention.attend}
    prompts = [tuple(range(20, 55)), (7, 8, 9) * 3]
    rows = complete(engine, [Request(input_ids=prompt, max_tokens=4) for prompt in prompts])
    expected = Reference(checkpoint)
    assert [[t.id for t in row[0].tokens] for row in rows] == [
        expected.greedy(p, 4) for p in prompts
    ]


def test_a_wrong_sampler_kernel_is_dropped_and_the_other_stays(tiny, start_engine, monkeypatch):
    kernels = {"draw": lambda scores, draws: scores.argmax(-1), "penalize": sampling.penalize}
    add_kernels(monkeypatch, DEVICE, **kernels)
    loaded = start_engine(tiny).core.executor.runner.loaded
    (reason,) = loaded.fallbacks
    assert reason.startswith("serving without the draw kernel")
    assert (loaded.kernels.draw, loaded.kernels.penalize) == (table.Kernels.draw, sampling.penalize)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_mixed_graphs_give_the_same_tokens(name, tmp_path, start_engine, monkeypatch):
    checkpoint, settings = save_tiny(tmp_path, name), {"max_sequences": 5, "max_batch_tokens": 64}
    expected = ids(complete(start_engine(checkpoint, eager=True, **settings), mixed_requests()))
    change_platform(monkeypatch, DEVICE, mixed_buckets=(8, 24, 40, 64))
    engine = start_engine(checkpoint, **settings)
    graphs, used = engine.core.executor.runner.graphs["mixed"], set()
    replay = graphs.replay
    monkeypatch.setattr(graphs, "replay", lambda size, flat: used.add(size) or replay(size, flat))
    assert ids(complete(engine, mixed_requests())) == expected
    assert len(used) > 1


if DEVICE == "cuda":

    @pytest.mark.parametrize("precision", ["fp16", "bf16", "int8", "int8-weights"])
    @pytest.mark.parametrize("name", ["llama", "gpt2", "codegen", "mixtral"])
    def test_every_fast_path_holds_and_nothing_compiles_under_traffic(
        name, precision, tmp_path, start_engine, monkeypatch
    ):
        checkpoint, rng, compiled = save_tiny(tmp_path, name), random.Random(0), []
        engine = start_engine(checkpoint, precision=precision)
        runner = engine.core.executor.runner
        assert (runner.loaded.fallbacks, list(runner.graphs)) == ([], ["decode", "mixed"])
        kinds = set(map(type, runner.loaded.model.modules()))
        assert (int8.FusedInt8Matrix in kinds) == ("int8" in precision)
        hook = lambda **details: compiled.append(details["repr"])  # noqa: E731
        monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", hook)
        prompts = [rng.choices(range(6, 500), k=rng.randint(2, 100)) for _ in range(80)]
        sampled = {"temperature": 1, "top_p": 0.9, "top_k": 30, "repetition_penalty": 1.2}
        complete(engine, [Request(input_ids=p, max_tokens=len(p) // 4, **sampled) for p in prompts])
        prompt = max(prompts, key=len)
        request = Request(input_ids=prompt, max_tokens=20, return_prompt_log_probs=True)
        ((output,),) = complete(engine, [request])
        assert compiled == []
        tokens = output.prompt[1:] + output.tokens
        expected = Reference(checkpoint).chosen(prompt[:1], [token.id for token in tokens])
        errors = torch.tensor([token.log_prob for token in tokens]) - torch.tensor(expected)
        assert errors.abs().mean() < TRAITS[precision].bounds[0]
