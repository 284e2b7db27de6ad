"""Paged attention in plain torch: the definition that the kernels are checked against."""

import torch
from torch import Tensor

from ..scheduling.sequence import PAGE_SIZE, pages_for
from .layer import Layer
from .step import Step

_QUERY_BLOCK = 128  # bounds the [heads, queries, length] scores


def attend(q: Tensor, k: Tensor, v: Tensor, layer: Layer, step: Step) -> Tensor:
    """Cache the new k and v, then attend causally within each sequence.

    q, k, v: [1, heads, tokens, size]. Returns [1, tokens, heads, value_size].
    """
    layer.write(k, v, step)
    out = q.new_empty((1, q.shape[2], layer.heads, layer.value_size))
    for first, last, length, table in step.layout.spans:
        base = length - last  # a query's position is its row plus this
        skipped = max(0, base + first + 1 - layer.window) // PAGE_SIZE if layer.window else 0
        pages = step.tables[table + skipped : table + pages_for(length)]
        origin = skipped * PAGE_SIZE
        keys, values = (
            pool[pages].transpose(0, 1).flatten(1, 2).float() for pool in (layer.keys, layer.values)
        )
        for start in range(first, last, _QUERY_BLOCK):
            end = min(last, start + _QUERY_BLOCK)
            seen = base + end - origin
            block = _attend_dense(
                q[0, :, start:end].float(), keys[:, :seen], values[:, :seen], layer
            )
            out[0, start:end] = block.transpose(0, 1)
    return out


def _attend_dense(q: Tensor, keys: Tensor, values: Tensor, layer: Layer) -> Tensor:
    """q [heads, n, size] are the last n of keys [kv_heads, length, size]. All in fp32."""
    (heads, n, size), length = q.shape, keys.shape[1]
    scores = (q.reshape(layer.kv_heads, -1, size) @ keys.mT).view(heads, n, length) * layer.scale
    if layer.softcap:
        scores = torch.tanh(scores / layer.softcap) * layer.softcap
    if n > 1 or layer.window:
        positions = torch.arange(length, device=q.device)
        distance = positions[-n:, None] - positions
        scores.masked_fill_((distance < 0) | (distance >= (layer.window or length)), -torch.inf)
    if layer.sinks is not None:
        scores = torch.cat([scores, layer.sinks.view(heads, 1, 1).expand(heads, n, 1)], dim=-1)
    weights = scores.softmax(-1)[..., :length]
    return (weights.reshape(layer.kv_heads, -1, length) @ values).view(heads, n, -1)
