"""The paged cache of a model with sparse attention."""

from typing import Any

import torch
from torch import Tensor

from ....kernels.reference import attention, sparse
from ....kernels.sparse import EntryLayer
from ....kernels.table import Kernels
from ..paged_cache import PagedCache


class SparseCache(PagedCache):
    """A layer of the model has several layers here, in the order in which it writes to them.

    They hold its keys and values, its indexer's keys, its compressed entries, and for each
    compressor a window of the latest tokens' states.
    """

    def __init__(self, num_blocks: int, kernels: Kernels, dtype: torch.dtype) -> None:
        super().__init__(num_blocks, kernels)
        self._dtype = dtype

    @property
    def attention_functions(self) -> set[Any]:
        """Either reference reads values on the host, and so rules out graphs."""
        is_reference = self.kernels.sparse is sparse.KERNELS
        return {attention.attend if is_reference else self.kernels.sparse.attend}

    def next_layer(
        self, new: Tensor, value_size: int = 0, value_start: int = 0, rate: int = 1, window: int = 0
    ) -> EntryLayer:
        """The layer for these entries, which the first forward makes."""
        if self.calls == len(self.layers):
            made = EntryLayer(new.to(self._dtype), value_size, value_start, rate, window)
            made.allocate(self.config.num_blocks + 1)
            self.layers.append(made)
        layer = self.layers[self.calls]
        assert isinstance(layer, EntryLayer)
        self.calls += 1
        return layer
