"""The body of OpenAI's Responses API, read as a chat. Nothing is stored between requests."""

import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Discriminator, Field, Tag

from ...api.chat import MAX_MESSAGES, MAX_TOOLS, Effort, as_json
from ...api.errors import RequestError, brief
from ...api.rules import MAX_JSON_BYTES, check_limit
from ...contracts.translation import GUIDE_FIELDS, Ask, build
from .base import Body, Json, List, Part, Reply
from .choices import StreamOptions
from .completions import Labels, Sampled, Verbosity
from .response_events import ResponseReply

NEEDS_STATE = "needs stored state, and this server keeps none; send the whole history as input"
_ECHOED = (  # what a response repeats of its request
    *("instructions", "max_output_tokens", "temperature", "top_p", "metadata"),
    *("tools", "tool_choice", "parallel_tool_calls", "text", "reasoning"),
)


class _Returned(Part):
    """Clients send back what they were given, with ids and labels that mean nothing here."""

    model_config = ConfigDict(extra="allow")


class TextPart(_Returned):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


Text = str | List[TextPart]


class Message(_Returned):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: Text = ""


class FunctionCall(_Returned):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class FunctionOutput(_Returned):
    type: Literal["function_call_output"]
    call_id: str
    output: Text


class ReasoningItem(_Returned):
    type: Literal["reasoning"]
    content: List[TextPart] | None = None
    summary: List[TextPart] | None = None


def _kind_of(item: Any) -> str | None:
    kind = item.get("type") or "message" if isinstance(item, dict) else None
    return kind if isinstance(kind, str) else None


Item = Annotated[
    Annotated[Message, Tag("message")]
    | Annotated[FunctionCall, Tag("function_call")]
    | Annotated[FunctionOutput, Tag("function_call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")],
    Discriminator(
        _kind_of,
        custom_error_type="item_type",
        custom_error_message="must be a message, function_call, function_call_output or reasoning",
    ),
]


class FunctionTool(Part):
    lacking: ClassVar[Json] = {"defer_loading": False, "async": False}

    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    @classmethod
    def prepare(cls, given: Any) -> Any:
        if isinstance(given, dict) and (kind := given.get("type")) != "function":
            raise RequestError("type", f"only function tools are supported, got {brief(kind)}")
        return super().prepare(given)


class NamedFunction(Part):
    type: Literal["function"]
    name: str


class Format(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json | None = Field(default=None, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    """Has no effect: a schema is always enforced."""


class TextOptions(Part):
    format: Format = Format(type="text")
    verbosity: Verbosity | None = None
    """Has no effect."""


class Reasoning(Part):
    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None
    """Has no effect: the reasoning comes whole, as its item's `content`."""


class ResponseBody(Body, Sampled, Labels):
    lacking: ClassVar[Json] = {
        "top_logprobs": 0,
        "truncation": "disabled",
        "max_tool_calls": None,
        "priority": 0,
    }

    input: str | List[Item]
    instructions: str | None = None
    max_output_tokens: int | None = None
    """Unset is the rest of the context."""
    tools: List[FunctionTool] = []  # noqa: RUF012 (pydantic copies it)
    tool_choice: NamedFunction | Literal["auto", "none", "required"] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    chat_template_kwargs: Json | None = None
    include: List[Literal["reasoning.encrypted_content"]] | None = None
    """Has no effect: the reasoning is there in plain text, and can be sent back as it is."""
    stream_options: StreamOptions | None = None

    @classmethod
    def prepare(cls, given: Json) -> Any:
        stateful = ("previous_response_id", "conversation", "prompt", "background")
        for name in filter(given.get, stateful):
            raise RequestError(name, NEEDS_STATE)
        # Now, because checking each of a huge number of items takes seconds.
        for name, limit in (("input", MAX_MESSAGES), ("tools", MAX_TOOLS)):
            if isinstance(items := given.get(name), list):
                check_limit(name, "has {} items", len(items), limit)
        if isinstance(items := given.get("input"), list) and "item_reference" in map(
            _kind_of, items
        ):
            raise RequestError("input", f"an item_reference {NEEDS_STATE}")
        for name in _ECHOED:
            as_json(name, given.get(name), MAX_JSON_BYTES)
        return super().prepare({n: value for n, value in given.items() if n not in stateful})

    def ask(self) -> Ask:
        choice = self.tool_choice
        row = self.same_named() | self.given("max_output_tokens")
        row |= {
            "input": self._messages(),
            "tools": [_as_chat_tool(tool) for tool in self.tools],
            "tool_choice": choice if isinstance(choice, str) else _as_chat_tool(choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.effort,
            "return_reasoning": True,
            "fill_context": True,
        }
        form = self.text.format
        if (form.type == "json_schema") == (form.json_schema is None):
            problem = "is required for the type json_schema, and only for it"
            raise RequestError("text.format.schema", problem)
        if form.type == "json_schema":
            row |= zip(GUIDE_FIELDS, ("json_schema", json.dumps(form.json_schema)), strict=True)
        elif form.type == "json_object":
            row[GUIDE_FIELDS[0]] = "json"
        names = dict.fromkeys(GUIDE_FIELDS, "text.format")
        names |= {"reasoning_effort": "reasoning.effort", "max_tokens": "max_output_tokens"}
        return build([row], {"input": "messages", "max_output_tokens": "max_tokens"}, derived=names)

    def reply(self, ask: Ask, model: str) -> Reply:
        settings = self.model_dump(include=set(_ECHOED), by_alias=True, exclude_none=True)
        return ResponseReply(settings | {"model": model, "store": False})

    def _messages(self) -> list[Json]:
        """An assistant's reasoning, text and calls are items of their own, and one chat message."""
        items = self.input
        if isinstance(items, str):
            items = [Message(role="user", content=items)]
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        called: dict[str, str] = {}  # the functions' names, by the ids of their calls
        for item in items:
            if isinstance(item, FunctionOutput):
                if item.call_id not in called:
                    raise RequestError(
                        "input", f"no function_call has the id {brief(item.call_id)}"
                    )
                result = {"tool_call_id": item.call_id, "name": called[item.call_id]}
                messages.append({"role": "tool", "content": _joined(item.output), **result})
            elif isinstance(item, Message) and item.role != "assistant":
                messages.append({"role": item.role, "content": _joined(item.content)})
            else:
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": ""})
                _add_to_turn(messages[-1], item)
                if isinstance(item, FunctionCall):
                    called[item.call_id] = item.name
        return messages


def _add_to_turn(turn: Json, item: Message | FunctionCall | ReasoningItem) -> None:
    if isinstance(item, Message):
        turn["content"] += _joined(item.content)
    elif isinstance(item, FunctionCall):
        function = {"name": item.name, "arguments": item.arguments}
        call = {"id": item.call_id, "type": "function", "function": function}
        turn.setdefault("tool_calls", []).append(call)
    elif reasoning := _joined(item.content or item.summary or ""):
        turn["reasoning_content"] = turn.get("reasoning_content", "") + reasoning


def _joined(text: str | list[TextPart]) -> str:
    return text if isinstance(text, str) else "".join(part.text for part in text)


def _as_chat_tool(tool: FunctionTool | NamedFunction) -> Json:
    function = tool.given("name", "description", "parameters", "strict")
    return {"type": "function", "function": function}
