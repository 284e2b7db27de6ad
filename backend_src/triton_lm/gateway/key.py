"""The keys that the gateway asks of its clients, and who has sent a request."""

import hashlib
import hmac
import logging
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ..api.errors import SetupError
from . import key_file

KEY_VARIABLE = "TRITON_LM_API_KEY"

_log = logging.getLogger(__name__)


class Caller(NamedTuple):
    name: str  # for logs and metrics. It is "" if no key is asked for
    key_id: str  # a digest of the key, under which its responses are stored
    has_own_cache: bool = False

    def cache_salt(self, asked: str = "") -> str:
        """No salt that a client asks for gives one that another key can reach."""
        if not self.has_own_cache:
            return asked
        return hmac.new(self.key_id.encode(), asked.encode(), "sha256").hexdigest()


class Keys:
    """One key for everyone, or none if it is ""."""

    def __init__(self, key: str = "") -> None:
        self.source = KEY_VARIABLE if key else ""  # what the user has set
        self.own_key = secrets.token_hex(32)  # for `serve` to check its gateway, as no user
        self._own = Caller("", _digest(self.own_key.encode()))
        self._callers = [Caller("default", _digest(key.encode()))] if key else []

    def identify(self, headers: Mapping[str, str]) -> Caller | None:
        """None if the request must be refused.

        OpenAI's clients send the key as a Bearer token, and Anthropic's in x-api-key. Some fill
        the other header with a placeholder. Of two valid keys, the Bearer token counts.
        """
        scheme, _, token = headers.get("authorization", "").partition(" ")
        both = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        sent = [key.encode("latin-1") for key in both if key]
        if not self.source:
            return Caller("", _digest(b"\n".join(sorted(set(sent)))))
        self._refresh()
        # Digests have one length, and each is compared, so the time tells nothing about any key.
        matches = [
            caller
            for key_id in map(_digest, sent)
            for caller in (*self._callers, self._own)
            if hmac.compare_digest(key_id, caller.key_id)
        ]
        return matches[0] if matches else None

    def admits_nobody(self) -> bool:
        return bool(self.source) and not self._callers

    def _refresh(self) -> None:
        """Before each request."""


class KeysInFile(Keys):
    """The keys that work are those on the file's good lines now.

    To keep the last good list instead would let one typing error undo a revocation.
    """

    def __init__(self, file: Path) -> None:
        super().__init__()
        self.source = f"--api-keys {file}"
        self._file = file
        if faults := self._take(key_file.read(file)):
            raise SetupError(f"{self.source}: {faults}")

    def _refresh(self) -> None:
        # Reading takes microseconds and, unlike a file's times, misses no kind of replacement.
        content = key_file.read(self._file)
        if content != self._content:
            faults = self._take(content) or "read again"
            _log.warning("%s: %s. Keys that work: %d", self.source, faults, len(self._callers))

    def _take(self, content: bytes | str) -> str:
        """Tells the first few faults."""
        self._content = content
        names, faults = key_file.parse(content) if isinstance(content, bytes) else ({}, [content])
        self._callers = [
            Caller(name, _digest(key.encode()), has_own_cache=True) for key, name in names.items()
        ]
        return "; ".join(faults[:3])


def read_keys(file: Path | None = None) -> Keys:
    """From the file of --api-keys, or else from the environment."""
    if file is None:
        return Keys(api_key())
    if KEY_VARIABLE in os.environ:
        raise SetupError(f"give --api-keys or {KEY_VARIABLE}, not both; put its key in the file")
    return KeysInFile(file)


def api_key(variable: str = KEY_VARIABLE) -> str:
    """The key, or "" if the user has set none."""
    value = os.environ.get(variable)
    if value is None:
        return ""
    # A secret that was made from a file often ends with a line break, which no header can hold.
    key = value.strip()
    if not key:  # as from `-e TRITON_LM_API_KEY=$KEY` with no KEY
        raise SetupError(f"{variable} is set but empty; give it a key, or unset it to use none")
    return key


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()
