"""Models that are split over several cards, or offloaded. The CPU passes for the cards."""

import json
import random
import weakref
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch

from tests.engine.test_architectures import ARCHITECTURES
from tests.engine.test_loras import ids, require_peft
from tests.support.loras import save_lora
from tests.support.platforms import change_platform
from tests.support.reference import Reference
from tests.support.several_cards import layers_on, several_cards
from tests.support.steps import chunk
from tests.support.tiny import save_tiny
from triton_lm.api.request import Request
from triton_lm.devices.captures import CudaCapture
from triton_lm.devices.memory.lease import Lease
from triton_lm.devices.stage_recorder import StageRecorder
from triton_lm.executor.startup import build
from triton_lm.executor.step import ForwardInput
from triton_lm.frontend.engine import complete
from triton_lm.fusions.mlps import GatedMlp
from triton_lm.fusions.norms import Norm
from triton_lm.fusions.projections import SharedLinear
from triton_lm.fusions.residuals import PreNormForward
from triton_lm.kernels.cpu.product import KernelMatrix
from triton_lm.kernels.cpu.tape import TapeCapture
from triton_lm.layers.stages import Stages

TWO = "cpu:0", "cpu:1"
GEMMA4 = {  # with an input for each layer, and keys that the last two take from the first two
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "hidden_size_per_layer_input": 16,
    "global_head_dim": 16,
}


@pytest.fixture
def few_buckets(monkeypatch):
    change_platform(monkeypatch, "cpu", decode_buckets=(1, 4))


@pytest.fixture
def start_split(start_engine, tmp_path):
    """Returns an engine whose layers are in these places, and the copies between its cards."""
    with ExitStack() as stack:

        def start(checkpoint, places=TWO, **settings):
            if "disk" in places:
                settings["offload_folder"] = str(tmp_path)
            cards = stack.enter_context(several_cards(layers_on(*places), tmp_path / "offload"))
            engine = start_engine(checkpoint, max_batch_tokens=24, max_model_len=128, **settings)
            return engine, cards.copies

        yield start


def transformers_answers(checkpoint, **settings):
    """Each prompt's tokens and their log-probabilities."""
    reference, rng = Reference(checkpoint), random.Random(0)
    prompts = [tuple(rng.randrange(6, 500) for _ in range(length)) for length in (13, 41)]
    tokens = [reference.greedy(prompt, 6, **settings) for prompt in prompts]
    return {p: (new, reference.chosen(p, new)) for p, new in zip(prompts, tokens, strict=True)}


def require(engine, answers, **asked):
    requests = [Request(input_ids=prompt, max_tokens=6, **asked) for prompt in answers]
    for (output, *_), (new, scores) in zip(
        complete(engine, requests), answers.values(), strict=True
    ):
        assert ids(output) == new
        assert [token.log_prob for token in output.tokens] == pytest.approx(scores, abs=1e-3)


def fast_parts(layer):
    """How many merged products, fused MLPs, fused norms, residual sums and kernel matrices."""
    kinds = SharedLinear, GatedMlp, Norm, KernelMatrix
    counts = [sum(isinstance(module, kind) for module in layer.modules()) for kind in kinds]
    return *counts, isinstance(layer.forward, PreNormForward)


@pytest.mark.parametrize(
    "name", ["gpt2", "opt", "codegen", "mixtral", "gemma4_text", "qwen3_5_text", "bloom"]
)
def test_a_split_model_keeps_its_graphs_and_equals_transformers(name, tmp_path, start_split):
    config = ARCHITECTURES.get(name, GEMMA4)
    checkpoint = save_tiny(tmp_path / "model", name, **config)
    answers = transformers_answers(checkpoint)
    places = ("cpu:0", "cpu:1", "cpu:2", "cpu:2") if config is GEMMA4 else TWO
    engine, _ = start_split(checkpoint, places)
    runner = engine.core.executor.runner
    assert (runner.loaded.fallbacks, [*runner.graphs]) == ([], ["decode"])
    # A recurrent layer has two states, which come after the attention layers.
    cached_on = ("cpu:1", "cpu:0", "cpu:0") if name == "qwen3_5_text" else places
    assert tuple(spec.device for spec in runner.cache_specs) == cached_on
    require(engine, answers)


