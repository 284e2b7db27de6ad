"""Attends over the latents of multi-head latent attention (MLA), without expanding them.

A head's key and value are linear in a latent that all heads share. So the key's matrix can be
applied to the query, and the value's to the result. DeepSeek V3.2 then caches 576 numbers for each
token and layer, where its heads have 40,960.
"""

from typing import Any

import torch
from torch import Tensor

from ....loading.loaded import LoadedModel


class Latent:
    def __init__(self, attention: Any, loaded: LoadedModel) -> None:
        """Reads both matrices off the module's own expansion, whatever the format of its weights."""
        rank = attention.kv_lora_rank
        basis = torch.eye(rank, dtype=loaded.dtype, device=loaded.device)[None, None]
        unrotated = basis.new_zeros((1, 1, rank, attention.qk_rope_head_dim))
        keys, values = attention.expand_kv(basis, unrotated)
        self.to_keys = keys[0, ..., : attention.qk_nope_head_dim].clone()  # [heads, rank, size]
        self.to_values = values[0].clone()

    def queries(self, q: Tensor) -> Tensor:
        """[T, heads, size + rotated] -> [T, heads, rank + rotated]."""
        size = self.to_keys.shape[2]
        plain = q[..., :size].transpose(0, 1).to(self.to_keys.dtype)
        return torch.cat([(plain @ self.to_keys.mT).transpose(0, 1), q[..., size:]], -1)

    def values(self, mixed: Tensor) -> Tensor:
        """[T, heads, rank] -> [T, heads, value_size]."""
        return (mixed.transpose(0, 1).to(self.to_values.dtype) @ self.to_values).transpose(0, 1)


def keep_latent(latent: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
    """Stands in for a module's `expand_kv`."""
    return torch.cat([latent, rotated], -1), latent
