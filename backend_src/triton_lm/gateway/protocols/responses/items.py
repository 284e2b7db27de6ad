"""The items of a response's input, as the messages of a chat."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict

from ....api.errors import RequestError, brief
from ..base import BY_TYPE, Json, List, Part
from . import free_text
from .tools import Tool, function_name


class _Returned(Part):
    """Clients send back what they were given, with ids and labels that mean nothing here."""

    model_config = ConfigDict(extra="ignore")


class TextPart(_Returned):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class ImagePart(_Returned):
    lacking: ClassVar[Json] = {"file_id": None}

    type: Literal["input_image"]
    image_url: str
    detail: str | None = None
    """`auto`, `high` or `low`, which are alike: the checkpoint's processor chooses the size."""


Content = str | List[Annotated[TextPart | ImagePart, BY_TYPE]]


class Message(_Returned):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: Content = ""


class _Call(_Returned):
    call_id: str
    name: str
    namespace: str | None = None
    status: str | None = None


class FunctionCall(_Call):
    type: Literal["function_call"]
    arguments: str


class CustomCall(_Call):
    type: Literal["custom_tool_call"]
    input: str

    @property
    def arguments(self) -> str:
        return free_text.to_arguments(self.input)


class CallOutput(_Returned):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content


class ReasoningItem(_Returned):
    type: Literal["reasoning"]
    content: List[TextPart] | None = None
    summary: List[TextPart] | None = None


class AdditionalTools(_Returned):
    """They join the request's `tools`."""

    type: Literal["additional_tools"]
    tools: List[Tool]


class ItemReference(_Returned):
    """Stands for an item in the output of a stored response."""

    type: Literal["item_reference"]
    id: str


def _with_type(item: Any) -> Any:
    """A message and a reference may leave out their types."""
    if not isinstance(item, dict) or item.get("type"):
        return item
    is_reference = "id" in item and item.keys() <= {"id", "type"}
    return item | {"type": "item_reference" if is_reference else "message"}


Item = Message | FunctionCall | CustomCall | CallOutput | ReasoningItem | AdditionalTools
InputItem = Annotated[Item | ItemReference, BY_TYPE, BeforeValidator(_with_type)]


def without_earlier_reasoning(items: Sequence[Item]) -> list[Item]:
    """Keeps only the reasoning since the user's last message."""
    asked = [i for i, item in enumerate(items) if isinstance(item, Message) and item.role == "user"]
    start = max(asked, default=0)
    earlier = [item for item in items[:start] if not isinstance(item, ReasoningItem)]
    return [*earlier, *items[start:]]


def as_messages(items: Sequence[Item]) -> list[Json]:
    """An assistant's reasoning, text and calls are items of their own, and one chat message."""
    answered = {item.call_id for item in items if isinstance(item, CallOutput)}
    called: dict[str, str] = {}  # the functions' names, by the ids of their calls
    messages: list[Json] = []
    for item in items:
        match item:
            case Message(role="assistant"):
                _turn(messages)["content"] += _joined(item.content)
            case Message():
                messages.append({"role": item.role, "content": _chat_content(item.content)})
            case ReasoningItem():
                turn = _turn(messages)
                if reasoning := _joined(item.content or item.summary or ""):
                    turn["reasoning_content"] = turn.get("reasoning_content", "") + reasoning
            case FunctionCall() | CustomCall():
                if item.status == "incomplete" and item.call_id not in answered:
                    continue  # it never ran, and the next call's result would be taken for its own
                called[item.call_id] = function_name(item.name, item.namespace)
                function = {"name": called[item.call_id], "arguments": item.arguments}
                call = {"id": item.call_id, "type": "function", "function": function}
                _turn(messages).setdefault("tool_calls", []).append(call)
            case CallOutput():
                if item.call_id not in called:
                    kind = item.type.removesuffix("_output")
                    raise RequestError("input", f"no {kind} has the id {brief(item.call_id)}")
                result = {"tool_call_id": item.call_id, "name": called[item.call_id]}
                messages.append({"role": "tool", "content": _chat_content(item.output), **result})
    return messages


def _turn(messages: list[Json]) -> Json:
    """The assistant's message at the end, which is added if there is none."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def _chat_content(content: Content) -> str | list[Json]:
    if isinstance(content, str) or all(isinstance(part, TextPart) for part in content):
        return _joined(content)
    return [
        {"type": "text", "text": part.text}
        if isinstance(part, TextPart)
        else {"type": "image_url", "image_url": part.image_url, "detail": part.detail}
        for part in content
    ]


def _joined(content: str | Sequence[TextPart | ImagePart]) -> str:
    if isinstance(content, str):
        return content
    texts = [part.text for part in content if isinstance(part, TextPart)]
    if len(texts) < len(content):
        raise RequestError("input", "an assistant's message cannot hold an input_image")
    return "".join(texts)
