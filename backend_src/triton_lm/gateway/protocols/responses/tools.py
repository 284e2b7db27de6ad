"""The tools of the Responses API, as the functions of a chat."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, NamedTuple

from pydantic import ConfigDict

from ....api.chat import MAX_TOOLS
from ....api.errors import RequestError, brief
from ....api.rules import check_limit
from ..base import BY_TYPE, Json, List, Part
from . import free_text

# OpenAI runs these itself, or has trained its models on them. They come with no description.
HostedType = Literal[
    "apply_patch", "clock", "code_interpreter", "computer", "computer_use", "computer_use_preview",
    "file_search", "image_generation", "local_shell", "mcp", "programmatic_tool_calling", "shell",
    "tool_search", "video_read", "web_search", "web_search_2025_08_26", "web_search_preview",
    "web_search_preview_2025_03_11",
]  # fmt: skip


class _ClientTool(Part):
    lacking: ClassVar[Json] = {
        "allowed_callers": ["direct"],
        "async": False,
        "defer_loading": False,
    }

    name: str
    description: str | None = None


class FunctionTool(_ClientTool):
    type: Literal["function"]
    parameters: Json | None = None
    strict: bool | None = None
    output_schema: Json | None = None
    """Has no effect."""

    def as_function(self) -> Json:
        return self.given("description", "parameters", "strict")

    def in_effect(self) -> Json:
        return self.model_dump(exclude_none=True)


class FreeText(Part):
    type: Literal["text"]


class Grammar(Part):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    """A guide enforces a regex. A Lark grammar is only shown to the model."""
    definition: str


class CustomTool(_ClientTool):
    type: Literal["custom"]
    format: Annotated[FreeText | Grammar, BY_TYPE] = FreeText(type="text")

    def as_function(self) -> Json:
        regex = self._regex()
        function = {"description": self._described(), "parameters": free_text.parameters(regex)}
        return function if regex is None else function | {"strict": True}

    def in_effect(self) -> Json:
        tool = self.model_dump() | {"description": self._described()}
        return tool | {"format": {"type": "text"}} if self._regex() is None else tool

    def _regex(self) -> str | None:
        form = self.format
        return form.definition if isinstance(form, Grammar) and form.syntax == "regex" else None

    def _described(self) -> str:
        form = self.format
        if isinstance(form, FreeText):
            return self.description or ""
        rule = f"The input must follow this {form.syntax} grammar:\n{form.definition}"
        return _paragraphs(self.description, rule)


class Namespace(Part):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: List[Annotated[FunctionTool | CustomTool, BY_TYPE]]

    def in_effect(self) -> Json:
        return self.model_dump(exclude={"tools"}) | {"tools": [t.in_effect() for t in self.tools]}


class HostedTool(Part):
    """It is left out, with its settings. The response's `tools` shows that."""

    model_config = ConfigDict(extra="ignore")

    type: HostedType


Tool = Annotated[FunctionTool | CustomTool | Namespace | HostedTool, BY_TYPE]


class NamedTool(Part):
    type: Literal["function", "custom", "namespace"]
    name: str
    namespace: str | None = None


class AllowedTool(NamedTool):
    """It may repeat the tool's whole definition, of which only the name counts."""

    model_config = ConfigDict(extra="ignore")


class AllowedTools(Part):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: List[Annotated[AllowedTool | HostedTool, BY_TYPE]]


ToolChoice = (
    Literal["auto", "none", "required"] | Annotated[NamedTool | AllowedTools | HostedTool, BY_TYPE]
)


class Target(NamedTuple):
    """A tool as its client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def function_name(name: str, namespace: str | None) -> str:
    """What the model calls a tool. Some formats of calls give a dot a meaning of its own."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class Toolbox:
    """The tools of one request."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._tools = [tool for tool in tools if not isinstance(tool, HostedTool)]
        # Now, because each name is looked up among all the others.
        sizes = (len(tool.tools) if isinstance(tool, Namespace) else 1 for tool in self._tools)
        check_limit("tools", "has {} items", sum(sizes), MAX_TOOLS)
        self._has_left_out = len(self._tools) < len(tools)
        self._targets: dict[str, Target] = {}  # by the function's name
        self.functions: list[Json] = []  # as a chat's tools
        for tool in self._tools:
            if isinstance(tool, Namespace):
                for index, member in enumerate(tool.tools):
                    # A namespace's description can be long, so the model reads it once.
                    self._add(member, tool.name, preface="" if index else tool.description)
            else:
                self._add(tool)

    def in_effect(self) -> list[Json]:
        """The tools that the model is offered, in the client's form."""
        return [tool.in_effect() for tool in self._tools]

    def target(self, function: str) -> Target:
        return self._targets.get(self._full_name(function)) or Target(function)

    def chat_choice(self, choice: ToolChoice) -> str | Json:
        if isinstance(choice, HostedTool):
            raise _forces_hosted(brief(choice.type))
        if choice == "required" and self._has_left_out and not self.functions:
            raise _forces_hosted("a call")
        if isinstance(choice, str):
            return choice
        if isinstance(choice, AllowedTools):
            return self._allowing(choice.mode, choice.tools)
        if choice.type == "namespace":
            return self._allowing("required", [choice])
        (function,) = self._named(choice)
        return function

    def _add(
        self, tool: FunctionTool | CustomTool, namespace: str | None = None, preface: str = ""
    ) -> None:
        name = function_name(tool.name, namespace)
        function = {"name": name, **tool.as_function()}
        if preface:
            function["description"] = _paragraphs(preface, function.get("description"))
        self.functions.append({"type": "function", "function": function})
        self._targets[name] = Target(tool.name, namespace, isinstance(tool, CustomTool))

    def _full_name(self, name: str) -> str:
        """A prompt or a `tool_choice` may leave out a namespace, if only one tool has the name."""
        matches = [full for full, target in self._targets.items() if target.name == name]
        return matches[0] if len(matches) == 1 and name not in self._targets else name

    def _allowing(self, mode: str, tools: Sequence[NamedTool | HostedTool]) -> Json:
        named = [tool for tool in tools if isinstance(tool, NamedTool)]
        check_limit("tool_choice", "allows {} tools", len(named), MAX_TOOLS)
        if mode == "required" and tools and not named:
            raise _forces_hosted("a call")
        functions = [function for tool in named for function in self._named(tool)]
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": functions}}

    def _named(self, tool: NamedTool) -> list[Json]:
        if tool.type == "namespace":
            names = [name for name, each in self._targets.items() if each.namespace == tool.name]
            if not names:
                raise RequestError("tool_choice", f"tools has no namespace {brief(tool.name)}")
        else:
            names = [self._full_name(function_name(tool.name, tool.namespace))]
        return [{"type": "function", "function": {"name": name}} for name in names]


def _forces_hosted(asked: str) -> RequestError:
    problem = f"asks for {asked}, but this server has no hosted tools; send a function instead"
    return RequestError("tool_choice", problem)


def _paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))
