"""Gathers everything that a step sends to the device into one upload."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_TORCH_TYPES = {"int64": torch.int64, "int32": torch.int32, "float32": torch.float32}


class Upload:
    """`put` every array first; the first `get` sends them all."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._arrays: dict[str, NDArray[Any]] = {}
        self._tensors: dict[str, torch.Tensor] = {}

    def put(self, name: str, values: Any, dtype: type = np.int64) -> None:
        self._arrays[name] = np.ascontiguousarray(values, dtype)

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    def get(self, name: str) -> torch.Tensor:
        if not self._tensors:
            self._send()
        return self._tensors[name]

    def _send(self) -> None:
        # Widest first, so that each array starts on a multiple of its item size.
        ordered = sorted(self._arrays.items(), key=lambda item: -item[1].itemsize)
        data = np.concatenate([array.reshape(-1).view(np.uint8) for _, array in ordered])
        parts = torch.from_numpy(data).to(self._device).split([a.nbytes for _, a in ordered])
        for (name, array), part in zip(ordered, parts, strict=True):
            self._tensors[name] = part.view(_TORCH_TYPES[array.dtype.name]).view(array.shape)