@pytest.mark.parametrize("name", ["jamba", "rwkv"])
def test_the_other_runners_take_a_split_model(name, tmp_path, start_split):
    checkpoint = save_tiny(tmp_path / "model", name, **ARCHITECTURES[name])
    answers = transformers_answers(checkpoint)
    engine, _ = start_split(checkpoint)
    assert not any("serving without" in lost for lost in engine.core.executor.info.fallbacks)
    require(engine, answers)


def test_a_decode_step_is_one_graph_for_each_card_and_a_few_copies(
    tmp_path, start_split, monkeypatch
):
    replayed = []

    class Watched(TapeCapture):
        def __init__(self, device):
            super().__init__(device)
            self.card = device.index

        def end(self):
            replay = super().end()
            return lambda: (replayed.append(self.card), replay())

    change_platform(monkeypatch, "cpu", capture=Watched)
    checkpoint = save_tiny(tmp_path / "model", num_hidden_layers=3)
    engine, copies = start_split(checkpoint, ("cpu:0", "cpu:1", "cpu:1"))
    runner = engine.core.executor.runner
    assert runner.never_waits
    assert [*map(fast_parts, runner.loaded.model.model.layers)] == [(1, 1, 2, 4, True)] * 3
    runner.loaded.model.forward = None  # a replay runs none of the model's Python
    replayed.clear()
    copies.clear()
    runner.forward(ForwardInput.of([chunk(0, 1, 1, [0])]))
    assert replayed == [0, 1]
    # The batch, the hidden states, the positions, their cosines and sines; and the logits.
    assert copies == [(0, 1)] * 5 + [(1, 0)]


def test_overlap_preemption_beams_and_a_resize_keep_the_answers(tiny, start_split):
    answers = transformers_answers(tiny)
    beams = transformers_answers(tiny, num_beams=2)
    engine, _ = start_split(tiny, overlap="on", kv_cache_memory="32KiB")
    executor = engine.core.executor
    require(engine, answers)
    assert executor.overlapped
    assert engine.core.scheduler.preemptions
    old = executor.runner.graphs["decode"]
    executor.resize_cache(replace(executor.info.cache, num_blocks=16))
    engine.core.scheduler.start_over(engine.core.empty_cache())
    assert executor.runner.graphs["decode"] is not old
    require(engine, beams, beam_width=2, num_return_sequences=1)


@pytest.mark.parametrize("places", [TWO, ("cpu:1", "disk")], ids=str)
def test_loras_reach_each_card(places, tiny, tmp_path, start_split):
    loras = (save_lora(tiny, tmp_path / "lora"),)
    engine, _ = start_split(tiny, places, lora=loras)
    runner = engine.core.executor.runner
    assert (runner.loaded.fallbacks, [*runner.graphs]) == ([], ["decode"])
    require_peft(engine, tiny, loras)


@pytest.mark.parametrize(("name", "precision"), [("llama", "int4"), ("mixtral", "int8")])
def test_a_quantized_model_gives_the_same_split_as_whole(
    name, precision, tmp_path, start_engine, start_split
):
    checkpoint = save_tiny(tmp_path / "model", name)
    request = Request(input_ids=tuple(range(30, 60)), max_tokens=6)
    ((whole,),) = complete(start_engine(checkpoint, precision=precision), [request])
    engine, _ = start_split(checkpoint, precision=precision)
    runner = engine.core.executor.runner
    assert (runner.loaded.fallbacks, [*runner.graphs]) == ([], ["decode"])
    require(engine, {request.input_ids: (ids(whole), [token.log_prob for token in whole.tokens])})


