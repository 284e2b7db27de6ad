"""One quantized layer, in a form that can be cut and joined, and the Matrix that it becomes."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...kernels.reference.grouped import Code, GroupedMatrix, pack_nibbles
from ...kernels.reference.matrix import INT8_GROUP, Int8Matrix, Matrix

_KERNEL_RUN = 16  # the kernels take groups of a multiple of this many columns
_UNEVEN_RUN = 32  # groups of uneven sizes are cut into runs of this many


class Codes(NamedTuple):
    """The weights are (the codes' numbers - zeros[:, groups]) * scales[:, groups] * row_scales."""

    code: Code
    codes: Tensor  # uint8 [outputs, inputs], one code in each byte
    groups: Tensor  # [inputs]
    scales: Tensor  # [outputs, groups]
    zeros: Tensor | None = None  # [outputs, groups]
    row_scales: Tensor | None = None  # [outputs]

    def rows(self, rows: Tensor) -> "Codes":
        return self._replace(**{name: x.index_select(0, rows) for name, x in self.by_row().items()})

    def inputs(self, inputs: slice) -> "Codes":
        return self._replace(codes=self.codes[:, inputs], groups=self.groups[inputs])

    def by_row(self) -> dict[str, Any]:
        """The fields that have a row for each output."""
        names = ("codes", "scales", "zeros", "row_scales")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


def join(layers: list[Codes]) -> Codes:
    """Their rows, one layer after another."""
    first, *others = layers
    if not others:
        return first
    for layer in others:
        is_alike = layer.code == first.code and layer.by_row().keys() == first.by_row().keys()
        if not (is_alike and torch.equal(layer.groups, first.groups)):
            raise ValueError("layers that transformers joins have different formats or groups")
    fields = first.by_row()
    for name in fields:
        fields[name] = torch.cat([getattr(layer, name) for layer in layers])
    return first._replace(**fields)


def as_matrix(layer: Codes) -> Matrix:
    """An Int8Matrix wherever that holds the same weights, and otherwise a GroupedMatrix."""
    outputs, inputs = layer.codes.shape
    order, groups = _columns(layer.groups)
    size = len(order) // len(groups)
    is_ordered = torch.equal(order[:inputs], torch.arange(inputs))
    codes = layer.codes
    if len(order) > inputs:
        codes = pad(codes, (0, len(order) - inputs))
    if not is_ordered:
        codes = codes.index_select(1, order)
    scales = layer.scales.float()[:, groups]
    zeros = layer.zeros[:, groups] if layer.zeros is not None and layer.zeros.any() else None

    is_plain_int8 = layer.code is Code.INT8 and is_ordered and zeros is None
    if is_plain_int8 and len(order) == inputs and (size == inputs or size % INT8_GROUP == 0):
        run = inputs if size == inputs else INT8_GROUP
        codes = codes.contiguous().view(torch.int8).view(outputs, -1, run)
        return Int8Matrix(codes, scales.repeat_interleave(size // run, 1)[..., None], inputs)
    if layer.code.bits == 4:
        codes = pack_nibbles(codes)
    return GroupedMatrix(
        layer.code,
        codes.contiguous().view(outputs, len(groups), -1),
        _narrowed(scales).contiguous(),
        inputs,
        None if zeros is None else zeros.to(torch.int8).contiguous(),
        None if layer.row_scales is None else layer.row_scales.float().contiguous(),
        None if is_ordered else order.int(),
    )


def _columns(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Lay the inputs out in runs of one size. Returns each column's input and each run's group.

    A group is usually one run. But a rank has only some of the inputs, and with GPTQ's `desc_act`
    those are a different number from each group. Its last run is then filled up.
    """
    inputs = len(groups)
    sorted_groups, by_group = groups.sort(stable=True)
    present, counts = sorted_groups.unique_consecutive(return_counts=True)
    size = math.gcd(*counts[:-1].tolist()) or inputs  # the last group may be short
    is_regular = size == counts.max() and torch.equal(groups, sorted_groups)
    if size % _KERNEL_RUN and not is_regular:
        size = _UNEVEN_RUN
    size += size % 2  # 4-bit codes come in pairs
    filling = -counts % size
    shifts = (filling.cumsum(0) - filling).repeat_interleave(counts)
    order = torch.full((inputs + int(filling.sum()),), inputs)
    order[torch.arange(inputs) + shifts] = by_group
    return order, present.repeat_interleave((counts + filling) // size)


def _narrowed(scales: Tensor) -> Tensor:
    """In 16 bits where that is exact. Layers can be merged only if they agree on the dtype.

    So bf16 is tried first, as it holds every FP8 scale and every power of two. A scale for a whole
    row stays in fp32, as one for the whole tensor could fit 16 bits by chance.
    """
    if scales.shape[1] > 1:
        for dtype in (torch.bfloat16, torch.float16):
            if torch.equal(scales.to(dtype).float(), scales):
                return scales.to(dtype)
    return scales
