"""The files through which one user's processes tell each other what they hold on a card.

A card's folder has two files for each holder. KEY.json is its Holder, and KEY.alive is locked for
as long as it lives, so a process that is killed drops out by itself.
"""

import fcntl
import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import BinaryIO

from ...api.errors import SetupError
from .plan import Holder, Wants

# Triton cannot run without this folder, and containers can share it. Servers do not share TMPDIR.
ROOT = Path("/dev/shm")


class Ledger:
    """One holder's view of one card's files."""

    def __init__(self, card_id: str, key: str) -> None:
        self._folder = _private_folder() / card_id
        self._folder.mkdir(exist_ok=True)
        self._key = key
        self._alive: BinaryIO | None = None

    @contextmanager
    def turn(self, wait: bool) -> Iterator[bool]:
        """Yields whether it got the turn. Only the holder that has it may take more memory."""
        with (self._folder / "turn").open("ab") as file:
            yield _lock(file, fcntl.LOCK_EX, wait)

    def read(self) -> dict[str, Holder]:
        """The living holders, by key."""
        holders = {}
        for entry in sorted(self._folder.glob("*.json")):
            # The holder may leave at any moment.
            with suppress(FileNotFoundError), entry.with_suffix(".alive").open("rb") as alive:
                if _lock(alive, fcntl.LOCK_SH, wait=False):
                    self._remove(entry.stem)
                    continue
                fields = json.loads(entry.read_bytes())
                holders[entry.stem] = Holder(**fields | {"wants": Wants(*fields["wants"])})
        return holders

    def write(self, holder: Holder) -> None:
        path = self._folder / self._key
        if self._alive is None:
            self._alive = path.with_suffix(".alive").open("ab")
            _lock(self._alive, fcntl.LOCK_EX, wait=True)
        path.write_text(json.dumps(asdict(holder)), "ascii")
        path.replace(path.with_suffix(".json"))  # in one step, so that no reader sees a part

    def close(self) -> None:
        if self._alive is not None:
            self._remove(self._key)
            self._alive.close()

    def _remove(self, key: str) -> None:
        for suffix in (".json", ".alive"):
            (self._folder / key).with_suffix(suffix).unlink(missing_ok=True)


def _lock(file: BinaryIO, kind: int, wait: bool) -> bool:
    """Whether it got the lock, which lasts until the file is closed."""
    try:
        fcntl.flock(file, kind if wait else kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _private_folder() -> Path:
    """Whoever can write there can shrink our caches, and hold up our loads."""
    folder = ROOT / f"triton-lm-gpus-{os.geteuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise SetupError(f"{folder} must be a folder that only this user can open; remove it")
    return folder
