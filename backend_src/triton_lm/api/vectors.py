"""The rules for a prompt that is given as vectors, and the limit on hidden states."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import RequestError, brief
from .images import MAX_CALL_IMAGE_BYTES

MAX_EMBEDDING_BYTES = MAX_CALL_IMAGE_BYTES  # of `input_embeddings`, in one call
MAX_QUEUED_EMBEDDING_BYTES = 1 << 30  # of all calls that run or wait
MAX_HIDDEN_BYTES = 256 << 20  # of `hidden_states` with its padding, in one call
FLOAT_BYTES = 4


@dataclass(frozen=True)
class Vectors:
    """One vector for each token."""

    width: int
    data: bytes = field(repr=False)  # in fp32

    @property
    def array(self) -> NDArray[np.float32]:
        """[tokens, width]"""
        return np.frombuffer(self.data, np.float32).reshape(-1, self.width)


def finite_vectors(name: str, value: Any) -> Vectors:
    if not isinstance(value, Vectors):
        raise RequestError(name, f"must be an FP32 tensor, got {brief(value)}")
    if not value.data or len(value.data) % (value.width * FLOAT_BYTES):
        raise RequestError(name, "must have at least one vector, and only whole ones")
    is_finite = np.isfinite(value.array).all(axis=1)
    if not is_finite.all():
        raise RequestError(name, f"has a NaN or an infinity in token {is_finite.argmin()}")
    return value
