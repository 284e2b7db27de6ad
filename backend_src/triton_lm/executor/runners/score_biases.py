"""For the models that add a bias for each key to their scores, by way of the attention mask.

Their masks are [heads, tokens, tokens]. We have them hand over one row of that, and cache each bias
with its key. So no kernel needs to know of it.
"""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...layers.edits import Edits
from ...loading.loaded import LoadedModel
from ...loading.self_check import Unsupported

_ALIGNMENT = 16  # keys grow by a multiple of this, so that a kernel's loads stay aligned


class ScoreBiases:
    def __init__(self, loaded: LoadedModel) -> None:
        self._base = loaded.model.base_model
        modules = list(loaded.model.modules())
        self._with_alibi = []
        if getattr(self._base, "use_alibi", False):
            self._with_alibi = [module for module in modules if hasattr(module, "query_key_value")]
            table = _falcon_alibi(self._with_alibi[0], loaded)
            self._base.register_buffer("alibi_table", table, persistent=False)
        # Doge computes its biases from the values, and attends only to the keys with the largest.
        self._dynamic = [module for module in modules if hasattr(module, "prepare_dynamic_mask")]
        kept = min((module.keep_window_size for module in self._dynamic), default=loaded.context)
        if kept < loaded.context:
            raise Unsupported(f"it chooses among its keys past {kept} tokens (see --max-model-len)")

    def install(self, positions: Tensor, edits: Edits) -> None:
        if self._with_alibi:
            edits.set(self._base, "use_alibi", False)
            row = self._base.alibi_table[..., positions]
            for module in self._with_alibi:
                _pass_to_attention(module, edits, attention_mask=row)
        for module in self._dynamic:
            edits.set(module, "prepare_dynamic_mask", _as_one_row)
            _pass_to_attention(module, edits, sliding_window=module.config.sliding_window)


def is_key_bias(mask: Tensor, query: Tensor) -> bool:
    """Whether a mask is [1, heads, 1, tokens]: a number for each key, the same for every query."""
    _, heads, tokens, _ = query.shape
    return mask.is_floating_point() and mask.shape == (1, heads, 1, tokens)


def with_key_bias(query: Tensor, key: Tensor, bias: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """A key gets one more dimension for each head that reads it, where that head's query is 1."""
    _, kv_heads, tokens, _ = key.shape
    group = query.shape[1] // kv_heads
    padding = -group % _ALIGNMENT
    biases = bias.reshape(1, kv_heads, group, tokens).mT / scale
    biases = functional.pad(biases.to(key), (0, padding))
    ones = torch.eye(group, group + padding, dtype=query.dtype, device=query.device)
    ones = ones.repeat(kv_heads, 1)[:, None].expand(1, -1, tokens, -1)
    return torch.cat([query, ones], -1), torch.cat([key, biases], -1)


def _falcon_alibi(attention: Any, loaded: LoadedModel) -> Tensor:
    """[1, heads, 1, context]. Falcon rounds each bias to bf16, so they lie on no straight line."""
    build = vars(inspect.getmodule(attention))["build_alibi_tensor"]
    unpadded = torch.ones(1, loaded.context, dtype=torch.int64, device=loaded.device)
    biases: Tensor = build(unpadded, attention.num_heads, torch.float32)
    return biases[None] * float(attention.scaling)


def _pass_to_attention(module: Any, edits: Edits, **arguments: Any) -> None:
    """A module hands its mask, and the keywords that it does not know, to our function."""

    def add(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | arguments

    edits.enter_context(module.register_forward_pre_hook(add, with_kwargs=True))


def _as_one_row(dt_states: Tensor, **_: Any) -> Tensor:
    return dt_states[:, :, None]
