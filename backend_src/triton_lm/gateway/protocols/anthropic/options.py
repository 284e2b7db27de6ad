"""What a body sets beside its messages: tools, thinking and the form of the answer."""

import json
from typing import Any, ClassVar, Literal

from pydantic import Field

from ....api.errors import RequestError, brief
from ..base import Json, List, Part
from .base import Cacheable

_EFFORTS = {"low": 4096, "medium": 16384}  # each is for budgets of fewer tokens than this


class Tool(Cacheable):
    lacking: ClassVar[Json] = {"allowed_callers": ["direct"]}

    type: Literal["custom"] = "custom"
    name: str
    description: str = ""
    input_schema: Json
    input_examples: List[Json] | None = None
    """They are added to the description."""
    strict: bool | None = None
    defer_loading: bool = False
    """The model sees it only once a `tool_reference` has named it."""
    eager_input_streaming: bool | None = None
    """Has no effect: an input always streams as it is written."""

    @classmethod
    def prepare(cls, given: Any) -> Any:
        if isinstance(given, dict) and (kind := given.get("type")) not in (None, "custom"):
            problem = f"only custom tools, with an input_schema, are supported, got {brief(kind)}"
            raise RequestError("type", problem)
        return super().prepare(given)

    def as_chat_tool(self) -> Json:
        description = self.description
        for example in self.input_examples or ():
            description += f"\nExample input: {json.dumps(example, ensure_ascii=False)}"
        function = {"name": self.name, "description": description, "parameters": self.input_schema}
        return {"type": "function", "function": function | self.given("strict")}


class ToolChoice(Part):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def as_chat_choice(self) -> str | Json:
        if (self.type == "tool") == (self.name is None):
            raise RequestError("tool_choice.name", "is required for the type tool, and only for it")
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class Thinking(Part):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=1)
    """Chooses an effort. Only `max_tokens` is a hard limit."""
    display: Literal["summarized", "omitted", "updates", "titles"] | None = None
    """Has no effect: the reasoning comes whole."""
    block_binding: Json | None = None
    """Has no effect: no signature is checked."""

    def effort(self) -> str:
        if self.budget_tokens is None:
            return "high"
        return next((name for name, end in _EFFORTS.items() if self.budget_tokens < end), "high")


class OutputFormat(Part):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class EffortConfig(Part):
    lacking: ClassVar[Json] = {"task_budget": None}

    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None


class OutputConfig(EffortConfig):
    format: OutputFormat | None = None


class ContextManagement(Part):
    edits: List[Json] | None = None
    """Only the edit that clears nothing, which Claude Code sends."""

    @classmethod
    def prepare(cls, given: Any) -> Any:
        match given:
            case {"edits": list(edits)}:
                for edit in edits:
                    _require_harmless(edit)
        return super().prepare(given)


def _require_harmless(edit: Any) -> None:
    match edit:
        case {"type": "clear_thinking_20251015", "keep": "all" | {"type": "all"}}:
            return
    problem = f'only clear_thinking_20251015 with "keep": "all" is supported, got {brief(edit)}'
    raise RequestError("edits", problem)
