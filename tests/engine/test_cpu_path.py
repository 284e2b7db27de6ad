"""What a CPU does with whole models: instruction sets, tapes, and weights at their stored width."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, save_file

from tests.engine.test_architectures import ARCHITECTURES, FALLBACK
from tests.engine.test_loading import PROMPT, greedy
from tests.engine.test_narrow_precisions import errors
from tests.support.instruction_sets import running_on
from tests.support.reference import Reference
from tests.support.tiny import byte_level_tokenizer, save_tiny, tiny_model
from triton_lm.kernels.cpu import library, tape
from triton_lm.kernels.cpu.instruction_sets import INSTRUCTION_SETS
from triton_lm.kernels.cpu.matrix import PanelMatrix
from triton_lm.loading.loader import CheckpointLoader
from triton_lm.quantization.precision import TRAITS

pytestmark = pytest.mark.skipif(library.load() is None, reason="needs gcc and AVX2")


def save(model, folder):
    model.save_pretrained(folder)
    byte_level_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def dtypes_as_read(monkeypatch):
    """Of the float matrices, when the loader hands over the model."""
    load, seen = CheckpointLoader.load, set()

    def watched(*arguments):
        loaded = load(*arguments)
        seen.update(w.dtype for w in loaded.model.parameters() if w.ndim == 2)
        return loaded

    monkeypatch.setattr(CheckpointLoader, "load", watched)
    return seen


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8-weights"])
def test_the_widest_instruction_set_passes_the_self_check(tiny, start_engine, precision):
    with running_on(INSTRUCTION_SETS[0]):
        engine = start_engine(tiny, precision=precision, device_map="cpu", max_batch_tokens=9)
        assert engine.core.executor.info.fallbacks == []
        assert errors(engine, Reference(tiny)).mean() < TRAITS[precision].bounds[0]


@pytest.mark.parametrize("name", ["llama", "codegen", "gptj", "gpt2", "gpt_neox", "starcoder2"])
def test_a_tape_runs_all_the_layers_without_python(name, tmp_path, start_engine, monkeypatch):
    recorders, make = [], tape._Recorder
    monkeypatch.setattr(tape, "_Recorder", lambda w: recorders.append(make(w)) or recorders[-1])
    checkpoint = save_tiny(tmp_path, name)
    start_engine(checkpoint, precision="int8-weights", device_map="cpu", max_batch_tokens=9)
    assert len(recorders) == 2
    for recorder in recorders:
        calls = [action for action in recorder.actions if isinstance(action, bytes)]
        starts = [range(0, len(each), library._CALL_BYTES) for each in calls]
        kernels = [[each[i] for i in at] for each, at in zip(calls, starts, strict=True)]
        # Both layers are one call into C, with their eight products.
        (layers,) = (each for each in kernels if library.Kernel.ATTEND in each)
        assert layers.count(library.Kernel.LINEAR) == 8
        assert layers.count(library.Kernel.NORM) > 2


@pytest.mark.parametrize(
    "name", ["llama", "codegen", "gpt2", "opt", "gemma2", "mixtral", "bloom", "rwkv", "t5"]
)
def test_fp32_is_exact_on_a_checkpoint_that_is_read_in_16_bits(
    name, tmp_path, start_engine, dtypes_as_read
):
    checkpoint = save(tiny_model(name, **ARCHITECTURES[name]).bfloat16(), tmp_path)
    engine, reference = start_engine(checkpoint, device_map="cpu"), Reference(checkpoint)
    assert torch.bfloat16 in dtypes_as_read
    # OPT's positions, Gemma's scaled embedding and Mixtral's router are classes of their own.
    assert (torch.float32 in dtypes_as_read) == (name in ("opt", "gemma2", "mixtral"))
    assert len(engine.core.executor.info.fallbacks) == (name in FALLBACK)
    if name == "t5":  # its prompt cannot be scored
        assert greedy(engine) == reference.greedy(PROMPT, 8)
    else:
        assert errors(engine, reference).max() < 1e-4


def test_a_scaled_embedding_that_is_stored_as_the_output_layer_stays_exact(tmp_path, start_engine):
    checkpoint = save(tiny_model("gemma2", hidden_size=96).bfloat16(), tmp_path)
    weights = load((file := tmp_path / "model.safetensors").read_bytes())
    weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    save_file(weights, file, {"format": "pt"})
    assert errors(start_engine(checkpoint, device_map="cpu"), Reference(checkpoint)).max() < 1e-4


def test_a_pickled_checkpoint_may_hold_more_than_tensors(tmp_path, start_engine):
    expected = Reference(checkpoint := save(model := tiny_model("gpt2").half(), tmp_path))
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict() | {"step": 3}, tmp_path / "pytorch_model.bin")
    assert errors(start_engine(checkpoint, device_map="cpu"), expected).max() < 1e-4


@pytest.mark.parametrize("name", ["gemma2", "bloom"])
def test_a_token_table_that_was_read_in_fp32_goes_back_to_16_bits(name, tmp_path, start_engine):
    checkpoint = save(tiny_model(name).bfloat16(), tmp_path)
    engine = start_engine(checkpoint, precision="int8-weights", device_map="cpu")
    table = engine.core.executor.runner.loaded.model.get_input_embeddings()
    assert table.matrix.values.dtype == torch.bfloat16
    assert errors(engine, Reference(checkpoint)).mean() < TRAITS["int8-weights"].bounds[0]


def test_a_config_that_names_the_wrong_dtype_rounds_nothing(tmp_path, start_engine):
    model = tiny_model("llama").bfloat16()
    model.lm_head.weight.data = torch.randn(model.lm_head.weight.shape) * 0.15
    checkpoint = save(model, tmp_path)
    assert json.loads((tmp_path / "config.json").read_text("utf-8"))["dtype"] == "bfloat16"
    assert errors(start_engine(checkpoint, device_map="cpu"), Reference(checkpoint)).max() < 1e-4


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8", "int8-weights"])
def test_no_precision_holds_an_fp32_copy_or_the_checkpoints_file(
    precision, tmp_path, start_engine, dtypes_as_read
):
    checkpoint = save(tiny_model("codegen").half(), tmp_path)
    engine = start_engine(checkpoint, precision=precision, device_map="cpu")
    assert dtypes_as_read == {torch.float16}
    assert checkpoint not in Path("/proc/self/maps").read_text("utf-8")
    runner = engine.core.executor.runner
    assert runner.loaded.fallbacks == []
    assert isinstance(runner.loaded.model.lm_head.matrix, PanelMatrix)
    cache = torch.float32 if precision == "fp32" else torch.float16
    assert {layer.dtype for layer in runner.cache.layers} == {cache}
    assert errors(engine, Reference(checkpoint)).mean() < TRAITS[precision].bounds[0]
