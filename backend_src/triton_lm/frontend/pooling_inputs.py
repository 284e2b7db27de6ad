"""Turns a call to a pooling model into the ids that sentence-transformers would give the model."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ..api.chat import Json
from ..api.errors import RequestError, SetupError, brief, suggest
from ..api.pooling import PoolingRequest
from ..api.request import Request
from ..api.settings import Settings
from ..checkpoint.recipe import Recipe
from ..checkpoint.tokenizer import LoadedTokenizer
from ..engine.request import EngineRequest
from ..executor.interface import ExecutorInfo
from ..executor.step import Pooled
from ..text.chat import Chat
from ..text.pieces import Framed, Pieces
from .input_processor import PROMPT_BYTES_PER_TOKEN

Row = list[EngineRequest | None]  # one for each text or document; None for padding


class _Item(NamedTuple):
    """What gives one vector: a row's text, or one of its documents with its query."""

    request: PoolingRequest
    row: int
    column: int
    prompt: str
    texts: tuple[str, ...]  # none if it came as ids or messages

    def error(self, problem: str) -> RequestError:
        return RequestError(self.request.field, f"{self._name} {problem}")

    def too_long(self, amount: str, limit: int) -> RequestError:
        problem = f"has {amount}; the limit is {limit} tokens. Shorten it, or set truncate"
        return RequestError(self.request.field, f"{self._name} {problem}", "TOO_LONG")

    @property
    def _name(self) -> str:
        if self.request.documents is None:
            return f"row {self.row}"
        of_row = f" of row {self.row}" if self.row else ""
        return f"document {self.column}{of_row} with its query"

    def prompted_texts(self) -> list[str]:
        return [self.prompt + self.texts[0], *self.texts[1:]]

    def as_messages(self) -> list[Json]:
        roles = ["user"] if len(self.texts) == 1 else ["query", "document"]
        turns = [("system", self.prompt)] if self.prompt else []
        turns += zip(roles, self.texts, strict=False)
        made = [{"role": role, "content": content} for role, content in turns]
        return [*made, *(self.request.messages or ())]


