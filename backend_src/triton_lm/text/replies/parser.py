"""Splits a reply into its reasoning, its answer and its tool calls, as the text arrives.

transformers' ResponseParser finds the reasoning, the answer and where a call begins. It would end
a call at a closing tag inside an argument, and cannot go on after a malformed one. So `OpenCall`
takes the text from there, and a new ResponseParser takes what follows the call.
"""

import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

from ...api.chat import Json
from ...api.output import ToolCall
from .arguments import ArgumentTags
from .calls import CallSyntax, OpenCall, Unreadable
from .streamed_calls import CallPiece, StreamedCall

CALLS = "tool_calls"
REASONING = ("reasoning_content", "thinking", "reasoning")  # as response templates name it


class Reasoning(NamedTuple):
    text: str


Part = Reasoning | str | ToolCall | CallPiece | Unreadable  # a string is some of the answer


class Syntax:
    """A response template, compiled once for all the replies that follow it."""

    def __init__(
        self, template: Json, special_tokens: Mapping[str, int], tags: ArgumentTags | None = None
    ) -> None:
        source = json.dumps([template["fields"], tags and tags.source], ensure_ascii=False)
        source = source.replace("\\", "")
        # The special tokens that are markup. The parser must see them, as their names.
        self.markup = {token: name for name, token in special_tokens.items() if name in source}
        self.calls: CallSyntax | None = None
        fields = dict(template["fields"])
        compiled = load_response_template(template).fields
        for name in compiled.keys() & REASONING:
            if (field := compiled[name]).open_re and field.close_re:
                fields[name] = {
                    "open_pattern": f"(?:{field.open_re.pattern})(?P<closing>)",
                    "close_pattern": f"(?P<closing>{field.close_re.pattern})",
                    "transform": "{closing}",
                }
        if CALLS in compiled:
            field = compiled[CALLS]
            self.calls = CallSyntax(field, tags)
            # This region never closes, and passes on all the text from the call's opening.
            fields[CALLS] = {
                "open_pattern": f"(?={field.open_re.pattern})",
                "transform": "{content}",  # which a pattern with named groups must have
            }
        self.regions = load_response_template(template | {"fields": fields})


@dataclass(frozen=True)
class ReplyShape:
    """How to read the replies to one request."""

    syntax: Syntax
    prefix: str  # what the prompt has already written of the reply, such as "<think>"
    schemas: Mapping[str, Json]  # each tool's parameters, by its name
    is_guided: bool  # then only what follows the reasoning is held to the schemas
    hidden: str = ""  # a pattern for the markup that even an unreadable call comes back without


class ReplyParser:
    def __init__(self, shape: ReplyShape, streams_calls: bool = False) -> None:
        """With `streams_calls`, pieces of a call come ahead of it. Such a parser cannot fork."""
        self._shape = shape
        self._regions = ResponseParser(shape.syntax.regions, shape.prefix)
        self._call: OpenCall | None = None
        self._call_class = OpenCall
        self._skips_arguments = True  # whether a closing tag inside an argument is text
        self.in_reasoning = False
        self._thought = ""  # the reasoning so far
        self._num_sent = 0  # of its characters
        self._thought_has_call = False
        # The prefix only sets the state, and none of it is part of the reply.
        self._read(self._regions.initial_events)
        self.push("")
        self._release_thought()
        if streams_calls:  # not before, or the pieces of a call in the prefix would be lost
            self._call_class = StreamedCall

    def push(self, text: str) -> list[Part]:
        """What one more token's text decides."""
        parts: list[Part] = []
        while True:
            if not self._call:
                parts += self._read(self._regions.feed(text))
                text = ""
            ended = self._call.push(text, self._skips_arguments) if self._call else None
            if not ended:
                if isinstance(self._call, StreamedCall):
                    parts += self._call.news()
                return parts
            found, text = ended
            parts += found
            self._leave_call()

    def finish(self, by_model: bool) -> list[Part]:
        """What was still undecided. `by_model` is false if a limit has cut the reply short."""
        parts: list[Part] = []
        while self._call:
            ended = self._call.finish(self._skips_arguments)
            if ended is None and by_model:
                # The model has left an argument unclosed. The calls after it still count.
                self._skips_arguments = False
                continue
            # An argument that a limit has cut may hold examples of calls, which must not be run.
            found, rest = ended or self._call.cut()
            parts += found
            self._leave_call()
            parts += self.push(rest)
        # This also closes reasoning that the model has not closed, with no tag as the value.
        events = self._regions.finalize()[1]
        parts += self._read([event for event in events if event.get("value") != ""])
        if self._call:  # its opening was the very end of the text
            return parts + self.finish(by_model)
        return parts + (self._calls_in_thought() if by_model else self._release_thought())

    def fork(self) -> "ReplyParser":
        syntax = self._shape.syntax
        shared = (self._shape, self._shape.schemas, syntax.regions, syntax.calls)
        return copy.deepcopy(self, {id(part): part for part in shared})

    def _leave_call(self) -> None:
        self._call = None
        # With a prefix, nothing that comes now is at the reply's start.
        self._regions = ResponseParser(self._shape.syntax.regions, ".")

    def _read(self, events: list[dict[str, Any]]) -> list[Part]:
        parts: list[Part] = []
        for event in events:
            text = event.get("text", "")
            if event["field"] in REASONING:
                self.in_reasoning = event["type"] != "region_close"
                parts += self._think(text) if self.in_reasoning else self._release_thought()
            elif text and event["field"] == CALLS:
                assert self._shape.syntax.calls
                self._call = self._call_class(self._shape.syntax.calls, self._shape.schemas, text)
            elif text:
                parts.append(text)
        return parts

    def _think(self, text: str) -> list[Part]:
        """Holds the reasoning from its first call on: that is a real call if no close follows."""
        calls = self._shape.syntax.calls
        if not calls or self._shape.is_guided:
            return [Reasoning(text)]
        self._thought += text
        if self._thought_has_call:
            return []
        start = self._num_sent
        opening = calls.field.open_re.search(self._thought, start, partial=True)
        self._num_sent = opening.start() if opening else len(self._thought)
        self._thought_has_call = bool(opening) and not opening.partial
        return [Reasoning(self._thought[start : self._num_sent])]

    def _release_thought(self) -> list[Part]:
        held = self._thought[self._num_sent :]
        self._thought = ""
        self._num_sent = 0
        self._thought_has_call = False
        return [Reasoning(held)]

    def _calls_in_thought(self) -> list[Part]:
        """The reasoning was never closed. Its calls are calls, and the rest of it is reasoning."""
        if not self._thought_has_call:
            return self._release_thought()
        held = self._thought[self._num_sent :]
        parser = ReplyParser(replace(self._shape, prefix=""))
        parts = parser.push(held) + parser.finish(by_model=True)
        return [_as_reasoning(part) for part in parts]


def _as_reasoning(part: Part) -> Part:
    if isinstance(part, ToolCall | CallPiece):
        return part
    return Reasoning(part if isinstance(part, str) else part.text)
