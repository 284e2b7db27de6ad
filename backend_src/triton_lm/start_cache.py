"""Results that one start keeps for the next, in the user's cache folder.

An entry that is missing, damaged or another user's is a miss, and one that cannot be written is
dropped. So nothing here raises, and the folder can be deleted at any time.
"""

import functools
import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path

SWITCH = "TRITON_LM_START_CACHE"  # "off" reads and writes nothing
_DIGEST_BYTES = sha256().digest_size
_MAX_IDLE_SECONDS = 30 * 24 * 3600
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{16})?")  # or that of a draft


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "triton-lm")


def read_own(path: Path) -> bytes | None:
    """None unless it is a plain file that only this user can write, since it may hold code."""

    def opener(name: str, flags: int) -> int:  # a link may lead anywhere, and a pipe would block
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK)

    with suppress(OSError), open(path, "rb", opener=opener) as file:
        status = os.fstat(file.fileno())
        others_can_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        if stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid() and not others_can_write:
            return file.read()
    return None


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
        content = read_own(self.path) or b""
        value = content[_DIGEST_BYTES:]
        return value if content[:_DIGEST_BYTES] == self._digest(value) else None

    def write(self, value: bytes) -> bool:
        """Returns whether it could. Another process sees the whole entry or none of it."""
        draft = self.path.with_suffix(f".{os.urandom(8).hex()}")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            _delete_idle(self.path.parent)
            with open(draft, "xb", opener=functools.partial(os.open, mode=0o600)) as file:
                file.write(self._digest(value) + value)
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


@functools.cache  # once in a process
def _delete_idle(folder: Path) -> None:
    """Every upgrade and every change of a setting leaves entries that nothing will read again."""
    oldest_allowed = time.time() - _MAX_IDLE_SECONDS
    for path in folder.iterdir():
        with suppress(OSError):
            status = path.lstat()
            is_idle = max(status.st_atime, status.st_mtime) < oldest_allowed
            if is_idle and _ENTRY_NAME.fullmatch(path.name):
                path.unlink()
