"""Makes a response's tensors, which pass from the stub to Triton through /dev/shm.

`send` marks a call as answered before it copies the tensors there. If the copy fails, not even an
error can follow, and the client waits for ever. So large tensors are copied first. The only call
that does that and fails cleanly is a BLS request, which we address to a model that does not exist.
A tensor keeps its copy, and `send` uses it.
"""

import shutil
from functools import lru_cache
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from ..api.errors import RequestError
from ..api.settings import format_size
from ..contracts.base import Arrays, size_of

_FOLDER = "/dev/shm"
_ALWAYS_FITS = 64 << 10  # bytes; a stub starts with a pool of 1 MiB


def to_tensors(arrays: Arrays) -> list[Any]:
    """Tensors that are safe to send."""
    tensors = [
        pb_utils.Tensor(name, array) if array.size else empty_tensor(name, array.shape, array.dtype)
        for name, array in arrays.items()
    ]
    size = sum(size_of(array) for array in arrays.values() if array.size)
    if size > _ALWAYS_FITS and not _copied(tensors):
        free = format_size(shutil.disk_usage(_FOLDER).free)
        problem = (
            f"the reply of {format_size(size)} does not fit in shared memory, as {_FOLDER} has "
            f"{free} free; ask for less, or enlarge it, as with docker's --shm-size"
        )
        raise RequestError("", problem, "INTERNAL")
    return tensors


@lru_cache(maxsize=256)
def empty_tensor(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """Most of a response's outputs are empty, and one that is reused is not copied again.

    Clear this cache before the stub gives up its shared memory.
    """
    return pb_utils.Tensor(name, np.empty(shape, dtype))


def _copied(tensors: list[Any]) -> bool:
    request = pb_utils.InferenceRequest(
        model_name="no such model", inputs=tensors, requested_output_names=[]
    )
    response = request.exec()
    return not (response.has_error() and "shared memory" in response.error().message())
