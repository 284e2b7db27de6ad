"""Divides a model's attention layers into groups, so that sliding windows can free their blocks.

A block holds 16 tokens of one group's layers. The layers that keep the whole context are one group,
and those with a window are dealt into groups of about that size. Blocks then serve either kind, and
the cache adapts to long requests and to short ones.
"""

from collections import Counter
from dataclasses import replace

from ...kernels.blocks import blocks_for
from ..cache_spec import CacheConfig, PagedSpec, Windows

_MOST_GROUPS = 16
_MOST_WASTE = 1.2  # of memory for a short sequence, over what one group of all layers takes


def in_groups(layers: list[PagedSpec], context: int) -> list[PagedSpec]:
    """The same specs with their groups, and with a window only where it is worth having."""
    as_one = [replace(layer, window=0) for layer in layers]
    layers = [
        layer if Windows(layer.window, 1).span < blocks_for(context) else whole
        for layer, whole in zip(layers, as_one, strict=True)
    ]
    num_windowed = sum(layer.window > 0 for layer in layers)
    counts = range(1, min(num_windowed, _MOST_GROUPS) + 1)
    choices = [_dealt(layers, count) for count in counts]
    most = _MOST_WASTE * _bytes_for(as_one, 1)
    frugal = [choice for choice in choices if _bytes_for(choice, 1) <= most]
    if not frugal:  # DeepSeek V4 keeps 25 times as much of a recent token as of an earlier one
        half = _bytes_for(as_one, context) / 2
        frugal = [choice for choice in choices if _bytes_for(choice, context) <= half]
    # Short sequences and full ones count alike.
    return min(
        [as_one, *frugal], key=lambda specs: _bytes_for(specs, 1) * _bytes_for(specs, context)
    )


def _dealt(layers: list[PagedSpec], num_groups: int) -> list[PagedSpec]:
    """Each windowed layer goes to the group that has least on its device, and then least in all."""
    first = 0 if all(layer.window for layer in layers) else 1
    groups = range(first, first + num_groups)
    on_device = Counter[tuple[str, int]]()
    in_all = Counter[int]()
    dealt = []
    for layer in layers:
        group = 0
        if layer.window:
            *_, group = min((on_device[layer.device, g], in_all[g], g) for g in groups)
            on_device[layer.device, group] += layer.block_bytes
            in_all[group] += layer.block_bytes
        dealt.append(replace(layer, group=group))
    return dealt


def _bytes_for(layers: list[PagedSpec], num_tokens: int) -> int:
    empty = CacheConfig(tuple(layers), 0)
    return replace(empty, num_blocks=empty.blocks_for(num_tokens)).size
