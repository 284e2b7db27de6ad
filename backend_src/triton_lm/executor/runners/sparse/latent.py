"""Attends over the latents of multi-head latent attention (MLA), without expanding them.

A head's key and value are linear in a latent that all heads share. So the key's matrix can be
applied to the query, and the value's to the result. DeepSeek V3.2 then caches 576 numbers for each
token and layer, where its heads have 40,960.
"""

from typing import Any

import torch
from torch import Tensor

from ....layers.lora import loras_of
from ....loading.loaded import LoadedModel
from ....logs import log


class Latent:
    def __init__(self, attention: Any, loaded: LoadedModel) -> None:
        """Reads both matrices off the module's own expansion, in any format of the weights."""
        rank = attention.kv_lora_rank
        weight = next(attention.parameters())
        device = loaded.device if weight.is_meta else weight.device  # offloaded, or on its own card
        basis = torch.eye(rank, dtype=loaded.dtype, device=device)[None, None]
        unrotated = basis.new_zeros((1, 1, rank, attention.qk_rope_head_dim))
        keys, values = attention.expand_kv(basis, unrotated)
        # Each is [heads, rank, size].
        self.to_keys: Tensor = keys[0, ..., : attention.qk_nope_head_dim].clone()
        self.to_values: Tensor = values[0].clone()

    def queries(self, q: Tensor) -> Tensor:
        """[T, heads, size + rotated] -> [T, heads, rank + rotated]."""
        size = self.to_keys.shape[2]
        plain = q[..., :size].transpose(0, 1).to(self.to_keys.dtype)
        return torch.cat([(plain @ self.to_keys.mT).transpose(0, 1), q[..., size:]], -1)

    def values(self, mixed: Tensor) -> Tensor:
        """[T, heads, rank] -> [T, heads, value_size]."""
        return (mixed.transpose(0, 1).to(self.to_values.dtype) @ self.to_values).transpose(0, 1)


def latents_of(attentions: list[Any], loaded: LoadedModel) -> dict[Any, Latent]:
    """By module. A LoRA changes the expansion for some tokens only, so its layer gets none."""
    with_latents = [module for module in attentions if hasattr(module, "expand_kv")]
    unchanged = [module for module in with_latents if not loras_of(module.kv_b_proj)]
    if unchanged != with_latents:
        log.warning("a LoRA changes kv_b_proj, so the cache holds whole heads and far fewer tokens")
    return {module: Latent(module, loaded) for module in unchanged}


def keep_latent(latent: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
    """Stands in for a module's `expand_kv`."""
    return torch.cat([latent, rotated], -1), latent
