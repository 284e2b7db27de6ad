"""Writes our outputs as a response, and as the events that build it."""

import secrets
import time
from collections.abc import Callable, Iterator

from ....api.output import UNCOUNTED, Output, ToolCall, Update
from ...errors import Refusal
from ..base import Json, Reply
from .output_items import CallItem, CustomCallItem, OutputItem, TextItem
from .tools import Toolbox


class ResponseReply(Reply):
    """Each event is written out before the next is made, so they can share the growing items."""

    def __init__(
        self, settings: Json, toolbox: Toolbox, save: Callable[[Json], None] | None
    ) -> None:
        self._toolbox = toolbox
        self._save = save
        self._items: list[Json] = []
        self._response: Json = {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._items,
            **settings,
        }
        self._open: OutputItem | None = None  # only the last item can be in progress
        self._num_events = 0
        self._num_cached = 0
        self._num_generated = 0
        self._num_reasoned = 0

    def whole(self, update: Update) -> Json:
        for _ in self.chunks(update):
            pass
        return self._response

    def chunks(self, update: Update) -> Iterator[Json]:
        ((output,),) = update.grid
        self._num_cached += output.num_cached_tokens
        self._num_generated += len(output.tokens)
        self._num_reasoned += output.num_reasoning_tokens
        if not self._num_events:
            yield from self._progress()
        yield from self._add(output)
        if update.final:
            yield from self._finish(output)

    def event(self, chunk: Json) -> str:
        number = self._num_events
        self._num_events += 1
        return f"event: {chunk['type']}\n" + super().event(chunk | {"sequence_number": number})

    def keep_alive(self) -> str:
        """Codex times the gaps between events, and a comment is not one."""
        return "".join(map(self.event, self._progress()))

    def last_event(self, failure: Refusal | None) -> str:
        if not failure:
            return ""
        error = {"code": "server_error", "message": failure.error["message"]}
        error["request_id"] = failure.error["request_id"]
        self._response |= {"status": "failed", "error": error}
        return self.event({"type": "response.failed", "response": self._response})

    def _progress(self) -> Iterator[Json]:
        if not self._num_events:
            yield {"type": "response.created", "response": self._response}
        yield {"type": "response.in_progress", "response": self._response}

    def _add(self, output: Output) -> Iterator[Json]:
        """An output does not tell its order. An open call began before any text beside it."""
        whole = {call.id: call for call in output.tool_calls}
        parts = _joined_parts(output)
        if isinstance(self._open, CallItem) and (part := parts.pop(self._open.call_id, None)):
            yield from self._add_to_call(part, whole.get(part.id))
        for kind, text in (("reasoning", output.reasoning), ("message", output.text)):
            if text:
                yield from self._add_text(kind, text)
        for part in parts.values():
            yield from self._add_to_call(part, whole.get(part.id))

    def _add_text(self, kind: str, text: str) -> Iterator[Json]:
        item = self._open
        if not (isinstance(item, TextItem) and item.kind == kind):
            item = TextItem(len(self._items), kind)
            yield from self._begin(item)
        yield from item.add(text)

    def _add_to_call(self, part: ToolCall, whole: ToolCall | None) -> Iterator[Json]:
        item = self._open
        if not (isinstance(item, CallItem) and item.call_id == part.id):
            target = self._toolbox.target(part.name)
            kind = CustomCallItem if target.is_custom else CallItem
            item = kind(len(self._items), part.id, target)
            yield from self._begin(item)
        yield from item.add(part.arguments)
        if whole:
            yield from item.complete(whole.arguments)
            self._open = None

    def _begin(self, item: OutputItem) -> Iterator[Json]:
        if self._open:
            yield from self._open.close("completed")
        self._open = item
        self._items.append(item.json)
        yield from item.open()

    def _finish(self, output: Output) -> Iterator[Json]:
        status = "incomplete" if output.finish_reason == "length" else "completed"
        # An agent asks again until it gets a message or a call, so even an empty answer is one.
        if status == "completed" and all(item["type"] == "reasoning" for item in self._items):
            yield from self._add_text("message", "")
        if self._open:
            yield from self._open.close(status)
        if status == "incomplete":
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        self._response["status"] = status
        self._response["usage"] = self._usage(output)
        if self._save:  # before the last event, on which the client may ask for it
            self._save(self._response)
        yield {"type": f"response.{status}", "response": self._response}

    def _usage(self, output: Output) -> Json | None:
        if output.num_input_tokens == UNCOUNTED:
            return None
        return {
            "input_tokens": output.num_input_tokens,
            "input_tokens_details": {"cached_tokens": self._num_cached, "cache_write_tokens": 0},
            "output_tokens": self._num_generated,
            "output_tokens_details": {"reasoning_tokens": self._num_reasoned},
            "total_tokens": output.num_input_tokens + self._num_generated,
        }


def _joined_parts(output: Output) -> dict[str, ToolCall]:
    """One part for each call that this output adds to or ends, by id."""
    parts: dict[str, ToolCall] = {}
    for part in output.call_parts:
        earlier = parts[part.id].arguments if part.id in parts else ""
        parts[part.id] = part._replace(arguments=earlier + part.arguments)
    for call in output.tool_calls:
        parts.setdefault(call.id, call._replace(arguments=""))
    return parts
