"""A tower's attention on the CPU kernel, a few heads at a time so that it can pause in between."""

from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ...kernels.blocks import blocks_for
from ...kernels.cpu.attention import attend, kernel_for
from ...kernels.cpu.library import WIDEST_VECTOR
from ...kernels.paged import AttentionLayer, Layout, PackedBatch
from ...layers.edits import Edits
from ...loading.loaded import LoadedModel
from .slices import pause

_MOST_SCORES = 1 << 24  # between two pauses, unless one head has more
_CHANGE_SCORES = "softcap", "position_bias", "s_aux", "sliding_window"  # transformers' arguments


def use_attention_kernel(tower: LoadedModel, edits: Edits) -> None:
    if tower.kernels.attention is not kernel_for:
        return
    is_exact = tower.precision.traits.cpu_products == "fp32"
    dtype = torch.float32 if is_exact else tower.half_dtype or torch.float32
    name = f"triton_lm_tower_{dtype}"
    AttentionInterface.register(name, partial(tower_attention, dtype))
    AttentionMaskInterface.register(name, sdpa_mask)
    for module in tower.model.modules():
        config = getattr(module, "config", None)
        if isinstance(config, PreTrainedConfig) and config._attn_implementation == "sdpa":
            edits.set(config, "_attn_implementation", name)


def tower_attention(
    dtype: torch.dtype,
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """As transformers' "sdpa", on [batch, heads, tokens, size]. Keys and values get `dtype`."""
    is_causal = kwargs.get("is_causal")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    is_plain = all(kwargs.get(name) is None for name in _CHANGE_SCORES)
    if not (is_plain and q.shape == k.shape == v.shape) or (is_causal and attention_mask is None):
        return sdpa_attention_forward(module, q, k, v, attention_mask, **kwargs)
    batch, heads, tokens, size = q.shape
    scale = kwargs.get("scaling") or size**-0.5
    mask = None
    if attention_mask is not None and not _changes_nothing(attention_mask):
        mask = attention_mask.expand(batch, heads, tokens, tokens)
    step = max(1, _MOST_SCORES // tokens**2)
    out = q.new_empty((batch, tokens, heads, size))
    for row in range(batch):
        for head in range(0, heads, step):
            pause()
            at = slice(row, row + 1), slice(head, head + step)
            if mask is None:
                part = _attend_to_all(q[at], k[at], v[at], scale, dtype)
            else:
                part, _ = sdpa_attention_forward(module, q[at], k[at], v[at], mask[at], **kwargs)
            out[row, :, head : head + step] = part[0]
    return out, None


def _changes_nothing(mask: Tensor) -> bool:
    return bool(mask.all() if mask.dtype == torch.bool else not mask.any())


def _attend_to_all(q: Tensor, k: Tensor, v: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    """From [1, heads, tokens, size] to [1, tokens, heads, size], through a cache of its own."""
    _, _, tokens, size = v.shape
    if size % WIDEST_VECTOR:
        v = pad(v, (0, -size % WIDEST_VECTOR))
    layer = AttentionLayer(q, k, v, scale)
    layer.is_two_way = True
    layer.dtype = dtype
    layer.allocate(blocks_for(tokens))
    return attend(q, k, v, layer, _one_sequence(tokens))[..., :size]


@lru_cache(maxsize=16)
def _one_sequence(tokens: int) -> PackedBatch:
    """In which each token sees all of the others."""
    positions = np.arange(tokens)
    unused = np.zeros(0, np.int64)
    layout = Layout(
        token_ids=positions,
        positions=positions,
        model_positions=unused,
        ahead=positions[::-1],
        loras=unused,
        slot_mapping=positions[None],
        logit_rows=unused,
        query_starts=np.array([0, tokens]),
        lengths=np.array([tokens]),
        table_starts=np.array([[0]]),
        state_chunks=unused,
        block_tables=np.arange(blocks_for(tokens)),
    )
    return PackedBatch(layout, torch.from_numpy(layout.flatten()))
