"""Reads `input_embeddings` and writes `hidden_states`, which are too large to become lists."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..api.errors import RequestError
from ..api.output import Grid
from ..api.rules import check_limit, integer
from ..api.vectors import MAX_EMBEDDING_BYTES, Vectors

EMBEDDINGS = "input_embeddings"


def add_embeddings(rows: list[dict[str, Any]], tensor: NDArray[Any]) -> None:
    """Give each row its vectors, cut to `input_lengths`. The padding may hold anything."""
    if tensor.ndim != 3:
        problem = f"needs the shape [rows, tokens, hidden], got {list(tensor.shape)}"
        raise RequestError(EMBEDDINGS, problem)
    check_limit(EMBEDDINGS, "has {} bytes", tensor.nbytes, MAX_EMBEDDING_BYTES)
    _, num_tokens, width = tensor.shape
    for row, vectors in zip(rows, tensor, strict=True):
        length = num_tokens
        if "input_lengths" in row:
            length = integer(1, num_tokens)("input_lengths", row.pop("input_lengths"))
        row[EMBEDDINGS] = Vectors(width, vectors[:length].tobytes())


def hidden_states(grid: Grid) -> NDArray[np.float32]:
    """[rows, sequences, tokens, hidden], with zeros after each sequence's last token."""
    width = max(output.hidden_size for row in grid for output in row)
    most_bytes = max(len(output.hidden_states) for row in grid for output in row)
    shape = len(grid), len(grid[0])
    if not width:  # a stream's update in which only other rows have news
        return np.empty((*shape, 0, 0), np.float32)
    padded = np.zeros((*shape, most_bytes), np.uint8)
    for row, targets in zip(grid, padded, strict=True):
        for output, target in zip(row, targets, strict=True):
            target[: len(output.hidden_states)] = np.frombuffer(output.hidden_states, np.uint8)
    states = padded.view(np.float32)
    return states.reshape(*shape, states.shape[-1] // width, width)
