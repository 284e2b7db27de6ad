"""How the base model, and each of its LoRAs, writes chats."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..api.errors import RequestError, brief
from ..api.loras import ChatStyle, Templates
from ..api.request import Ids, Request
from ..text.prompts import PromptEncoder
from ..text.replies.markup import Markup


class Format(NamedTuple):
    """What follows from one chat template."""

    prompts: PromptEncoder
    markup: Markup
    lists_tools: bool  # whether the template does, or else we do


class Dialect(NamedTuple):
    lora: int  # its number among the settings' LoRAs, from 1; 0 is the base model
    for_text: Format
    for_images: Format  # a processor may have another template than its tokenizer
    eos_ids: Ids  # that end its turns, besides the base's


class Dialects:
    def __init__(
        self,
        tokenizer: Any,
        vocab_size: int,
        loras: Mapping[str, ChatStyle],
        image_templates: Templates,
        make_format: Callable[[Templates], Format],
    ) -> None:
        formats: dict[str, Format] = {}  # most LoRAs share theirs

        def format_of(templates: Templates) -> Format:
            key = repr(templates or tokenizer.chat_template)
            if key not in formats:
                formats[key] = make_format(templates)
            return formats[key]

        self._by_lora = {
            name: Dialect(
                number,
                format_of(style.templates),
                format_of(style.templates or image_templates),
                _eos_of(style, tokenizer, vocab_size),
            )
            for number, (name, style) in enumerate({"": ChatStyle(), **loras}.items())
        }
        self.base = self._by_lora[""].for_text

    def __contains__(self, lora_name: str) -> bool:
        return lora_name in self._by_lora

    def of(self, request: Request) -> Dialect:
        name = request.lora_name
        if name not in self._by_lora:
            known = ", ".join(filter(None, self._by_lora))
            remedy = f"its LoRAs are {known}" if known else "it has none; stamp it with --lora"
            raise RequestError("lora_name", f"{brief(name)} is no LoRA of this model; {remedy}")
        return self._by_lora[name]

    def format(self, request: Request) -> Format:
        dialect = self.of(request)
        return dialect.for_images if request.images else dialect.for_text


def _eos_of(style: ChatStyle, tokenizer: Any, vocab_size: int) -> Ids:
    token = tokenizer.get_added_vocab().get(style.eos_token, vocab_size)
    return (token,) if token < vocab_size else ()
