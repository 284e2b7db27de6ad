"""A tower's attention on the CPU kernel, a part at a time so that it can pause in between."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ...kernels.cpu import library
from ...kernels.cpu.full_attention import attend_fully
from ...layers.edits import Edits
from ...loading.loaded import LoadedModel
from .slices import pause

_MOST_SCORES = 1 << 24  # between two pauses
_CHANGE_SCORES = "softcap", "position_bias"  # arguments of transformers' "sdpa"


def use_attention_kernel(tower: LoadedModel, edits: Edits) -> None:
    if tower.dtype != torch.float32 or library.load() is None:
        return
    is_exact = tower.precision.traits.cpu_products == "fp32"
    allows_bf16 = tower.half_dtype == torch.bfloat16 and not is_exact
    name = "triton_lm_tower_bf16" if allows_bf16 else "triton_lm_tower"
    AttentionInterface.register(name, partial(tower_attention, allows_bf16))
    AttentionMaskInterface.register(name, sdpa_mask)
    for module in tower.model.modules():
        config = getattr(module, "config", None)
        if isinstance(config, PreTrainedConfig) and config._attn_implementation == "sdpa":
            edits.set(config, "_attn_implementation", name)


def tower_attention(
    allows_bf16: bool,
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """As transformers' "sdpa", to which it leaves all that the kernel lacks."""
    batch, heads, tokens, size = q.shape
    seen = _keys_seen(attention_mask, batch)
    is_self_attention = k.shape == v.shape == (batch, k.shape[1], tokens, size)
    if seen is None or not (is_self_attention and _is_plain(module, kwargs)):
        return sdpa_attention_forward(module, q, k, v, attention_mask, **kwargs)
    if k.shape[1] < heads:  # several heads share their keys
        k = k.repeat_interleave(heads // k.shape[1], 1)
        v = v.repeat_interleave(heads // v.shape[1], 1)
    scale = kwargs.get("scaling") or size**-0.5
    out = q.new_empty((batch, tokens, heads, size))
    for row in range(batch):
        keys = k[row, :, seen[row]]
        values = v[row, :, seen[row]]
        for group, queries in _parts(heads, tokens):
            pause()
            part = q[row, group, queries], keys[group], values[group], out[row, queries, group]
            attend_fully(*part, scale, allows_bf16)
    return out, None


def _is_plain(module: nn.Module, kwargs: dict[str, Any]) -> bool:
    is_causal = kwargs.get("is_causal")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    return not is_causal and all(kwargs.get(name) is None for name in _CHANGE_SCORES)


def _keys_seen(mask: Tensor | None, batch: int) -> list[Tensor | slice] | None:
    """For each row of the batch, an index of its keys. None unless the mask only hides padding."""
    if mask is None:
        return [slice(None)] * batch
    if mask.ndim != 4 or not torch.equal(mask, mask[:, :1, :1].expand_as(mask)):
        return None
    first = mask[:, 0, 0].expand(batch, -1)
    if first.dtype == torch.bool:
        sees = first
    else:  # it is added to the scores
        sees = first == 0
        if not (sees | (first <= torch.finfo(first.dtype).min)).all():
            return None
    if not sees.any(1).all():
        return None
    return [slice(None) if row.all() else row for row in sees]


def _parts(heads: int, tokens: int) -> Iterator[tuple[slice, slice]]:
    """Some heads and some queries: several whole heads, or a part of one."""
    return product(_cut(heads, _MOST_SCORES // tokens**2), _cut(tokens, _MOST_SCORES // tokens))


def _cut(count: int, most: int) -> list[slice]:
    step = max(1, most)
    return [slice(start, start + step) for start in range(0, count, step)]
