"""Fusions replace parts of one transformers model by equal parts that launch fewer kernels.

Each takes the model and an `Edits`, through which the caller undoes it if the self-check fails.
"""

from .mixers import fuse_gated_norms, merge_mixer_inputs
from .mlps import fuse_gelus, fuse_mlps, split_experts
from .norms import fuse_norms
from .projections import merge_qkv, unshard_qkv
from .residuals import fuse_residuals
from .rotary import freeze_rope, fuse_rotary

FUSIONS = {  # by the name that a warning gives
    "split experts": split_experts,
    "fused GELUs": fuse_gelus,
    "fused MLPs": fuse_mlps,
    "fused norms": fuse_norms,
    "fused residual sums": fuse_residuals,
    "merged q, k and v": merge_qkv,
    "reordered q, k and v": unshard_qkv,
    "fixed rotary frequencies": freeze_rope,
    "the fused rotary embedding": fuse_rotary,
    "fused gated norms": fuse_gated_norms,
    "merged inputs of mixers": merge_mixer_inputs,
}
