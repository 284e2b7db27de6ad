"""What the objects in Anthropic's bodies share."""

from typing import Any

from ....api.errors import RequestError, brief
from ..base import Json, Part


class Cacheable(Part):
    cache_control: Json | None = None
    """Has no effect: every prefix is cached."""


def require_block_types(name: str, blocks: Any, supported: tuple[str, ...]) -> None:
    """Refuse a block, such as a document, by its type and not by one of its other keys."""
    for index, block in enumerate(blocks if isinstance(blocks, list) else ()):
        kind = block.get("type") if isinstance(block, dict) else None
        if kind not in supported:
            problem = f"the blocks supported here are {', '.join(supported)}; got {brief(kind)}"
            raise RequestError(f"{name}[{index}].type", problem)
