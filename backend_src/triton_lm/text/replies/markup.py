"""Finds out which markup a checkpoint's replies have, and applies it to a request."""

import json
import re
from dataclasses import replace
from functools import cache
from typing import Any, Literal, NamedTuple

from ...api.chat import Json
from ...api.errors import RequestError, brief, first_line
from ...api.request import Request
from ...logs import log
from ..images import last_text
from ..template import SAMPLE_FUNCTION, SAMPLE_KEY, ChatTemplate
from ..vocabulary import Vocabulary
from .arguments import ArgumentTags
from .formats import REASONING_TAGS, SPACE, TOOL_FORMATS, ToolFormat, recognize
from .grammar import ReplyGrammar
from .parser import CALLS, REASONING, ReplyShape, Syntax

# Where the prompt leaves a reply: free to begin reasoning, inside it, or in its answer.
Stage = Literal["start", "reasoning", "answer"]


class Reading(NamedTuple):
    shape: ReplyShape | None = None  # None if the reply is all answer
    frame: ReplyGrammar | None = None  # None if the request's own guide, if any, is all there is


class Markup:
    def __init__(
        self, tokenizer: Any, template: ChatTemplate, vocabulary: Vocabulary, tool_format: str
    ) -> None:
        self._template = template
        self._special_tokens = vocabulary.special_by_text
        known = template.source + " ".join(tokenizer.get_added_vocab())
        self.reasoning = next((t for t in REASONING_TAGS if any(tag in known for tag in t)), None)
        # What a guide lets the model write to begin its reasoning. GLM 4.5 starts a new line.
        self.reasoning_start = self.reasoning.open if self.reasoning else ""
        if f"{template.reply_header}\n{self.reasoning_start}" in template.tool_sample:
            self.reasoning_start = f"\n{self.reasoning_start}"
        self.tool_format = TOOL_FORMATS.get(tool_format) or recognize(
            template.tool_sample, SAMPLE_FUNCTION, SAMPLE_KEY
        )
        # A checkpoint may describe its own markup. We prefer our formats, which can also guide.
        self._own: Json | None = None
        if not self.tool_format and (own := getattr(tokenizer, "response_template", None)):
            self._adopt(own)
        if not (self.tool_format or self._own):
            self.tool_format = template.tool_format  # which we teach, if it has no tools
        self._channels = self.tool_format.channels if self.tool_format else None
        turn_ends = self._channels.turn_ends if self._channels else ()
        # Some generation configs lack the token that ends a turn with a call.
        self.end_ids = [self._special_tokens[t] for t in turn_ends if t in self._special_tokens]
        self._syntax = cache(self._compile)

    def read(self, request: Request, prompt: str) -> Reading:
        """How to read and guide the reply to a request whose prompt has this text."""
        has_reasoning = self.reasoning or self._channels or self._own
        reasons = has_reasoning or "reasoning_effort" in self._template.source
        for name, value in (request.chat_template_kwargs or {}).items():
            # Clients send this switch to every model, and it may ask for what is so anyway.
            is_met = name == "enable_thinking" and bool(value) == bool(reasons)
            if name not in self._template.names and not is_met:
                problem = f"the chat template does not read {brief(name)}, so it has no effect"
                raise RequestError("chat_template_kwargs", problem)
        if not (request.return_reasoning or request.tools):
            return Reading()
        functions = [tool["function"] for tool in request.callable_tools]
        if functions and not self.tool_format:
            raise RequestError(
                "tools",
                "this checkpoint writes tool calls in a format that is not known; "
                "if it is one of those of --tool-format, stamp it with that flag",
            )
        schemas = {function["name"]: function.get("parameters") or {} for function in functions}
        if self._own:
            if request.is_guided:
                name = "tools" if request.guided_tools else "guided_decoding_guide_type"
                raise RequestError(name, _CANNOT_GUIDE)
            syntax = self._syntax(True, bool(schemas), False)
            return Reading(ReplyShape(syntax, prompt, schemas, is_guided=False))
        if self._channels:
            return self._read_channels(request, prompt, functions, schemas)
        stage = self._stage(request, prompt)
        if stage == "answer" and not schemas:
            return Reading()
        prefix = ""
        if stage == "reasoning" and self.reasoning:
            # After a prefill, white space is part of the reasoning and not of its opening tag.
            prefix = self.reasoning.open + "." * request.continue_final_message
        has_answer_guide = bool(request.guided_decoding_guide_type)
        syntax = self._syntax(stage != "answer", bool(schemas), has_answer_guide)
        frame = self._frame(request, stage, functions) if request.is_guided else None
        return Reading(ReplyShape(syntax, prefix, schemas, request.is_guided), frame)

    def _read_channels(
        self, request: Request, prompt: str, functions: list[Json], schemas: Json
    ) -> Reading:
        channels = self._channels
        assert channels
        prefix = channels.start if prompt.endswith(channels.start) else ""
        syntax = self._syntax(True, bool(schemas), False)
        shape = ReplyShape(syntax, prefix, schemas, request.is_guided, channels.markup)
        if not request.is_guided:
            return Reading(shape)
        start = None if request.continue_final_message else channels.start.removeprefix(prefix)
        frame = self._frame(request, "answer", functions)
        return Reading(shape, replace(frame, reasoning_start=start, channels=channels))

    def _frame(self, request: Request, stage: Stage, functions: list[Json]) -> ReplyGrammar:
        return ReplyGrammar(
            tags=self.reasoning if stage != "answer" else None,
            reasoning_start=self.reasoning_start if stage == "start" else None,
            spelling=self.tool_format.spelling if functions and self.tool_format else None,
            functions=json.dumps(functions),
            must_call=request.must_call,
            allows_several_calls=request.allows_several_calls,
            has_answer_guide=bool(request.guided_decoding_guide_type),
        )

    def _stage(self, request: Request, prompt: str) -> Stage:
        """Only the end of the prompt counts, so that a tag in a user's message means nothing."""
        if not (tags := self.reasoning):
            return "answer"
        prefill = ""
        if request.continue_final_message and request.messages:
            prefill = last_text(request.messages[-1]).strip()
        head = prompt.rstrip().removesuffix(prefill).rstrip()
        if tags.close in prefill:
            return "answer"
        if prefill.startswith(tags.open) or head.endswith(tags.open):
            return "reasoning"
        return "answer" if prefill or head.endswith(tags.close) else "start"

    def _adopt(self, template: Json) -> None:
        try:
            fields = {
                name: field | {"optional": True}
                for name, field in template["fields"].items()
                if name == CALLS or field.get("content", "text") == "text"
            }
            template = template | {"fields": fields}
            Syntax(template, {})
        except Exception as error:  # it is the checkpoint's data, and may be anything
            log.warning("the tokenizer's response_template is not used: %s", first_line(error))
            return
        # Our tags can also guide, so it is of use only if it has calls or other reasoning.
        if CALLS in fields or (not self.reasoning and fields.keys() & REASONING):
            self._own = template
            self.tool_format = ToolFormat(fields[CALLS], None) if CALLS in fields else None

    def _compile(self, with_reasoning: bool, with_calls: bool, has_answer_guide: bool) -> Syntax:
        template = self._own or {"start_anchor_pattern": r"\A", "fields": {"content": {}}}
        fields = {name: field for name, field in template["fields"].items() if name != CALLS}
        if self._channels and self.tool_format:
            call_pattern = self.tool_format.field["open_pattern"] if with_calls else None
            fields = self._channels.fields(call_pattern)
        elif with_reasoning and self.reasoning and not self._own:
            # What parts the reasoning from the answer. An indent after it is the answer's own.
            gap = r"\n{0,2}" if has_answer_guide else r" ?[\r\n]{0,16}"
            fields[REASONING[0]] = {
                "open_pattern": rf"\A{SPACE}{re.escape(self.reasoning.open)}{SPACE}",
                "close_pattern": SPACE + re.escape(self.reasoning.close) + gap,
            }
        tags = None
        if with_calls and self.tool_format:
            fields[CALLS] = self.tool_format.field
            if patterns := self.tool_format.argument_tags:
                tags = ArgumentTags(*patterns)
        return Syntax(template | {"fields": fields}, self._special_tokens, tags)


_CANNOT_GUIDE = (
    "this checkpoint's replies can be read but not guided, so it takes no schema for its answer, "
    "no strict or required tool, and no limit on parallel calls"
)
