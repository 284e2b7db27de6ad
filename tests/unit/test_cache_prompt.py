"""llama.cpp's `cache_prompt`, which the gateway turns into a salt."""

import pytest

from triton_lm.gateway.protocols.completions import ChatBody, CompletionBody
from triton_lm.gateway.protocols.editors import InfillBody


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        (CompletionBody, {"prompt": "a"}),
        (ChatBody, {"messages": [{"role": "user", "content": "a"}]}),
        (InfillBody, {"input_prefix": "a"}),
    ],
)
def test_a_request_that_declines_the_cache_shares_it_with_none(kind, body):
    def salt(**more):
        return kind.read(body | more).ask().requests[0].cache_salt

    assert salt() == salt(cache_prompt=True) == ""
    assert len({salt(), salt(cache_prompt=False), salt(cache_prompt=False)}) == 3
