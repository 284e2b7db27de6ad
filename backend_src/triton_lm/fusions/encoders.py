"""Fusions for BERT and its kin, whose attention is two-way and whose norms follow the sums."""

import inspect
from functools import partial
from typing import Any

from torch import Tensor

from ..layers.edits import Edits
from ..loading.loaded import LoadedModel
from .norms import Norm
from .projections import merge_children

_QKV = ("query", "key", "value"), ("q_lin", "k_lin", "v_lin"), ("q_proj", "k_proj", "v_proj")


def merge_two_way_qkv(loaded: LoadedModel, edits: Edits) -> None:
    for module in list(loaded.model.modules()):
        if getattr(module, "is_causal", None) is False:
            for names in _QKV:
                merge_children(module, names, edits)


def fuse_post_norms(loaded: LoadedModel, edits: Edits) -> None:
    """Add each residual in the launch of the norm that follows it."""
    for module in loaded.model.modules():
        parts = dict(module.named_children())
        if parts.keys() != {"dense", "LayerNorm", "dropout"}:
            continue
        takes_residual = len(inspect.signature(module.forward).parameters) == 2
        if takes_residual and isinstance(parts["LayerNorm"], Norm):
            edits.set(module, "forward", partial(_project_and_norm, module))


def _project_and_norm(module: Any, x: Tensor, residual: Tensor) -> Tensor:
    norm = module.LayerNorm
    normed: Tensor = norm(norm.add(module.dense(x), residual))
    return normed


ENCODER_FUSIONS = {  # they come after FUSIONS
    "merged two-way q, k and v": merge_two_way_qkv,
    "residual sums fused with the norms after them": fuse_post_norms,
}
