"""vLLM's /classify."""

import time
import uuid
from functools import partial
from typing import ClassVar

from ...api.tasks import Task
from ...concurrency import off_loop
from ..protocols.base import Json, List
from .base import Listing, PoolingBody, Results, checked_texts, usage


class ClassifyBody(PoolingBody):
    task: ClassVar[Task] = "classify"
    outputs: ClassVar[tuple[str, ...]] = ("label", "scores")
    lacking: ClassVar[Json] = {"add_special_tokens": True, "use_activation": True, "priority": 0}

    input: str | List[str]
    user: str = ""
    """Has no effect."""

    async def texts(self, size: int) -> list[str]:
        inputs = [self.input] if isinstance(self.input, str) else self.input
        return await off_loop(partial(checked_texts, "input", inputs), size)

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
