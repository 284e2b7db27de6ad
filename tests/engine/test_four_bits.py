"""The precisions int4 and nf4, which round a checkpoint as it loads."""

import pytest
import torch

from tests.engine.test_architectures import ARCHITECTURES
from tests.engine.test_narrow_precisions import PROMPT, errors, scores
from tests.support.reference import SMOL
from tests.support.rounded import rounded_reference, through, through_nf4
from tests.support.tiny import TEXT, save_tiny
from triton_lm.api.request import Request
from triton_lm.frontend.engine import complete
from triton_lm.kernels.cpu import library
from triton_lm.kernels.cpu.codes import CodedMatrix
from triton_lm.kernels.reference.grouped import GroupedMatrix
from triton_lm.layers.linear import is_stock_linear
from triton_lm.quantization import formats
from triton_lm.quantization.formats import INT4, NF4
from triton_lm.quantization.quantizer import Quantizer

pytestmark = pytest.mark.skipif(library.load() is None, reason="needs gcc and AVX2")


def test_nf4_gives_the_weights_that_bitsandbytes_does(monkeypatch):
    monkeypatch.setattr(formats, "_AT_ONCE_ON_CPU", 1000)  # to round it in several parts
    weight = torch.randn(50, 200, generator=torch.Generator().manual_seed(0))
    weight[3] = 0
    assert torch.equal(through(NF4, weight), through_nf4(weight))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_int4_errs_less_than_a_grid_from_each_groups_lowest_weight_to_its_highest(dtype):
    weight = torch.randn(200, 96, generator=torch.Generator().manual_seed(0))
    groups = weight.view(-1, 32)
    step = (groups.amax(1, True) - groups.amin(1, True)) / 15
    plain_error = ((groups / step).round() * step - groups).norm()
    error = (INT4.round(weight, dtype).dense(torch.float32) - weight).norm()
    assert error < 0.97 * plain_error


def test_int4_keeps_the_tiny_weights_of_a_large_input_better_than_nf4():
    """As in the values of SmolLM2-1.7B, where a few such inputs have most of the energy."""
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(512, 256, generator=generator)
    x = torch.randn(64, 256, generator=generator)
    weight[:, ::100] *= 0.2
    x[:, ::100] *= 20
    int4_error = (x @ (through(INT4, weight) - weight).T).norm()
    nf4_error = (x @ (through_nf4(weight) - weight).T).norm()
    assert int4_error < 0.95 * nf4_error


def test_int4_rounds_groups_that_are_zero_constant_of_one_sign_or_cut_short():
    weight = torch.rand(5, 45, generator=torch.Generator().manual_seed(0))
    weight[0] = 0
    weight[1] = 3
    weight[2] = -1e-12
    weight[3] *= -1
    largest = weight.abs().amax(1, True)
    assert ((through(INT4, weight) - weight).abs() <= largest / 15).all()


@pytest.mark.parametrize("to", [INT4, NF4])
@pytest.mark.parametrize("damage", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_stays_so_for_the_load_to_refuse(to, damage):
    weight = torch.ones(2, 64)
    weight[1, 5] = damage
    assert through(to, weight).isfinite().all(1).tolist() == [True, False]


@pytest.mark.parametrize("precision", ["int4", "nf4"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2", "mixtral"])
def test_the_kernel_multiplies_the_codes_that_were_rounded_while_reading(
    name, precision, tmp_path, start_engine, monkeypatch
):
    finish = Quantizer.finish
    floats_after_reading = []

    def watched(self, model):
        floats_after_reading.extend(filter(is_stock_linear, model.modules()))
        finish(self, model)

    monkeypatch.setattr(Quantizer, "finish", watched)
    checkpoint = save_tiny(tmp_path, name, **ARCHITECTURES[name])
    engine = start_engine(checkpoint, precision=precision, device_map="cpu", prefix_cache=False)
    runner = engine.core.executor.runner
    assert len(floats_after_reading) == 1  # the output layer
    assert (runner.name, runner.loaded.fallbacks) == ("packed", [])
    assert runner.graphs
    kinds = set(map(type, runner.loaded.model.modules()))
    assert CodedMatrix in kinds
    assert GroupedMatrix not in kinds
    assert errors(engine, rounded_reference(checkpoint, precision)).mean() < 1e-3
    alone, crowded = scores(engine, PROMPT), scores(engine, PROMPT, PROMPT[::-1], [9] * 70)
    assert alone[1] == crowded[1]
    assert (alone[0] - crowded[0]).abs().max() < 1e-5


def test_int4_takes_at_most_36_percent_of_16_bits_and_predicts_no_worse_than_nf4(start_engine):
    engine = start_engine(SMOL, precision="int4", device_map="cpu", max_sequences=1)
    nf4 = rounded_reference(SMOL, "nf4")
    footprint = engine.core.executor.runner.loaded.model.get_memory_footprint()
    assert footprint <= 0.36 * 2 * nf4.model.num_parameters()

    ids = nf4.encode(TEXT)[:256]
    ((output,),) = complete(engine, [Request(input_ids=tuple(ids), max_tokens=0)])
    assert sum(token.log_prob for token in output.prompt[1:]) >= sum(nf4.chosen(ids[:1], ids[1:]))
