"""Results that one start keeps for the next, in the user's cache folder.

An entry that is missing, damaged or another user's is a miss, and one that cannot be written is
dropped. So nothing here raises, and the folder can be deleted at any time.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path

SWITCH = "TRITON_LM_START_CACHE"  # "off" reads and writes nothing
_DIGEST_BYTES = sha256().digest_size


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "triton-lm")


def is_on() -> bool:
    return os.environ.get(SWITCH, "").lower() not in ("off", "0", "false")


@contextmanager
def switched_off() -> Iterator[None]:
    """Also for the processes that start inside."""
    before = os.environ.get(SWITCH, "")
    os.environ[SWITCH] = "off"
    try:
        yield
    finally:
        os.environ[SWITCH] = before


class Entry:
    """Its file holds a digest of the key and the value, and then the value."""

    def __init__(self, kind: str, key: bytes) -> None:
        """`key` must hold everything that the value depends on."""
        self._key = sha256(key).digest()
        self.path = cache_folder() / kind / self._key.hex()

    def read(self) -> bytes | None:
        with suppress(OSError), open(self.path, "rb") as file:
            status = os.fstat(file.fileno())
            others_can_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
            if status.st_uid == os.geteuid() and not others_can_write:
                digest = file.read(_DIGEST_BYTES)
                value = file.read()
                if digest == self._digest(value):
                    return value
        return None

    def write(self, value: bytes) -> bool:
        """Returns whether it could. Another process sees the whole entry or none of it."""
        draft = self.path.with_suffix(f".{os.urandom(8).hex()}")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            draft.touch(0o600, exist_ok=False)
            draft.write_bytes(self._digest(value) + value)
            draft.replace(self.path)
        except OSError:
            with suppress(OSError):
                draft.unlink()
            return False
        return True

    def delete(self) -> None:
        with suppress(OSError):
            self.path.unlink()

    def _digest(self, value: bytes) -> bytes:
        return sha256(self._key + value).digest()
