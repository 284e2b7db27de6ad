"""Writes images into a prompt, as the checkpoint's processor would."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple, Protocol

from ..api.chat import Json
from ..api.errors import RequestError
from ..api.loras import Templates
from .tags import random_digits


class ImageMarkup(NamedTuple):
    """How a checkpoint's processor writes images."""

    placeholder: str  # stands for one image, in a prompt that the processor has yet to see
    filler: str  # the token whose embeddings the tower replaces. Most use it as their placeholder
    templates: Templates  # the processor's chat template, which need not be the tokenizer's
    takes_several: bool = True  # whether an image gets the same tokens beside others as alone


class Image(Protocol):
    """What a prompt needs of a processed image."""

    @property
    def text(self) -> str:
        """What replaces its placeholder."""

    @property
    def token_ids(self) -> list[int]:
        """Of its span, from the first filler in that text to the last."""


class Span(NamedTuple):
    start: int
    end: int
    number: int  # of its image in the request


class ImageLabels:
    """Stand for a chat's images in its contents, which can then be joined and moved as text."""

    def __init__(self) -> None:
        self._secret = random_digits()
        self._label = re.compile(f"{self._secret}([0-9]{{4}})")
        self._count = 0

    def as_text(self, message: Json) -> Json:
        """Call it for each message in the request's order, which numbers the images."""
        if isinstance(message["content"], str):
            return message
        texts = []
        for part in message["content"]:
            if part["type"] == "image":
                texts.append(f"{self._secret}{self._count:04}")
                self._count += 1
            else:
                texts.append(part["text"])
        return message | {"content": "".join(texts)}

    def numbers(self, messages: Sequence[Json]) -> list[int]:
        return [int(n) for message in messages for n in self._label.findall(message["content"])]

    def as_parts(self, content: str) -> list[Json]:
        parts: list[Json] = []
        for text in self._label.split(content)[::2]:
            if text:
                parts.append({"type": "text", "text": text})
            parts.append({"type": "image"})
        return parts[:-1]

    def replace(self, content: str, markup: str) -> str:
        return self._label.sub(lambda _: markup, content)


def last_text(message: Json) -> str:
    """What follows a message's last image, or all of its content."""
    content = message["content"]
    if isinstance(content, str):
        return content
    texts = takewhile(lambda part: part["type"] == "text", reversed(content))
    return "".join(reversed([part["text"] for part in texts]))


def expanded(text: str, placeholder: str, images: Sequence[Image]) -> str:
    """It is tokenized whole, since the edges of an image's text may merge with their neighbours."""
    first, *rest = text.split(placeholder)
    return first + "".join(image.text + after for image, after in zip(images, rest, strict=True))


def find_spans(
    field: str, ids: list[int], images: Sequence[Image], order: Sequence[int]
) -> list[Span]:
    """`order` has the images' numbers, as they follow each other in the prompt."""
    spans = []
    end = 0
    stray = RequestError(field, "has an image's own token outside of an image; remove it")
    for number in order:
        wanted = images[number].token_ids
        filler = wanted[0]
        try:
            start = ids.index(filler, end)
        except ValueError:
            raise RequestError(field, "the tokenizer does not know an image's tokens") from None
        end = start + len(wanted)
        if ids[start:end] != wanted:
            raise stray
        spans.append(Span(start, end, number))
    if spans and filler in ids[end:]:
        raise stray
    return spans


def cut_start(
    ids: list[int], spans: list[Span], kept: int, most_tokens: int
) -> tuple[list[int], list[Span]]:
    """Removes tokens after the first `kept`. An image that would be cut goes as a whole."""
    cut = len(ids) - most_tokens + kept
    cut = max([cut, *(span.end for span in spans if span.start < cut)])
    if cut == len(ids):
        problem = f"{most_tokens} tokens are too few for the image that ends the prompt"
        raise RequestError("truncate_prompt_tokens", problem, "TOO_LONG")
    shift = cut - kept
    left = [Span(start - shift, end - shift, n) for start, end, n in spans if start >= cut]
    return ids[:kept] + ids[cut:], left
