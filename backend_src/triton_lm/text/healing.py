"""Token healing, for a prompt that ends in the middle of a word.

"retu" is the tokens " ret" and "u", which the model has never seen before "rn". So those tokens
are taken off the prompt, and the model must write their text again, as part of " return" if it
likes. That text is left out of the answer.
"""

from bisect import bisect_left
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .guides import Guide
from .vocabulary import BYTE_TOKEN, Vocabulary

_MOST_TOKENS = 4  # that are taken off a prompt


class Healer:
    """It compares tokens by their names, which begin alike when their texts do."""

    def __init__(self, tokenizer: Any, vocabulary: Vocabulary, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._vocab_size = vocab_size

    @cached_property
    def _sorted(self) -> tuple[list[str], NDArray[np.int64]]:
        """The ordinary tokens' names in order, and their ids."""
        special = self._vocabulary.special_ids
        pairs = sorted(
            (name, token)
            for name, token in self._tokenizer.get_vocab().items()
            if token < self._vocab_size and token not in special and not BYTE_TOKEN.fullmatch(name)
        )
        return [name for name, _ in pairs], np.array([token for _, token in pairs])

    def unfinished(self, ids: list[int]) -> int:
        """The largest number of last tokens that together begin some longer token."""
        for count in range(min(len(ids), _MOST_TOKENS), 0, -1):
            tail = ids[-count:]
            is_text = self._vocabulary.special_ids.isdisjoint(tail)
            if is_text and any(token != tail[0] for token in self.extensions(tail)[:2]):
                return count
        return 0

    def extensions(self, ids: list[int]) -> NDArray[np.int64]:
        """The tokens that begin with the text of all of these."""
        names, tokens = self._sorted
        start = "".join(self._tokenizer.convert_ids_to_tokens(ids))
        return tokens[bisect_left(names, start) : bisect_left(names, start + "\U0010ffff")]

    def guide(self, removed: list[int]) -> Guide | None:
        """Allows the next of the removed tokens, or any token that covers all of them."""
        if not removed:
            return None
        allowed = np.zeros(self._vocab_size, bool)
        allowed[self.extensions(removed)] = allowed[removed[0]] = True
        return _Rewrite(
            np.packbits(allowed, bitorder="little"), removed[0], self.guide(removed[1:])
        )


class _Rewrite:
    def __init__(self, mask: NDArray[np.uint8], original: int, rest: Guide | None) -> None:
        self._mask = mask
        self._original = original
        self._rest = rest

    def copy(self) -> Guide:
        return self  # it never changes

    def mask(self) -> NDArray[np.uint8]:
        return self._mask

    def advance(self, token: int | None) -> Guide | None:
        return self._rest if token == self._original else None
