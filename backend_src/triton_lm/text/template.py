"""A chat template, and what rendering samples with it has shown of its ways."""

import inspect
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import takewhile
from operator import eq
from typing import Any

import jinja2

from ..api.chat import Json, as_json
from ..api.errors import RequestError, first_line
from ..api.loras import Templates
from ..api.rules import MAX_JSON_BYTES, json_object
from .efforts import Efforts
from .images import ImageLabels
from .prompted_tools import (
    DEFAULT_FORMAT,
    with_calls_as_text,
    with_results_as_text,
    with_tools_listed,
)
from .replies.formats import TOOL_FORMATS, recognize
from .tags import random_digits
from .template_inputs import messages_for, needed_fields, with_fields
from .turns import Turns

# A chat with a tool and a call, whose rendering shows how a template writes them.
SAMPLE_FUNCTION = "sample_function"
SAMPLE_KEY = "sample_key"
_SAMPLE_TOOL = "sample_tool"
_QUESTION = {"role": "user", "content": "?"}
_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}}
_TOOL = {
    "type": "function",
    "function": {"name": _SAMPLE_TOOL, "description": "A tool.", "parameters": _SCHEMA},
}
_CALL_ARGUMENTS = f'{{"{SAMPLE_KEY}": "a"}}'
_CALL = {
    "id": "a" * 9,
    "type": "function",
    "function": {"name": SAMPLE_FUNCTION, "arguments": _CALL_ARGUMENTS},
}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "a", "tool_call_id": _CALL["id"], "name": SAMPLE_FUNCTION}


@dataclass(frozen=True)
class Inputs:
    """What a template is given."""

    messages: Sequence[Json]
    tools: Sequence[Json] = ()
    variables: Json = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    calls_as_text: bool = False  # we write the history's calls, in the template's stead
    images: ImageLabels | None = None  # if the contents have any


