"""Rank 0's watch over its followers: it starts them, waits for them, and finds one that fails."""

import socket
import subprocess
import threading
import time
from datetime import timedelta

from torch._C._distributed_c10d import Store, TCPStore

from ...api.errors import SetupError, first_line
from ...api.settings import Settings, parse_address
from ...layers.collectives import collectives
from ...logs import log
from . import keys
from .group import BEAT_SECONDS, abort_collectives, fingerprint
from .launch import Member, start_follower

_HANG_SECONDS = 20  # with no heartbeat from a follower, or no collective in a step
_LOADING_HANG_SECONDS = 60  # a load can keep the heartbeat's thread from running for longer


class Supervisor:
    """On the first failure it ends every rank, since no step can run without all of them."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._followers = range(1, settings.tensor_parallel)
        host, listener = _listen(settings.rank_address)
        num_local = settings.local_ranks or settings.tensor_parallel
        self.member = Member(0, 0, num_local, host, listener.getsockname()[1])
        # Only this object holds the store's server. Dropping it ends the followers' heartbeats.
        self._store: Store | None = TCPStore(
            host,
            self.member.port,
            None,
            True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        self._children: dict[int, subprocess.Popen[bytes]] = {}
        self._changes: dict[object, tuple[object, float]] = {}  # each value, and since when
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._closing = threading.Event()
        self._is_loading = True
        self.failure = ""
        self.is_in_step = False

    def start(self, model_dir: str) -> Store:
        """Returns a connection to the store, once every rank has joined."""
        try:
            for rank in range(1, self.member.num_local):
                member = self.member._replace(rank=rank, local_rank=rank)
                self._children[rank] = start_follower(self._settings, model_dir, member)
        finally:
            self._watcher.start()
        seconds = self._settings.join_timeout
        store = TCPStore(self.member.host, self.member.port, timeout=timedelta(seconds=seconds))
        ours = fingerprint(self._settings)
        deadline = time.monotonic() + seconds
        while absent := [r for r in self._followers if not store.check([keys.JOINED.format(r)])]:
            if time.monotonic() > deadline:
                raise SetupError(
                    f"rank {', '.join(map(str, absent))} did not join within {seconds} seconds; "
                    "check `triton-lm join` on its machine, or raise --join-timeout"
                )
            time.sleep(0.1)
        for rank in self._followers:
            theirs = store.get(keys.JOINED.format(rank)).decode()
            if theirs != ours:
                raise SetupError(
                    f"rank {rank} runs {theirs}, and rank 0 runs {ours}; make them equal"
                )
        store.set(keys.STARTING, "")
        return store

    def wait_for_loads(self, store: Store) -> None:
        """Call it once rank 0 has loaded its part."""
        store.set(keys.LOADED.format(0), "")
        while not store.check([keys.LOADED.format(rank) for rank in self._followers]):
            time.sleep(0.05)
        self._is_loading = False

    def fail(self, error: Exception) -> None:
        """End every rank after an error in rank 0. A follower's fault may be what caused it."""
        if isinstance(error, SetupError):
            self.failure = self.failure or str(error)
        self._watcher.join(6 * BEAT_SECONDS)
        self.failure = self.failure or f"a rank has failed or left: {first_line(error)}"
        self._watcher.join()

    def close(self) -> None:
        self._closing.set()
        self._watcher.join()

    def _watch(self) -> None:
        store = self._store
        assert store is not None
        while not (self.failure or self._closing.wait(BEAT_SECONDS / 5)):
            if failure := self._find_failure(store):
                self.failure = failure
        if self.failure:
            log.error("%s", self.failure)
        else:  # followers that hear this leave with the status 0
            store.set(keys.CLOSING, "")
            deadline = time.monotonic() + 4 * BEAT_SECONDS
            while store.add(keys.LEFT, 0) < len(self._followers) and time.monotonic() < deadline:
                time.sleep(0.05)
        for child in self._children.values():
            child.kill()
            child.wait()
        self._store = None
        if self.failure:
            abort_collectives()

    def _find_failure(self, store: Store) -> str:
        progress = {0: collectives.total()}
        limit = _LOADING_HANG_SECONDS if self._is_loading else _HANG_SECONDS
        for rank, child in self._children.items():  # first, as a death makes the others fail too
            if child.poll() is not None and not store.check([keys.ERROR.format(rank)]):
                return f"rank {rank} has ended with the status {child.returncode}"
        for rank in self._followers:
            if store.check([keys.ERROR.format(rank)]):
                return f"rank {rank} has failed: {store.get(keys.ERROR.format(rank)).decode()}"
            if store.check([keys.BEAT.format(rank)]):
                beat = store.get(keys.BEAT.format(rank))
                progress[rank] = int(beat.split()[0])
                if self._unchanged_for(rank, beat) > limit:
                    return f"rank {rank} has not answered for {limit} seconds"
        if self._is_loading:
            ranks = range(self._settings.tensor_parallel)
            late = [rank for rank in ranks if not store.check([keys.LOADED.format(rank)])]
            # The load ends with collectives, so ranks that are in step finish it together.
            if self._unchanged_for("late", late) > limit and 0 < len(late) <= len(self._followers):
                return (
                    f"rank {late[0]} is still loading {limit} seconds after another has finished; "
                    "look in the log for a fast path that only some ranks have lost"
                )
        is_in_step = self.is_in_step  # each step starts with a collective, its broadcast
        if self._unchanged_for("step", (is_in_step, progress[0])) > limit + 2 and is_in_step:
            behind = [rank for rank, count in progress.items() if count < max(progress.values())]
            who = f"rank {behind[0]}" if behind else "a rank"
            return f"{who} has held up a step for {limit} seconds"
        return ""

    def _unchanged_for(self, watched: object, value: object) -> float:
        if watched not in self._changes or self._changes[watched][0] != value:
            self._changes[watched] = value, time.monotonic()
        return time.monotonic() - self._changes[watched][1]


def _listen(address: str) -> tuple[str, socket.socket]:
    """Left to itself, the store would listen on every interface."""
    host, port = parse_address(address) if address else ("127.0.0.1", 0)
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        return host, socket.create_server((host, port), family=family)
    except OSError as error:
        raise SetupError(
            f"cannot listen on rank_address {address} ({error.strerror}); give an address of this "
            "machine, and unload a model that spans machines before loading it again"
        ) from None
