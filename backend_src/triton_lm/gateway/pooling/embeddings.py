"""OpenAI's /v1/embeddings."""

import base64
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

from numpy.typing import NDArray
from pydantic import Field

from ...api.tasks import Task
from ...concurrency import off_loop
from ..protocols.base import Json, List
from . import cl100k
from .base import Listing, PoolingBody, Results, check_count, checked_texts, usage


class EmbeddingBody(PoolingBody):
    task: ClassVar[Task] = "embed"
    outputs: ClassVar[tuple[str, ...]] = ("embedding",)
    vendor_prefixes: ClassVar[tuple[str, ...]] = ("text-embedding-",)

    input: str | List[str] | List[int] | List[List[int]]
    """Texts. Token ids are OpenAI's (cl100k_base), not the model's, and are decoded to texts."""
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None
    """Keep only this many of each vector's first values."""
    user: str = ""
    """Has no effect."""

    async def texts(self, size: int) -> list[str]:
        given: Any = self.input
        is_one = isinstance(given, str) or (given and isinstance(given[0], int))
        inputs = [given] if is_one else given
        check_count("input", inputs)
        if isinstance(inputs[0], list):
            return await cl100k.decode(inputs, size)
        return await off_loop(partial(checked_texts, "input", inputs), size)

    def options(self) -> Json:
        return super().options() | self.given("dimensions")

    def reply(self, results: Results, model: str) -> Listing:
        items = (
            {"object": "embedding", "index": index, "embedding": self._encoded(vector)}
            for index, vector in enumerate(results["embedding"])
        )
        return Listing("data", items, {"object": "list", "model": model, "usage": usage(results)})

    def _encoded(self, vector: NDArray[Any]) -> Any:
        if self.encoding_format == "float":
            return vector.tolist()
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()
