"""Guided decoding: which tokens a grammar allows next. llguidance does the work."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NoReturn

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from ..api.errors import RequestError
from ..executor.step import Masks, ints
from ..text.grammars import short_reason
from ..text.guides import Grammar, Guide
from .logit_rows import LogitRow


class GuideCompiler:
    def __init__(self, tokenizer: LLTokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self.compile = lru_cache(maxsize=64)(self._compile)

    def _compile(self, grammar: Grammar) -> Guide:
        matcher = LLMatcher(self._tokenizer, grammar.source, log_level=0)
        matcher.compute_bitmask()  # an empty or oversized language shows here
        if matcher.is_error():
            reason = short_reason(matcher.get_error())
            raise RequestError(grammar.field, f"{grammar.complaint}: {reason}")
        return _Matcher(matcher, self._vocab_size, partial(self._fail, grammar.field))

    def _fail(self, field: str, reason: str) -> NoReturn:
        self.compile.cache_clear()  # copies share a lexer, which keeps its error for good
        raise RequestError(field, f"failed while decoding: {reason}")


class _Matcher:
    def __init__(
        self, matcher: LLMatcher, vocab_size: int, fail: Callable[[str], NoReturn]
    ) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size
        self._fail = fail

    def copy(self) -> Guide:
        return _Matcher(self._matcher.deep_copy(), self._vocab_size, self._fail)

    def mask(self) -> NDArray[np.uint8]:
        """EOS is allowed only where the text is whole."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        return bits[: -(-self._vocab_size // 8)]

    def advance(self, token: int | None) -> Guide:
        """A matcher that hit a limit allows only EOS, which must not pass."""
        if token is not None:
            self._matcher.consume_token(token)
        if self._matcher.is_error():
            self._fail(short_reason(self._matcher.get_error()))
        return self


def mask_input(rows: list[LogitRow]) -> Masks[NDArray[Any]] | None:
    masks = {}
    for row in rows:
        if lookahead := row.sequence.lookahead:
            masks[row.number] = lookahead.masks[len(row.drafts)]
        elif guide := row.sequence.guide:
            masks[row.number] = guide.mask()
    return Masks(ints(masks), np.stack([*masks.values()])) if masks else None
