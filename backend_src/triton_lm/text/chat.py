"""Turns chat messages into a prompt, with none of them lost and none of them read as markup."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..api.chat import Json
from ..api.errors import RequestError, brief
from ..api.loras import Templates
from ..api.request import Request
from .control_tokens import ControlTokens, Marks
from .images import Image, ImageLabels, ImageMarkup, expanded
from .tags import Placeholders, random_digits
from .template import ChatTemplate, Inputs
from .tool_results import paired_order, without_cut_calls

_DROPS_MESSAGE = "message {}, whose role is {}; give it another role or place"
_DROPS_CALL = "call {} of the tool_calls of message {}; write it into the content"
_DROPS_FUNCTION_CALL = "the function_call of message {}; send it in tool_calls"


class EncodedChat(NamedTuple):
    text: str  # with a placeholder for each image
    ids: list[int]
    image_order: list[int]  # the images' numbers. Messages may have moved, and their images too


class Chat:
    def __init__(
        self,
        tokenizer: Any,
        trust_messages: bool,
        templates: Templates = "",
        tool_format: str = "auto",
        image_markup: ImageMarkup | None = None,
    ) -> None:
        """`templates` replace the tokenizer's."""
        self._tokenizer = tokenizer
        self._trust_messages = trust_messages
        self._image_tokens = (image_markup.placeholder, image_markup.filler) if image_markup else ()
        self._image_placeholder = image_markup.placeholder if image_markup else ""
        self.template = ChatTemplate(tokenizer, templates, tool_format, self._image_placeholder)
        self._control_tokens = None
        if self.template.source and (image_markup or not trust_messages):
            written = self.template.source + self.template.samples() + "".join(self._image_tokens)
            prompted = self.template.prompted_sample()
            self._control_tokens = ControlTokens(tokenizer, written, prompted)

    def encode(
        self, request: Request, check_size: Callable[[str], None], images: Sequence[Image] = ()
    ) -> EncodedChat:
        """`check_size` sees the text before the costly steps."""
        variables = self._variables(request)
        labels = ImageLabels()
        sent = without_cut_calls(list(map(labels.as_text, request.messages or ())))
        order = paired_order(sent)
        as_text = self.template.writes_calls(sent, bool(request.callable_tools))
        control = None if self._trust_messages else self._control_tokens
        is_prompted = as_text or bool(request.callable_tools)
        placeholders = Placeholders(
            control.tags(is_prompted) if control else (), self._image_tokens if images else ()
        )
        adapted = [self.template.adapted(sent[index], as_text) for index in order]
        opens_turn = request.add_generation_prompt
        inputs = Inputs(
            messages=list(map(placeholders.hide_in_message, adapted)),
            tools=placeholders.hide(list(request.tools)) if request.callable_tools else [],
            variables=placeholders.hide(variables),
            add_generation_prompt=opens_turn is not False and not request.continue_final_message,
            continue_final_message=request.continue_final_message,
            calls_as_text=as_text,
            images=labels if images else None,
        )
        rendered = self.template.render(inputs)
        text = placeholders.restore(rendered)
        check_size(text)
        self._require_printed(inputs, [(index, sent[index]["role"]) for index in order])
        image_order = labels.numbers(self.template.arranged(inputs).messages) if images else []
        ids = self._tokenize(rendered, inputs, placeholders, [images[n] for n in image_order])
        return EncodedChat(text, ids, image_order)

    def _tokenize(
        self, rendered: str, inputs: Inputs, placeholders: Placeholders, images: list[Image]
    ) -> list[int]:
        """The template writes BOS, so the tokenizer adds nothing."""
        rendered = self._with_images(rendered, images)
        ids: list[int] = self._tokenizer.encode(rendered, add_special_tokens=False, verbose=False)
        control = self._control_tokens
        if not control or (self._trust_messages and not placeholders.occur_in(rendered)):
            return ids
        marks = Marks(random_digits(), random_digits())
        marked = inputs if self._trust_messages else _marked(inputs, control, marks)
        if marked == inputs:
            parts = control.split(rendered, marks)
        else:
            parts = control.split(self._with_images(self.template.render(marked), images), marks)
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

    def _with_images(self, rendered: str, images: list[Image]) -> str:
        if not images:
            return rendered
        count = rendered.count(self._image_placeholder)
        if count != len(images):
            raise RequestError(
                "messages",
                f"they have {len(images)} images, and the chat template prints {count}; "
                "most templates print those of a user's message or a tool's result",
            )
        return expanded(rendered, self._image_placeholder, images)

    def _variables(self, request: Request) -> Json:
        variables = request.chat_template_kwargs or {}
        for name in variables.keys() & self.template.reserved:
            raise RequestError("chat_template_kwargs", f"cannot set {brief(name)}")
        if effort := request.reasoning_effort:
            if variables.get("reasoning_effort", effort) != effort:
                raise RequestError("reasoning_effort", "contradicts chat_template_kwargs")
            variables = self.template.efforts.variables(effort) | variables
        return variables

    def _require_printed(self, inputs: Inputs, origins: list[tuple[int, str]]) -> None:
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
        text = self.template.render(
            replace(inputs, messages=labelled, continue_final_message=False)
        )
        printed = set(map(int, re.findall(rf"{secret}(\d+?){secret}", text)))
        for number, problem in enumerate(problems):
            if number not in printed:
                raise RequestError("messages", f"the chat template leaves out {problem}")


def _marked(inputs: Inputs, control: ControlTokens, marks: Marks) -> Inputs:
    return replace(
        inputs,
        messages=[control.mark(message, marks) for message in inputs.messages],
        tools=[control.mark(tool, marks) for tool in inputs.tools],
        variables=control.mark(inputs.variables, marks),
    )


def _labelled(call: Json, label: str) -> Json:
    """The call, with the label after its function's name."""
    if isinstance(function := call.get("function"), dict):
        return {**call, "function": {**function, "name": f"{function.get('name')}{label}"}}
    return {**call, "name": f"{call.get('name')}{label}"}
