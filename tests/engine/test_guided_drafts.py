"""Drafts under a guide change nothing but the number of steps."""

import json
import re

import numpy as np
import pytest

from tests.engine.test_draft_models import always, tokens  # noqa: F401
from tests.support.agent import TEMPLATE, WEATHER
from tests.support.tiny import save_tiny
from triton_lm.api.errors import RequestError
from triton_lm.api.request import Request
from triton_lm.engine.drafts.lookup import PromptLookup
from triton_lm.engine.lookahead import Lookahead
from triton_lm.frontend.engine import complete

PATTERN = "(9753186[a-m]{2},){5}"
ITEM = {"properties": {"kind": {"enum": ["work", "license"]}}, "required": ["kind"]}
SCHEMA = {"type": "array", "items": ITEM | {"type": "object"}, "minItems": 4, "maxItems": 4}


def guided(kind, guide, **others):
    return Request(
        text_input="the license",
        max_tokens=70,
        guided_decoding_guide_type=kind,
        guided_decoding_guide=guide,
        **others,
    )


REQUESTS = [
    guided("regex", PATTERN),
    guided("regex", PATTERN, temperature=1, seed=3, repetition_penalty=1.2),
    guided("json_schema", json.dumps(SCHEMA)),
]


def test_the_output_is_the_same_whatever_is_drafted(tiny, start_engine, monkeypatch):
    plain = start_engine(tiny, speculative_tokens=0)
    drafted = start_engine(tiny, overlap="on")
    expected = tokens(plain, REQUESTS)
    speculation = drafted.core.speculation

    def served():
        rows = complete(drafted, REQUESTS)
        assert all(re.fullmatch(PATTERN, output.text) for (output,) in rows[:2])
        return [[(token.id, token.log_prob) for token in output.tokens] for (output,) in rows]

    assert served() == expected
    assert speculation.accepted > 10

    def propose(_, requests):
        """One right token and any second, which may be forbidden or an EOS."""
        drafts = []
        for sequence, _, most in requests:
            known = sequence.tokens[len(sequence.request.prompt) :]
            answers = ([token for token, _ in answer] for answer in expected)
            rest = next(ids[len(known) :] for ids in answers if ids[: len(known)] == known)
            drafts.append([rest[0], int(rng.choice([2, *rest[:3], 70, 75, 400]))][:most])
        return drafts

    rng, before = np.random.default_rng(0), speculation.accepted
    monkeypatch.setattr(PromptLookup, "propose", propose)
    monkeypatch.setattr(PromptLookup, "learn", lambda *_: None)
    assert served() == expected
    assert speculation.accepted - before > 60


@pytest.mark.usefixtures("always")
def test_a_tool_call_is_the_same_with_a_draft_model(tmp_path, start_engine):
    checkpoint = save_tiny(tmp_path, max_position_embeddings=1024)
    settings = {"chat_template": str(TEMPLATE), "eager": True}
    plain = start_engine(checkpoint, speculative_tokens=0, **settings)
    drafted = start_engine(checkpoint, draft_model=checkpoint, speculative_tokens=2, **settings)
    request = Request(
        messages=({"role": "user", "content": "Is it raining?"},),
        tools=(WEATHER,),
        tool_choice="required",
        max_tokens=60,
    )
    ((output,),) = complete(drafted, [request])
    assert [[(token.id, token.log_prob) for token in output.tokens]] == tokens(plain, [request])
    assert drafted.core.speculation.accepted > 0


class Counting:
    """Allows only the next number, and hits a limit in the mask after 3."""

    def __init__(self, last=0):
        self.last = last

    def copy(self):
        return Counting(self.last)

    def mask(self):
        return np.array([2 << self.last], np.uint8)

    def advance(self, token):
        if token is None and self.last == 3:
            raise RequestError("guide", "too complex")
        self.last = token or self.last
        return self


@pytest.mark.parametrize(("drafts", "allowed"), [([1, 5, 2], 1), ([1, 2, 3, 4], 2), ([2], 0)])
def test_a_draft_ends_where_the_guide_forbids_it_or_hits_a_limit(drafts, allowed):
    guide = Counting()
    lookahead = Lookahead(guide)
    assert lookahead.follow([1, 2]) == 2
    assert lookahead.follow(drafts) == allowed
    assert [mask[0] for mask in lookahead.masks] == [2, 4, 8][: allowed + 1]
    assert guide.last == 0
