"""The body of a request for a response."""

import json
from typing import Any, ClassVar, Literal

from pydantic import Field, PrivateAttr

from ....api.chat import MAX_MESSAGES, MAX_TOOLS, Effort, as_json
from ....api.errors import RequestError
from ....api.rules import MAX_JSON_BYTES, check_limit
from ....contracts.translation import GUIDE_FIELDS, Ask, build
from ...store import Store
from ..base import Body, Json, List, Part, Reply
from ..choices import StreamOptions
from ..completions import Labels, Sampled, Verbosity
from .events import ResponseReply
from .history import History
from .items import AdditionalTools, InputItem, Item, Message, as_messages, without_earlier_reasoning
from .tools import Tool, Toolbox, ToolChoice

_ECHOED = {  # what a response repeats of its request
    *("instructions", "max_output_tokens", "temperature", "top_p", "metadata"),
    *("tool_choice", "parallel_tool_calls", "text", "reasoning", "previous_response_id"),
}
Summary = Literal["auto", "concise", "detailed"]
Includable = Literal[
    "code_interpreter_call.outputs", "computer_call_output.output.image_url",
    "file_search_call.results", "message.input_image.image_url", "reasoning.encrypted_content",
    "web_search_call.action.sources", "web_search_call.results",
]  # fmt: skip


class Format(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json | None = Field(default=None, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    """Has no effect: a schema is always enforced."""

    def guide(self) -> Json:
        """As the fields of a Request."""
        if (self.type == "json_schema") == (self.json_schema is None):
            problem = "is required for the type json_schema, and only for it"
            raise RequestError("text.format.schema", problem)
        if self.type == "json_schema":
            guide = ("json_schema", json.dumps(self.json_schema))
            return dict(zip(GUIDE_FIELDS, guide, strict=True))
        return {GUIDE_FIELDS[0]: "json"} if self.type == "json_object" else {}


class TextOptions(Part):
    format: Format = Format(type="text")
    verbosity: Verbosity | None = None
    """Has no effect."""


class Reasoning(Part):
    lacking: ClassVar[Json] = {"mode": "standard", "experimental": {}}

    effort: Effort | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    """`current_turn` keeps the reasoning of earlier turns from the template."""
    summary: Summary | None = None
    """Has no effect: the reasoning comes whole, as its item's `content`."""
    generate_summary: Summary | None = None
    """The older name of `summary`."""


class ResponseBody(Body, Sampled, Labels):
    lacking: ClassVar[Json] = {
        "access_programs": {"cyber": "standard"},
        "background": False,
        "context_management": [],
        "priority": 0,
        "top_logprobs": 0,
        "truncation": "disabled",
        **dict.fromkeys(["background_options", "conversation", "moderation", "prompt"]),
        "storage_routing": None,
    }

    input: str | List[InputItem]
    instructions: str | None = None
    """For this response alone. One that follows it does not inherit them."""
    previous_response_id: str | None = None
    """A stored response, whose input and output come before `input`."""
    store: bool | None = True
    max_output_tokens: int | None = None
    """Unset is the rest of the context."""
    tools: List[Tool] = []  # noqa: RUF012 (pydantic copies it)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    chat_template_kwargs: Json | None = None
    stream_options: StreamOptions | None = None
    include: List[Includable] | None = None
    """Has no effect: the reasoning is there in plain text, and the other things never occur."""
    max_tool_calls: int | None = None
    """Has no effect: it counts the calls of hosted tools."""
    image: Json | None = None
    """Has no effect: a conversation's images are never compressed."""

    _history: History = PrivateAttr(default_factory=lambda: History(Store(), key=""))
    _toolbox: Toolbox = PrivateAttr()  # `ask` sets it

    @classmethod
    def prepare(cls, given: Json) -> Any:
        # Now, because checking each of a huge number of items takes seconds.
        for name, limit in (("input", MAX_MESSAGES), ("tools", MAX_TOOLS)):
            if isinstance(items := given.get(name), list):
                check_limit(name, "has {} items", len(items), limit)
        for name in _ECHOED:
            as_json(name, given.get(name), MAX_JSON_BYTES)
        if given.get("previous_response_id") and given.get("input") is None:
            given = given | {"input": []}
        return super().prepare(given)

    def recall(self, store: Store, key: str) -> int:
        self._history = History(store, key)
        return self._history.fetch(self.previous_response_id, self._given_items())

    def ask(self) -> Ask:
        items = self._history.resolve(self._given_items())
        added = [tool for item in items if isinstance(item, AdditionalTools) for tool in item.tools]
        self._toolbox = Toolbox([*self.tools, *added])
        as_json("tools", self._toolbox.in_effect(), MAX_JSON_BYTES)  # the response repeats them
        row = self.same_named() | self.given("max_output_tokens") | self.text.format.guide()
        row |= {
            "input": self._messages(items),
            "tools": self._toolbox.functions,
            "tool_choice": self._toolbox.chat_choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.effort,
            "return_reasoning": True,
            "fill_context": True,
        }
        aliases = {"input": "messages", "max_output_tokens": "max_tokens"}
        names = dict.fromkeys(GUIDE_FIELDS, "text.format")
        names |= {"reasoning_effort": "reasoning.effort", "max_tokens": "max_output_tokens"}
        ask = build([row], aliases, derived=names | self.stand_ins())
        if self.store:
            self._history.note_input(items)
        return ask

    def reply(self, ask: Ask, model: str) -> Reply:
        settings = self.model_dump(include=_ECHOED, by_alias=True, exclude_none=True)
        settings |= {"model": model, "store": self.store, "tools": self._toolbox.in_effect()}
        return ResponseReply(settings, self._toolbox, self._history.save if self.store else None)

    def _given_items(self) -> list[InputItem]:
        if isinstance(self.input, str):
            return [Message(role="user", content=self.input)]
        return self.input

    def _messages(self, items: list[Item]) -> list[Json]:
        if self.reasoning.context == "current_turn":
            items = without_earlier_reasoning(items)
        if self.instructions:
            items = [Message(role="system", content=self.instructions), *items]
        return as_messages(items)
