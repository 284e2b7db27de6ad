"""Guided decoding: which tokens a grammar allows next. llguidance does the work."""

from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from typing import Any, NoReturn, Protocol

import llguidance
import llguidance.hf
import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from ..api.errors import RequestError, first_line
from . import sandbox
from .grammars import GUIDE_FIELD, TokenNames, short_reason, unusable, write_grammars
from .replies.grammar import ReplyGrammar


class Guide(Protocol):
    """Limits one sequence's next token."""

    def copy(self) -> "Guide": ...

    def mask(self) -> NDArray[np.uint8]:
        """A bit for each token that may come next."""

    def advance(self, token: int | None) -> "Guide | None":
        """The guide for the token after this one, if it needs one. None as a token is the end."""


class _Grammar:
    def __init__(
        self, matcher: LLMatcher, vocab_size: int, fail: Callable[[str], NoReturn]
    ) -> None:
        self._matcher, self._vocab_size, self._fail = matcher, vocab_size, fail

    def copy(self) -> Guide:
        return _Grammar(self._matcher.deep_copy(), self._vocab_size, self._fail)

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


class GuideCompiler:
    def __init__(self, tokenizer: Any, vocab_size: int, eos_ids: list[int]) -> None:
        self._source, self._vocab_size, self._eos_ids = tokenizer, vocab_size, eos_ids
        self.compile = lru_cache(maxsize=64)(self._compile)

    @cached_property
    def _tokenizer(self) -> llguidance.LLTokenizer:
        size = max(self._vocab_size, len(self._source))
        try:
            return llguidance.hf.from_tokenizer(self._source, size, self._eos_ids or None)
        except ValueError as error:
            problem = f"is not available for this tokenizer: {first_line(error)}"
            raise RequestError("guided_decoding_guide_type", problem) from None

    @cached_property
    def atoms(self) -> dict[str, int]:
        """The added tokens that a grammar can match only by their ids, by name."""
        added = self._source.get_added_vocab()
        return {name: i for name, i in added.items() if self._tokenizer.is_special_token(i)}

    def _compile(
        self, kind: str, guide: str, frame: ReplyGrammar | None = None, field: str = GUIDE_FIELD
    ) -> Guide:
        """`frame` is the grammar of a whole reply, with the guide as its answer."""
        names = TokenNames(self._tokenizer.vocab_size, tuple(self.atoms.items()))
        work = partial(write_grammars, kind, guide, frame, field, names)
        grammars = sandbox.run(work, field, "compiling the grammar")
        matcher = LLMatcher(self._tokenizer, grammars, log_level=0)
        matcher.compute_bitmask()  # an empty or oversized language shows here
        if matcher.is_error():
            reason = short_reason(matcher.get_error())
            raise RequestError(field, f"{unusable(kind, frame)}: {reason}")
        return _Grammar(matcher, self._vocab_size, partial(self._fail, field))

    def _fail(self, field: str, reason: str) -> NoReturn:
        self.compile.cache_clear()  # copies share a lexer, which keeps its error for good
        raise RequestError(field, f"failed while decoding: {reason}")
