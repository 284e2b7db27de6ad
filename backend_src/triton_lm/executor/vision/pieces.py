"""Runs a tower on a piece of its input at a time.

Its activations then stay in the CPU's cache, and no single operation holds up the steps for long.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ...fusions.probe import computes
from ...layers.edits import Edits, submodules
from ...layers.linear import as_linear, is_linear
from ...loading.loaded import LoadedModel
from .slices import pause

_MLP_ROWS = 1024


def split_tiles(tower: LoadedModel, edits: Edits) -> None:
    for model in tower.model.children():
        edits.set(model, "forward", partial(_tile_by_tile, model.forward))


def _tile_by_tile(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    count = _count_tiles(args, kwargs)
    if count > 1:
        outputs = [_run_tiles(forward, args, kwargs, slice(i, i + 1)) for i in range(count)]
        if _has_rows(outputs, 1):
            return tree_map(lambda *parts: _join(parts), *outputs)
    return forward(*args, **kwargs)


@contextmanager
def two_tiles_only(towers: nn.Module) -> Iterator[None]:
    """Inside, the first two tiles' results stand in for all. It shortens the self-check."""
    with Edits() as edits:
        for model in towers.children():
            edits.set(model, "forward", partial(_repeat_two_tiles, model.forward))
        yield


def _repeat_two_tiles(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    count = _count_tiles(args, kwargs)
    if count > 2:
        output = _run_tiles(forward, args, kwargs, slice(2))
        if _has_rows(output, 2):
            return tree_map_only(Tensor, lambda x: x[torch.arange(count) % 2], output)
    return forward(*args, **kwargs)


def _count_tiles(args: Any, kwargs: dict[str, Any]) -> int:
    """A tower of tiles takes [tiles, channels, height, width]. Any other input counts as one."""
    pixels = args[0] if args else kwargs.get("pixel_values")
    return len(pixels) if isinstance(pixels, Tensor) and pixels.ndim == 4 else 1


def _run_tiles(forward: Callable[..., Any], args: Any, kwargs: dict[str, Any], tiles: slice) -> Any:
    count = _count_tiles(args, kwargs)
    args, kwargs = tree_map_only(
        Tensor, lambda x: x[tiles] if x.shape[:1] == (count,) else x, (args, kwargs)
    )
    return forward(*args, **kwargs)


def _has_rows(output: Any, count: int) -> bool:
    return all(x.shape[:1] == (count,) for x in tree_leaves(output) if isinstance(x, Tensor))


def _join(parts: tuple[Any, ...]) -> Any:
    return torch.cat(parts) if isinstance(parts[0], Tensor) else parts[0]


def split_mlps(tower: LoadedModel, edits: Edits) -> None:
    """For a tower that takes a whole image as one long sequence."""
    for _, name, module in submodules(tower.model):
        if name == "mlp" and (first := next(filter(is_linear, module.modules()), None)):
            width = as_linear(first).matrix.inputs
            if computes(module, partial(_by_rows, module.forward, 1), width, tower):
                edits.set(module, "forward", partial(_by_rows, module.forward, _MLP_ROWS))


def _by_rows(forward: Callable[[Tensor], Tensor], rows: int, x: Tensor) -> Tensor:
    if x.shape[-2] <= rows:
        return forward(x)
    parts = []
    for part in x.split(rows, -2):
        pause()
        parts.append(forward(part))
    return torch.cat(parts, -2)


def keep_rows_dense(tower: LoadedModel, edits: Edits) -> None:
    """The patch convolution gives its result transposed, and each residual sum would keep that."""
    for layers in tower.model.modules():
        if isinstance(layers, nn.ModuleList) and layers:
            edits.enter_context(layers[0].register_forward_pre_hook(_dense_inputs))


def _dense_inputs(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (args[0].contiguous(), *args[1:]) if args and isinstance(args[0], Tensor) else args
