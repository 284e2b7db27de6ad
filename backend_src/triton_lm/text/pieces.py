"""Tokenizes texts without special tokens, and then truncates and frames them as a tokenizer would.

A tokenizer's own truncation is a setting that all threads would share, and it hides how long a text
was. This way a query is also tokenized only once for all its documents.
"""

from typing import Any, NamedTuple

from tokenizers.normalizers import Lowercase, Sequence


class Framed(NamedTuple):
    ids: list[int]
    second_start: int  # of the tokens whose type is 1; with none, the length


class Pieces:
    def __init__(self, tokenizer: Any, lowercase: bool) -> None:
        """It takes the tokenizer over."""
        self._tokenizer = tokenizer
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        self._lowercases_here = lowercase and self._backend is None
        if self._backend is not None:
            self._backend.no_truncation()
            self._backend.no_padding()
            if lowercase:  # in the normalizer, which leaves the names of special tokens alone
                stock = self._backend.normalizer
                self._backend.normalizer = Sequence([Lowercase(), *filter(None, [stock])])
        self._single, _ = self._probe("a")
        self._pair, self._type_shift = self._probe("a", "b")

    def encode(self, texts: list[str]) -> list[list[int]]:
        """One call into the tokenizer, which lets other threads run meanwhile."""
        if self._backend is not None:
            encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
            return [encoding.ids for encoding in encodings]
        if self._lowercases_here:
            texts = [text.lower() for text in texts]
        options = {"add_special_tokens": False, "verbose": False}
        return [self._tokenizer.encode(text, **options) for text in texts]

    def length(self, pieces: list[list[int]]) -> int:
        """Of one text or a pair, with the special tokens."""
        specials = self._single if len(pieces) == 1 else self._pair
        return sum(map(len, pieces)) + sum(map(len, specials))

    def cut(self, pieces: list[list[int]], limit: int) -> list[list[int]]:
        """By the strategy `longest_first`: the shorter of a pair keeps up to half of the room."""
        room = max(0, limit - self.length([[] for _ in pieces]))
        if len(pieces) == 1:
            return [self._shortened(pieces[0], room)]
        first, second = pieces
        shorter = min(len(first), len(second), room // 2)
        first_keeps = shorter if len(first) <= len(second) else room - shorter
        return [self._shortened(first, first_keeps), self._shortened(second, room - first_keeps)]

    def frame(self, pieces: list[list[int]]) -> Framed:
        if len(pieces) == 1:
            before, after = self._single
            ids = before + pieces[0] + after
            return Framed(ids, len(ids))
        before, between, after = self._pair
        head = before + pieces[0] + between
        ids = head + pieces[1] + after
        return Framed(ids, len(ids) if self._type_shift is None else len(head) + self._type_shift)

    def _shortened(self, ids: list[int], length: int) -> list[int]:
        if self._tokenizer.truncation_side == "left":
            return ids[max(0, len(ids) - length) :]
        return ids[:length]

    def _probe(self, *texts: str) -> tuple[list[list[int]], int | None]:
        """The special tokens around each text, and where type 1 begins, from the last text."""
        encoded = self._tokenizer(*texts, return_special_tokens_mask=True)
        ids = encoded["input_ids"]
        specials = []
        start = end = 0
        for piece in self.encode(list(texts)):
            start = encoded["special_tokens_mask"].index(0, end) if piece else end
            specials.append(ids[end:start])
            end = start + len(piece)
        types = encoded.get("token_type_ids", [])
        return [*specials, ids[end:]], types.index(1) - start if 1 in types else None
