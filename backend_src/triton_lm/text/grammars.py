"""Turns a request's guide into llguidance's list of grammars, and tries to compile that.

It runs in the sandbox, since a guide's size does not bound its cost. What passes there is compiled
again by the server, since a compiled grammar cannot leave its process.
"""

import json
import re
from functools import lru_cache
from typing import Any, NamedTuple

import llguidance
from llguidance import LLMatcher

from ..api.errors import RequestError, first_line
from ..api.rules import check_limit, json_object
from .replies.grammar import ReplyGrammar
from .replies.lark import Lark
from .schemas import check_size, for_guide

MAX_GBNF_RULES = 1000
GUIDE_FIELD = "guided_decoding_guide"


class TokenNames(NamedTuple):
    """What a grammar can know of a vocabulary. The real one would take seconds to load."""

    size: int
    special: tuple[tuple[str, int], ...]


def write_grammars(kind: str, guide: str, frame: ReplyGrammar | None, names: TokenNames) -> str:
    """As JSON. `frame` is the grammar of a whole reply, with the guide as its answer."""
    own = [_grammar(kind, guide) | {"name": "answer"}] if kind else []
    grammars = [{"lark_grammar": frame.write(Lark(dict(names.special)))}, *own] if frame else own
    if error := _compile_error(grammars, names):
        if frame and own and (own_error := _compile_error(own, names)):
            raise RequestError(GUIDE_FIELD, f"{unusable(kind, None)}: {own_error}")
        raise RequestError(blamed_field(frame), f"{unusable(kind, frame)}: {error}")
    return json.dumps({"grammars": grammars})


def blamed_field(frame: ReplyGrammar | None) -> str:
    return "tools" if frame and frame.spelling else GUIDE_FIELD


def unusable(kind: str, frame: ReplyGrammar | None) -> str:
    return "cannot be made into a usable grammar" if frame else f"is not a usable {kind}"


def short_reason(error: str) -> str:
    """llguidance's error, without the dump of its state or the excerpt of the Lark source."""
    reason = re.split(r"<state>|<backtrace>|\n *\d+ \|", error)[0]
    reason = reason.replace("NoExtensionBias", "no token can come next")
    reason = reason.replace("schema too large", "it expands past the limit of 50000 subschemas")
    return " ".join(reason.split())[:300]


def _compile_error(grammars: list[dict[str, Any]], names: TokenNames) -> str | None:
    matcher = LLMatcher(_stand_in(names), json.dumps({"grammars": grammars}), log_level=0)
    if matcher.is_error():
        return short_reason(matcher.get_error())
    matcher.compute_bitmask()  # only for its cost: whether it fails depends on the real tokens
    return None


class _ByteTokenizer:
    """The model's special tokens at their ids, and after its last id a token for each byte."""

    def __init__(self, names: TokenNames) -> None:
        self._first_byte = names.size
        self.tokens = [b""] * names.size + [bytes([byte]) for byte in range(256)] + [b"<end>"]
        for name, token in names.special:
            self.tokens[token] = name.encode()
        self.bos_token_id = None
        self.eos_token_id = len(self.tokens) - 1
        self.special_token_ids = [*(token for _, token in names.special), self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        return [self._first_byte + byte for byte in text]


@lru_cache(maxsize=4)
def _stand_in(names: TokenNames) -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_ByteTokenizer(names)))


def _grammar(kind: str, guide: str) -> dict[str, Any]:
    if kind in ("json", "json_schema"):
        schema = json_object(GUIDE_FIELD, guide) if guide else {"type": "object"}
        check_size(GUIDE_FIELD, schema)
        return {"json_schema": for_guide(schema)}
    # The time to compile grows with the square of this count.
    if kind == "ebnf_grammar":
        check_limit(GUIDE_FIELD, "has {} GBNF rules", guide.count("::="), MAX_GBNF_RULES)
    if kind == "regex":
        return dict(json.loads(LLMatcher.grammar_from_regex(guide))["grammars"][0])
    try:
        return {
            "lark_grammar": llguidance.grammar_from("gbnf" if "::=" in guide else "lark", guide)
        }
    except (MemoryError, RecursionError):
        raise
    except Exception as error:  # the GBNF reader raises bare Exceptions
        raise RequestError(GUIDE_FIELD, f"is not a valid {kind}: {first_line(error)}") from None
