"""Reads transformers' plan for an architecture, and refuses a model that it cannot split."""

import re
from typing import Any, NamedTuple

import torch
from torch import nn

from ...api.errors import SetupError
from ...checkpoint.quantization import USE_ORIGINAL, is_readable
from ...layers.edits import Edits
from ...layers.expert_stacks import stack_names
from ..architectures import has_only_attention, quantization_of

UNREADABLE = f"--tensor-parallel cannot split a format that only transformers reads; {USE_ORIGINAL}"


class Split(NamedTuple):
    """How the ranks share one module."""

    dim: int  # of its weight: 0 splits the outputs or the experts, and 1 the inputs
    has_whole_edge: bool = False  # whether the split side still takes or gives whole activations


_SPLITS = {  # by transformers' name for the style
    "colwise": Split(0),
    "unit_colwise": Split(0),
    "colwise_gather_output": Split(0, True),
    "colwise_rep": Split(0, True),
    "rowwise": Split(1),
    "unit_rowwise": Split(1),
    "rowwise_split_input": Split(1, True),
    "rowwise_rep": Split(1, True),
}
_WHOLE = ("replicate", "replicated_with_grad_allreduce", "mla_kv_a_proj")  # unless one trains


def splits_of(model: Any, num_ranks: int) -> dict[str, Split]:
    """By the module's path. The model may be on the `meta` device.

    The embedding and the output layer stay whole. Splitting them would save little, and would add
    two collectives to each step.
    """
    name = model.config.model_type
    splits = {}
    if not has_only_attention(model):
        raise SetupError(f"--tensor-parallel cannot split {name}'s encoder or recurrent layers")
    stored = quantization_of(model.config)
    if stored and not is_readable(stored):
        raise SetupError(UNREADABLE)
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    for path, module in model.named_modules():
        pattern = re.sub(r"\.\d+(?=\.|$)", ".*", path)
        style = (model.tp_plan or {}).get(pattern, "replicate")
        if stack_names(module) and pattern in (model.ep_plan or {}):
            splits[path] = Split(0)
            _require_divisible(len(module.down_proj), "experts", num_ranks)
        elif style in _SPLITS and type(module) is nn.Linear and module not in tables:
            splits[path] = split = _SPLITS[style]
            _require_divisible(module.weight.shape[split.dim], f"features in {path}", num_ranks)
        elif style not in _WHOLE and module not in tables:
            raise SetupError(
                f"--tensor-parallel cannot split {path} of {name} in the style {style}"
            )
        if hasattr(module, "mp_num"):  # CodeGen's q, k and v lie in this many groups
            _require_divisible(module.mp_num, "groups of heads", num_ranks)
    has_experts = any(stack_names(model.get_submodule(path)) for path in splits)
    if not has_experts and not any(split.dim for split in splits.values()):
        raise SetupError(
            f"transformers has no plan that splits the attention and MLPs of {name}; "
            "drop --tensor-parallel, and let --device-map spread its layers"
        )
    text = model.config.get_text_config(decoder=True)
    for key in ("num_attention_heads", "num_key_value_heads"):
        _require_divisible(
            getattr(text, key, None) or num_ranks, key[4:].replace("_", " "), num_ranks
        )
    return splits


def require_working_shard(skeleton: Any, splits: dict[str, Split], num_ranks: int) -> None:
    """Cut a model on the `meta` device to one rank's heads, and see whether its shapes still fit.

    A plan can leave out a weight that some configs have for each head, as in Command R+.
    """

    ids = torch.zeros((1, 2), dtype=torch.int64, device="meta")
    mask = torch.zeros((1, 1, 2, 2), device="meta")  # making one would read values

    def runs() -> bool:
        try:
            skeleton(input_ids=ids, attention_mask=mask, use_cache=False)
        except Exception:
            return False
        return True

    if not runs():  # it reads values, so only a load can tell
        return
    with Edits() as edits:
        cut_to_shard(skeleton, splits, num_ranks, edits)
        fits = runs()
    if not fits:
        raise SetupError(
            f"transformers' plan for {skeleton.config.model_type} does not fit this checkpoint's "
            "config; drop --tensor-parallel"
        )


def cut_to_shard(skeleton: Any, splits: dict[str, Split], num_ranks: int, edits: Edits) -> None:
    """Give a model on the `meta` device the heads of one rank."""
    for path, split in splits.items():
        layer = skeleton.get_submodule(path)
        if type(layer) is nn.Linear and not split.has_whole_edge:
            shape = [*layer.weight.shape]
            shape[split.dim] //= num_ranks
            part = nn.Linear(shape[1], shape[0], device="meta", dtype=layer.weight.dtype)
            edits.callback(skeleton.set_submodule, path, layer)
            skeleton.set_submodule(path, part)


def _require_divisible(count: int, what: str, num_ranks: int) -> None:
    if count % num_ranks:
        raise SetupError(
            f"the model's {count} {what} do not divide among {num_ranks} ranks; "
            "give a --tensor-parallel that divides them"
        )
