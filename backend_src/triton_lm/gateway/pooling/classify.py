"""vLLM's /classify."""

import time
import uuid
from typing import ClassVar

from pydantic import SkipValidation

from ...api.tasks import Task
from ..protocols.base import Json
from .base import Listing, PoolingBody, Results, check_items, check_text, usage


class ClassifyBody(PoolingBody):
    task: ClassVar[Task] = "classify"
    outputs: ClassVar[tuple[str, ...]] = ("label", "scores")
    lacking: ClassVar[Json] = {"add_special_tokens": True, "use_activation": True, "priority": 0}

    input: SkipValidation[str | list[str]]
    user: str = ""
    """Has no effect."""

    async def texts(self, size: int) -> list[str]:
        inputs = [self.input] if isinstance(self.input, str) else self.input
        return await check_items("input", inputs, check_text, size)

    def reply(self, results: Results, model: str) -> Listing:
        items = (
            {
                "index": index,
                "label": results["label"][index, 0].decode(errors="replace"),
                "probs": scores.tolist(),
                "num_classes": len(scores),
            }
            for index, scores in enumerate(results["scores"])
        )
        rest = {
            "id": f"classify-{uuid.uuid4().hex}",
            "object": "list",
            "created": int(time.time()),
            "model": model,
            "usage": usage(results) | {"completion_tokens": 0},
        }
        return Listing("data", items, rest)
