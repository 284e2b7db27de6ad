"""AWQ and GPTQ layers, as auto-round packs them.

Importing auto-round patches transformers, so call these in a process of their own.
"""

import torch

GROUP = 32


def on_grid(weight, bits, group, symmetric=False):
    """A layer whose weights are (code - zero) * scale exactly, its scales, and its zeros."""
    shape = (len(weight), weight.shape[1] // group)
    scales = (weight.std() * 3 / 2 ** (bits - 1) * (0.5 + torch.rand(shape))).half().float()
    zeros = 2 ** (bits - 1) + torch.randint(-2, 3, shape) * (not symmetric)
    step, zero = (x.repeat_interleave(group, 1) for x in (scales, zeros))
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False).requires_grad_(False)
    layer.weight.data = (((weight / step).round() + zero).clamp(0, 2**bits - 1) - zero) * step
    return layer, scales, zeros


# Each packer takes a float weight, and gives the stored parts and the weight that they stand for.


def awq(weight):
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM

    layer, scales, zeros = on_grid(weight, 4, GROUP)
    packed = WQLinear_GEMM.from_linear(
        layer, 4, GROUP, scales=scales.T, zeros=zeros.T, device="cpu"
    )
    return packed.state_dict(), layer.weight


def gptq(weight, bits=4, version=1, symmetric=False, shuffled=False):
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    library = {1: qlinear_torch_zp, 2: qlinear_torch}[version]
    layer, scales, zeros = on_grid(weight, bits, group := 64 if symmetric else GROUP, symmetric)
    packed = library.QuantLinear(bits, group, *weight.shape[::-1], False, g_idx=True)
    packed.device = "cpu"
    packed.pack(layer, scales, zeros, device="cpu")
    if not shuffled:
        return packed.state_dict(), layer.weight
    # As with desc_act, the same codes now belong to other groups.
    codes = (layer.weight / scales[:, packed.g_idx] + zeros[:, packed.g_idx]).round()
    packed.g_idx = groups = packed.g_idx[torch.randperm(weight.shape[1])]
    return packed.state_dict(), (codes - zeros[:, groups]) * scales[:, groups]
