"""Turns a request's prompt into token ids."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from ..api.errors import RequestError
from ..api.request import MAX_PROMPT_BYTES, Request
from .chat import Chat
from .healing import Healer
from .images import Image, ImageMarkup, Span, cut_start, expanded, find_spans
from .infill import Infill


class Prompt(NamedTuple):
    ids: list[int]
    text: str | None  # None if it came as ids
    healed: list[int]  # the tokens that token healing took off its end
    truncated: bool
    spans: Sequence[Span] = ()  # of the images that truncation has left


class PromptEncoder:
    def __init__(
        self,
        tokenizer: Any,
        chat: Chat,
        healer: Healer,
        max_bytes: int,
        image_markup: ImageMarkup | None,
    ) -> None:
        self._takes_several_images = not image_markup or image_markup.takes_several
        self._placeholder = image_markup.placeholder if image_markup else ""
        self._tokenizer = tokenizer
        self._chat = chat
        self._healer = healer
        self._max_bytes = max_bytes
        self.infill = Infill(tokenizer.get_vocab(), self.plain)
        # [BOS] if the tokenizer puts one before every text.
        bos = tokenizer.bos_token_id
        self._lead = [bos] if tokenizer.encode("a")[0] == bos else []

    def encode(
        self, request: Request, most_tokens: int | None = None, images: Sequence[Image] = ()
    ) -> Prompt:
        """If the prompt is longer than `most_tokens`, its start is cut off."""
        may_exceed_context = most_tokens is not None or request.tokenize_only
        check_size = partial(self._check_size, request, may_exceed_context)
        text = request.text_input
        check_size(text or "")
        if request.suffix or request.infill:
            return self._fill_in(request, most_tokens)
        if len(images) > 1 and not self._takes_several_images:
            raise RequestError("images", f"has {len(images)} images; this model's limit is 1")
        order = list(range(len(images)))
        if request.messages is not None:
            text, ids, order = self._chat.encode(request, check_size, images)
            if images and ids[:1] != self._lead:  # a processor adds the BOS that a template omits
                ids = self._lead + ids
        elif text is None:
            ids = self._from_ids(request, images)
        else:
            ids = self._from_text(request, text, images)
        spans = find_spans(request.prompt_field, ids, images, order)
        truncated = most_tokens is not None and len(ids) > most_tokens
        if most_tokens and truncated:
            # As when the tokenizer truncates, a BOS that it has added stays.
            adds_lead = request.text_input is not None and request.add_special_tokens
            kept = len(self._lead) if adds_lead and most_tokens > 1 else 0
            ids, spans = cut_start(ids, spans, kept, most_tokens)
        keep = spans[-1].end if spans else 1
        healed = self._take_unfinished(ids, keep) if request.token_healing else []
        return Prompt(ids, text, healed, truncated, spans)

    def plain(self, words: str) -> list[int]:
        return list(self._tokenizer.encode(words, add_special_tokens=False, verbose=False))

    def plain_batch(self, texts: list[str]) -> list[list[int]]:
        """One call into the tokenizer, which lets other threads run meanwhile."""
        if not texts:
            return []
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return list(self._tokenizer(texts, **options)["input_ids"])

    def _from_text(self, request: Request, text: str, images: Sequence[Image]) -> list[int]:
        if self._placeholder:
            self._check_count(request, text.count(self._placeholder), len(images))
            text = expanded(text, self._placeholder, images)
        add_special = request.add_special_tokens
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=add_special, verbose=False)
        if self._lead and ids[:2] == self._lead * 2 and add_special:
            del ids[0]
        return ids

    def _from_ids(self, request: Request, images: Sequence[Image]) -> list[int]:
        given = request.input_ids or ()
        if not images:  # ids may be any, such as a model's own output or a benchmark's random ones
            return list(given)
        placeholder = self._tokenizer.convert_tokens_to_ids(self._placeholder)
        self._check_count(request, given.count(placeholder), len(images))
        unused = iter(images)
        ids = []
        for token in given:
            ids += self.plain(next(unused).text) if token == placeholder else [token]
        return ids

    def _check_count(self, request: Request, num_placeholders: int, num_images: int) -> None:
        if num_placeholders != num_images:
            token = self._tokenizer.convert_tokens_to_ids(self._placeholder)
            raise RequestError(
                request.prompt_field,
                f"needs the placeholder {self._placeholder} (id {token}) once for each of the "
                f"{num_images} images, and has it {num_placeholders} times",
            )

    def _check_size(self, request: Request, may_exceed_context: bool, text: str) -> None:
        """Refuse a hopeless prompt without the cost of tokenizing it."""
        parts = [text, request.suffix, request.line, *(p for file in request.files for p in file)]
        size = sum(len(part.encode()) for part in parts)
        if size > (limit := MAX_PROMPT_BYTES if may_exceed_context else self._max_bytes):
            problem = f"has {size} bytes; the limit is {limit}, and more would exceed the context"
            raise RequestError(request.prompt_field, problem, "TOO_LONG")

    def _fill_in(self, request: Request, most_tokens: int | None) -> Prompt:
        gap = self.infill.split(request)
        size = gap.size()
        if most_tokens is not None:
            gap.cut_to(max(0, most_tokens - len(self._lead) - self.infill.num_markers))
        truncated = gap.size() < size
        healed = []
        # A prefix that a marker follows is not continued token by token, so only a word needs it.
        in_word = re.match(r"\w", (request.text_input or "")[-1:])
        if request.token_healing and (gap.line or in_word or not self.infill.has_middle):
            keep = 0 if self._lead or self.infill.num_markers else 1
            healed = self._take_unfinished(gap.line or gap.prefix, keep)
        return Prompt(self._lead + self.infill.join(gap), request.text_input, healed, truncated)

    def _take_unfinished(self, ids: list[int], keep: int) -> list[int]:
        """Removes them from `ids`, but never its first `keep`: a prompt must not become empty."""
        start = len(ids) - self._healer.unfinished(ids[keep:])
        removed = ids[start:]
        del ids[start:]
        return removed
