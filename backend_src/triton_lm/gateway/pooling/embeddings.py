"""OpenAI's /v1/embeddings."""

import base64
from typing import Annotated, Any, ClassVar, Literal

from numpy.typing import NDArray
from pydantic import Field, SkipValidation

from ...api.tasks import Task
from ..protocols.base import Json
from . import cl100k
from .base import Listing, PoolingBody, Results, check_items, check_text, usage


class EmbeddingBody(PoolingBody):
    task: ClassVar[Task] = "embed"
    outputs: ClassVar[tuple[str, ...]] = ("embedding",)
    vendor_prefixes: ClassVar[tuple[str, ...]] = ("text-embedding-",)

    input: SkipValidation[str | list[str] | list[int] | list[list[int]]]
    """Texts. Token ids are OpenAI's (cl100k_base), not the model's, and are decoded to texts."""
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None
    """Keep only this many of each vector's first values."""
    user: str = ""
    """Has no effect."""

    async def texts(self, size: int) -> list[str]:
        given: Any = self.input
        first = given[0] if isinstance(given, list) and given else None
        inputs = [given] if isinstance(given, str) or isinstance(first, int) else given
        if isinstance(first, int | list):
            return await cl100k.decode(await check_items("input", inputs, cl100k.ids, size), size)
        return await check_items("input", inputs, check_text, size)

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
