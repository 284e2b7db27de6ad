"""Gives a packed batch's positions to the models that do not simply take them as `position_ids`."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from ...layers.edits import Edits
from ...loading.self_check import Unsupported


class PositionTables:
    """For BART and its kin, which count the tokens themselves."""

    def __init__(self, model: Any) -> None:
        modules = () if _takes_positions(model) else model.named_modules()
        self._tables = [module for name, module in modules if name.endswith("embed_positions")]
        if not all(map(_takes_positions, self._tables)):
            raise Unsupported("its table of positions cannot be given any")

    @contextmanager
    def given(self, positions: Tensor) -> Iterator[None]:
        """Inside, each table looks up these positions [T] instead of the model's own."""

        def substitute(table: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            own = kwargs.get("position_ids")
            ours = positions if own is None else positions.to(own.device).view(own.shape)
            return args, kwargs | {"position_ids": ours}

        with ExitStack() as hooks:
            for table in self._tables:
                hooks.enter_context(table.register_forward_pre_hook(substitute, with_kwargs=True))
            yield


class Positions:
    """All the ways in which a decoder learns where its tokens stand."""

    def __init__(self, model: Any) -> None:
        self._tables = PositionTables(model)
        embeddings = getattr(model.base_model, "embeddings", None)
        # RoBERTa and its kin count from their padding id.
        counts_from_padding = hasattr(embeddings, "create_position_ids_from_input_ids")
        self._counter: Any = embeddings if counts_from_padding else None
        # BigBird's default has only the context's length, and a step may have more tokens.
        self._has_token_types = hasattr(embeddings, "token_type_ids")
        # Llama 4 scales the queries of its layers without rotary by their position.
        modules = model.modules()
        self._tempered = [m for m in modules if getattr(m, "attn_temperature_tuning", False)]

    def install(self, token_ids: Tensor, positions: Tensor, edits: Edits) -> dict[str, Tensor]:
        """Both are [T]. Returns the arguments for the model's forward."""
        edits.enter_context(self._tables.given(positions))
        if self._tempered:
            cache = _OffsetCache(positions)
            for module in self._tempered:
                edits.enter_context(module.register_forward_pre_hook(cache.give, with_kwargs=True))
        arguments = {"position_ids": positions[None]}
        if self._counter:  # each token as a sequence of its own, with those before it cached
            count = self._counter.create_position_ids_from_input_ids
            counted = count(token_ids[:, None], self._counter.padding_idx, positions[:, None])
            arguments["position_ids"] = counted.view(1, -1)
        if self._has_token_types:
            arguments["token_type_ids"] = torch.zeros_like(token_ids)[None]
        return arguments


class _OffsetCache:
    """Stands for transformers' cache, where a layer adds the cache's length to each token's row."""

    def __init__(self, positions: Tensor) -> None:
        self._offsets = positions - torch.arange(len(positions), device=positions.device)

    def give(self, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._device = kwargs["hidden_states"].device
        return args, kwargs | {"cache": self}

    def get_seq_length(self, layer_index: int) -> Tensor:
        return self._offsets.to(self._device)

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values


def _takes_positions(module: Any) -> bool:
    return "position_ids" in inspect.signature(module.forward).parameters
