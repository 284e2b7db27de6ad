"""The blocks that a message's content is made of."""

import json
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Discriminator, Tag

from ..base import BY_TYPE, Json, List, Part
from .base import Cacheable, require_block_types
from .options import Tool


class TextBlock(Cacheable):
    type: Literal["text"]
    text: str
    # Clients send these back as they were given.
    citations: List[Json] | None = None
    parsed_output: Any = None


class Base64Source(Part):
    type: Literal["base64"]
    data: str
    media_type: str | None = None
    """Has no effect: the file's header tells its format."""

    @property
    def url(self) -> str:
        return f"data:;base64,{self.data}"


class UrlSource(Part):
    type: Literal["url"]
    url: str


class Transformations(Part):
    lacking: ClassVar[Json] = {"oversized_image": "downsize"}


class ImageBlock(Cacheable):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, BY_TYPE]
    transformations: Transformations | None = None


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


def _tag_of(block: Any) -> str:
    """A tag must not be a key of its block, or an error's path would go through that key."""
    return f"{block['type']} block"


ResultBlock = Annotated[
    Annotated[TextBlock, Tag("text block")]
    | Annotated[ImageBlock, Tag("image block")]
    | Annotated[FoundToolBlock, Tag("tool_reference block")],
    Discriminator(_tag_of),
]


class ToolResultBlock(Cacheable):
    lacking: ClassVar[Json] = {"toolset_name": None}

    type: Literal["tool_result"]
    tool_use_id: str
    content: str | List[ResultBlock] = ""
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    @classmethod
    def prepare(cls, given: Json) -> Any:
        require_block_types("content", given.get("content"), ("text", "image", "tool_reference"))
        return super().prepare(given)

    def as_content(self) -> str | list[Json]:
        """No template has a place for the flag, so the model is told in words."""
        content = chat_content(self.content)
        if not self.is_error and self.status != "failed":
            return content
        if isinstance(content, str):
            return f"Error: {content}"
        return [{"type": "text", "text": "Error: "}, *content]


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


Block = Annotated[
    Annotated[TextBlock, Tag("text block")]
    | Annotated[ImageBlock, Tag("image block")]
    | Annotated[ThinkingBlock, Tag("thinking block")]
    | Annotated[RedactedThinkingBlock, Tag("redacted_thinking block")]
    | Annotated[ToolUseBlock, Tag("tool_use block")]
    | Annotated[ToolResultBlock, Tag("tool_result block")]
    | Annotated[ToolAdditionBlock, Tag("tool_addition block")]
    | Annotated[ToolRemovalBlock, Tag("tool_removal block")],
    Discriminator(_tag_of),
]


def chat_content(content: str | Sequence[ResultBlock]) -> str | list[Json]:
    """One text, or if there are images, those and the texts between them."""
    if isinstance(content, str):
        return content
    parts: list[Json] = []
    texts: list[TextBlock | FoundToolBlock] = []  # since the last image
    for block in content:
        if isinstance(block, ImageBlock):
            parts += [*_text_part(texts), {"type": "image_url", "image_url": block.source.url}]
            texts = []
        else:
            texts.append(block)
    return parts + _text_part(texts) if parts else joined(texts)


def _text_part(blocks: Sequence[TextBlock | FoundToolBlock]) -> list[Json]:
    return [{"type": "text", "text": joined(blocks)}] if blocks else []


def joined(content: str | Iterable[TextBlock | FoundToolBlock]) -> str:
    if isinstance(content, str):
        return content
    return "\n\n".join(block.text for block in content if block.text)
