"""Splits a reply into its reasoning, its answer and its tool calls, as the text arrives.

transformers' ResponseParser finds the regions. It raises on a malformed call and then cannot go
on, so it is given a template in which a call is plain text, and `read_calls` reads that text.
"""

import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

from ...api.chat import Json
from ...api.output import Output
from .calls import read_calls

CALLS = "tool_calls"
REASONING = ("reasoning_content", "thinking", "reasoning")  # as response templates name it


class Syntax:
    """A response template, compiled once for all the replies that follow it."""

    def __init__(self, template: Json, special_tokens: Mapping[str, int]) -> None:
        source = json.dumps(template["fields"], ensure_ascii=False).replace("\\", "")
        # The special tokens that are markup. The parser must see them, as their names.
        self.markup = {token: name for name, token in special_tokens.items() if name in source}
        self.calls = load_response_template(template).fields.get(CALLS)
        fields = dict(template["fields"])
        if calls := self.calls:
            captures = [name for name in calls.open_re.groupindex if f"{{{name}}}" in source]
            fields[CALLS] = {
                "open_pattern": f"(?P<opening>{calls.open_re.pattern})(?P<closing>)",
                "content_args": {"strip": False},
                "transform": {name: f"{{{name}}}" for name in ("opening", "closing", *captures)}
                | {"body": "{content}"},
            }
            if calls.close_re:
                fields[CALLS]["close_pattern"] = f"(?P<closing>{calls.close_re.pattern})"
        self.regions = load_response_template(template | {"fields": fields})


@dataclass(frozen=True)
class ReplyPlan:
    """How to read the replies to one request."""

    syntax: Syntax
    prefix: str  # what the prompt has already written of the reply, such as "<think>"
    schemas: Mapping[str, Json]  # each tool's parameters, by its name


class ReplyParser:
    def __init__(self, plan: ReplyPlan) -> None:
        self._plan = plan
        self._regions = ResponseParser(plan.syntax.regions, plan.prefix)
        edges = [event for event in self._regions.initial_events if event["type"] != "region_chunk"]
        self._in_reasoning = False
        self._read(edges[-1:] if edges and edges[-1]["type"] == "region_open" else [], Output(0))
        self.has_calls = False

    def push(self, text: str, output: Output) -> None:
        """Add one token's text to the part of `output` that it belongs to."""
        was_in_reasoning = self._in_reasoning
        self._read(self._regions.feed(text), output)
        output.num_reasoning_tokens += was_in_reasoning

    def finish(self, text: str, output: Output) -> None:
        self._read(self._regions.feed(text), output)
        self._read(self._regions.finalize()[1], output)

    def fork(self) -> "ReplyParser":
        shared = (self._plan, self._plan.syntax.regions)
        return copy.deepcopy(self, {id(each): each for each in shared})

    def _read(self, events: list[dict[str, Any]], output: Output) -> None:
        for event in events:
            kind, field = event["type"], event["field"]
            if field in REASONING:
                self._in_reasoning = kind != "region_close"
                output.reasoning += event.get("text", "")
            elif field != CALLS:
                output.text += event.get("text", "")
            elif kind == "region_close":
                self._read_calls(event["value"], output)

    def _read_calls(self, region: dict[str, str], output: Output) -> None:
        assert self._plan.syntax.calls
        calls, unreadable = read_calls(region, self._plan.syntax.calls, self._plan.schemas)
        output.tool_calls += tuple(calls)
        output.text += unreadable
        self.has_calls |= bool(calls)
