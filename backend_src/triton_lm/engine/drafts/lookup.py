"""Drafts that copy earlier text of the same sequence, and so cost nothing to make."""

from weakref import WeakKeyDictionary

from ..sequence import Sequence
from .proposer import DraftRequest

_NGRAM = 3
_MAX_MISSES = 8


class PromptLookup:
    """Finds where the last three tokens occurred before, and proposes what followed there."""

    needs_last_token = False

    def __init__(self) -> None:
        self._indexes: WeakKeyDictionary[Sequence, _NgramIndex] = WeakKeyDictionary()

    def propose(self, requests: list[DraftRequest]) -> list[list[int]]:
        return [
            self._indexes.setdefault(sequence, _NgramIndex()).propose(tokens, most)
            for sequence, tokens, most in requests
        ]

    def learn(self, sequence: Sequence, accepted: int) -> None:
        index = self._indexes[sequence]
        index.misses = 0 if accepted else min(_MAX_MISSES, index.misses + 1)


class _NgramIndex:
    """A longer match gives a longer draft. Each rejected draft in a row shortens the next."""

    def __init__(self) -> None:
        self._follows: dict[tuple[int, ...], int] = {}  # n-gram -> the position after its last use
        self._indexed = _NGRAM
        self.misses = 0  # drafts in a row that were wrong from their first token

    def propose(self, tokens: list[int], most: int) -> list[int]:
        for end in range(self._indexed, len(tokens)):
            self._follows[tuple(tokens[end - _NGRAM : end])] = end
        self._indexed = max(_NGRAM, len(tokens))
        source = self._follows.get(tuple(tokens[-_NGRAM:]))
        if source is None:
            return []
        matched = _NGRAM
        enough = min(source, most + self.misses + 1)
        while matched < enough and tokens[source - matched - 1] == tokens[-matched - 1]:
            matched += 1
        period = len(tokens) - source  # a draft that reaches the end repeats itself
        return [tokens[source + i % period] for i in range(min(most, matched - 1 - self.misses))]
