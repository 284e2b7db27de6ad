"""Takes over from the models that add a bias to their scores by way of the attention mask."""

import inspect
from typing import Any

import torch
from torch import Tensor

from ...layers.edits import Edits
from ...loading.self_check import Unsupported


class ScoreBiases:
    def __init__(self, model: Any, context: int) -> None:
        self._base = model.base_model
        self._has_alibi = getattr(self._base, "use_alibi", False)  # Falcon
        self._alibi = [
            (module, _falcon_slopes(module))
            for module in model.modules()
            if self._has_alibi and hasattr(module, "query_key_value")
        ]
        # Doge computes a bias for each key, and attends only to the keys with the largest.
        self._dynamic = [m for m in model.modules() if hasattr(m, "prepare_dynamic_mask")]
        kept = min((module.keep_window_size for module in self._dynamic), default=context)
        if kept < context:
            raise Unsupported(f"it chooses among its keys past {kept} tokens (see --max-model-len)")

    def install(self, edits: Edits) -> None:
        if self._has_alibi:
            edits.set(self._base, "use_alibi", False)  # or it builds [heads, tokens, tokens]
        for module, slopes in self._alibi:
            _pass_to_attention(module, edits, alibi_slopes=slopes)
        for module in self._dynamic:
            edits.set(module, "prepare_dynamic_mask", _as_one_row)
            _pass_to_attention(module, edits, sliding_window=module.config.sliding_window)


def _falcon_slopes(attention: Any) -> Tensor:
    """The bias of the key at position 1. Falcon scales it with the scores."""
    build = vars(inspect.getmodule(attention))["build_alibi_tensor"]
    biases: Tensor = build(torch.ones(1, 2), attention.num_heads, torch.float32)
    return biases[:, 0, 1] * float(attention.scaling)


def _pass_to_attention(module: Any, edits: Edits, **arguments: Any) -> None:
    """A module hands the keywords that it does not know on to the attention function."""

    def add(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | arguments

    edits.enter_context(module.register_forward_pre_hook(add, with_kwargs=True))


def _as_one_row(dt_states: Tensor, **_: Any) -> Tensor:
    return dt_states[:, :, None]


def is_key_bias(mask: Tensor, query: Tensor) -> bool:
    """Whether a mask is [1, heads, 1, tokens]: a number for each key, the same for every query."""
    _, heads, tokens, _ = query.shape
    return mask.is_floating_point() and mask.shape == (1, heads, 1, tokens)


def with_key_bias(query: Tensor, key: Tensor, bias: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Cache each key's bias as one more of its dimensions, in which every query is 1."""
    group = query.shape[1] // key.shape[1]
    extra = bias[:, ::group].mT / scale
    return torch.nn.functional.pad(query, (0, 1), value=1), torch.cat([key, extra.to(key)], -1)
