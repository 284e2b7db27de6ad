"""What every contract is made of: tensor tables, and helpers to read and write them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..api.errors import RequestError
from ..api.output import Grid, Output
from ..api.request import MAX_PROMPT_TOKENS, MAX_ROWS, Request
from ..api.rules import check_limit, integer

Arrays = dict[str, NDArray[Any]]

DTYPES: dict[str, type] = {
    "STRING": object,
    "BOOL": np.bool_,
    "INT32": np.int32,
    "UINT32": np.uint32,
    "UINT64": np.uint64,
    "FP32": np.float32,
}
# Triton's own parameters, and the headers that tracing forwards as parameters.
_FOREIGN_NAMES = {"id", "priority", "timeout", "binary_data_output", "headers"}
_FOREIGN_NAMES |= {"sequence_id", "sequence_start", "sequence_end"}
_FOREIGN_NAMES |= {"content_type"}  # MLServer's clients name their codec in it
_FOREIGN_PREFIXES = ("triton_", "trace", "baggage", "b3", "x-", "ot-", "uber-", "grpc-")


class TensorSpec(NamedTuple):
    name: str
    dtype: str
    dims: tuple[int, ...] = (1,)  # without the batch axis


def table(dtype: str, names: str, dims: tuple[int, ...] = (1,)) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(name, dtype, dims) for name in names.split())


def size_of(array: NDArray[Any]) -> int:
    """About how many bytes a tensor holds, with its strings."""
    return array.nbytes + (sum(map(len, array.flat)) if array.dtype == object else 0)


@dataclass(frozen=True)
class Message:
    """A Triton request as plain values."""

    tensors: Arrays
    parameters: dict[str, Any] = field(default_factory=dict)
    named_outputs: frozenset[str] = frozenset()  # empty if the client takes them all

    def size(self) -> int:
        """About how many bytes it holds."""
        return sum(map(size_of, self.tensors.values())) + len(repr(self.parameters))

    def settings(self) -> dict[str, Any]:
        """The parameters that are meant for the model."""
        return {
            name: value
            for name, value in self.parameters.items()
            if name not in _FOREIGN_NAMES and not name.lower().startswith(_FOREIGN_PREFIXES)
        }


@dataclass(frozen=True)
class Decoded:
    """A call's requests, and how to encode the answer. With none, it cancels the call of its id."""

    requests: list[Request]
    encode: Callable[[Grid], dict[str, Any]]  # values for the output tensors, as nested lists
    names: Mapping[str, str] = field(default_factory=dict)  # Request field -> the client's name
    text_only: bool = False  # send no update that adds nothing to read


@dataclass(frozen=True)
class Tables:
    """The part of a contract that config.pbtxt declares."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    _: KW_ONLY
    batched: bool = True  # Triton adds the batch axis; if not, the dims are whole

    def arrays(self, values: Mapping[str, Any], named: frozenset[str] = frozenset()) -> Arrays:
        """The `named` outputs, or all, in their declared dtype and rank. Triton checks neither."""
        arrays = {}
        for name, dtype, dims in self.outputs:
            if name in values and (name in named or not named):
                array: NDArray[Any] = np.asarray(values[name], DTYPES[dtype])
                missing = len(dims) + self.batched - array.ndim  # an empty list has no inner axes
                arrays[name] = array.reshape(array.shape + (0,) * missing) if missing else array
        return arrays


@dataclass(frozen=True)
class Contract(Tables):
    decode: Callable[[Message], Decoded]


def read_rows(tensors: Arrays, inputs: Sequence[TensorSpec]) -> list[dict[str, Any]]:
    """Each row's values as Python objects. The first axis is the batch."""
    scalars = {tensor.name for tensor in inputs if tensor.dims == (1,)}
    size = max(map(len, tensors.values()), default=1)
    rows: list[dict[str, Any]] = [{} for _ in range(min(size, MAX_ROWS))]
    for name, array in tensors.items():
        if not 1 <= len(array) == size <= MAX_ROWS:
            problem = (
                f"has {len(array)} rows; all inputs need the same number, from 1 to {MAX_ROWS}"
            )
            raise RequestError(name, problem)
        check_limit(name, "has {} values", array.size, MAX_PROMPT_TOKENS)
        if name in scalars and array.size != size:
            raise RequestError(name, f"needs one value a row, got the shape {list(array.shape)}")
        if array.dtype == np.float32:  # by way of text, so that 0.7 stays 0.7
            array = array.astype(str).astype(float)
        for row, value in zip(
            rows, (array.reshape(size) if name in scalars else array).tolist(), strict=True
        ):
            row[name] = value
    return rows


def trim_ids(row: dict[str, Any]) -> None:
    """Cut `input_ids` to `input_lengths`."""
    if (length := row.pop("input_lengths", None)) is not None:
        if "input_ids" not in row:
            raise RequestError("input_lengths", "needs input_ids")
        del row["input_ids"][integer(0, len(row["input_ids"]))("input_lengths", length) :]


def each(grid: Grid, value: Callable[[Output], Any]) -> list[list[Any]]:
    return [[value(output) for output in row] for row in grid]


def padded(rows: list[list[list[Any]]], fill: Any) -> list[list[list[Any]]]:
    """Pad [row][sequence][token] lists on the right, so that all have one length."""
    width = max(len(items) for row in rows for items in row)
    return [[items + [fill] * (width - len(items)) for items in row] for row in rows]
