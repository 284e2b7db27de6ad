"""Paged attention in plain torch: the definition that the kernels are checked against."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..blocks import BLOCK_SIZE, blocks_for
from ..paged import AttentionLayer, PackedBatch

Attend = Callable[[Tensor, Tensor, Tensor, AttentionLayer, PackedBatch], Tensor]

_QUERIES_AT_ONCE = 128  # bounds the [heads, queries, length] scores


def kernel_for(layer: AttentionLayer) -> Attend:
    """The function for this layer. A kernel gives the reference for shapes that it lacks."""
    return attend


def attend(q: Tensor, k: Tensor, v: Tensor, layer: AttentionLayer, batch: PackedBatch) -> Tensor:
    """Cache the new k and v, then attend within each sequence.

    q, k, v: [1, heads, tokens, size]. Returns [1, tokens, heads, value_size].
    """
    layer.write(k, v, batch)
    out, layout = q.new_empty((1, q.shape[2], layer.heads, layer.value_size)), batch.layout
    bounds = layout.query_starts.tolist()
    tables = layout.table_starts[batch.group].tolist()
    ahead = batch.ahead.clamp(max=layer.most_ahead) if layer.most_ahead else batch.ahead
    for first, last, length, table in zip(
        bounds, bounds[1:], layout.lengths.tolist(), tables, strict=False
    ):
        base = length - last  # a query's position is its row plus this
        skipped = max(0, base + first + 1 - layer.window) // BLOCK_SIZE if layer.window else 0
        origin = skipped * BLOCK_SIZE
        blocks = batch.block_tables[table + skipped : table + blocks_for(length)]
        keys, values = (
            x[blocks].transpose(0, 1).flatten(1, 2).float() for x in (layer.keys, layer.values)
        )
        for start in range(first, last, _QUERIES_AT_ONCE):
            end = min(last, start + _QUERIES_AT_ONCE)
            seen = length if layer.is_two_way else base + end
            mixed = _attend_dense(
                q[0, :, start:end].float(),
                keys[:, : seen - origin],
                values[:, : seen - origin],
                layer,
                base + start,
                origin,
                ahead[start:end, None] if layer.is_two_way else 0,
            )
            out[0, start:end] = mixed.transpose(0, 1)
    return out


def _attend_dense(
    q: Tensor,  # [heads, n, size]
    keys: Tensor,  # [kv_heads, length, size]
    values: Tensor,
    layer: AttentionLayer,
    first_query: int,
    first_key: int,
    ahead: Tensor | int,  # [n, 1] how many later keys each query sees
) -> Tensor:
    """In fp32. `first_query` and `first_key` are positions."""
    (heads, n, size), length = q.shape, keys.shape[1]
    scores = (q.reshape(layer.kv_heads, -1, size) @ keys.mT).view(heads, n, length) * layer.scale
    if layer.softcap:
        scores = torch.tanh(scores / layer.softcap) * layer.softcap
    if n > 1 or layer.is_two_way or layer.window or layer.slopes is not None:
        end = first_key + length
        positions = torch.arange(first_query, first_query + n, device=q.device)[:, None]
        distance = positions - torch.arange(first_key, end, device=q.device)
        if layer.slopes is not None:
            scores -= layer.slopes.view(heads, 1, 1) * distance.abs()
        reach = positions % layer.window + 1 if layer.is_chunked else layer.window or end
        scores.masked_fill_((distance < -ahead) | (distance >= reach), -torch.inf)
    if layer.sinks is not None:
        scores = torch.cat([scores, layer.sinks.view(heads, 1, 1).expand(heads, n, 1)], dim=-1)
    weights = scores.softmax(-1)[..., :length]
    return (weights.reshape(layer.kv_heads, -1, length) @ values).view(heads, n, -1)
