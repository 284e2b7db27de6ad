"""Writes our outputs as one of Anthropic's messages, or as the events that build it."""

import json
import secrets
from collections.abc import Iterator

from ....api.output import UNCOUNTED, Output, ToolCall, Update
from ....api.request import Request
from ...errors import Refusal
from ..base import Json, Reply
from .errors import error_body

_SIGNATURE = "unsigned"  # clients send a thinking block back only if it has one


class MessageReply(Reply):
    def __init__(self, request: Request, model: str) -> None:
        self._request = request
        self._head = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }
        self._num_cached = 0
        self._num_generated = 0
        self._num_reasoned = 0
        self._has_started = False
        self._block: Json = {}  # the stream's open block, as it began
        self._index = -1  # of that block

    def whole(self, update: Update) -> Json:
        output = self._count(update)
        content = []
        if output.reasoning:
            content.append(_thinking(output.reasoning) | {"signature": _SIGNATURE})
        if output.text:
            content.append(_text(output.text))
        content += [_tool_use(call, json.loads(call.arguments)) for call in output.tool_calls]
        ending = self._ending(output)
        return {**self._head, "content": content, **ending, "usage": self._usage(output)}

    def chunks(self, update: Update) -> Iterator[Json]:
        output = self._count(update)
        if not self._has_started:
            self._has_started = True
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
            message = {**self._head, **empty, "usage": self._usage(output)}
            yield {"type": "message_start", "message": message}
        yield from self._content_events(output)
        if update.final:
            yield from self._close()
            usage = self._usage(output)
            yield {"type": "message_delta", "delta": self._ending(output), "usage": usage}
            yield {"type": "message_stop"}

    def event(self, chunk: Json) -> str:
        return f"event: {chunk['type']}\n" + super().event(chunk)

    def keep_alive(self) -> str:
        return self.event({"type": "ping"})

    def last_event(self, failure: Refusal | None) -> str:
        return self.event(error_body(failure)) if failure else ""

    def _content_events(self, output: Output) -> Iterator[Json]:
        # A block cannot be reopened, so the rest of the open call goes before any text.
        open_id = self._block.get("id")
        yield from self._call_events([part for part in output.call_parts if part.id == open_id])
        if output.reasoning:
            yield from self._open(_thinking(""))
            yield self._delta("thinking_delta", thinking=output.reasoning)
        if output.text:
            yield from self._open(_text(""))
            yield self._delta("text_delta", text=output.text)
        yield from self._call_events([part for part in output.call_parts if part.id != open_id])
        # An agent starts a tool as soon as its block ends.
        if any(call.id == self._block.get("id") for call in output.tool_calls):
            yield from self._close()

    def _call_events(self, parts: list[ToolCall]) -> Iterator[Json]:
        for part in parts:
            yield from self._open(_tool_use(part, {}))
            yield self._delta("input_json_delta", partial_json=part.arguments)

    def _open(self, block: Json) -> Iterator[Json]:
        """Start this empty block, unless it is the open one."""
        if block != self._block:
            yield from self._close()
            self._block = block
            self._index += 1
            yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, kind: str, **piece: str) -> Json:
        delta = {"type": kind, **piece}
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _close(self) -> Iterator[Json]:
        if not self._block:
            return
        if self._block["type"] == "thinking":
            yield self._delta("signature_delta", signature=_SIGNATURE)
        self._block = {}
        yield {"type": "content_block_stop", "index": self._index}

    def _count(self, update: Update) -> Output:
        """Add the update's one output to the usage, and return it."""
        ((output,),) = update.grid
        self._num_cached += output.num_cached_tokens
        self._num_generated += len(output.tokens)
        self._num_reasoned += output.num_reasoning_tokens
        return output

    def _usage(self, output: Output) -> Json:
        """The three kinds of input add up to the prompt."""
        if output.num_input_tokens == UNCOUNTED:  # the SDK's streams need the object
            return {"input_tokens": None, "output_tokens": None}
        return {
            "input_tokens": output.num_input_tokens - self._num_cached,
            "cache_read_input_tokens": self._num_cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._num_generated,
            "output_tokens_details": {"thinking_tokens": self._num_reasoned},
        }

    def _ending(self, output: Output) -> Json:
        if output.finish_reason == "tool_calls":
            reason = "tool_use"
        elif output.finish_reason == "length":
            is_at_limit = self._num_generated == self._request.max_tokens
            is_at_limit |= output.num_input_tokens == UNCOUNTED
            reason = "max_tokens" if is_at_limit else "model_context_window_exceeded"
        elif output.stop_word in self._request.stop_words:  # and not one of the checkpoint's
            return {"stop_reason": "stop_sequence", "stop_sequence": output.stop_word}
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}


def _thinking(text: str) -> Json:
    return {"type": "thinking", "thinking": text, "signature": ""}


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _tool_use(call: ToolCall, arguments: Json) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
