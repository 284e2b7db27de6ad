"""Guided decoding: which tokens a grammar allows next. llguidance does the work."""

import json
import re
from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from typing import Any, NoReturn, Protocol

import llguidance
import llguidance.hf
import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from ..api.errors import RequestError, first_line
from ..api.rules import json_object
from .schemas import check_size, for_guide

MAX_GBNF_RULES = 1000
_FIELD = "guided_decoding_guide"


class Guide(Protocol):
    """Limits one sequence's next token."""

    def copy(self) -> "Guide": ...

    def mask(self) -> NDArray[np.uint8]:
        """A bit for each token that may come next."""

    def advance(self, token: int | None) -> "Guide | None":
        """The guide for the token after this one, if it needs one. None as a token is the end."""


def _reason(matcher: LLMatcher) -> str:
    """Its error, without the dump of its state or the excerpt of the Lark source."""
    reason = re.split(r"<state>|\n *\d+ \|", matcher.get_error())[0]
    reason = reason.replace("NoExtensionBias", "no token can come next")
    return " ".join(reason.split())[:300]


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
            self._fail(_reason(self._matcher))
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
        self, kind: str, guide: str, frame: str | None = None, field: str = _FIELD
    ) -> Guide:
        """`frame` is a Lark grammar around the guide, which it refers to as `@answer`."""
        if frame is None:
            return self._start([_grammar(kind, guide)], _FIELD, f"is not a usable {kind}")
        grammars = [{"lark_grammar": frame}]
        if kind:
            self.compile(kind, guide)  # so that its own errors name its own field
            grammars.append(_grammar(kind, guide) | {"name": "answer"})
        return self._start(grammars, field, "cannot be made into a usable grammar")

    def _start(self, grammars: list[dict[str, Any]], field: str, problem: str) -> Guide:
        matcher = LLMatcher(self._tokenizer, json.dumps({"grammars": grammars}), log_level=0)
        matcher.compute_bitmask()  # an empty or oversized language shows here
        if matcher.is_error():
            raise RequestError(field, f"{problem}: {_reason(matcher)}")
        return _Grammar(matcher, self._vocab_size, partial(self._fail, field))

    def _fail(self, field: str, reason: str) -> NoReturn:
        self.compile.cache_clear()  # copies share a lexer, which keeps its error for good
        raise RequestError(field, f"failed while decoding: {reason}")


def _grammar(kind: str, guide: str) -> dict[str, Any]:
    """A request's guide as an entry of llguidance's list of grammars."""
    if kind in ("json", "json_schema"):
        schema = json_object(_FIELD, guide) if guide else {"type": "object"}
        check_size(_FIELD, schema)
        return {"json_schema": for_guide(schema)}
    # The time to compile grows with the square of this count.
    if kind == "ebnf_grammar" and (count := guide.count("::=")) > MAX_GBNF_RULES:
        raise RequestError(_FIELD, f"has {count} GBNF rules; the limit is {MAX_GBNF_RULES}")
    if kind == "regex":
        return dict(json.loads(LLMatcher.grammar_from_regex(guide))["grammars"][0])
    try:
        return {
            "lark_grammar": llguidance.grammar_from("gbnf" if "::=" in guide else "lark", guide)
        }
    except Exception as error:  # the GBNF reader raises bare Exceptions
        raise RequestError(_FIELD, f"is not a valid {kind}: {first_line(error)}") from None
