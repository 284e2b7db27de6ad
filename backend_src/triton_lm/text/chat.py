"""Turns chat messages into a prompt, with none of them lost and none of them read as markup."""

import inspect
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from ..api.chat import Json, as_json
from ..api.errors import RequestError, brief, first_line
from ..api.request import Request
from ..api.rules import MAX_JSON_BYTES, json_object
from .control_tokens import ControlTokens, Marks, random_digits

# A chat with a tool and a call, whose rendering shows how a template writes them.
SAMPLE_FUNCTION, SAMPLE_KEY, _SAMPLE_TOOL = "sample_function", "sample_key", "sample_tool"
_QUESTION = {"role": "user", "content": "?"}
_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}}
_TOOL = {
    "type": "function",
    "function": {"name": _SAMPLE_TOOL, "description": "A tool.", "parameters": _SCHEMA},
}
_CALL = {
    "id": "a" * 9,
    "type": "function",
    "function": {"name": SAMPLE_FUNCTION, "arguments": f'{{"{SAMPLE_KEY}": "a"}}'},
}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "a", "tool_call_id": _CALL["id"], "name": SAMPLE_FUNCTION}


@dataclass(frozen=True)
class _Inputs:
    """What a template is given."""

    messages: Sequence[Json]
    tools: Sequence[Json] = ()
    variables: Json = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class Chat:
    def __init__(self, tokenizer: Any, trust_messages: bool) -> None:
        self._tokenizer = tokenizer
        templates = tokenizer.chat_template or ""
        by_name = templates if isinstance(templates, dict) else {"default": templates}
        # transformers would print the BOM of a chat_template.jinja at the start of every prompt.
        self._template = by_name.get("default", "").removeprefix("\ufeff")
        self._tool_template = by_name.get("tool_use", self._template).removeprefix("\ufeff")
        self.source: str = self._template + self._tool_template
        self._knows_developer = bool(re.search("""["']developer["']""", self.source))
        # A request's variables must not replace the template, its inputs or its special tokens.
        self._reserved = {
            *inspect.signature(tokenizer.apply_chat_template).parameters,
            *tokenizer.special_tokens_map,
            *("self", "messages", "conversations", "raise_exception", "strftime_now"),
        } - {"documents"}
        # Some vision-language templates print a content only if it is a list of parts.
        self._wants_parts = False
        if not self._prints_content():
            self._wants_parts = True
            self._wants_parts = self._prints_content()
        # A call's arguments are an object, except in a few templates that can only join strings.
        self._wants_objects = True
        if not self._render_call():
            self._wants_objects = False
            self._wants_objects = not self._render_call()
        with_tool = self._try(_Inputs([_QUESTION], [_TOOL]))
        self._has_tools = _SAMPLE_TOOL in with_tool
        self.reply_header = with_tool[-8:]  # how a prompt ends
        self.tool_sample = with_tool + self._render_call()
        self._control_tokens = None
        if self.source and not trust_messages:
            self._control_tokens = ControlTokens(tokenizer, self.source + self._samples())

    def render(self, request: Request) -> str:
        if request.callable_tools and not self._has_tools:
            raise RequestError("tools", "this checkpoint's chat template has no place for tools")
        return self._render(self._inputs(request))

    def encode(self, request: Request, rendered: str) -> list[int]:
        """The ids of what `render` gave. The template writes BOS, so the tokenizer adds nothing."""
        inputs = self._inputs(request)
        if (dropped := self._first_dropped(inputs)) is not None and request.messages:
            role = brief(request.messages[dropped]["role"])
            raise RequestError(
                "messages",
                f"the chat template leaves out message {dropped}, whose role is {role}; "
                "give it another role or place",
            )
        ids: list[int] = self._tokenizer.encode(rendered, add_special_tokens=False, verbose=False)
        if not (control := self._control_tokens):
            return ids
        marks = Marks(random_digits(), random_digits())
        marked = replace(
            inputs,
            messages=[control.mark(m, marks, m["role"] == "assistant") for m in inputs.messages],
            tools=[control.mark(tool, marks) for tool in inputs.tools],
            variables=control.mark(inputs.variables, marks),
        )
        parts = control.split(rendered if marked == inputs else self._render(marked), marks)
        if (name := control.surplus(ids, parts)) is None:
            return ids
        if (aligned := control.align(rendered, parts)) is None:
            raise RequestError(
                "messages",
                f"they hold the control token {brief(name)}, and the chat template rewrites them "
                "so that it cannot be told from the template's own; remove it",
            )
        return control.encode(aligned)

    def _inputs(self, request: Request) -> _Inputs:
        variables = request.chat_template_kwargs or {}
        for name in variables.keys() & self._reserved:
            raise RequestError("chat_template_kwargs", f"cannot set {brief(name)}")
        if effort := request.reasoning_effort:
            if variables.get("reasoning_effort", effort) != effort:
                raise RequestError("reasoning_effort", "contradicts chat_template_kwargs")
            # Most templates have only this switch, and some that have both refuse the effort none.
            switch = "enable_thinking" in self.source
            variables = {"enable_thinking": effort != "none", **variables}
            variables |= {} if switch and effort == "none" else {"reasoning_effort": effort}
        prefill, opens_turn = request.continue_final_message, request.add_generation_prompt
        return _Inputs(
            messages=[self._adapted(message) for message in request.messages or ()],
            tools=request.tools if request.callable_tools else (),
            variables=variables,
            add_generation_prompt=not prefill if opens_turn is None else opens_turn,
            continue_final_message=prefill,
        )

    def _adapted(self, message: Json) -> Json:
        """A message in OpenAI's form, as this template expects it."""
        if message["role"] == "developer" and not self._knows_developer:  # the system's newer name
            return {**message, "role": "system"}
        if "tool_calls" in message and self._wants_objects:
            return {**message, "tool_calls": list(map(_with_object, message["tool_calls"]))}
        return message

    def _render(self, inputs: _Inputs) -> str:
        if not (template := self._tool_template if inputs.tools else self._template):
            raise RequestError("messages", "this checkpoint has no chat template; send a prompt")
        messages = list(inputs.messages)
        if self._wants_parts:
            messages = [
                {**each, "content": [{"type": "text", "text": each["content"]}]}
                for each in messages
            ]
        try:
            rendered: str = self._tokenizer.apply_chat_template(
                messages,
                tools=list(inputs.tools) or None,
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

    def _first_dropped(self, inputs: _Inputs) -> int | None:
        """Render the contents between numbered tags, and see which numbers come out.

        Looking for the contents would not do: a template may rightly shorten one, as when it
        removes the reasoning from an earlier answer, or print only the tool calls beside it.
        """
        tag, tagged, numbers = random_digits(), list(inputs.messages), set()
        for i, each in enumerate(inputs.messages):
            if each["content"].strip() and "tool_calls" not in each:
                numbers.add(i)
                tagged[i] = {**each, "content": f"{tag}{i}{tag}{each['content']}{tag}{i}{tag}"}
        numbered = self._render(replace(inputs, messages=tagged, continue_final_message=False))
        seen = map(int, re.findall(rf"{tag}(\d+?){tag}", numbered))
        return min(numbers.difference(seen), default=None)

    def _try(self, inputs: _Inputs) -> str:
        """The rendering of a sample, or "" if the template refuses it."""
        with suppress(RequestError):
            return self._render(inputs)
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


def _with_object(call: Json) -> Json:
    """OpenAI's protocol carries a call's arguments as JSON text."""
    match call:
        case {"function": {"arguments": str(written)} as function}:
            with suppress(RequestError):  # text that is no object stays as the client sent it
                arguments = json_object("arguments", written.strip() or "{}")
                as_json("arguments", arguments, MAX_JSON_BYTES)
                return {**call, "function": {**function, "arguments": arguments}}
    return call
