"""The tensors that a model's config declares, and what they tell of the model."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tritonclient.grpc.model_config_pb2 import DataType
from tritonclient.utils import triton_to_np_dtype

from ..api.errors import RequestError, brief
from ..api.tasks import Task, task_of


class Input(NamedTuple):
    dtype: Any  # numpy's
    dims: tuple[int, ...]  # with the batch axis, if there is one
    optional: bool


class Signature(NamedTuple):
    inputs: Mapping[str, Input] = {}
    outputs: frozenset[str] = frozenset()
    max_batch_size: int = 0  # 0 if Triton adds no batch axis
    decoupled: bool = False

    @classmethod
    def of(cls, config: Any) -> "Signature":
        batch = (-1,) if config.max_batch_size else ()
        inputs = {
            tensor.name: Input(_dtype(tensor.data_type), (*batch, *tensor.dims), tensor.optional)
            for tensor in config.input
        }
        outputs = frozenset(tensor.name for tensor in config.output)
        decoupled = config.model_transaction_policy.decoupled
        return cls(inputs, outputs, config.max_batch_size, decoupled)

    @property
    def task(self) -> Task | None:
        return task_of(self.inputs.keys(), self.outputs, self.decoupled)

    def tensor(self, name: str, values: Sequence[Any]) -> NDArray[Any]:
        """One row's values for an input, in its declared dtype and rank."""
        dtype, dims, _ = self.inputs[name]
        if dims[-1] not in (-1, len(values)):
            raise RequestError(name, f"this model takes exactly {dims[-1]}, got {len(values)}")
        if np.issubdtype(dtype, np.integer):
            limits = np.iinfo(dtype)
            for value in values:
                if (
                    isinstance(value, str | bytes)
                    or value % 1
                    or not limits.min <= value <= limits.max
                ):
                    raise RequestError(name, f"this model takes {limits.dtype}, got {brief(value)}")
        if dtype is np.object_:
            values = [value if isinstance(value, bytes) else str(value) for value in values]
        elif any(isinstance(value, str | bytes) for value in values):
            raise RequestError(name, f"is text, and this model takes {np.dtype(dtype)}")
        return np.array(values, dtype, ndmin=len(dims))


def _dtype(data_type: int) -> Any:
    return triton_to_np_dtype(
        DataType.Name(data_type).removeprefix("TYPE_").replace("STRING", "BYTES")
    )
