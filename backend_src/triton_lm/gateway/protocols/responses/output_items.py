"""The items of a response's output, each with the events that build it."""

import secrets
from collections.abc import Iterator

from ..base import Json
from . import free_text
from .tools import Target


class OutputItem:
    def __init__(self, index: int, id_prefix: str, fields: Json) -> None:
        self._index = index  # in the response's output
        item_id = f"{id_prefix}_{secrets.token_hex(12)}"
        self.json: Json = {"id": item_id, "status": "in_progress", **fields}

    def open(self) -> Iterator[Json]:
        yield self._event("output_item.added", item=self.json)

    def close(self, status: str) -> Iterator[Json]:
        self.json["status"] = status
        yield self._event("output_item.done", item=self.json)

    def _event(self, name: str, /, **values: object) -> Json:
        place = {"item_id": self.json["id"], "output_index": self._index}
        return {"type": f"response.{name}", **place, **values}


class TextItem(OutputItem):
    """A message or reasoning, with its text in one part."""

    def __init__(self, index: int, kind: str) -> None:
        self.kind = kind
        if kind == "message":
            super().__init__(index, "msg", {"type": kind, "role": "assistant", "content": []})
            self._part: Json = {"type": "output_text", "text": "", "annotations": []}
        else:
            super().__init__(index, "rs", {"type": kind, "summary": [], "content": []})
            self._part = {"type": "reasoning_text", "text": ""}

    def open(self) -> Iterator[Json]:
        yield from super().open()
        self.json["content"].append(self._part)
        yield self._event("content_part.added", content_index=0, part=self._part)

    def add(self, text: str) -> Iterator[Json]:
        if text:
            self._part["text"] += text
            yield self._text_event("delta", delta=text)

    def close(self, status: str) -> Iterator[Json]:
        yield self._text_event("done", text=self._part["text"])
        yield self._event("content_part.done", content_index=0, part=self._part)
        yield from super().close(status)

    def _text_event(self, stage: str, **values: str) -> Json:
        event = self._event(f"{self._part['type']}.{stage}", content_index=0, **values)
        return event | {"logprobs": []} if self.kind == "message" else event


class CallItem(OutputItem):
    """A call of a function."""

    _type = "function_call"
    _id_prefix = "fc"
    _field = "arguments"  # which holds what the model writes

    def __init__(self, index: int, call_id: str, target: Target) -> None:
        self.call_id = call_id
        self._is_whole = False
        fields = {"type": self._type, "call_id": call_id, "name": target.name, self._field: ""}
        if target.namespace:
            fields["namespace"] = target.namespace
        super().__init__(index, self._id_prefix, fields)

    def add(self, piece: str) -> Iterator[Json]:
        """`piece` is the next one of the arguments."""
        yield from self._append(piece)

    def complete(self, arguments: str) -> Iterator[Json]:
        yield from self._end_with(arguments, name=self.json["name"])

    def close(self, status: str) -> Iterator[Json]:
        """Without `complete`, the call was cut short or malformed, whatever comes after it."""
        yield from super().close(status if self._is_whole else "incomplete")

    def _append(self, text: str) -> Iterator[Json]:
        if text:
            self.json[self._field] += text
            yield self._event(f"{self._type}_{self._field}.delta", delta=text)

    def _end_with(self, whole: str, **labels: str) -> Iterator[Json]:
        yield from self._append(whole[len(self.json[self._field]) :])
        self.json[self._field] = whole
        self._is_whole = True
        yield self._event(f"{self._type}_{self._field}.done", **{self._field: whole}, **labels)
        yield from self.close("completed")


class CustomCallItem(CallItem):
    """A call of a custom tool, whose free text the model has written as a function's argument."""

    _type = "custom_tool_call"
    _id_prefix = "ctc"
    _field = "input"

    def __init__(self, index: int, call_id: str, target: Target) -> None:
        super().__init__(index, call_id, target)
        self._reader = free_text.TextReader()

    def add(self, piece: str) -> Iterator[Json]:
        yield from self._append(self._reader.read(piece))

    def complete(self, arguments: str) -> Iterator[Json]:
        yield from self._end_with(free_text.from_arguments(arguments))

    def close(self, status: str) -> Iterator[Json]:
        # Half a JSON object cannot run, but half a command can, and a client may ignore the status.
        if not self._is_whole:
            self.json["input"] = ""
        yield from super().close(status)
