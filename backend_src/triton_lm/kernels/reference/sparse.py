"""Sparse attention in plain torch: the definition that the kernels are checked against."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..sparse import Span

_FLOATS_AT_ONCE = 1 << 24  # bounds the scores and the gathered entries, however long the context


def score(q: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
    """[T, length], for q [T, heads, size], fp32 weights [T, heads] and keys [length, size]."""
    return (weights[:, None] @ (q.float() @ keys.float().T).relu_())[:, 0]


def choose(q: Tensor, weights: Tensor, keys: Span, budget: int, most: int) -> Tensor:
    """The numbers of each token's `budget` best keys: int32 [T, budget], ascending, then -1.

    Of equal scores the earlier wins, so that a token's choice does not depend on its batch.
    Each token sees the keys from 0 on, and no more than `most`.
    """
    chosen = torch.full((len(q), budget), -1, dtype=torch.int32, device=q.device)
    end = 0
    for size in keys.table_starts.unique_consecutive(return_counts=True)[1].tolist():
        start = end
        end += size  # these tokens are of one sequence, and the last sees all that the others do
        last = keys.of_tokens(slice(end - 1, end))
        length = int(last.counts)
        seen = last.gather(length)[0][0, :, 0].float()  # [length, size]
        for tokens in _slices(start, end, q.shape[1] * length):
            counts = keys.counts[tokens, None]
            scores = score(q[tokens], weights[tokens], seen)
            scores.masked_fill_(torch.arange(length, device=q.device) >= counts, -torch.inf)
            best = scores.argsort(descending=True, stable=True)[:, :budget].sort().values
            chosen[tokens, : best.shape[1]] = best.masked_fill(best >= counts, -1)
    return chosen


def attend(q: Tensor, spans: Sequence[Span], scale: float, sinks: Tensor | None) -> Tensor:
    """q [T, heads, key_size] -> [T, heads, value_size], in one softmax over all the spans.

    Their layers have the same shapes. `sinks` are fp32 [heads], as in an AttentionLayer.
    """
    layer = spans[0].layer
    num_tokens, heads, _ = q.shape
    out = q.new_empty((num_tokens, heads, layer.value_size))
    lengths = [int(span.counts.max()) for span in spans]
    floats_per_token = sum(lengths) * max(heads, layer.kv_heads * layer.width)
    for tokens in _slices(0, num_tokens, floats_per_token):
        parts = [span.of_tokens(tokens).gather(n) for span, n in zip(spans, lengths, strict=True)]
        entries, is_seen = (torch.cat(each, 1) for each in zip(*parts, strict=True))
        entries = entries.transpose(1, 2).float()  # [n, kv_heads, length, width]
        queries = torch.unflatten(q[tokens].float(), 1, (layer.kv_heads, -1))
        scores = queries @ entries[..., : layer.key_size].mT * scale
        scores.masked_fill_(~is_seen[:, None, None], -torch.inf)
        if sinks is not None:
            column = sinks.view(layer.kv_heads, -1, 1).expand(len(scores), -1, -1, -1)
            scores = torch.cat([scores, column], -1)
        weights = scores.softmax(-1)[..., : sum(lengths)]
        values = entries.narrow(-1, layer.value_start, layer.value_size)
        out[tokens] = (weights @ values).flatten(1, 2)
    return out


def _slices(start: int, end: int, floats_per_token: int) -> Iterator[slice]:
    size = max(1, _FLOATS_AT_ONCE // max(1, floats_per_token))
    return (slice(first, min(end, first + size)) for first in range(start, end, size))


class SparseKernels(NamedTuple):
    choose: Callable[[Tensor, Tensor, Span, int, int], Tensor]
    attend: Callable[[Tensor, Sequence[Span], float, Tensor | None], Tensor]


KERNELS = SparseKernels(choose, attend)
