"""Turns chat messages into a prompt, with none of them lost and none of them read as markup."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ..api.errors import RequestError, brief, first_line
from .control_tokens import ControlTokens, Marks, random_digits

Messages = Sequence[dict[str, Any]]


class Chat:
    def __init__(self, tokenizer: Any, trust_messages: bool) -> None:
        self._tokenizer = tokenizer
        templates = tokenizer.chat_template or ""
        source = templates.get("default", "") if isinstance(templates, dict) else templates
        # transformers would print the BOM of a chat_template.jinja at the start of every prompt.
        self._template = source = source.removeprefix("\ufeff")
        self._knows_developer = bool(re.search("""["']developer["']""", source))
        # Some vision-language templates print a content only if it is a list of parts.
        self._wants_parts = False
        if not self._prints_content():
            self._wants_parts = True
            self._wants_parts = self._prints_content()
        self._control_tokens = None
        if source and not trust_messages:
            self._control_tokens = ControlTokens(tokenizer, source + self._samples())

    def render(self, messages: Messages) -> str:
        if not self._template:
            raise RequestError("messages", "this checkpoint has no chat template; send a prompt")
        if not self._knows_developer:  # OpenAI's newer name for the system role
            messages = [
                {**each, "role": "system"} if each["role"] == "developer" else each
                for each in messages
            ]
        if self._wants_parts:
            messages = [
                {**each, "content": [{"type": "text", "text": each["content"]}]}
                for each in messages
            ]
        try:
            rendered: str = self._tokenizer.apply_chat_template(
                list(messages),
                chat_template=self._template,
                add_generation_prompt=True,
                tokenize=False,
            )
        except Exception as error:  # a template is a program, and may raise anything
            problem = f"the chat template refused them: {first_line(error)}"
            raise RequestError("messages", problem) from None
        return rendered

    def encode(self, messages: Messages, rendered: str) -> list[int]:
        """The ids of what `render` gave. The template writes BOS, so the tokenizer adds nothing."""
        self._require_every_message(messages)
        ids: list[int] = self._tokenizer.encode(rendered, add_special_tokens=False, verbose=False)
        if not (control := self._control_tokens):
            return ids
        marks = Marks(random_digits(), random_digits())
        marked = [control.mark(each, marks) for each in messages]
        parts = control.split(rendered if marked == list(messages) else self.render(marked), marks)
        if (name := control.surplus(ids, parts)) is None:
            return ids
        if (aligned := control.align(rendered, parts)) is None:
            raise RequestError(
                "messages",
                f"they hold the control token {brief(name)}, and the chat template rewrites them "
                "so that it cannot be told from the template's own; remove it",
            )
        return control.encode(aligned)

    def _require_every_message(self, messages: Messages) -> None:
        """Render the contents between numbered tags, and see which numbers come out.

        Looking for the contents would not do: a template may rightly shorten one, as when it
        removes the reasoning from an earlier answer, or print only the tool calls beside it.
        """
        tag, tagged, numbers = random_digits(), list(messages), set()
        for i, each in enumerate(messages):
            if (each["content"] or "").strip() and not each.get("tool_calls"):
                numbers.add(i)
                tagged[i] = {**each, "content": f"{tag}{i}{tag}{each['content']}{tag}{i}{tag}"}
        seen = map(int, re.findall(rf"{tag}(\d+?){tag}", self.render(tagged)))
        if dropped := numbers.difference(seen):
            role = brief(messages[min(dropped)]["role"])
            raise RequestError(
                "messages",
                f"the chat template leaves out message {min(dropped)}, whose role is {role}; "
                "give it another role or place",
            )

    def _prints_content(self) -> bool:
        tag = random_digits()
        with suppress(RequestError):
            return tag in self.render([{"role": "user", "content": tag}])
        return False

    def _samples(self) -> str:
        """Rendered chats. They show tokens that the source builds, such as "<|" + role + "|>"."""
        rendered = ""
        for roles in ("user assistant user", "system user", "user assistant tool"):
            with suppress(RequestError):
                rendered += self.render([{"role": role, "content": ""} for role in roles.split()])
        return rendered