class ChatTemplate:
    def __init__(
        self, tokenizer: Any, templates: Templates, tool_format: str, image_placeholder: str
    ) -> None:
        """`templates` replace the tokenizer's."""
        self._tokenizer = tokenizer
        templates = templates or tokenizer.chat_template or ""
        by_name = templates if isinstance(templates, dict) else {"default": templates}
        # transformers would print the BOM of a chat_template.jinja at the start of every prompt.
        self._template = by_name.get("default", "").removeprefix("\ufeff")
        self._tool_template = by_name.get("tool_use", self._template).removeprefix("\ufeff")
        self.source: str = self._template + self._tool_template
        self.names = _names_in(self._template) | _names_in(self._tool_template)
        self._knows_developer = bool(re.search("""["']developer["']""", self.source))
        # A request's variables must not replace the template, its inputs or its special tokens.
        self.reserved = {
            *inspect.signature(tokenizer.apply_chat_template).parameters,
            *tokenizer.special_tokens_map,
            *("self", "messages", "conversations", "raise_exception", "strftime_now"),
        } - {"documents"}
        self._needed_fields: Json = {}
        # Some vision-language templates print a content only if it is a list of parts.
        self._wants_parts = False
        if not self._prints_content():
            self._wants_parts = True
            self._wants_parts = self._prints_content()
        # A call's arguments are an object, except in a few templates that can only join strings.
        as_sent = self._try(Inputs([_QUESTION, _CALLING, _RESULT], [_TOOL]))
        self._prints_text_arguments = _CALL_ARGUMENTS in as_sent
        self._wants_objects = True
        if not self._render_call():
            self._wants_objects = False
            self._wants_objects = not self._render_call()
        with_tool = self._try(Inputs([_QUESTION], [_TOOL]))
        if with_tool:  # a template that refuses even this, as for a variable, tells nothing
            self._needed_fields = needed_fields(
                _TOOL, lambda tool: bool(self._try(Inputs([_QUESTION], [tool])))
            )
        self.efforts = Efforts(
            self.source, lambda given: bool(self._try(Inputs([_QUESTION], variables=given)))
        )
        self.reply_header = with_tool[-8:]  # how a prompt ends
        self.tool_sample = with_tool + self._render_call()
        self._turns = Turns(lambda messages: self._try(Inputs(messages)))
        self._prints_calls = SAMPLE_FUNCTION in self.tool_sample
        self.lists_tools = _SAMPLE_TOOL in with_tool  # if not, we do
        own_format = recognize(self.tool_sample, SAMPLE_FUNCTION, SAMPLE_KEY)
        named_format = TOOL_FORMATS.get(tool_format)
        if self.lists_tools and not (own_format or named_format or self._prints_calls):
            # Only the tokenizer can tell how the model calls. If it does not, we teach our way.
            added = " ".join(tokenizer.get_added_vocab())
            own_format = recognize(added, SAMPLE_FUNCTION, SAMPLE_KEY)
            self.lists_tools = bool(own_format or getattr(tokenizer, "response_template", None))
        self._knows_tools = bool(self.lists_tools or own_format)  # if not, all the markup is ours
        default = None if self.lists_tools else TOOL_FORMATS[DEFAULT_FORMAT]
        self.tool_format = named_format or own_format or default
        self._spelling = self.tool_format.spelling if self.tool_format else None
        self._image_as_text = self._written_image(image_placeholder) if image_placeholder else ""

    def writes_calls(self, messages: Sequence[Json], has_tools: bool) -> bool:
        """Whether we do: the template would leave them out, or print them unlike those we teach."""
        if has_tools and not self._knows_tools:
            return True
        has_calls = any("tool_calls" in message for message in messages)
        return has_calls and not self._prints_calls and bool(self._spelling)

    def adapted(self, message: Json, calls_as_text: bool = False) -> Json:
        """A message in OpenAI's form, as this template expects it."""
        if message["role"] == "developer" and not self._knows_developer:  # the system's newer name
            return {**message, "role": "system"}
        if "tool_calls" in message:
            wants_object = self._wants_objects or calls_as_text
            takes_text = not wants_object or (self._prints_text_arguments and not calls_as_text)
            calls = [_with_arguments(c, wants_object, takes_text) for c in message["tool_calls"]]
            return {**message, "tool_calls": calls}
        return message

    def render(self, inputs: Inputs) -> str:
        return self._apply_template(self.arranged(inputs))

    def arranged(self, inputs: Inputs) -> Inputs:
        """With what the template has no place for written into the messages.

        The messages' own tags are hidden or marked by now, so ours count as the template's.
        """
        messages = inputs.messages
        tools = inputs.tools
        if inputs.calls_as_text and self._spelling:
            messages = [with_calls_as_text(message, self._spelling) for message in messages]
            messages = messages if self._knows_tools else with_results_as_text(messages)
        if tools and not self.lists_tools and self._spelling:
            messages = with_tools_listed(messages, tools, self._spelling)
            tools = ()
        messages = self._turns.arranged(messages)
        if inputs.continue_final_message and not _ends_with(messages[-1], inputs.messages[-1]):
            problem = "with this chat template, the last message does not end the prompt"
            raise RequestError("continue_final_message", problem)
        return replace(inputs, messages=messages, tools=tools)

    def _apply_template(self, inputs: Inputs) -> str:
        if not (template := self._tool_template if inputs.tools else self._template):
            raise RequestError("messages", "this checkpoint has no chat template; send a prompt")
        messages = [
            message | {"content": self._content(message, inputs.images)}
            for message in messages_for(template, inputs.messages)
        ]
        try:
            rendered: str = self._tokenizer.apply_chat_template(
                messages,
                tools=[with_fields(tool, self._needed_fields) for tool in inputs.tools] or None,
                chat_template=template,
                add_generation_prompt=inputs.add_generation_prompt,
                continue_final_message=inputs.continue_final_message,
                tokenize=False,
                **inputs.variables,
            )
        except Exception as error:  # a template is a program, and may raise anything
            problem = f"the chat template refused them: {first_line(error)[:500]}"
            raise RequestError("messages", problem) from None
        return rendered

    def _try(self, inputs: Inputs) -> str:
        """The rendering of a sample, or "" if the template refuses it."""
        with suppress(RequestError):
            return self._apply_template(inputs)
        return ""

    def _prints_content(self) -> bool:
        tag = random_digits()
        return tag in self._try(Inputs([{"role": "user", "content": tag}]))

    def _render_call(self) -> str:
        return self._try(Inputs([_QUESTION, self.adapted(_CALLING), _RESULT], [_TOOL]))

    def samples(self) -> str:
        """Rendered chats. They show tokens that the source builds, such as "<|" + role + "|>"."""
        chats = ("user assistant user", "system user", "user assistant tool")
        return self.tool_sample + "".join(
            self._try(Inputs([{"role": role, "content": ""} for role in roles.split()]))
            for roles in chats
        )

    def prompted_sample(self) -> str:
        """A rendered chat with the markup that we write where the template has none."""
        messages = [_QUESTION, self.adapted(_CALLING, calls_as_text=True), _RESULT]
        with suppress(RequestError):
            return self.render(Inputs(messages, [_TOOL], calls_as_text=True))
        return ""

    def _written_image(self, placeholder: str) -> str:
        """What the template writes for a user's image: the placeholder, and its markers."""
        text = {"type": "text", "text": random_digits()}
        labels = ImageLabels()
        message = labels.as_text({"role": "user", "content": [{"type": "image"}, text]})
        with_image = self._try(Inputs([message], images=labels))
        without = self._try(Inputs([{"role": "user", "content": text["text"]}]))
        before_image = with_image.partition(text["text"])[0]
        num_shared = sum(takewhile(bool, map(eq, before_image, without)))
        written = before_image[num_shared:]
        return written if placeholder in written else placeholder

    def _content(self, message: Json, images: ImageLabels | None) -> str | list[Json]:
        content: str = message["content"]
        if images and images.numbers([message]):
            if message["role"] != "tool":
                return images.as_parts(content)
            # Few templates print an image part in a tool's result, but all print its text.
            content = images.replace(content, self._image_as_text)
        return [{"type": "text", "text": content}] if self._wants_parts else content


def _names_in(template: str) -> set[str]:
    """The names in a template's code, attributes aside. Each variable that it reads is one."""
    names = set()
    previous = ""
    with suppress(jinja2.TemplateSyntaxError):  # rendering reports it
        for _, kind, text in jinja2.Environment().lex(template):
            if kind == "name" and previous != ".":
                names.add(text)
            previous = text
    return names


def _ends_with(message: Json, part: Json) -> bool:
    return bool(message["role"] == part["role"] and message["content"].endswith(part["content"]))


def _with_arguments(call: Json, wants_object: bool, takes_text: bool) -> Json:
    """OpenAI's protocol carries a call's arguments as JSON text, which may be cut short.

    A client sends such a call again on every later turn, so it must not be refused.
    """
    if not isinstance(function := call.get("function"), dict):
        return call
    written = function.get("arguments")
    if not isinstance(written, str):
        written = json.dumps(written, ensure_ascii=False)
    if written.strip() in ("", "null"):
        written = "{}"
    arguments: Json | str = written if takes_text else {"invalid_json": written}
    if wants_object:
        with suppress(RequestError):
            read = json_object("arguments", written)
            as_json("arguments", read, MAX_JSON_BYTES)
            arguments = read
    return {**call, "function": {**function, "arguments": arguments}}
