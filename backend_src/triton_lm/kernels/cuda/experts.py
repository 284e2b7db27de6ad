"""A mixture's quantized experts, chosen on the GPU, so that a CUDA graph can record them."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..reference.grouped import GroupedMatrix
from ..reference.matrix import Matrix
from ..reference.stack import Routes, Stack
from .codes import PackedCodes
from .grouped import Product, tile_tokens, tiles_for
from .launch import launch, wait_for_inputs

_CHOICES = 512  # that a program looks at together
_MIXED = 1024  # the columns of one token that a program sums


@triton.jit(do_not_specialize=["choices", "num_choices", "num_experts"])
def route_kernel(
    choices: tl.tensor, experts: tl.tensor, members: tl.tensor, num_choices: tl.tensor,
    num_experts: tl.tensor, EXPERTS: tl.constexpr, TOKENS: tl.constexpr, CHOICES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program fills one tile. Each counts all the choices, so none waits for another."""
    wait_for_inputs(PDL)
    tile = tl.program_id(0)
    counts = tl.zeros([EXPERTS], tl.int32)
    for start in range(0, num_choices, CHOICES):
        at = start + tl.arange(0, CHOICES)
        chosen = tl.load(choices + at, at < num_choices, other=num_experts).to(tl.int32)
        counts += tl.histogram(chosen, EXPERTS)
    counts = tl.where(tl.arange(0, EXPERTS) < num_experts, counts, 0)
    tiles = tl.cdiv(counts, TOKENS)
    is_earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32))
    tl.store(experts + tile, expert)
    if expert < num_experts:
        members += tile * TOKENS
        # The place in this tile of the expert's next choice. It is negative for earlier tiles'.
        place = (tl.sum(tl.where(is_earlier, tiles, 0)) - tile) * TOKENS
        for start in range(0, num_choices, CHOICES):
            at = start + tl.arange(0, CHOICES)
            is_ours = tl.load(choices + at, at < num_choices, other=num_experts) == expert
            places = place + tl.cumsum(is_ours.to(tl.int32), 0) - 1
            tl.store(members + places, at, is_ours & (places >= 0) & (places < TOKENS))
            place += tl.sum(is_ours.to(tl.int32))
        tl.store(members + tl.arange(0, TOKENS), num_choices, tl.arange(0, TOKENS) >= place)


@triton.jit(do_not_specialize=["choices", "weights", "num_experts"])
def mix_kernel(
    x: tl.tensor, choices: tl.tensor, weights: tl.tensor, y: tl.tensor, num_experts: tl.tensor,
    size: tl.tensor, CHOSEN: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros([TILE], tl.float32)
    for index in tl.static_range(CHOSEN):
        row = token * CHOSEN + index
        live = (columns < size) & (tl.load(choices + row) < num_experts)
        weight = tl.load(weights + row).to(tl.float32)
        total += weight * tl.load(x + row * size + columns, live, other=0.0)
    tl.store(y + token * size + columns, total, columns < size)


class PackedStack(Stack):
    def __init__(self, matrices: Sequence[GroupedMatrix], dtype: torch.dtype) -> None:
        super().__init__()
        self.count = len(matrices)
        self.product = Product(PackedCodes(matrices, dtype))

    def route(self, choices: Tensor) -> Routes:
        choices = choices.flatten().long().contiguous()
        tokens = tile_tokens(self.product.gpu, self._busy_experts_tokens(choices))
        # An expert's last tile may have just one member.
        used = min(self.count, len(choices))
        most_tiles = used + (len(choices) - used) // tokens
        experts = choices.new_empty(most_tiles, dtype=torch.int32)
        members = experts.new_empty((most_tiles, tokens))
        launch(
            *(route_kernel, (most_tiles,), choices, experts, members, len(choices), self.count),
            EXPERTS=max(32, triton.next_power_of_2(self.count + 1)),
            TOKENS=tokens,
            CHOICES=_CHOICES,
        )
        return Routes(choices, experts, members)

    def forward(self, x: Tensor, bias: Tensor | None, routes: Routes) -> Tensor:
        product = self.product
        in_fp8 = product.is_in_fp8(self._busy_experts_tokens(routes.choices))
        tiles = tiles_for(product.gpu, routes.members.shape[1], in_fp8)
        y = x.new_empty((len(routes.choices), product.codes.outputs))
        product.forward(x, bias, y, tiles, in_fp8, routes)
        return y

    def mix(self, x: Tensor, weights: Tensor, routes: Routes) -> Tensor:
        size = x.shape[1]
        y = x.new_empty((len(weights), size))
        launch(
            *(mix_kernel, (len(y), triton.cdiv(size, _MIXED)), x, routes.choices),
            *(weights.contiguous(), y, self.count, size),
            CHOSEN=weights.shape[1],
            TILE=_MIXED,
        )
        return y

    def unpack(self) -> list[Matrix]:
        return [*self.product.codes.unpack()]

    def _busy_experts_tokens(self, choices: Tensor) -> int:
        """Twice the average. Most experts then fit in one tile, and are read once."""
        return math.ceil(2 * len(choices) / self.count)
