"""Resolves what ends a request's output, and what it must not hold, into ids and words."""

from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from typing import Any

from ..api.errors import RequestError
from ..api.request import Ids, Request
from ..text.stops import with_stand_ins
from ..text.vocabulary import Vocabulary
from .dialects import Dialects


class Stops:
    def __init__(
        self,
        tokenizer: Any,
        generation_config: Mapping[str, Any],
        vocabulary: Vocabulary,
        vocab_size: int,
        dialects: Dialects,
    ) -> None:
        self._config = generation_config
        self._vocabulary = vocabulary
        self._vocab_size = vocab_size
        self._dialects = dialects
        eos = self._config.get("eos_token_id", tokenizer.eos_token_id)
        listed = eos if isinstance(eos, list) else [eos]
        # A template ends its turns with the tokenizer's EOS, which many generation configs omit.
        self.eos_ids = [
            token
            for token in dict.fromkeys(
                [*listed, tokenizer.eos_token_id, *dialects.base.markup.end_ids]
            )
            if token is not None and 0 <= token < vocab_size
        ]
        self._prompt_eos_ids = [token for token in self.eos_ids if token in listed]

    def check_ids(self, name: str, ids: Iterable[int]) -> None:
        if (largest := max(ids, default=0)) >= self._vocab_size:
            problem = f"token ids must be from 0 to {self._vocab_size - 1}, got {largest}"
            raise RequestError(name, problem)

    def end_ids(self, request: Request) -> Ids:
        """The checkpoint's EOS ids for this kind of prompt, or the request's replacement."""
        if request.end_id is not None:
            return (request.end_id,)
        if request.messages is None:
            return tuple(self._prompt_eos_ids)
        return (*self.eos_ids, *self._dialects.of(request).eos_ids)

    def stop_ids(self, request: Request) -> frozenset[int]:
        self.check_ids("stop_token_ids", request.stop_token_ids)
        self.check_ids("end_id", [request.end_id or 0])
        eos = self.end_ids(request)
        # Special tokens are never printed, so a stop word that names one must match by id.
        named = [self._vocabulary.special_by_text.get(word, -1) for word in request.stop_words]
        single = [ids[0] for ids in request.stop_sequences if len(ids) == 1]
        special = [token for token in single if token in self._vocabulary.special_ids]
        ids = [*([] if request.ignore_eos else eos), *request.stop_token_ids, *named, *special]
        if request.is_guided:  # a guide can end the text through any of them
            ids += self.eos_ids
        if request.infill and not request.ignore_eos:
            ids += self._dialects.base.prompts.infill.endings
        return frozenset(token for token in ids if 0 <= token < self._vocab_size)

    def stop_words(
        self, request: Request, printed: Set[int]
    ) -> tuple[tuple[str, ...], dict[int, str]]:
        """The stops to look for, and stand-ins for their special tokens that are not `printed`."""
        special = self._vocabulary.special_by_text if request.stop_words else {}
        hidden = {name: token for name, token in special.items() if token not in printed}
        more, stand_ins = with_stand_ins(request.stop_words, hidden)
        words = [*request.stop_words, *more]
        # Stops sent as ids also match as text, so that ")" ends a completion at the token "()".
        for ids in request.stop_sequences:
            self.check_ids("stop_sequences", ids)
            if self._vocabulary.special_ids.isdisjoint(ids):
                with suppress(UnicodeDecodeError):
                    words.append(b"".join(map(self._vocabulary.piece, ids)).decode())
        return tuple(dict.fromkeys(filter(None, words))), stand_ins

    def banned(self, request: Request) -> dict[int, dict[Ids, list[int]]]:
        phrases: list[Any] = [*request.bad_sequences]
        # A word has other tokens after a space.
        spaced = [" " + word for word in request.bad_words if word == word.lstrip()]
        phrases += self._dialects.base.prompts.plain_batch([*request.bad_words, *spaced])
        name = "bad_sequences" if request.bad_sequences else "bad_words"
        self.check_ids(name, (token for phrase in phrases for token in phrase))
        lone_eos = [[token] for token in self._prompt_eos_ids]  # which transformers never bans
        phrases += [ids for ids in self._config.get("bad_words_ids", []) if ids not in lone_eos]
        phrases += [[token] for token in self._config.get("suppress_tokens", [])]
        banned: dict[int, dict[Ids, list[int]]] = {}
        for *before, last in filter(None, phrases):
            if last < self._vocab_size:
                banned.setdefault(len(before), {}).setdefault(tuple(before), []).append(last)
        return banned
