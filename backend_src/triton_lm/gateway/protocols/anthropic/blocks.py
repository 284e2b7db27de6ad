"""The blocks that a message's content is made of."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Discriminator, Tag

from ..base import Json, List, Part
from .base import Cacheable, require_block_types
from .options import Tool


class TextBlock(Cacheable):
    type: Literal["text"]
    text: str
    # Clients send these back as they were given.
    citations: List[Json] | None = None
    parsed_output: Any = None


class ThinkingBlock(Cacheable):
    type: Literal["thinking"]
    thinking: str
    signature: str = ""
    """Is not checked."""


class RedactedThinkingBlock(Cacheable):
    """Only the server that wrote it can read it, so it is left out."""

    type: Literal["redacted_thinking"]
    data: str


class ToolUseBlock(Cacheable):
    lacking: ClassVar[Json] = {"caller": {"type": "direct"}, "toolset_name": None}

    type: Literal["tool_use"]
    id: str
    name: str
    input: Json

    def as_call(self) -> Json:
        function = {"name": self.name, "arguments": json.dumps(self.input, ensure_ascii=False)}
        return {"id": self.id, "type": "function", "function": function}


class FoundToolBlock(Cacheable):
    """The result of a client's search among its deferred tools."""

    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} can now be called."


class ToolResultBlock(Cacheable):
    lacking: ClassVar[Json] = {"toolset_name": None}

    type: Literal["tool_result"]
    tool_use_id: str
    content: str | List[TextBlock | FoundToolBlock] = ""
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    @classmethod
    def prepare(cls, given: Json) -> Any:
        require_block_types("content", given.get("content"), ("text", "tool_reference"))
        return super().prepare(given)

    def as_text(self) -> str:
        """No template has a place for the flag, so the model is told in words."""
        has_failed = self.is_error or self.status == "failed"
        return ("Error: " if has_failed else "") + joined(self.content)


class NamedTool(Part):
    type: Literal["tool_reference"]
    name: str


class DefinedTool(Part):
    type: Literal["tool_definition"]
    definition: Tool


class ToolAdditionBlock(Cacheable):
    type: Literal["tool_addition"]
    tool: NamedTool | DefinedTool


class ToolRemovalBlock(Cacheable):
    type: Literal["tool_removal"]
    tool: NamedTool


def _tag_of(block: Any) -> str:
    """A tag must not be a key of its block, or an error's path would go through that key."""
    return f"{block['type']} block"


Block = Annotated[
    Annotated[TextBlock, Tag("text block")]
    | Annotated[ThinkingBlock, Tag("thinking block")]
    | Annotated[RedactedThinkingBlock, Tag("redacted_thinking block")]
    | Annotated[ToolUseBlock, Tag("tool_use block")]
    | Annotated[ToolResultBlock, Tag("tool_result block")]
    | Annotated[ToolAdditionBlock, Tag("tool_addition block")]
    | Annotated[ToolRemovalBlock, Tag("tool_removal block")],
    Discriminator(_tag_of),
]


def joined(content: str | Iterable[TextBlock | FoundToolBlock]) -> str:
    if isinstance(content, str):
        return content
    return "\n\n".join(block.text for block in content if block.text)
