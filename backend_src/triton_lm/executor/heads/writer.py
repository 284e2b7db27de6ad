"""Writes a head's keys and values to the cache, and computes nothing else of it."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from torch import Tensor

from ...kernels.paged import AttentionLayer, PackedBatch
from ...kernels.table import Kernels
from ...layers.edits import Edits
from ..runners.packed import PackedRunner


class _Written(Exception):
    """Ends the head's forward at its attention."""


class KeyWriter(PackedRunner):
    """With only one layer, a head's keys and values depend on nothing that attention gives."""

    def __init__(self, head: PackedRunner, hidden_states: Callable[[slice], Tensor]) -> None:
        """`hidden_states` gives the head's input for some of the served model's latest tokens."""
        vars(self).update(vars(head))  # the same model, as that runner has prepared it
        self.graphs = {}
        self.cache = copy.copy(head.cache)
        self.cache.kernels = Kernels(attention=lambda layer: _write)
        self._hidden_states = hidden_states

    def call_model(self, batch: PackedBatch) -> Tensor:
        """There are no logits."""
        with Edits() as edits, suppress(_Written):
            hidden = self._hidden_states(slice(batch.num_tokens))
            edits.set(self._model.get_input_embeddings(), "hidden", hidden)
            super().call_model(batch)
        return batch.token_ids[:0]


def _write(q: Tensor, k: Tensor, v: Tensor, layer: AttentionLayer, batch: PackedBatch) -> NoReturn:
    layer.write(k, v, batch)
    raise _Written
