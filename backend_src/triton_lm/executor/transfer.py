"""Moves arrays between the host and the device, in one copy each way, without stalling either."""

from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .step import SamplingInput

_NUMPY_TYPES = {getattr(torch, name): np.dtype(name) for name in ("int64", "float32", "uint8")}
_TORCH_TYPES = {numpy_type: torch_type for torch_type, numpy_type in _NUMPY_TYPES.items()}


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    # A copy from ordinary memory would wait for all the work that the GPU has queued.
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def upload_parts(
    sampling: SamplingInput[NDArray[Any]], device: torch.device
) -> SamplingInput[Tensor]:
    """The same parts, with each array replaced by a tensor."""
    parts: dict[str, Any] = {name: x for name, x in vars(sampling).items() if is_dataclass(x)}
    values = (value for part in parts.values() for value in vars(part).values())
    arrays = [value for value in values if isinstance(value, np.ndarray)]
    tensors = {}  # by the id of the array
    if arrays:
        arrays.sort(key=lambda x: -x.itemsize)  # so that each starts on a multiple of its size
        data = upload(np.concatenate([x.ravel().view(np.uint8) for x in arrays]), device)
        for x, piece in zip(arrays, data.split([x.nbytes for x in arrays]), strict=True):
            tensors[id(x)] = piece.view(_TORCH_TYPES[x.dtype]).view(x.shape)
    for name, part in parts.items():
        parts[name] = type(part)(*(tensors.get(id(x), x) for x in vars(part).values()))
    return SamplingInput(**vars(sampling) | parts)


def fill_placeholders(token_ids: Tensor, sampled: Tensor | None) -> Tensor:
    """Replace each `step.placeholder` by its token among `sampled`, which the host has not seen."""
    if sampled is None:
        return token_ids
    return torch.where(token_ids < 0, sampled[(-1 - token_ids).clamp(min=0)], token_ids)


class Download:
    """A copy to the host, which a GPU makes once it has done the work queued so far."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        data = torch.cat([x.flatten().view(torch.uint8) for x in tensors.values()])
        self._data = data.to("cpu", non_blocking=True)
        self._done = torch.cuda.current_stream(data.device).record_event() if data.is_cuda else None

    def wait(self) -> dict[str, Any]:
        if self._done is not None:
            self._done.synchronize()
        data = self._data.numpy()
        arrays = {}
        for name, x in self._tensors.items():
            arrays[name] = data[: x.nbytes].view(_NUMPY_TYPES[x.dtype]).reshape(x.shape)
            data = data[x.nbytes :]
        return arrays
