"""Random ragged attention cases."""

import random

import torch

from tests.support.steps import chunk, packed
from triton_lm.kernels.blocks import BLOCK_SIZE, blocks_for
from triton_lm.kernels.paged import AttentionLayer

# For `Case.vary`. Chunks may be smaller than a tile, and need not end with a block.
VARIANTS = {
    "ALiBi": {"has_alibi": True},
    "ALiBi in a window": {"window": 21, "has_alibi": True},
    "small chunks": {"window": 5, "is_chunked": True},
    "large chunks": {"window": 40, "is_chunked": True},
}
# (cached, new) tokens, at and across the edges of those chunks.
MIXED_STEP = [(0, 45), (79, 1), (80, 1), (37, 6)]
DECODE_STEP = [(119, 1), (120, 1)]


class Case:
    """Sequences with some tokens cached on shuffled blocks, NaN in every unwritten slot."""

    def __init__(self, seed, size, dtype=torch.float32, device="cpu", shapes=None, heads=None):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        kv_heads, group = heads or rng.choice([(1, 1), (2, 1), (2, 3), (1, 8)])
        value_size = size if seed % 4 else 32
        # (cached, new): a decode, a draft verification, a chunk and a whole prefill.
        kinds = [
            (rng.randint(1, 150), 1),
            (rng.randint(1, 70), 4),
            (rng.randint(1, 40), 23),
            (0, 37),
        ]
        shapes = shapes or rng.sample(kinds, rng.randint(1, 4))

        def random_heads(count, length, width):
            return torch.randn(1, length, count, width).to(device, dtype).transpose(1, 2)

        self.dense = [
            (
                random_heads(kv_heads * group, new, size),
                random_heads(kv_heads, old + new, size),
                random_heads(kv_heads, old + new, value_size),
            )
            for old, new in shapes
        ]
        self.layer = layer = AttentionLayer(
            *self.dense[0], size**-0.5, rng.choice([0, 0, 5, 40]), rng.choice([0, 0, 2.0])
        )
        layer.sinks = torch.randn(layer.heads).to(device) if rng.random() < 0.4 else None
        free = rng.sample(
            range(sum(blocks_for(sum(shape)) for shape in shapes) + 3),
            sum(blocks_for(sum(s)) for s in shapes),
        )
        layer.allocate(len(free) + 3)
        layer.keys.fill_(torch.nan)
        layer.values.fill_(torch.nan)
        chunks = []
        for (old, new), (_, k, v) in zip(shapes, self.dense, strict=True):
            blocks = [free.pop() for _ in range(blocks_for(old + new))]
            for p in range(old):
                layer.keys[blocks[p // BLOCK_SIZE], :, p % BLOCK_SIZE] = k[0, :, p]
                layer.values[blocks[p // BLOCK_SIZE], :, p % BLOCK_SIZE] = v[0, :, p]
            chunks.append(chunk(old, old + new, new, blocks))
        self.batch = packed(chunks, device)

    def vary(self, window=0, is_chunked=False, has_alibi=False):
        layer = self.layer
        layer.window = window
        layer.is_chunked = is_chunked
        layer.slopes = torch.rand(layer.heads).to(layer.device) / 4 if has_alibi else None
        return self

    def run(self, attend):
        new = [
            torch.cat([each[i][:, :, -each[0].shape[2] :] for each in self.dense], 2)
            for i in range(3)
        ]
        return attend(*new, self.layer, self.batch).float()

    def expected(self):
        """From the definition, one query at a time, in fp64."""
        layer, rows = self.layer, []
        for q, k, v in self.dense:
            k, v = (
                x[0].double().repeat_interleave(layer.heads // layer.kv_heads, 0) for x in (k, v)
            )
            for i in range(q.shape[2]):
                end = k.shape[1] - q.shape[2] + i + 1
                start = max(0, end - layer.window) if layer.window else 0
                if layer.is_chunked:
                    start = (end - 1) // layer.window * layer.window
                seen = slice(start, end)
                scores = torch.einsum("hd,hld->hl", q[0, :, i].double(), k[:, seen]) * layer.scale
                if layer.softcap:
                    scores = layer.softcap * torch.tanh(scores / layer.softcap)
                if layer.slopes is not None:
                    distances = torch.arange(end - start, device=scores.device).flip(0)
                    scores -= layer.slopes[:, None] * distances
                total = scores.exp().sum(1) + (0 if layer.sinks is None else layer.sinks.exp())
                rows.append(torch.einsum("hl,hld->hd", scores.exp() / total[:, None], v[:, seen]))
        return torch.stack(rows)[None].float()
