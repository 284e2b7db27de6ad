"""Writes a head's keys and values to the cache, and computes nothing else of it."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import torch
from torch import Tensor

from ...kernels.paged import AttentionLayer, PackedBatch
from ...kernels.reference.sparse import SparseKernels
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
        self.cache.kernels = Kernels(
            attention=lambda layer: _write, sparse=SparseKernels(_choose_nothing, _stop)
        )
        self._head = copy.copy(head)  # of its own class, which may be the sparse runner
        self._head.cache = self.cache
        self._hidden_states = hidden_states

    def call_model(self, batch: PackedBatch) -> Tensor:
        """There are no logits."""
        with Edits() as edits, suppress(_Written):
            hidden = self._hidden_states(slice(batch.num_tokens))
            edits.set(self._model.get_input_embeddings(), "hidden", hidden)
            self._head.call_model(batch)
        return batch.token_ids[:0]


def _write(q: Tensor, k: Tensor, v: Tensor, layer: AttentionLayer, batch: PackedBatch) -> NoReturn:
    layer.write(k, v, batch)
    raise _Written


def _choose_nothing(q: Tensor, *_: Any) -> Tensor:
    return q.new_empty((len(q), 0), dtype=torch.int32)


def _stop(*_: Any) -> NoReturn:
    """Sparse attention has written its entries, and its indexer's keys, before it attends."""
    raise _Written
