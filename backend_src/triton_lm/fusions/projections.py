"""Makes q, k and v the adjacent columns of one product."""

from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from ..layers.edits import Edits
from ..layers.linear import Linear, as_linear, can_merge, is_linear, merge
from ..layers.lora import loras_of
from ..layers.stages import device_of
from ..loading.loaded import LoadedModel


class SharedLinear(nn.Module):
    """A merged layer that `num_readers` modules call with one input, and that computes once."""

    def __init__(self, linear: Linear, num_readers: int) -> None:
        super().__init__()
        self.linear = linear
        self._num_readers = num_readers
        self._held: list[tuple[Tensor, Tensor]] = []  # (input, result) for each reader to come

    def forward(self, x: Tensor) -> Tensor:
        if not self._held or self._held[-1][0] is not x:
            self._held[:] = [(x, self.linear.forward(x))] * self._num_readers
        return self._held.pop()[1]


class Columns(nn.Module):
    """Stands where one of the merged layers stood, and gives its columns of the result."""

    def __init__(self, shared: SharedLinear, columns: slice) -> None:
        super().__init__()
        self.shared = shared
        self._columns = columns

    @property
    def weight(self) -> Tensor:
        """Empty, for model code that asks a layer for its dtype."""
        return self.shared.linear.weight[:0]

    def forward(self, x: Tensor) -> Tensor:
        return self.shared.forward(x)[..., self._columns]


def merge_qkv(loaded: LoadedModel, edits: Edits) -> None:
    """Compute q, k and v in one product, when the first of them is asked for."""
    names = ("q_proj", "k_proj", "v_proj")
    for module in list(loaded.model.modules()):
        # Only self-attention gives all three the same input.
        if getattr(module, "is_causal", False) is True:
            merge_children(module, names, edits)


def merge_children(module: nn.Module, names: tuple[str, ...], edits: Edits) -> None:
    """Does nothing unless the module has linear layers of these names that can be merged."""
    parts = [getattr(module, name, None) for name in names]
    if can_merge(*parts) and device_of(module):
        shared = SharedLinear(merge(*parts), len(names))
        bounds = accumulate((as_linear(part).matrix.outputs for part in parts), initial=0)
        for name, (start, end) in zip(names, pairwise(bounds), strict=True):
            edits.set(module, name, Columns(shared, slice(start, end)))


def unshard_qkv(loaded: LoadedModel, edits: Edits) -> None:
    """CodeGen stores q, v and k for one training shard after another, and copies each to join it.

    With the weight's rows reordered as a single shard, those copies become views.
    """
    for module in loaded.model.modules():
        stored = getattr(module, "mp_num", 1)
        layer = getattr(module, "qkv_proj", None)
        if stored > 1 and layer and is_linear(layer) and device_of(layer):
            # With tensor parallelism, this rank has only some of the shards.
            shards = stored * as_linear(layer).matrix.outputs // (3 * module.embed_dim)
            _swap_row_groups(layer, shards, 3)
            edits.callback(_swap_row_groups, layer, 3, shards)
            edits.set(module, "mp_num", stored // shards)


def _swap_row_groups(layer: nn.Module, outer: int, inner: int) -> None:
    """Reorder a layer's outputs from [outer, inner, rest] to [inner, outer, rest]."""

    def swapped(rows: Tensor) -> Tensor:
        return torch.unflatten(rows, 0, (outer, inner, -1)).transpose(0, 1).flatten(0, 2)

    for tensor in layer.parameters():
        tensor.data = swapped(tensor)
    if loras := loras_of(layer):
        for updates in loras.parts.values():
            updates.up = swapped(updates.up.T).T.contiguous()
            order = updates.output_order or range(updates.up.shape[1])
            updates.output_order = swapped(torch.tensor(order)).tolist()
