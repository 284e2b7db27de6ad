"""AWQ, GPTQ, compressed-tensors and FP8 checkpoints, whose layers other libraries pack."""

import json
import re
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from safetensors.torch import load, save_file
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from tests.engine.test_narrow_precisions import errors
from tests.engine.test_published_checkpoints import VISION_LANGUAGE
from tests.support.auto_round_packers import GROUP, awq, gptq, on_grid
from tests.support.forks import FORKS
from tests.support.reference import Reference
from tests.support.tiny import save_tiny
from triton_lm.api.errors import SetupError
from triton_lm.kernels.cpu.matrix import PanelMatrix
from triton_lm.kernels.reference.grouped import GroupedMatrix
from triton_lm.layers.linear import Linear
from triton_lm.quantization.prequantized.layouts import unpack


def compressed(form, **weights):
    scheme = QuantizationScheme(targets=["Linear"], weights=weights, format=form)
    compressor = BaseCompressor.get_value_from_registry(form)

    def pack(weight):
        size = weights.get("group_size", weight.shape[1])
        _, scales, zeros = on_grid(weight, weights["num_bits"], size, scheme.weights.symmetric)
        zeros = (zeros - 2 ** (weights["num_bits"] - 1)).to(scheme.weights.pytorch_dtype())
        if weights["strategy"] == "tensor":
            scales, zeros = scales[0], zeros[0]
        state = {"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}
        parts = compressor.compress(state, scheme)
        return parts, compressor.decompress(parts, scheme)["weight"]

    groups = {"group_0": scheme.model_dump(mode="json")}
    return (
        pack,
        {"quant_method": "compressed-tensors", "format": form, "config_groups": groups},
        weights["num_bits"],
    )


def fp8(weight, exponents=False):
    config = SimpleNamespace(
        weight_block_size=(32, 32), scale_fmt="ue8m0" if exponents else "float"
    )
    stored = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert({"x.weight": weight})
    codes, scales = stored["x.weight"], stored["x.weight_scale_inv"]
    parts = {"weight": codes, "weight_scale_inv": scales.view(torch.uint8) if exponents else scales}
    return parts, codes.float() * scales.float().kron(torch.ones(32, 32))


FP8 = {"quant_method": "fp8", "weight_block_size": [32, 32]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP}
BY_GROUP = {"num_bits": 4, "strategy": "group", "group_size": GROUP}
FORMATS = {  # the packer, the quantization_config, and the bits
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"}, 4),
    "gptq": (gptq, GPTQ, 4),
    "gptq v2": (partial(gptq, version=2), GPTQ | {"checkpoint_format": "gptq_v2"}, 4),
    "gptq desc_act": (partial(gptq, shuffled=True), GPTQ | {"desc_act": True}, 4),
    "gptq 8 bits": (partial(gptq, bits=8), GPTQ | {"bits": 8}, 8),
    "gptq int8": (partial(gptq, bits=8, symmetric=True), GPTQ | {"bits": 8}, 8),
    "w4a16": compressed("pack-quantized", **BY_GROUP),
    "w4a16 asymmetric": compressed("pack-quantized", **BY_GROUP, symmetric=False),
    "w8a16 int8": compressed("pack-quantized", num_bits=8, strategy="channel"),
    "w8a8 int8": compressed("int-quantized", num_bits=8, strategy="channel"),
    "fp8 by row": compressed("float-quantized", num_bits=8, type="float", strategy="channel"),
    "fp8 by tensor": compressed("float-quantized", num_bits=8, type="float", strategy="tensor"),
    "fp8 by block": (fp8, FP8, 8),
    "fp8 with exponents": (partial(fp8, exponents=True), FP8, 8),
}


@pytest.fixture(scope="module")
def save_quantized():
    with ProcessPoolExecutor(1, FORKS, torch.random.manual_seed, (0,)) as process:
        yield partial(save, process)


def save(
    process,
    folder,
    model_type,
    form,
    extra=None,
    layers=r"layers\..*(_proj|w[123])\.weight",
    **overrides,
):
    """Returns transformers' model with the weights that the checkpoint stands for."""
    pack, config, _ = FORMATS[form]
    save_tiny(folder, model_type, **overrides)
    floats, stored = load((file := folder / "model.safetensors").read_bytes()), extra or {}
    for key, weight in floats.items():
        if re.search(layers, key) and "vision" not in key:
            is_apart = config["quant_method"] in ("awq", "gptq")
            parts, floats[key] = process.submit(pack, weight).result() if is_apart else pack(weight)
            stored |= {key.removesuffix("weight") + name: part for name, part in parts.items()}
        else:
            stored[key] = weight
    save_file({key: x.contiguous() for key, x in floats.items()}, file, {"format": "pt"})
    reference = Reference(folder)
    file.unlink()  # the reference may still map it
    save_file({key: x.contiguous() for key, x in stored.items()}, file, {"format": "pt"})
    whole = json.loads((folder / "config.json").read_text()) | {"quantization_config": config}
    (folder / "config.json").write_text(json.dumps(whole))
    return reference


def quantized_matrices(engine):
    model = engine.core.executor.runner.loaded.model
    return [m.matrix for path, m in model.named_modules() if type(m) is Linear and "layers" in path]


@pytest.mark.parametrize("form", FORMATS)
def test_each_format_gives_its_own_weights_and_stays_quantized(
    form, tmp_path, start_engine, save_quantized
):
    reference = save_quantized(
        tmp_path, "qwen2", form, intermediate_size=128, num_key_value_heads=4
    )
    engine = start_engine(tmp_path, precision="auto", device_map="cpu")
    info, (_, config, bits) = engine.core.executor.info, FORMATS[form]
    assert (info.precision, info.fallbacks) == (config["quant_method"], [])
    matrices, has_kernel = quantized_matrices(engine), "int8" in form
    assert {type(each) for each in matrices} == {PanelMatrix if has_kernel else GroupedMatrix}
    # The int8 kernel rounds activations to int16.
    assert errors(engine, reference).max() < (5e-3 if has_kernel else 1e-4)
    held = sum(x.nbytes for each in matrices for x in each.state_dict().values())
    assert bits <= 8 * held / sum(each.outputs * each.inputs for each in matrices) < bits + 2.3


@pytest.mark.parametrize(
    ("name", "form"), [("mixtral", "awq"), ("qwen3_moe", "fp8 by block"), ("mistral3", "w4a16")]
)
def test_experts_and_renamed_layers_find_their_rows(
    name, form, tmp_path, start_engine, save_quantized
):
    reference = save_quantized(tmp_path, name, form, **VISION_LANGUAGE.get(name, {}))
    engine = start_engine(tmp_path, precision="auto", device_map="cpu")
    assert engine.core.executor.info.fallbacks == []
    assert {type(each) for each in quantized_matrices(engine)} == {GroupedMatrix}
    assert errors(engine, reference).max() < 1e-4


@pytest.mark.parametrize("bits", [4, 8])
def test_gptq_zero_points_of_0_borrow_from_their_neighbours(bits):
    """GPTQModel writes version 1 by subtracting a one in each field from the whole word."""
    zeros = torch.randint(2**bits, (4, 64), generator=torch.Generator().manual_seed(0))
    zeros[0], zeros[1, ::3], zeros[2, 1::2], zeros[2, ::2] = 0, 0, 1, 0
    places = 2 ** torch.arange(0, 32, bits)
    words = ((zeros - 1).unflatten(1, (-1, len(places))) * places).sum(-1).int()
    qweight = torch.zeros(4 * bits, 64, dtype=torch.int32)
    parts = {"qweight": qweight, "qzeros": words, "scales": torch.ones(4, 64)}
    layer = unpack(parts, GPTQ | {"bits": bits})
    assert torch.equal(layer.codes[:, ::GROUP] - layer.zeros, -zeros.T.float())


def test_a_quantized_router_and_embedding_become_floats(tmp_path, start_engine, save_quantized):
    layers = r"(_proj|gate|embed_tokens|lm_head)\.weight"
    reference = save_quantized(tmp_path, "qwen3_moe", "w4a16", layers=layers)
    assert errors(start_engine(tmp_path, precision="auto"), reference).max() < 1e-4


def test_what_would_be_read_wrongly_is_refused_by_name(tmp_path, start_engine, save_quantized):
    divisors = {"model.layers.0.mlp.act.scales": torch.full((96,), 2.0)}
    save_quantized(tmp_path / "a", "llama", "awq", divisors)
    with pytest.raises(SetupError, match="requires gptqmodel"):
        start_engine(tmp_path / "a", precision="auto")
    save_quantized(tmp_path / "c", "llama", "fp8 by row")
    config = json.loads((file := tmp_path / "c/config.json").read_text())
    config["compression_config"] = config.pop("quantization_config")
    file.write_text(json.dumps(config))
    with pytest.raises(SetupError, match=r"weight_scale shows, but .* no quantization_config"):
        start_engine(tmp_path / "c", precision="auto")
    save_quantized(tmp_path / "b", "llama", "awq")
    config = json.loads((file := tmp_path / "b/config.json").read_text())
    file.write_text(json.dumps(config | {"intermediate_size": 128}))
    with pytest.raises(SetupError, match=r"a layer is \[96, 64\], and config.json makes it"):
        start_engine(tmp_path / "b", precision="auto")
