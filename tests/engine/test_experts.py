"""Mixtures of experts on our own linear layers."""

import weakref

import pytest

from tests.engine.test_architectures import PACKED
from tests.engine.test_narrow_precisions import errors
from tests.support.reference import Reference
from tests.support.tiny import save_tiny
from triton_lm.api.errors import SetupError
from triton_lm.api.request import Request
from triton_lm.frontend.engine import complete
from triton_lm.layers.expert_stacks import expert_weights
from triton_lm.layers.experts import Experts
from triton_lm.loading.loader import CheckpointLoader
from triton_lm.quantization.precision import TRAITS
from triton_lm.quantization.quantizer import Quantizer

WIDE = {"intermediate_size": 128, "moe_intermediate_size": 64}  # so that no matrix is padded


def experts_of(engine):
    return [m for m in engine.core.executor.runner.loaded.model.modules() if isinstance(m, Experts)]


@pytest.mark.parametrize("precision", ["int8", "int8-weights"])
@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "deepseek_v3"])
def test_int8_halves_the_experts_as_they_are_read(
    name, precision, tmp_path, start_engine, monkeypatch
):
    checkpoint = save_tiny(tmp_path, name, **PACKED[name] | WIDE)
    finish, left = Quantizer.finish, []

    def watched(self, model):
        left.extend(stack.numel() for stack in expert_weights(model))
        finish(self, model)

    monkeypatch.setattr(Quantizer, "finish", watched)
    engine = start_engine(checkpoint, precision=precision, device_map="cpu")
    reference = Reference(checkpoint)
    assert (engine.core.executor.info.fallbacks, set(left)) == ([], {0})
    matrices = [layer.matrix for each in experts_of(engine) for layer in (*each.up, *each.down)]
    held = sum(x.nbytes for matrix in matrices for x in matrix.state_dict().values())
    in_16_bits = 2 * sum(stack.numel() for stack in expert_weights(reference.model))
    assert held / in_16_bits == pytest.approx(0.53, abs=0.01)
    assert errors(engine, reference).mean() < TRAITS[precision].bounds[0]


@pytest.mark.parametrize(
    ("precision", "second_place", "waiting"), [("int4", "cpu", 0), ("int8-weights", "disk", 2)]
)
def test_with_a_device_map_only_experts_that_may_be_offloaded_wait_and_their_floats_are_freed(
    precision, second_place, waiting, tmp_path, start_engine, monkeypatch
):
    finish = Quantizer.finish
    counts = []

    def watched(self, model):
        floats = [weakref.ref(x) for x in expert_weights(model) if x.numel() and not x.is_meta]
        finish(self, model)
        counts.extend([len(floats), sum(stack() is not None for stack in floats)])

    monkeypatch.setattr(Quantizer, "finish", watched)
    checkpoint = save_tiny(tmp_path / "model", "mixtral")
    parts = ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")
    places = dict.fromkeys(parts, "cpu") | {"model.layers.1": second_place}  # as for two GPUs
    monkeypatch.setattr(CheckpointLoader, "_place", lambda *_: {"device_map": places})
    assert experts_of(start_engine(checkpoint, precision=precision, offload_folder=str(tmp_path)))
    assert counts == [waiting, 0]


def test_only_the_quantized_experts_have_to_fit(tmp_path, start_engine):
    checkpoint = save_tiny(tmp_path, "mixtral", num_local_experts=16)
    with pytest.raises(SetupError, match="too little"):
        start_engine(checkpoint, max_memory="cpu=1MiB")
    assert experts_of(start_engine(checkpoint, precision="int8", max_memory="cpu=1MiB"))


def test_a_step_multiplies_only_the_chosen_experts(tmp_path, start_engine, monkeypatch):
    engine, used = (
        start_engine(save_tiny(tmp_path, "mixtral", num_local_experts=16), device_map="cpu"),
        [],
    )
    for layer in experts_of(engine)[0].up:
        watched = lambda x, real=layer.forward: used.append(len(x)) or real(x)  # noqa: E731
        monkeypatch.setattr(layer, "forward", watched)
    complete(engine, [Request(input_ids=(7,), max_tokens=3, ignore_eos=True)])
    assert used == [1, 1] * 3  # two experts for each token
    assert "decode" in engine.core.executor.runner.graphs


def test_experts_that_stay_unquantized_are_reported(tmp_path, start_engine, caplog):
    start_engine(save_tiny(tmp_path, "llama4_text"), precision="int8-weights")
    assert "stay unquantized" in caplog.text
