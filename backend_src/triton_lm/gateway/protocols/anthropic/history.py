"""Anthropic's messages and their blocks, read as a chat."""

import json
import re
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Discriminator, Tag

from ....api.errors import RequestError, brief
from ....api.rules import choice
from ..base import Json, List, Part

# Claude Code's system prompt opens with this line. It changes from one request to the next, so
# nothing after it would be found in the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_BLOCK_TYPES = {  # by role
    "system": ("text",),
    "user": ("text", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
}


class Cacheable(Part):
    cache_control: Json | None = None
    """Has no effect: every prefix is cached."""


class TextBlock(Cacheable):
    type: Literal["text"]
    text: str
    # Clients send these back as they were given.
    citations: List[Json] | None = None
    parsed_output: Any = None

    @classmethod
    def prepare(cls, given: Any) -> Any:
        _require_type("type", given, ("text",))
        return super().prepare(given)


Text = str | List[TextBlock]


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


class ToolResultBlock(Cacheable):
    lacking: ClassVar[Json] = {"toolset_name": None}

    type: Literal["tool_result"]
    tool_use_id: str
    content: Text = ""
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def text(self) -> str:
        """No template has a place for the flag, so the model is told in words."""
        has_failed = self.is_error or self.status == "failed"
        return ("Error: " if has_failed else "") + _joined(self.content)


def _tag_of(block: Any) -> str:
    """No key of a block may be a tag, or an error's path would go through it."""
    return f"{block['type']} block"


Block = Annotated[
    Annotated[TextBlock, Tag("text block")]
    | Annotated[ThinkingBlock, Tag("thinking block")]
    | Annotated[RedactedThinkingBlock, Tag("redacted_thinking block")]
    | Annotated[ToolUseBlock, Tag("tool_use block")]
    | Annotated[ToolResultBlock, Tag("tool_result block")],
    Discriminator(_tag_of),
]


class Turn(Part):
    lacking: ClassVar[Json] = {"clear_at": "never", "output_config": {}}

    role: Literal["user", "assistant", "system"]
    content: str | List[Block]

    @classmethod
    def prepare(cls, given: Any) -> Any:
        match given:
            case {"content": list(blocks)}:
                role = choice(*_BLOCK_TYPES)("role", given.get("role"))
                for index, block in enumerate(blocks):
                    _require_type(f"content[{index}].type", block, _BLOCK_TYPES[role])
        return super().prepare(given)

    def blocks(self) -> list[Block]:
        if isinstance(self.content, str):
            return [TextBlock(type="text", text=self.content)]
        return self.content


def _require_type(name: str, block: Any, supported: tuple[str, ...]) -> None:
    kind = block.get("type") if isinstance(block, dict) else None
    if kind not in supported:
        problem = f"only {', '.join(supported)} blocks are supported here, got {brief(kind)}"
        raise RequestError(name, problem)


def as_chat(system: Text, turns: list[Turn]) -> list[Json]:
    """Neighbours with the same role are one turn. A last turn of the assistant's is a prefill."""
    messages: list[Json] = []
    if instructions := _BILLING_LINE.sub("", _joined(system)):
        messages.append({"role": "system", "content": instructions})
    called: dict[str, str] = {}  # the tools' names, by the ids of their calls
    for role, neighbours in groupby(turns, lambda turn: turn.role):
        blocks = [block for turn in neighbours for block in turn.blocks()]
        if role == "assistant":
            called |= {block.id: block.name for block in blocks if isinstance(block, ToolUseBlock)}
            messages.append(_answer(blocks))
            continue
        results = list(_results(blocks, called))
        messages += results
        text = _joined([block for block in blocks if isinstance(block, TextBlock)])
        if text or not results:
            messages.append({"role": role, "content": text})
    if messages[-1] == {"role": "assistant", "content": ""}:  # nothing to continue
        messages.pop()
    elif "tool_calls" in messages[-1]:
        raise RequestError("messages", "the last one has a tool_use; send its tool_result after it")
    return messages


def _answer(blocks: list[Block]) -> Json:
    """An answer's blocks are pieces of one text, so nothing comes between them."""
    text = "".join(block.text for block in blocks if isinstance(block, TextBlock))
    message: Json = {"role": "assistant", "content": text}
    if reasoning := "".join(block.thinking for block in blocks if isinstance(block, ThinkingBlock)):
        message["reasoning_content"] = reasoning
    if calls := [block.as_call() for block in blocks if isinstance(block, ToolUseBlock)]:
        message["tool_calls"] = calls
    return message


def _results(blocks: list[Block], called: dict[str, str]) -> Iterator[Json]:
    for block in blocks:
        if isinstance(block, ToolResultBlock):
            call = block.tool_use_id
            if call not in called:
                raise RequestError("messages", f"no earlier tool_use has the id {brief(call)}")
            result = {"tool_call_id": call, "name": called[call]}
            yield {"role": "tool", "content": block.text(), **result}


def _joined(text: Text) -> str:
    return text if isinstance(text, str) else "\n\n".join(part.text for part in text if part.text)