@pytest.mark.parametrize(
    ("name", "offloaded"),
    [
        ("llama", ["model.layers.1", "lm_head"]),
        ("gemma3_text", ["model.embed_tokens", "model.layers.0", "lm_head"]),
        ("gpt_oss", ["model.layers.1"]),
    ],
)
def test_an_offloaded_model_keeps_the_fast_paths_of_the_layers_that_stay(
    name, offloaded, tmp_path, start_engine
):
    checkpoint = save_tiny(tmp_path / "model", name)
    parts = "embed_tokens", "layers.0", "layers.1", "norm", "rotary_emb"
    places = {f"model.{part}": "cpu" for part in parts} | {"lm_head": "cpu"}
    places |= dict.fromkeys(offloaded, "disk")
    engine = start_engine(checkpoint, device_map=json.dumps(places), offload_folder=str(tmp_path))
    whole = start_engine(checkpoint).core.executor.runner.loaded.model
    runner = engine.core.executor.runner
    assert (runner.loaded.fallbacks, [*runner.graphs]) == ([], ["decode"])
    assert not runner.never_waits
    require(engine, transformers_answers(checkpoint))
    for path in ("model.layers.0", "model.layers.1"):
        layer = runner.loaded.model.get_submodule(path)
        if path in offloaded:
            assert all(weight.is_meta for weight in layer.parameters())
        else:
            assert fast_parts(layer) == fast_parts(whole.get_submodule(path))


def test_each_card_sets_aside_what_its_own_step_and_graphs_need(tiny, start_split, monkeypatch):
    asked = []
    change_platform(monkeypatch, "cpu", has_own_memory=True)
    monkeypatch.setattr(build, "spare_in_torch", lambda card: (1000, 70)[card.index])
    monkeypatch.setattr(build, "sampler_bytes", lambda *_: 5)
    monkeypatch.setattr("triton_lm.executor.startup.record._held_memory", lambda _: 0)
    monkeypatch.setattr(
        Lease, "available", lambda lease, device, holder: asked.append(holder.working) or 1 << 30
    )
    start_split(tiny)
    assert asked == [2 * 1000 + 5, 2 * 70]


def test_a_replay_repeats_work_that_goes_back_and_forth_between_cards():
    with several_cards(None):
        first, second = map(torch.device, TWO)
        x = torch.ones(4, device=first)
        kept = torch.zeros(4, device=first)

        def forward():
            early = x + 1
            y = (x * 2).to(second).square()
            y += early.to(second)  # this copy is made before the second card's stage
            kept.copy_(y)
            return (y + 1).to(first) * early

        replay = StageRecorder([first, second], TapeCapture)(forward)
        x.copy_(torch.arange(4))
        assert replay().tolist() == [(4 * n * n + n + 2) * (n + 1) for n in range(4)]
        assert kept.tolist() == [4 * n * n + n + 1 for n in range(4)]


def test_an_alias_in_a_cuda_graph_shares_the_memory_and_does_not_hold_it():
    tensor = torch.arange(12.0).view(3, 4)
    storage = weakref.ref(tensor.untyped_storage())
    alias = CudaCapture.alias(None, tensor[1:, ::2])
    tensor += 1
    assert alias.tolist() == [[5, 7], [9, 11]]
    del tensor
    assert storage() is None


def test_a_recording_that_fails_on_the_second_card_loses_only_the_graphs(
    tiny, start_split, monkeypatch
):
    still_open = set()

    class Failing(TapeCapture):
        def begin(self):
            super().begin()
            still_open.add(self)

        def run(self, op, args, kwargs):
            if args and getattr(args[0], "device", None) == torch.device("cpu:1"):
                raise torch.OutOfMemoryError("no room")
            return super().run(op, args, kwargs)

        def end(self):
            still_open.remove(self)
            return super().end()

    change_platform(monkeypatch, "cpu", capture=Failing)
    answers = transformers_answers(tiny)
    engine, _ = start_split(tiny)
    assert engine.core.executor.info.fallbacks == ["decode graphs are off: no room"]
    assert not still_open
    require(engine, answers)


def test_stages_that_change_the_logits_give_way_to_accelerate(tiny, start_split, monkeypatch):
    def moved(stages, value, device, real=Stages._moved):
        value = real(stages, value, device)
        return value.flip(1) if torch.is_tensor(value) and device.index else value

    monkeypatch.setattr(Stages, "_moved", moved)
    answers = transformers_answers(tiny)
    engine, _ = start_split(tiny)
    (lost,) = engine.core.executor.info.fallbacks
    assert lost.startswith("serving without stages")
    assert not engine.core.executor.runner.graphs
    require(engine, answers)
