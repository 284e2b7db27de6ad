"""Anthropic's messages, read as a chat and as the tools that it has come to offer."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any, ClassVar, Literal

from ....api.errors import RequestError, brief
from ....api.rules import choice
from ..base import Json, List, Part
from .base import require_block_types
from .blocks import (
    Block,
    DefinedTool,
    FoundToolBlock,
    ImageBlock,
    NamedTool,
    TextBlock,
    ThinkingBlock,
    ToolAdditionBlock,
    ToolRemovalBlock,
    ToolResultBlock,
    ToolUseBlock,
    chat_content,
)
from .options import EffortConfig, Tool

# Claude Code's system prompt opens with this line. It changes between requests, so nothing after
# it would be found in the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_BLOCK_TYPES = {  # by role
    "system": ("text", "tool_addition", "tool_removal"),
    "user": ("text", "image", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
}


class Turn(Part):
    lacking: ClassVar[Json] = {"clear_at": "never"}

    role: Literal["user", "assistant", "system"]
    content: str | List[Block] = []  # noqa: RUF012 (pydantic copies it)
    output_config: EffortConfig = EffortConfig()
    """The latest message's effort replaces the body's."""

    @classmethod
    def prepare(cls, given: Any) -> Any:
        if isinstance(given, dict):
            role = choice(*_BLOCK_TYPES)("role", given.get("role"))
            if given.get("content") is None and role != "system":
                raise RequestError("content", "is required")
            require_block_types("content", given.get("content"), _BLOCK_TYPES[role])
        return super().prepare(given)

    def blocks(self) -> list[Block]:
        if isinstance(self.content, str):
            return [TextBlock(type="text", text=self.content)]
        return self.content


def as_chat(system: str, turns: list[Turn]) -> list[Json]:
    """Neighbours with the same role are one turn."""
    messages: list[Json] = []
    if instructions := _BILLING_LINE.sub("", system):
        messages.append({"role": "system", "content": instructions})
    called: dict[str, str] = {}  # the tools' names, by the ids of their calls
    for role, neighbours in groupby(turns, lambda turn: turn.role):
        blocks = [block for turn in neighbours for block in turn.blocks()]
        if role == "assistant":
            called |= {block.id: block.name for block in blocks if isinstance(block, ToolUseBlock)}
            messages.append(_answer(blocks))
            continue
        messages += _results(blocks, called)
        if shown := [block for block in blocks if isinstance(block, TextBlock | ImageBlock)]:
            messages.append({"role": role, "content": chat_content(shown)})
    if messages and "tool_calls" in messages[-1]:
        raise RequestError("messages", "the last one has a tool_use; send its tool_result after it")
    if messages and messages[-1] == {"role": "assistant", "content": ""}:  # an empty prefill
        messages.pop()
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
            call_id = block.tool_use_id
            if call_id not in called:
                raise RequestError("messages", f"no earlier tool_use has the id {brief(call_id)}")
            call = {"tool_call_id": call_id, "name": called[call_id]}
            yield {"role": "tool", "content": block.as_content(), **call}


def offered_tools(declared: list[Tool], turns: list[Turn]) -> list[Tool]:
    """A deferred tool is hidden until a message names it. Messages also add and remove tools."""
    known: dict[str, Tool] = {}
    for tool in declared:
        if known.setdefault(tool.name, tool) is not tool:
            raise RequestError("tools", f"two are named {brief(tool.name)}")
    is_offered = {tool.name: not tool.defer_loading for tool in declared}
    for block in (block for turn in turns for block in turn.blocks()):
        match block:
            case ToolResultBlock(content=list(parts)):
                found = [part.tool_name for part in parts if isinstance(part, FoundToolBlock)]
                is_offered |= dict.fromkeys(found, True)
            case ToolAdditionBlock(tool=DefinedTool(definition=tool)):
                known[tool.name] = tool
                is_offered[tool.name] = True
            case ToolAdditionBlock(tool=NamedTool(name=name)):
                is_offered[name] = True
            case ToolRemovalBlock(tool=NamedTool(name=name)):
                is_offered[name] = False
    for name in is_offered:
        if is_offered[name] and name not in known:
            raise RequestError("messages", f"they refer to {brief(name)}, which is not in tools")
    return [tool for tool in known.values() if is_offered[tool.name]]
