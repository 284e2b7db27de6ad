"""Expected values for nf4, from bitsandbytes."""

from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from torch import nn
from torch.nn.functional import pad


def through_nf4(weight):
    """The rows are padded, or bitsandbytes' groups of 64 would run on into the next row."""
    inputs = weight.shape[1]
    padded = pad(weight, (0, -inputs % 64)).contiguous()
    return dequantize_4bit(*quantize_4bit(padded, quant_type="nf4"))[:, :inputs]


def in_nf4(model):
    """The same model, with the floats that nf4 would give its decoder's linear layers."""
    for layer in model.model.modules():
        if type(layer) is nn.Linear:
            layer.weight.data = through_nf4(layer.weight.data)
    return model
