"""Reads only this rank's part of each weight, and makes a model of those parts."""

from contextlib import AbstractContextManager
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from ...api.settings import parse_device_map
from ...kernels.reference.matrix import frozen
from ...layers.collectives import Gathered, Summed, SummedExperts, rank_0_first
from ...layers.edits import after_init
from ...layers.expert_stacks import stack_names
from ...quantization.precision import Precision
from ...quantization.quantizer import Quantizer
from ..loader import CheckpointLoader
from .plan import Split, splits_of


class ShardLoader(CheckpointLoader):
    """For a rank of torch.distributed's default group. All the ranks load together."""

    is_shard = True

    def _read_weights(self, skeleton: Any, quantizer: Quantizer) -> Any:
        splits = splits_of(skeleton, dist.get_world_size())
        with _reading_shards(type(skeleton), splits):
            model = super()._read_weights(skeleton, quantizer)
        _join_shards(model, splits)
        return model

    def _place(self, precision: Precision, size: int, vocab_size: int) -> dict[str, Any]:
        """Rank 0 finds out for all whether their parts fit, and makes room for them."""
        with rank_0_first():
            if dist.get_rank():
                return {"device_map": parse_device_map(self._settings.device_map)}
            return super()._place(precision, size // dist.get_world_size(), vocab_size)


def _reading_shards(model_class: Any, splits: dict[str, Split]) -> AbstractContextManager[None]:
    """Inside, the split weights are DTensors, of which from_pretrained reads the local slices."""
    world = dist.group.WORLD
    assert world is not None
    mesh = DeviceMesh.from_group(world, "cuda" if dist.get_backend() == "nccl" else "cpu")

    def distribute(model: Any) -> None:
        for path, split in splits.items():
            weights = model.get_submodule(path)._parameters
            for name, whole in weights.items():
                if whole is not None and split.dim < whole.ndim:
                    part = distribute_tensor(whole, mesh, [Shard(split.dim)], src_data_rank=None)
                    weights[name] = frozen(part)

    return after_init(model_class, distribute)


def _join_shards(model: nn.Module, splits: dict[str, Split]) -> None:
    """Leave plain tensors in plain layers, so that every format, fusion and kernel takes them."""
    rank = dist.get_rank()
    for path, split in splits.items():
        part: Any = model.get_submodule(path)
        for name, weight in part._parameters.items():
            if isinstance(weight, DTensor):
                part._parameters[name] = frozen(weight.to_local().detach())
        if stack_names(part):
            part.num_experts = len(part.down_proj)
            part._is_expert_parallel = True
            model.set_submodule(
                path, SummedExperts(part, rank * part.num_experts, part.num_experts)
            )
            continue
        part.out_features, part.in_features = part.weight.shape
        if split.dim:
            part.bias = None if rank else part.bias  # the sum must have it once
            start = rank * part.in_features if split.has_whole_edge else 0
            model.set_submodule(path, Summed(part, slice(start, start + part.in_features)))
        elif split.has_whole_edge:
            model.set_submodule(path, Gathered(part))
