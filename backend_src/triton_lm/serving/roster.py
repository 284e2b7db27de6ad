"""Notices that another instance of this model has died, which Triton before 26.03 does not.

An instance greets the others when it has loaded, and takes its leave when Triton closes it. One
that is gone without having left is dead. So is one that the config counts and that never greeted,
since Triton sends no request before all of them have loaded.
"""

import json
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from hashlib import blake2b
from typing import Any

from ..api.errors import RequestError
from .peers import ANSWER_SECONDS, Peers

_STAMPED_AT = os.stat(__file__).st_ctime_ns  # each stamp has its own copy of this file


class Roster:
    """The instances that Triton loaded with this one, or added when only `count` was raised."""

    def __init__(self, peers: Peers, version: str, config: dict[str, Any]) -> None:
        self._peers = peers
        # A reload's instances run beside the old ones for a while, and answer only for each other.
        same_load = [version, _STAMPED_AT, config | {"instance_group": None}]
        self._load = blake2b(json.dumps(same_load, sort_keys=True).encode()).hexdigest()
        self._introduction = f"{self._load} {os.getpid()}".encode()
        self._configured = sum(
            group["count"] * max(1, len(group["gpus"])) for group in config["instance_group"]
        )
        self._lock = threading.Lock()
        self._met = {os.getpid()}
        self._left: set[int] = set()
        peers.handlers.update(greet=self._on_greeting, leave=self._on_leaving)
        for pid in peers.pids:
            with suppress(TimeoutError):  # it reads the greeting when it runs again
                self._greet(pid)

    def guarding(self, check: Callable[[], None]) -> Callable[[], None]:
        """A health check that first requires every instance to be alive."""

        def check_all() -> None:
            self._require_all()
            check()

        return check_all

    def close(self) -> None:
        for pid in self._peers.pids:
            with suppress(TimeoutError):
                self._peers.ask(pid, "leave", self._introduction)

    def _require_all(self) -> None:
        with self._lock:  # first, since one that greets during the round below is not in it
            expected = max(self._configured, len(self._met))
        try:
            alive = {os.getpid(), *filter(self._greet, self._peers.pids)}
        except TimeoutError:
            problem = f"an instance did not answer within {ANSWER_SECONDS:g} seconds"
            raise RequestError("", problem, "UNAVAILABLE") from None
        with self._lock:  # last, since one may leave during that round
            accounted_for = len(alive | self._left)
        if accounted_for < expected:
            problem = "an instance's process has died; was it out of memory? Restart Triton"
            raise RequestError("", problem, "UNAVAILABLE")

    def _greet(self, pid: int) -> bool:
        """Whether that process is alive, and is one of ours."""
        return self._note(self._peers.ask(pid, "greet", self._introduction), self._met)

    def _on_greeting(self, introduction: bytes) -> bytes:
        self._note(introduction, self._met)
        return self._introduction

    def _on_leaving(self, introduction: bytes) -> bytes:
        self._note(introduction, self._met)
        self._note(introduction, self._left)
        return b""

    def _note(self, introduction: bytes, pids: set[int]) -> bool:
        load, _, pid = introduction.decode().partition(" ")
        if load != self._load:
            return False
        with self._lock:
            pids.add(int(pid))
        return True
