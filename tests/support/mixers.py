"""Cases for the mixers' kernels. transformers' functions give the expected values."""

from array import array

import torch
from msgspec.structs import replace
from torch.nn import functional
from transformers.models.mamba2 import modeling_mamba2 as mamba2
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from tests.support.steps import packed
from triton_lm.executor.step import Chunk
from triton_lm.kernels.states import ConvLayer, Gating, RecurrentLayer, Scan

MAX_DRAFTS = 3
LENGTH = 32
# For each step: a sequence's slot, and then its tokens that are right, wrong, and drafts.
STEPS = (
    ((2, 1, 0, 0), (0, 19, 0, 0)),
    ((0, 3, 1, 3), (2, 1, 0, 0)),
    ((2, 4, 0, 3),),  # the other keeps its drafts through a step that it sits out
    ((0, 1, 3, 3), (2, 2, 1, 2)),
    ((2, 5, 0, 0), (0, 1, 0, 0)),
    ((0, 1, 0, 0), (2, 1, 0, 0)),
)


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


class Case:
    """`inputs` are [slots, LENGTH, ...] each, and so is `expected`."""

    def check(self, kernel, tolerance=2e-5):
        """Over STEPS, of which every other one is padded as for a graph."""
        layer = self.layer
        memory = torch.full((3, layer.slot_bytes(MAX_DRAFTS) + 64), 255, dtype=torch.uint8)  # NaN
        layer.place(memory.to(layer.device)[:, 64:], MAX_DRAFTS)
        last = {}
        for number, step in enumerate(STEPS):
            chunks, pieces, expected = [], [], []
            for slot, right, wrong, drafts in step:
                start, accepted = last.get(slot, (0, 0))
                last[slot] = start + right, drafts - wrong
                chunk = Chunk([0] * (right + wrong), start, 0, array("q", [0, 0]), slot)
                chunks.append(replace(chunk, num_drafts=drafts, num_accepted=accepted))
                rows = slice(start, start + right)
                pieces.append([torch.cat([x[slot, rows], x[1, :wrong]]) for x in self.inputs])
                expected += [*self.expected[slot, rows], *[None] * wrong]
            fillers = 2 * (number % 2)
            pieces.append([x[1, :fillers] for x in self.inputs])
            expected += [torch.zeros_like(self.expected[0, 0])] * fillers
            batch = packed(chunks, layer.device, fillers and len(expected), 0)
            inputs = [strided(torch.cat(x).to(layer.device)) for x in zip(*pieces, strict=True)]
            got = self.call(kernel, inputs, batch).float().cpu()
            for row, wanted in zip(got, expected, strict=True):
                if wanted is not None:
                    torch.testing.assert_close(row, wanted, atol=tolerance, rtol=tolerance)


def strided(x):
    """As the columns of a wider product are."""
    return torch.stack([x, x], 1)[:, 1]


class Convolution(Case):
    def __init__(self, channels, width, is_plain, dtype=torch.float32, device="cpu"):
        x, weight, bias = random(3, LENGTH, channels).to(dtype), random(channels, width), None
        if not is_plain:
            bias = random(channels)
        activation = None if is_plain else "silu"
        self.inputs = [x]
        self.expected = qwen.causal_conv1d_fn(x.float().mT, weight, bias, activation).mT
        bias = bias if is_plain else bias.to(device)
        self.layer = ConvLayer(weight.to(device), bias, not is_plain, dtype)

    def call(self, kernel, inputs, batch):
        return kernel(*inputs, self.layer, batch)


class Recurrence(Case):
    def __init__(self, is_scan, key_heads, heads, key_size, value_size, dtype, device="cpu"):
        q, k = random(2, 3, LENGTH, key_heads, key_size).to(dtype)
        v = random(3, LENGTH, heads, value_size).to(dtype)
        rates, log_decays = random(2, 3, LENGTH, heads)
        scan = None
        if is_scan:
            decay, bias, skip = random(3, heads)
            self.inputs = [q, k / 4, v, (4 * rates).to(dtype)]
            c, b, x, dt = (x.float() for x in self.inputs)
            constants = {"D": skip, "dt_bias": bias, "dt_softplus": True, "dt_limit": (1e-3, 2.0)}
            self.expected = mamba2.mamba2_chunk_scan(x, dt, -decay.exp(), b, c, 8, **constants)
            scan = Scan(*(x.to(device) for x in (-decay.exp(), bias, skip)), 1e-3, 2.0)
        else:
            self.inputs = [
                q,
                k,
                v,
                rates.sigmoid().to(dtype),
                functional.logsigmoid(log_decays + 2),
            ]
            q, k, v, beta, g = (x.float() for x in self.inputs)
            rule = qwen.torch_chunk_gated_delta_rule
            self.expected, _ = rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=True)
        self.layer = RecurrentLayer(k[0], v[0].to(device), scan)

    def call(self, kernel, inputs, batch):
        return kernel(*[*inputs, None][:5], self.layer, batch)


def check_gated_norms(kernel, dtype=torch.float32, device="cpu", tolerance=1e-5):
    x, gate = (3 * random(2, 5, 96)).to(dtype)
    after = Gating(96, 1e-6, is_before_norm=False, is_silu=True)
    with_sigmoid = qwen.Qwen3_5RMSNormGated(96)
    with_sigmoid.activation = "sigmoid"
    for stock, gating in (
        (qwen.Qwen3_5RMSNormGated(96), after),
        (with_sigmoid, after._replace(is_silu=False)),
        (mamba2.Mamba2RMSNormGated(96, group_size=48), Gating(48, 1e-6, True, True)),
    ):
        stock.weight.data = random(96)
        got = kernel(x.to(device), strided(gate.to(device)), random(96).to(device), gating)
        expected = stock(x.float(), gate.float())
        torch.testing.assert_close(got.float().cpu(), expected, atol=tolerance, rtol=tolerance)
