"""Guided decoding: which tokens a grammar allows next. llguidance does the work."""

import json
import re
from functools import cached_property, lru_cache
from typing import Any

import llguidance
import llguidance.hf
import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from ..api.errors import RequestError, first_line
from ..api.rules import json_object

MAX_GBNF_RULES = 1000
MAX_SCHEMA_PROPERTIES = 2000
_FIELD = "guided_decoding_guide"
# With free whitespace, a model can pad a value until max_tokens.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def _reason(matcher: LLMatcher) -> str:
    """Its error, without the dump of its state or the excerpt of the Lark source."""
    reason = re.split(r"<state>|\n *\d+ \|", matcher.get_error())[0]
    reason = reason.replace("NoExtensionBias", "no token can come next")
    return " ".join(reason.split())[:300]


def _check_size(kind: str, guide: str) -> None:
    """The time to compile grows with the square of these counts."""
    if kind == "ebnf_grammar" and (count := guide.count("::=")) > MAX_GBNF_RULES:
        problem = f"has {count} GBNF rules; the limit is {MAX_GBNF_RULES}"
        raise RequestError(_FIELD, problem)
    if kind == "json_schema":
        count = _count_properties(json_object(_FIELD, guide))
        if count > MAX_SCHEMA_PROPERTIES:
            problem = f"has {count} properties in all; the limit is {MAX_SCHEMA_PROPERTIES}"
            raise RequestError(_FIELD, problem)


def _count_properties(schema: Any) -> int:
    if isinstance(schema, list):
        return sum(map(_count_properties, schema))
    if not isinstance(schema, dict):
        return 0
    own, required = schema.get("properties"), schema.get("required")
    names = set(own if isinstance(own, dict) else ())
    if isinstance(required, list):  # a required name is a property even if it is not described
        names.update(name for name in required if isinstance(name, str))
    return len(names) + _count_properties([*schema.values()])


class Guide:
    def __init__(self, matcher: LLMatcher, vocab_size: int) -> None:
        self._matcher, self._vocab_size = matcher, vocab_size

    def copy(self) -> "Guide":
        return Guide(self._matcher.deep_copy(), self._vocab_size)

    def mask(self) -> NDArray[np.uint8]:
        """A bit for each token that may come next. EOS is allowed only where the text is whole."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        return bits[: -(-self._vocab_size // 8)]

    def advance(self, token: int | None) -> None:
        """None is the end. A matcher that hit a limit allows only EOS, which must not pass."""
        if token is not None:
            self._matcher.consume_token(token)
        if self._matcher.is_error():
            raise RequestError(_FIELD, f"failed while decoding: {_reason(self._matcher)}")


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

    def _compile(self, kind: str, guide: str) -> Guide:
        _check_size(kind, guide)
        try:
            if kind == "regex":
                grammar = LLMatcher.grammar_from_regex(guide)
            elif kind == "ebnf_grammar":
                grammar = llguidance.grammar_from("gbnf" if "::=" in guide else "lark", guide)
            else:
                schema = json_object(_FIELD, guide) if guide else {"type": "object"}
                grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema), _JSON_STYLE)
        except RequestError:
            raise
        except Exception as error:  # the GBNF reader raises bare Exceptions
            raise RequestError(_FIELD, f"is not a valid {kind}: {first_line(error)}") from None
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()  # an empty or oversized language shows here
        if matcher.is_error():
            raise RequestError(_FIELD, f"is not a usable {kind}: {_reason(matcher)}")
        return Guide(matcher, self._vocab_size)
