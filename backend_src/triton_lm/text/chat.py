"""Turns chat messages into a prompt, with none of them lost and none of them read as markup."""

import inspect
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import jinja2

from ..api.chat import Json, as_json
from ..api.errors import RequestError, brief, first_line
from ..api.loras import Templates
from ..api.request import Request
from ..api.rules import MAX_JSON_BYTES, json_object
from .control_tokens import ControlTokens, Marks
from .efforts import Efforts
from .prompted_tools import (
    DEFAULT_FORMAT,
    with_calls_as_text,
    with_results_as_text,
    with_tools_listed,
)
from .replies.formats import TOOL_FORMATS, recognize
from .tags import Placeholders, random_digits
from .template_inputs import messages_for, needed_fields, with_fields
from .tool_results import paired_order, without_cut_calls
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

_DROPS_MESSAGE = "message {}, whose role is {}; give it another role or place"
_DROPS_CALL = "call {} of the tool_calls of message {}; write it into the content"
_DROPS_FUNCTION_CALL = "the function_call of message {}; send it in tool_calls"


@dataclass(frozen=True)
class _Inputs:
    """What a template is given."""

    messages: Sequence[Json]
    tools: Sequence[Json] = ()
    variables: Json = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    calls_as_text: bool = False  # we write the history's calls, in the template's stead


