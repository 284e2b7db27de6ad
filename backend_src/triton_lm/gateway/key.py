"""The key that the gateway asks of its clients."""

import os
import secrets
from collections.abc import Mapping

from ..api.errors import SetupError

KEY_VARIABLE = "TRITON_LM_API_KEY"


def api_key() -> str:
    """The key, or "" if the user has set none."""
    value = os.environ.get(KEY_VARIABLE)
    if value is None:
        return ""
    # A secret that was made from a file often ends with a line break, which no header can hold.
    key = value.strip()
    if not key:  # as from `-e TRITON_LM_API_KEY=$KEY` with no KEY
        raise SetupError(f"{KEY_VARIABLE} is set but empty; give it a key, or unset it to use none")
    return key


def has_key(headers: Mapping[str, str], key: str) -> bool:
    """OpenAI's clients send it as a Bearer token, and Anthropic's in x-api-key."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    sent = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return any(secrets.compare_digest(one.encode("latin-1"), key.encode()) for one in sent)
