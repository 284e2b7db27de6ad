"""Writes our outputs as a response of OpenAI's Responses API, and as the events that build it."""

import secrets
import time
from collections.abc import Iterator

from ...api.output import Output, ToolCall, Update
from ..errors import Refusal
from .base import Json, Reply

_PART_TYPES = {"reasoning": "reasoning_text", "message": "output_text"}  # by the item's type


class ResponseReply(Reply):
    """Each event is written out before the next is made, so they can share the growing items."""

    def __init__(self, settings: Json) -> None:
        self._items: list[Json] = []  # only the last can be in progress
        self._response: Json = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._items,
            **settings,
        }
        self._num_events = self._generated = self._reasoned = 0

    def whole(self, update: Update) -> Json:
        for _ in self.chunks(update):
            pass
        return self._response

    def chunks(self, update: Update) -> Iterator[Json]:
        ((output,),) = update.grid
        self._generated += len(output.tokens)
        self._reasoned += output.num_reasoning_tokens
        if not self._num_events:
            yield {"type": "response.created", "response": self._response}
            yield {"type": "response.in_progress", "response": self._response}
        yield from self._add_text("reasoning", output.reasoning)
        yield from self._add_text("message", output.text)
        for call in output.tool_calls:
            yield from self._add_call(call)
        if update.final:
            yield from self._finish(output)

    def event(self, chunk: Json) -> str:
        number = self._num_events
        self._num_events = self._num_events + 1
        return f"event: {chunk['type']}\n" + super().event(chunk | {"sequence_number": number})

    def last_event(self, failure: Refusal | None) -> str:
        if not failure:
            return ""
        error = {"code": "server_error", "message": failure.error["message"]}
        self._response |= {"status": "failed", "error": error}
        return self.event({"type": "response.failed", "response": self._response})

    def _add_text(self, kind: str, text: str) -> Iterator[Json]:
        if not text:
            return
        if not (self._items and self._items[-1]["type"] == kind):
            yield from self._open_text(kind)
        self._items[-1]["content"][0]["text"] += text
        yield self._text_event("delta", delta=text)

    def _open_text(self, kind: str) -> Iterator[Json]:
        part: Json = {"type": _PART_TYPES[kind], "text": ""}
        if kind == "message":
            item: Json = {"id": _new_id("msg"), "role": "assistant"}
            part["annotations"] = []
        else:
            item = {"id": _new_id("rs"), "summary": []}
        yield from self._open(item | {"type": kind, "content": []})
        self._items[-1]["content"].append(part)
        yield self._item_event("content_part.added", content_index=0, part=part)

    def _add_call(self, call: ToolCall) -> Iterator[Json]:
        item = {"id": _new_id("fc"), "type": "function_call", "call_id": call.id, "name": call.name}
        yield from self._open(item | {"arguments": ""})
        self._items[-1]["arguments"] = call.arguments
        yield self._item_event("function_call_arguments.delta", delta=call.arguments)
        yield self._item_event(
            "function_call_arguments.done", name=call.name, arguments=call.arguments
        )
        yield from self._close("completed")

    def _open(self, item: Json) -> Iterator[Json]:
        yield from self._close("completed")
        self._items.append(item | {"status": "in_progress"})
        yield self._item_event("output_item.added", item=self._items[-1])

    def _close(self, status: str) -> Iterator[Json]:
        if not self._items or (item := self._items[-1])["status"] != "in_progress":
            return
        for part in item.get("content", ()):
            yield self._text_event("done", text=part["text"])
            yield self._item_event("content_part.done", content_index=0, part=part)
        item["status"] = status
        yield self._item_event("output_item.done", item=item)

    def _finish(self, output: Output) -> Iterator[Json]:
        status = "incomplete" if output.finish_reason == "length" else "completed"
        # An agent asks again until it gets a message or a call, so even an empty answer is one.
        if status == "completed" and all(item["type"] == "reasoning" for item in self._items):
            yield from self._open_text("message")
        yield from self._close(status)
        if status == "incomplete":
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        self._response["status"] = status
        self._response["usage"] = {
            "input_tokens": output.num_input_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},  # not counted
            "output_tokens": self._generated,
            "output_tokens_details": {"reasoning_tokens": self._reasoned},
            "total_tokens": output.num_input_tokens + self._generated,
        }
        yield {"type": f"response.{status}", "response": self._response}

    def _text_event(self, stage: str, **values: str) -> Json:
        kind = self._items[-1]["type"]
        event = self._item_event(f"{_PART_TYPES[kind]}.{stage}", content_index=0, **values)
        return event | {"logprobs": []} if kind == "message" else event

    def _item_event(self, name: str, /, **values: object) -> Json:
        place = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}
        return {"type": f"response.{name}", **place, **values}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
