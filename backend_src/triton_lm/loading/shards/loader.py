"""Reads only this rank's part of each weight, and makes a model of those parts."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.modules.module import register_module_parameter_registration_hook

from ...api.settings import parse_device_map
from ...kernels.reference.matrix import frozen
from ...layers.collectives import Gathered, Summed, SummedExperts, rank_0_first
from ...layers.edits import after_init
from ...layers.expert_stacks import stack_names
from ...quantization.precision import Precision
from ...quantization.prequantized.reader import Share
from ...quantization.prequantized.stored import StoredWeights
from ...quantization.quantizer import Quantizer
from ..architectures import quantization_of
from ..loader import CheckpointLoader
from .plan import UNREADABLE, Split, require_working_shard, splits_of


class ShardLoader(CheckpointLoader):
    """For a rank of torch.distributed's default group. All the ranks load together."""

    is_shard = True

    def _read_weights(self, skeleton: Any, quantizer: Quantizer) -> Any:
        splits = splits_of(skeleton, dist.get_world_size())
        require_working_shard(skeleton, splits, dist.get_world_size())
        dims = {path: split.dim for path, split in splits.items()}
        self._share = Share(dist.get_rank(), dist.get_world_size(), dims)
        with _reading_shards(type(skeleton), splits):
            model = super()._read_weights(skeleton, quantizer)
        _join_shards(model, skeleton, splits)
        return model

    def _open_quantized(self, files: ExitStack) -> StoredWeights | None:
        stored = super()._open_quantized(files)
        if quantization_of(self._config) and not stored:
            raise ValueError(UNREADABLE)
        return stored

    def _place(self, precision: Precision, size: int, vocab_size: int) -> dict[str, Any]:
        """Rank 0 finds out for all whether their parts fit, and makes room for them."""
        with rank_0_first():
            if dist.get_rank():
                return {"device_map": parse_device_map(self._settings.device_map)}
            return super()._place(precision, size // dist.get_world_size(), vocab_size)


@contextmanager
def _reading_shards(model_class: Any, splits: dict[str, Split]) -> Iterator[None]:
    """Inside, from_pretrained finds DTensors for the split weights, and reads their local slices.

    Each becomes a plain tensor as it is set, so that every format, fusion and kernel takes it.
    """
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

    def keep_slice(module: nn.Module, name: str, weight: Tensor) -> Tensor | None:
        if not isinstance(weight, DTensor):
            return None
        local = frozen(weight.to_local().detach())
        local._is_hf_initialized = getattr(weight, "_is_hf_initialized", False)  # type: ignore[attr-defined]
        return local

    with (
        after_init(model_class, distribute),
        register_module_parameter_registration_hook(keep_slice),  # type: ignore[arg-type]
    ):
        yield


def _join_shards(model: nn.Module, skeleton: Any, splits: dict[str, Split]) -> None:
    """Put in the modules that join the ranks' results. `skeleton` has the whole shapes."""
    rank = dist.get_rank()
    for path, split in splits.items():
        part: Any = model.get_submodule(path)
        whole = skeleton.get_submodule(path)
        if stack_names(whole):
            count = len(whole.down_proj) // dist.get_world_size()
            if stack_names(part):  # it is still transformers' own module
                part.num_experts = count
                part._is_expert_parallel = True
            model.set_submodule(path, SummedExperts(part, rank * count, count))
        elif split.dim:
            part.bias = None if rank else part.bias  # the sum must have it once
            inputs = whole.in_features // dist.get_world_size()
            start = rank * inputs if split.has_whole_edge else 0
            model.set_submodule(path, Summed(part, slice(start, start + inputs)))
        elif split.has_whole_edge:
            model.set_submodule(path, Gathered(part))
        if type(part) is nn.Linear:
            part.out_features, part.in_features = part.weight.shape
