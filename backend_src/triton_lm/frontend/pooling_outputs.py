"""Gathers the engine's vectors for each call, and turns them into embeddings or scores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ..api.errors import RequestError
from ..api.pooling import PADDING_SCORE, PoolingRequest, Result
from ..checkpoint.recipe import Normalize, Recipe, Truncate
from ..engine.request import EngineOutput, EngineRequest
from .pooling_inputs import Row

Floats = NDArray[np.float32]


@dataclass(eq=False)
class Gathering:
    """What the engine has given for one call so far."""

    requests: Sequence[PoolingRequest]
    rows: list[Row]
    on_end: Callable[[], None]  # called when the last vector has come, or an error
    vectors: dict[int, bytes] = field(default_factory=dict)  # by request id
    error: RequestError | None = None

    def __post_init__(self) -> None:
        self.texts: list[EngineRequest] = [text for row in self.rows for text in row if text]


class PoolingOutputs:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._open: dict[int, Gathering] = {}  # by the id of each request that has not ended

    def add(self, gathering: Gathering) -> None:
        self._open |= {text.id: gathering for text in gathering.texts}
        if not gathering.texts:
            gathering.on_end()

    def remove(self, gathering: Gathering) -> list[int]:
        """Returns the ids of the requests that the engine still works on."""
        return [text.id for text in gathering.texts if self._open.pop(text.id, None)]

    def process(self, step: EngineOutput) -> None:
        for output in step.sequences:
            if gathering := self._open.pop(output.request_id, None):
                gathering.vectors[output.request_id] = output.vector
                if len(gathering.vectors) == len(gathering.texts):
                    gathering.on_end()
        for request_id, error in step.errors.items():
            if gathering := self._open.pop(request_id, None):
                gathering.error = error
                gathering.on_end()

    def results(self, gathering: Gathering) -> list[Result]:
        """For one that has ended. One text's error ends them all."""
        if gathering.error:
            raise gathering.error
        data = [gathering.vectors[text.id] for text in gathering.texts]
        matrix = np.frombuffer(b"".join(data), np.float32).reshape(len(data), -1 if data else 1)
        if not np.isfinite(matrix).all():
            problem = "the model gave numbers that are not finite; try --precision fp32"
            raise RequestError("", problem, "INTERNAL")
        vectors = iter(_ACTIVATIONS[self._recipe.activation](matrix))
        results = []
        for request, row in zip(gathering.requests, gathering.rows, strict=True):
            counts = [len(text.prompt) if text else 0 for text in row]
            if request.documents is None:
                values = self._shortened(next(vectors), request.dimensions)
                results.append(Result(values, counts, self._recipe.labels))
            else:
                scores = [next(vectors).item() if text else PADDING_SCORE for text in row]
                results.append(Result(np.array(scores, np.float32), counts))
        return results

    def _shortened(self, vector: Floats, dimensions: int | None) -> Floats:
        """Its length is 1 if the model normalizes, even where `truncate_dim` cuts after that."""
        if dimensions is None:
            return vector
        vector = vector[:dimensions]
        stages = [stage for stage in self._recipe.stages if not isinstance(stage, Truncate)]
        if stages and isinstance(stages[-1], Normalize):
            return vector / max(float(np.linalg.norm(vector)), 1e-12)
        return vector


def _sigmoid(logits: Floats) -> Floats:
    scores: Floats = np.exp(-np.logaddexp(0, -logits))  # which cannot overflow
    return scores


def _softmax(logits: Floats) -> Floats:
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    scores: Floats = weights / weights.sum(axis=1, keepdims=True)
    return scores


_ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "identity": lambda logits: logits,
    "sigmoid": _sigmoid,
    "softmax": _softmax,
}
