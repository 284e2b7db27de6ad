"""Makes a vision tower fit to run beside its text model, and gives it fast paths on the CPU."""

import copy
from collections.abc import Callable
from dataclasses import replace

import torch
from transformers import PreTrainedConfig

from ...api.errors import first_line
from ...fusions.mlps import fuse_gelus, fuse_mlps
from ...fusions.norms import fuse_norms
from ...layers.edits import Edits
from ...loading.loaded import LoadedModel, Vision
from ...loading.repack import repack
from ...loading.upcast import upcast, widen_matrices
from ..vision.attention import use_attention_kernel
from ..vision.pieces import keep_rows_dense, split_mlps, split_tiles

_FAST_PATHS = (
    fuse_gelus,
    fuse_mlps,
    fuse_norms,
    use_attention_kernel,
    keep_rows_dense,
    split_mlps,
    split_tiles,
    repack,  # last, since the others need the weights as they were
)


def prepare_tower(loaded: LoadedModel, vision: Vision) -> LoadedModel:
    """The tower as a model of its own, which shares the text model's kernels."""
    model = vision.towers.modules
    # The text model's attention is ours, and transformers sets that in every part of a config.
    for module in model.modules():
        if isinstance(shared := getattr(module, "config", None), PreTrainedConfig):
            own = copy.deepcopy(shared)
            own._attn_implementation = vision.tower_attention
            module.config = own  # type: ignore[assignment]
    tower = replace(loaded, model=model, vision=None)
    if loaded.half_dtype and loaded.dtype == torch.float32:
        with Edits() as edits:
            upcast(tower, loaded.half_dtype, edits)
            edits.keep()
    return tower


def speed_up_tower(tower: LoadedModel, require_stock_vectors: Callable[[], None]) -> None:
    """On a GPU it stays as it is: cuBLAS and torch's attention suit its large batches."""
    if tower.is_split or tower.device.type != "cpu":
        return
    try:
        with Edits() as edits:
            for path in _FAST_PATHS:
                path(tower, edits)
            require_stock_vectors()
            edits.keep()
    except Exception as error:
        widen_matrices(tower)
        tower.fall_back(f"the vision tower runs on plain torch: {first_line(error)}")
