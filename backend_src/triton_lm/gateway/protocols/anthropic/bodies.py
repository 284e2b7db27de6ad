"""The bodies of /v1/messages and /v1/messages/count_tokens."""

import json
from typing import Any, ClassVar, Literal

from ....api.chat import MAX_MESSAGES
from ....api.output import Update
from ....api.rules import check_limit
from ....contracts.translation import GUIDE_FIELDS, Ask, build
from ..base import Body, Json, List, Reply
from ..completions import Sampled
from .base import Cacheable, require_block_types
from .blocks import TextBlock, joined
from .history import Turn, as_chat, offered_tools
from .options import ContextManagement, OutputConfig, Thinking, Tool, ToolChoice
from .reply import MessageReply

_MAX_DECLARED_TOOLS = 4096  # with the deferred ones. A Request limits those that the model sees
_NAMES = {  # the client's, for the fields of a Request
    **dict.fromkeys(GUIDE_FIELDS, "output_config.format"),
    "stop_words": "stop_sequences",
    "reasoning_effort": "thinking",
    "parallel_tool_calls": "tool_choice.disable_parallel_tool_use",
}


class _Conversation(Body, Cacheable):
    """All that shapes the prompt."""

    vendor_prefixes: ClassVar[tuple[str, ...]] = ("claude-",)
    lacking: ClassVar[Json] = {
        "mcp_servers": [],
        "speed": "standard",
        **dict.fromkeys(("container", "compaction", "diagnostics", "resumption", "thread")),
        **dict.fromkeys(("fallbacks", "fallback_credit_token", "server_timeout_minutes")),
    }

    messages: List[Turn]
    """If the last is the assistant's, the model continues it."""
    system: str | List[TextBlock] = ""
    tools: List[Tool] | None = None
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    """Unset is disabled, unless `output_config` has an effort."""
    output_config: OutputConfig = OutputConfig()
    context_management: ContextManagement | None = None
    chat_template_kwargs: Json | None = None
    # Labels, which have no effect.
    metadata: Json | None = None
    billing_policy: Any = None

    @classmethod
    def prepare(cls, given: Json) -> Any:
        require_block_types("system", given.get("system"), ("text",))
        # Now, because checking each of a huge number of items takes seconds.
        for name, limit in (("messages", MAX_MESSAGES), ("tools", _MAX_DECLARED_TOOLS)):
            if isinstance(items := given.get(name), list):
                check_limit(name, "has {} items", len(items), limit)
        return super().prepare(given)

    def _ask(self, own: Json) -> Ask:
        messages = as_chat(joined(self.system), self.messages)
        tools = offered_tools(self.tools or [], self.messages)
        row = {
            "messages": messages,
            "continue_final_message": bool(messages) and messages[-1]["role"] == "assistant",
            "tools": [tool.as_chat_tool() for tool in tools],
            "tool_choice": self.tool_choice.as_chat_choice(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "reasoning_effort": self._effort(),
            "return_reasoning": True,
        }
        if form := self.output_config.format:
            row |= zip(GUIDE_FIELDS, ("json_schema", json.dumps(form.json_schema)), strict=True)
        return build([self.same_named() | row | own], {}, derived=_NAMES)

    def _effort(self) -> str:
        effort = self.output_config.effort
        for turn in self.messages:
            effort = turn.output_config.effort or effort
        if self.thinking is None:  # such a client may take the first block for the answer
            return effort or "none"
        if self.thinking.type == "disabled":
            return "none"
        return effort or self.thinking.effort()


class MessageBody(_Conversation, Sampled):
    max_tokens: int
    """It is lowered to what the context has left."""
    stop_sequences: List[str] | None = None
    # Labels, which have no effect.
    service_tier: Literal["auto", "standard_only"] | None = None
    inference_geo: str | None = None

    def ask(self) -> Ask:
        # A Request's own `stop_sequences` are token ids.
        stops = {"stop_words": self.stop_sequences, "stop_sequences": None}
        return self._ask(stops | {"clip_max_tokens": True})

    def unasked(self) -> set[str]:
        """With `max_tokens`, which the protocol lets no client leave out."""
        no_effort = {"reasoning_effort"} if self._effort() == "none" else set()
        return {"return_reasoning", "max_tokens"} | no_effort

    def reply(self, ask: Ask, model: str) -> Reply:
        return MessageReply(ask.requests[0], model)


class CountTokensBody(_Conversation, Reply):
    def ask(self) -> Ask:
        return self._ask({"tokenize_only": True})

    def reply(self, ask: Ask, model: str) -> Reply:
        return self

    def whole(self, update: Update) -> Json:
        ((output,),) = update.grid
        return {"input_tokens": output.num_input_tokens}