class Chat:
    def __init__(
        self,
        tokenizer: Any,
        trust_messages: bool,
        templates: Templates = "",
        tool_format: str = "auto",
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
        self._reserved = {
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
        as_sent = self._try(_Inputs([_QUESTION, _CALLING, _RESULT], [_TOOL]))
        self._prints_text_arguments = _CALL_ARGUMENTS in as_sent
        self._wants_objects = True
        if not self._render_call():
            self._wants_objects = False
            self._wants_objects = not self._render_call()
        with_tool = self._try(_Inputs([_QUESTION], [_TOOL]))
        if with_tool:  # a template that refuses even this, as for a variable, tells nothing
            self._needed_fields = needed_fields(
                _TOOL, lambda tool: bool(self._try(_Inputs([_QUESTION], [tool])))
            )
        self._efforts = Efforts(
            self.source, lambda given: bool(self._try(_Inputs([_QUESTION], variables=given)))
        )
        self.reply_header = with_tool[-8:]  # how a prompt ends
        self.tool_sample = with_tool + self._render_call()
        self._turns = Turns(lambda messages: self._try(_Inputs(messages)))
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
        self._control_tokens = None
        if self.source and not trust_messages:
            self._control_tokens = ControlTokens(
                tokenizer, self.source + self._samples(), self._prompted_sample()
            )

    def encode(self, request: Request, check_size: Callable[[str], None]) -> tuple[str, list[int]]:
        """The prompt's text and its ids. `check_size` sees the text before the costly steps."""
        variables = self._variables(request)
        sent = without_cut_calls(request.messages or ())
        order = paired_order(sent)
        as_text = self._writes_calls(request)
        control = self._control_tokens
        is_prompted = as_text or bool(request.callable_tools)
        placeholders = Placeholders(control.tags(is_prompted) if control else ())
        adapted = [self._adapted(sent[index], as_text) for index in order]
        opens_turn = request.add_generation_prompt
        inputs = _Inputs(
            messages=list(map(placeholders.hide_in_message, adapted)),
            tools=placeholders.hide(list(request.tools)) if request.callable_tools else [],
            variables=placeholders.hide(variables),
            add_generation_prompt=opens_turn is not False and not request.continue_final_message,
            continue_final_message=request.continue_final_message,
            calls_as_text=as_text,
        )
        rendered = self._render(inputs)
        text = placeholders.restore(rendered)
        check_size(text)
        self._require_printed(inputs, [(index, sent[index]["role"]) for index in order])
        return text, self._tokenize(rendered, inputs, placeholders)

    def _writes_calls(self, request: Request) -> bool:
        """Whether the template would leave out calls, or print them unlike those that we teach."""
        if request.callable_tools and not self._knows_tools:
            return True
        has_calls = any("tool_calls" in message for message in request.messages or ())
        return has_calls and not self._prints_calls and bool(self._spelling)

    def _tokenize(self, rendered: str, inputs: _Inputs, placeholders: Placeholders) -> list[int]:
        """The template writes BOS, so the tokenizer adds nothing."""
        ids: list[int] = self._tokenizer.encode(rendered, add_special_tokens=False, verbose=False)
        if not (control := self._control_tokens):
            return ids
        marks = Marks(random_digits(), random_digits())
        marked = replace(
            inputs,
            messages=[control.mark(message, marks) for message in inputs.messages],
            tools=[control.mark(tool, marks) for tool in inputs.tools],
            variables=control.mark(inputs.variables, marks),
        )
        parts = control.split(rendered if marked == inputs else self._render(marked), marks)
        if (name := control.surplus(ids, parts)) is None:
            if not placeholders.occur_in(rendered):
                return ids
            return control.encode(control.split(rendered, marks), placeholders)
        if (aligned := control.align(rendered, parts)) is None:
            raise RequestError(
                "messages",
                f"they hold the control token {brief(name)}, and the chat template rewrites them "
                "so that it cannot be told from the template's own; remove it",
            )
        return control.encode(aligned, placeholders)

    def _variables(self, request: Request) -> Json:
        variables = request.chat_template_kwargs or {}
        for name in variables.keys() & self._reserved:
            raise RequestError("chat_template_kwargs", f"cannot set {brief(name)}")
        if effort := request.reasoning_effort:
            if variables.get("reasoning_effort", effort) != effort:
                raise RequestError("reasoning_effort", "contradicts chat_template_kwargs")
            variables = self._efforts.variables(effort) | variables
        return variables

    def _adapted(self, message: Json, calls_as_text: bool = False) -> Json:
        """A message in OpenAI's form, as this template expects it."""
        if message["role"] == "developer" and not self._knows_developer:  # the system's newer name
            return {**message, "role": "system"}
        if "tool_calls" in message:
            wants_object = self._wants_objects or calls_as_text
            takes_text = not wants_object or (self._prints_text_arguments and not calls_as_text)
            calls = [_with_arguments(c, wants_object, takes_text) for c in message["tool_calls"]]
            return {**message, "tool_calls": calls}
        return message

    def _render(self, inputs: _Inputs) -> str:
        """The template's rendering, with what it has no place for written into the messages.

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
        return self._apply_template(replace(inputs, messages=messages, tools=tools))

    def _apply_template(self, inputs: _Inputs) -> str:
        if not (template := self._tool_template if inputs.tools else self._template):
            raise RequestError("messages", "this checkpoint has no chat template; send a prompt")
        messages = messages_for(template, inputs.messages)
        if self._wants_parts:
            messages = [
                {**message, "content": [{"type": "text", "text": message["content"]}]}
                for message in messages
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

    def _require_printed(self, inputs: _Inputs, origins: list[tuple[int, str]]) -> None:
        """Render the contents and the calls' names with labels, and see which labels come out.

        Looking for the contents would not do: a template may rightly shorten one, as when it
        removes the reasoning from an earlier answer, or print only the tool calls beside it.
        `origins` has each message's index and role in the request.
        """
        secret = random_digits()
        problems: list[str] = []  # what it means if the label of each number is missing

        def new_label(problem: str) -> str:
            problems.append(problem)
            return f"{secret}{len(problems) - 1}{secret}"

        labelled = []
        for (index, role), original in zip(origins, inputs.messages, strict=True):
            message = dict(original)
            if "tool_calls" in message:
                message["tool_calls"] = [
                    _labelled(call, new_label(_DROPS_CALL.format(number, index)))
                    for number, call in enumerate(message["tool_calls"])
                ]
            elif isinstance(call := message.get("function_call"), dict):
                label = new_label(_DROPS_FUNCTION_CALL.format(index))
                message["function_call"] = _labelled(call, label)
            elif message["content"].strip():
                label = new_label(_DROPS_MESSAGE.format(index, brief(role)))
                message["content"] = label + message["content"] + label
            labelled.append(message)
        text = self._render(replace(inputs, messages=labelled, continue_final_message=False))
        printed = set(map(int, re.findall(rf"{secret}(\d+?){secret}", text)))
        for number, problem in enumerate(problems):
            if number not in printed:
                raise RequestError("messages", f"the chat template leaves out {problem}")

    def _try(self, inputs: _Inputs) -> str:
        """The rendering of a sample, or "" if the template refuses it."""
        with suppress(RequestError):
            return self._apply_template(inputs)
        return ""

    def _prints_content(self) -> bool:
        tag = random_digits()
        return tag in self._try(_Inputs([{"role": "user", "content": tag}]))

    def _render_call(self) -> str:
        return self._try(_Inputs([_QUESTION, self._adapted(_CALLING), _RESULT], [_TOOL]))

    def _samples(self) -> str:
        """Rendered chats. They show tokens that the source builds, such as "<|" + role + "|>"."""
        chats = ("user assistant user", "system user", "user assistant tool")
        return self.tool_sample + "".join(
            self._try(_Inputs([{"role": role, "content": ""} for role in roles.split()]))
            for roles in chats
        )

    def _prompted_sample(self) -> str:
        """A rendered chat with the markup that we write where the template has none."""
        messages = [_QUESTION, self._adapted(_CALLING, calls_as_text=True), _RESULT]
        with suppress(RequestError):
            return self._render(_Inputs(messages, [_TOOL], calls_as_text=True))
        return ""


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


def _labelled(call: Json, label: str) -> Json:
    """The call, with the label after its function's name."""
    if isinstance(function := call.get("function"), dict):
        return {**call, "function": {**function, "name": f"{function.get('name')}{label}"}}
    return {**call, "name": f"{call.get('name')}{label}"}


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