class PoolingInputs:
    def __init__(
        self, tokenizer: Any, recipe: Recipe, info: ExecutorInfo, trust_messages: bool
    ) -> None:
        self.context = info.context
        self._recipe = recipe
        self._vocab_size = info.vocab_size
        self._pooled_size = info.pooled_size
        self._pieces = Pieces(tokenizer, recipe.lowercase)
        reads_chats = tokenizer.chat_template and (recipe.chat or recipe.labels)
        self._chat = Chat(tokenizer, trust_messages) if reads_chats else None
        self._ids = itertools.count(1)
        self._first_pooled: dict[str, int] = {}  # by prompt, if its tokens do not count
        if not recipe.pools_prompt and not recipe.chat:
            for prompt in filter(None, recipe.prompts.values()):
                ids = self._pieces.frame(self._pieces.encode([prompt])).ids
                self._first_pooled[prompt] = len(ids) - (ids[-1] in tokenizer.all_special_ids)

    @property
    def limit(self) -> int:
        """The most tokens in a text or a pair."""
        return min(self.context, self._recipe.max_length or self.context)

    def process_call(self, requests: Sequence[PoolingRequest]) -> list[Row]:
        limit = self.limit
        items = [item for numbered in enumerate(requests) for item in self._items(*numbered)]
        pieces = self._tokenize(items, limit)
        rows: list[Row] = [[None] * request.num_texts for request in requests]
        call_id = next(self._ids)
        for item in items:
            ids, second_start = self._encode(item, pieces, limit)
            first_pooled = self._first_pooled.get(item.prompt, 0)
            if len(ids) <= first_pooled:
                raise item.error("has no tokens to read")
            rows[item.row][item.column] = EngineRequest(
                prompt=ids,
                max_tokens=0,
                id=next(self._ids),
                call_id=call_id,
                pooled=Pooled(second_start, first_pooled),
                prompt_field=item.request.field,
            )
        return rows

    def require_working_template(self, task: str) -> None:
        """A general template may drop a role that it does not know, and with it the text."""
        roles = ["query", "document"] if task == "rerank" else ["user"]
        turns = [{"role": role, "content": "a"} for role in roles]
        for turn in turns:
            changed = [{**each, "content": "b c"} if each is turn else each for each in turns]
            with suppress(RequestError):
                if self._render(turns) != self._render(changed):
                    continue
            raise SetupError(
                "the chat template does not show the messages that this model reads, with the "
                f"roles {' and '.join(roles)}; give --chat-template one that does"
            )

    def _items(self, row: int, request: PoolingRequest) -> list[_Item]:
        if request.dimensions and request.dimensions > self._pooled_size:
            problem = f"must be from 1 to {self._pooled_size}, got {request.dimensions}"
            raise RequestError("dimensions", problem)
        prompt = "" if request.input_ids is not None else self._prompt(request.prompt_name)
        if request.documents is None:
            texts = () if request.text_input is None else (request.text_input,)
            return [_Item(request, row, 0, prompt, texts)]
        return [
            _Item(request, row, column, prompt, (request.query or "", document))
            for column, document in enumerate(request.documents)
            if document
        ]

    def _prompt(self, name: str) -> str:
        prompts = self._recipe.prompts
        if name and name not in prompts:
            hint = suggest(name, prompts) if prompts else "it has none"
            raise RequestError("prompt_name", f"this model has no prompt {brief(name)}; {hint}")
        return prompts.get(name or self._recipe.default_prompt, "")

    def _tokenize(self, items: list[_Item], limit: int) -> dict[str, list[int]]:
        """The call's plain texts, all at once. A hopeless one is refused without that cost."""
        most_characters = max(64 << 10, PROMPT_BYTES_PER_TOKEN * limit)
        unique: dict[str, None] = {}
        for item in items:
            size = sum(map(len, item.texts))
            if size > most_characters and not item.request.truncate:
                raise item.too_long(f"{size} characters", limit)
            if item.texts and not self._recipe.chat:
                unique |= dict.fromkeys(item.prompted_texts())
        return dict(zip(unique, self._pieces.encode(list(unique)), strict=True))

    def _encode(self, item: _Item, tokenized: dict[str, list[int]], limit: int) -> Framed:
        if item.request.input_ids is not None:
            ids = self._from_ids(item, list(item.request.input_ids), limit)
        elif item.request.messages or self._recipe.chat:
            ids = self._from_messages(item, limit)
        else:
            pieces = [tokenized[text] for text in item.prompted_texts()]
            if _must_cut(item, self._pieces.length(pieces), limit):
                pieces = self._pieces.cut(pieces, limit)
            return self._pieces.frame(pieces)
        return Framed(ids, len(ids))

    def _from_ids(self, item: _Item, ids: list[int], limit: int) -> list[int]:
        if (largest := max(ids, default=0)) >= self._vocab_size:
            raise item.error(f"has the id {largest}; the vocabulary has {self._vocab_size} tokens")
        if _must_cut(item, len(ids), limit):
            return _cut_before_ending(ids, self._pieces.frame([[]]).ids, limit)
        return ids

    def _from_messages(self, item: _Item, limit: int) -> list[int]:
        messages = item.as_messages()
        try:
            ids = self._render(messages)
        except RequestError as error:
            raise error.renamed({"messages": item.request.field}) from None
        if _must_cut(item, len(ids), limit):
            blank = self._render([{**message, "content": "0"} for message in messages])
            other = self._render([{**message, "content": "1 2 3 4"} for message in messages])
            return _cut_before_ending(ids, _shared_ending(blank, other), limit)
        return ids

    def _render(self, messages: list[Json]) -> list[int]:
        if not self._chat:
            raise RequestError("messages", "this model has no chat template; send text_input")
        request = Request(messages=tuple(messages), add_generation_prompt=False)
        if request.images:
            raise RequestError("messages", "this model reads only text")
        return self._chat.encode(request, check_size=lambda _: None).ids


def _must_cut(item: _Item, length: int, limit: int) -> bool:
    if length > limit and not item.request.truncate:
        raise item.too_long(f"{length} tokens", limit)
    return length > limit


def _cut_before_ending(ids: list[int], markup: list[int], limit: int) -> list[int]:
    """As far as the ids end as `markup` does, that ending stays: a causal model is read there."""
    ending = _shared_ending(ids, markup)[-limit:]
    return ids[: limit - len(ending)] + ending


def _shared_ending(first: list[int], second: list[int]) -> list[int]:
    length = 0
    while length < min(len(first), len(second)) and first[-1 - length] == second[-1 - length]:
        length += 1
    return first[len(first) - length :]


def inputs_for(
    loaded: LoadedTokenizer, recipe: Recipe, info: ExecutorInfo, settings: Settings
) -> PoolingInputs:
    loaded.require_rows(info.vocab_size)
    trust_messages = settings.special_tokens_in_messages
    inputs = PoolingInputs(loaded.tokenizer, recipe, info, trust_messages)
    if recipe.chat:
        inputs.require_working_template(settings.task)
    return inputs
