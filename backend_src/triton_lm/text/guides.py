"""Turns a request's guide into a grammar, which the engine compiles and follows."""

from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple, Protocol

import llguidance
import llguidance.hf
import numpy as np
from numpy.typing import NDArray

from ..api.errors import RequestError, first_line
from . import sandbox
from .grammars import TokenNames, blamed_field, unusable, write_grammars
from .replies.grammar import ReplyGrammar


class Guide(Protocol):
    """Limits one sequence's next token."""

    def copy(self) -> "Guide": ...

    def mask(self) -> NDArray[np.uint8]:
        """A bit for each token that may come next."""

    def advance(self, token: int | None) -> "Guide | None":
        """The guide for the token after this one, if it needs one. None as a token is the end."""


class Grammar(NamedTuple):
    """It has compiled within the sandbox's limits, but may still not suit the real tokens."""

    source: str  # llguidance's list of grammars, as JSON
    field: str  # the input that an error names
    complaint: str  # and how that error begins


def grammar_tokenizer(
    tokenizer: Any, vocab_size: int, eos_ids: list[int]
) -> llguidance.LLTokenizer:
    """A table of the whole vocabulary, which takes a few tenths of a second to build."""
    size = max(vocab_size, len(tokenizer))
    try:
        return llguidance.hf.from_tokenizer(tokenizer, size, eos_ids or None)
    except ValueError as error:
        problem = f"is not available for this tokenizer: {first_line(error)}"
        raise RequestError("guided_decoding_guide_type", problem) from None


class GrammarWriter:
    def __init__(self, tokenizer: Any, vocab_size: int, eos_ids: list[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_ids = eos_ids
        self.write = lru_cache(maxsize=64)(self._write)

    @cached_property
    def atoms(self) -> dict[str, int]:
        """The added tokens that a grammar can match only by their ids, by name."""
        table = grammar_tokenizer(self._tokenizer, self._vocab_size, self._eos_ids)
        added = self._tokenizer.get_added_vocab()
        return {name: token for name, token in added.items() if table.is_special_token(token)}

    def _write(self, kind: str, guide: str, frame: ReplyGrammar | None) -> Grammar:
        field = blamed_field(frame)
        names = TokenNames(max(self._vocab_size, len(self._tokenizer)), tuple(self.atoms.items()))
        work = partial(write_grammars, kind, guide, frame, names)
        source = sandbox.run(work, field, "compiling the grammar")
        return Grammar(source, field, unusable(kind, frame))
