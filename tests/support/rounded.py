"""Expected values for the precisions that round: transformers, on what the codes stand for."""

from functools import partial

import torch
from torch.nn.functional import pad

from tests.support.reference import Reference
from triton_lm.layers.expert_stacks import matrices_of, stack_names
from triton_lm.layers.linear import is_stock_linear, matrix_of
from triton_lm.loading.hub_kernels import forbid_hub_kernels
from triton_lm.quantization.formats import INT4, INT8_ROWS


def through(to, weight):
    return to.round(weight, weight.dtype).dense(weight.dtype)


def through_nf4(weight):
    """The rows are padded, or bitsandbytes' groups of 64 would run on into the next row."""
    forbid_hub_kernels()
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit  # a slow import

    inputs = weight.shape[1]
    padded = pad(weight, (0, -inputs % 64)).contiguous()
    return dequantize_4bit(*quantize_4bit(padded, quant_type="nf4"))[:, :inputs]


ROUND = {"int8": partial(through, INT8_ROWS), "int4": partial(through, INT4), "nf4": through_nf4}


@torch.no_grad()
def rounded_reference(checkpoint, precision):
    expected = Reference(checkpoint)
    model = expected.model
    head = model.get_output_embeddings()
    matrices = []
    for layer in model.modules():
        if is_stock_linear(layer) and layer is not head:
            matrices.append(matrix_of(layer, layer.weight))
        for name in stack_names(layer):
            matrices += matrices_of(layer, getattr(layer, name))
    for weight in matrices:
        weight.copy_(ROUND[precision](weight))
    if precision == "int4":
        for weight in {head.weight, model.get_input_embeddings().weight}:
            weight.copy_(ROUND["int8"](weight))
    return expected
