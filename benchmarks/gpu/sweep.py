"""Times a layer's products on other tiles than those that `tiles_for` chooses."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from triton import OutOfResources

from triton_lm.kernels.cuda import experts, grouped, int8
from triton_lm.kernels.cuda.tiles import Tiles

from . import products
from .machine import Workspace
from .report import Row

COLUMNS = {"µs": "7.1f", "speed": "6.2f", "error": "6.4f"}
NAMES = ("int4", products.TUNED_INT8, "int8", "FP8", "FP8 in blocks", "nf4", "MXFP4 experts")
_ERROR_LIMIT = 0.02  # of the norm of the chosen tiles' result

_FEW = [
    Tiles(16, outputs, inputs, outputs // 16, stages, programs)
    for outputs, inputs, stages in ((64, 128, 5), (64, 256, 3), (64, 256, 4), (128, 128, 4))
    for programs in (2, 4, 6)  # these need no further compiling
] + [Tiles(16, 32, 256, 2, 4, 4)]
_SOME = [
    Tiles(tokens, outputs, 128, warps, stages, programs)
    for tokens, outputs, warps, stages in (
        (32, 64, 4, 4),
        (64, 64, 4, 3),
        (64, 128, 4, 4),
        (64, 128, 8, 4),
    )
    for programs in (1, 2, 4)
]
_MANY = [
    Tiles(tokens, outputs, inputs, warps, stages, programs)
    for tokens, outputs, inputs, warps, stages in (
        (128, 64, 128, 4, 3),
        (128, 128, 128, 4, 3),
        (128, 128, 128, 8, 4),
        (128, 256, 128, 8, 3),
        (256, 64, 128, 4, 3),
        (256, 128, 128, 8, 3),
    )
    for programs in (1, 2)
]
CANDIDATES = {1: _FEW, 64: _SOME, 256: _MANY, 2048: _MANY[::2]}  # by the step's tokens


@contextmanager
def _always_on(tiles: Tiles) -> Iterator[None]:
    """Inside, no product is left to cuBLAS or torch."""
    answers = {"tiles_for": tiles, "tile_tokens": tiles.tokens, "most_tokens": 1 << 30}
    with ExitStack() as patches:
        for module in (experts, grouped, int8):
            for name in answers.keys() & vars(module).keys():
                patches.enter_context(patch.object(module, name, return_value=answers[name]))
        patches.enter_context(patch.object(grouped.Product, "fits_scaled_mm", False))
        yield


def sweep(workspace: Workspace, name: str, title: str) -> Iterator[Row]:
    layer = products.our_layer(workspace, name)
    for module in layer.products.modules():
        if hasattr(module, "arrivals"):  # it has room for the chosen tiles only
            module.arrivals = module.arrivals.new_zeros(1 << 16)
    for tokens, candidates in CANDIDATES.items():
        step = layer.step(tokens)
        expected = step()
        chosen = products.microseconds(step)
        yield Row(f"{title}, {tokens}: as chosen", {"µs": chosen})
        if name == products.TUNED_INT8 and tokens == 1:  # that product has no tiles
            continue
        for tiles in candidates:
            label = f"{title}, {tokens}: {' '.join(map(str, tiles))}"
            try:
                with _always_on(tiles):
                    pairs = zip(step(), expected, strict=True)
                    time = products.microseconds(step)
            except OutOfResources as lack:
                yield Row(label, missing=f"it needs more {lack.name}")
                continue
            errors = [(y - x).float().norm() / x.float().norm() for y, x in pairs]
            error = float(torch.stack(errors).max())
            problems = [] if error <= _ERROR_LIMIT else [f"the error is over {_ERROR_LIMIT}"]
            yield Row(label, {"µs": time, "speed": chosen / time, "error": error}, problems)
