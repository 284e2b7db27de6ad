"""Guesses the next tokens from where the last few occurred before, in the prompt or the output."""

_NGRAM = 3
_MAX_DOUBT = 8


class Drafter:
    """The longer the match, the longer the draft. Each miss asks for one more matching token."""

    def __init__(self) -> None:
        self._follows: dict[tuple[int, ...], int] = {}  # n-gram -> the position after its last use
        self._indexed = _NGRAM
        self._doubt = 0

    def propose(self, tokens: list[int], most: int) -> list[int]:
        for end in range(self._indexed, len(tokens)):
            self._follows[tuple(tokens[end - _NGRAM : end])] = end
        self._indexed = max(_NGRAM, len(tokens))
        source = self._follows.get(tuple(tokens[-_NGRAM:]))
        if source is None:
            return []
        matched, enough = _NGRAM, min(source, most + self._doubt + 1)
        while matched < enough and tokens[source - matched - 1] == tokens[-matched - 1]:
            matched += 1
        period = len(tokens) - source  # a draft that reaches the end repeats itself
        return [tokens[source + i % period] for i in range(min(most, matched - 1 - self._doubt))]

    def learn(self, accepted: int) -> None:
        self._doubt = 0 if accepted else min(_MAX_DOUBT, self._doubt + 1)
