"""How the base model, and each of its LoRAs, writes chats."""

import json
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from typing import Any, NamedTuple

from ..api.errors import RequestError, brief
from ..api.loras import ChatStyle, FolderLora, Templates
from ..api.request import Ids, Request
from ..checkpoint.lora_folder import LoraFolder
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
    folder_lora: FolderLora | None = None  # then the engine chooses the number


class Dialects:
    def __init__(
        self,
        tokenizer: Any,
        vocab_size: int,
        loras: Mapping[str, ChatStyle],
        image_templates: Templates,
        make_format: Callable[[Templates], Format],
        folder: LoraFolder | None = None,
    ) -> None:
        self._base_templates = tokenizer.chat_template
        added = tokenizer.get_added_vocab()
        self._added_tokens = {text: token for text, token in added.items() if token < vocab_size}
        self._image_templates = image_templates
        self._folder = folder
        self._format_of = lru_cache(maxsize=64)(lambda key: make_format(json.loads(key)))
        self._by_lora = {
            name: self._dialect(number, style)
            for number, (name, style) in enumerate({"": ChatStyle(), **loras}.items())
        }
        self.base = self._by_lora[""].for_text

    def names(self) -> list[str]:
        """Of all LoRAs. It reads the disk."""
        in_folder = self._folder.names() if self._folder else []
        return [name for name in dict.fromkeys([*self._by_lora, *in_folder]) if name]

    def is_in_folder(self, request: Request) -> bool:
        """Whether that is where its LoRA would be. One of the settings' comes first."""
        return self._folder is not None and request.lora_name not in self._by_lora

    def find_loras(self, requests: list[Request]) -> None:
        """Give a call's rows the versions that are in the folder now. It reads the disk."""
        find = cache(self._find)  # rows with one name get one version
        for request in filter(self.is_in_folder, requests):
            request.dialect = find(request.lora_name)

    def knows(self, request: Request) -> bool:
        return request.dialect is not None or request.lora_name in self._by_lora

    def of(self, request: Request) -> Dialect:
        name = request.lora_name
        if not self.knows(request):
            known = ", ".join(filter(None, self._by_lora))
            remedy = f"its LoRAs are {known}" if known else "it has none; stamp it with --lora"
            raise RequestError("lora_name", f"{brief(name)} is no LoRA of this model; {remedy}")
        dialect: Dialect = request.dialect or self._by_lora[name]
        return dialect

    def format(self, request: Request) -> Format:
        dialect = self.of(request)
        return dialect.for_images if request.images else dialect.for_text

    def _find(self, name: str) -> Dialect:
        assert self._folder
        lora = self._folder.find(name)
        with self._folder.explained(name):
            return self._dialect(0, lora.style)._replace(folder_lora=lora)

    def _dialect(self, number: int, style: ChatStyle) -> Dialect:
        eos = self._added_tokens.get(style.eos_token)
        return Dialect(
            number,
            self._shared_format(style.templates),
            self._shared_format(style.templates or self._image_templates),
            () if eos is None else (eos,),
        )

    def _shared_format(self, templates: Templates) -> Format:
        """Most LoRAs have the same templates, which are compiled once."""
        is_base = not templates or templates == self._base_templates
        return self._format_of(json.dumps("" if is_base else templates))
