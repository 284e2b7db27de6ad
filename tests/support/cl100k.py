"""A small vocabulary in place of OpenAI's, which tiktoken would download."""

from contextlib import contextmanager
from unittest.mock import patch

import tiktoken

from triton_lm.gateway.pooling import cl100k

# As with the real one, an id is neither a byte nor the model's, and may split a character.
ENCODING = tiktoken.Encoding(
    "cl100k_base",
    pat_str=r"\S+|\s+",
    mergeable_ranks={bytes([byte]): 1255 - byte for byte in range(256)},
    special_tokens={},
)


@contextmanager
def loaded_by(load):
    """For the gateway and for LangChain, in this process."""
    cl100k._loading.cache_clear()
    with patch("tiktoken.get_encoding", load), patch("tiktoken.model.get_encoding", load):
        yield
    cl100k._loading.cache_clear()
