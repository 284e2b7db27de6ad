"""Turns a request's prompt into token ids."""

from typing import Any

from ..api.errors import RequestError
from ..api.request import Request
from ..api.rules import text
from .chat import Chat

# Fill-in-the-middle tokens as (prefix, suffix, middle), by the family that introduced them.
_FILL_TOKENS = (
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    ("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),  # Code Llama
    tuple(f"<\uff5cfim\u2581{part}\uff5c>" for part in ("begin", "hole", "end")),  # DeepSeek
)


class PromptEncoder:
    def __init__(self, tokenizer: Any, max_bytes: int, trust_messages: bool = False) -> None:
        self._tokenizer = tokenizer
        self._chat = Chat(tokenizer, trust_messages)
        self._within_limit = text(max_bytes)
        known = tokenizer.get_vocab()
        names = next((n for n in _FILL_TOKENS if all(name in known for name in n)), ())
        self._fill = [known[name] for name in names]

    def render(self, request: Request) -> str | None:
        """The prompt as text, or None if it came as ids."""
        if request.messages is None:
            return request.text_input
        return self._chat.render(request.messages)

    def encode(self, request: Request, prompt: str) -> list[int]:
        self._within_limit(request.prompt_field, prompt + request.suffix)
        if request.messages is not None:
            return self._chat.encode(request.messages, prompt)
        if request.suffix:
            return self._fill_in(prompt, request.suffix)
        ids: list[int] = self._tokenizer.encode(prompt, verbose=False)
        bos = self._tokenizer.bos_token_id
        return ids[1:] if ids[:2] == [bos, bos] and self._lead() else ids

    def plain(self, words: str) -> list[int]:
        return list(self._tokenizer.encode(words, add_special_tokens=False, verbose=False))

    def plain_batch(self, texts: list[str]) -> list[list[int]]:
        """One call into the tokenizer, which lets other threads run meanwhile."""
        if not texts:
            return []
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return list(self._tokenizer(texts, **options)["input_ids"])

    def _lead(self) -> list[int]:
        """[BOS] if the tokenizer puts one before every text."""
        bos = self._tokenizer.bos_token_id
        return [bos] if self._tokenizer.encode("a")[0] == bos else []

    def _fill_in(self, prefix: str, suffix: str) -> list[int]:
        if not self._fill:
            raise RequestError("suffix", "this checkpoint has no fill-in-the-middle tokens")
        before, after, middle = self._fill
        return [*self._lead(), before, *self.plain(prefix), after, *self.plain(suffix), middle]
