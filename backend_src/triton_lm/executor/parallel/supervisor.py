"""Rank 0's watch over its followers: it starts them, waits for them, and finds one that fails."""

import logging
import socket
import subprocess
import threading
import time
from datetime import timedelta

from torch._C._distributed_c10d import Store, TCPStore

from ...api.errors import SetupError, first_line
from ...api.settings import Settings, parse_address
from ...model.shards.layers import collectives
from .group import BEAT, BEAT_SECONDS, CLOSING, ERROR, JOINED, LEFT, fingerprint
from .launch import Seat, start_follower

log = logging.getLogger("triton_lm")

_HANG_SECONDS = 20  # with no heartbeat from a follower, or no collective in a step
_LOADING_HANG_SECONDS = 60  # a load can keep the heartbeat's thread from running for longer


class Supervisor:
    """On the first failure it ends every rank, since no step can run without all of them."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._followers = settings, range(1, settings.tensor_parallel)
        host, listener = _listen(settings.rank_address)
        num_local = settings.local_ranks or settings.tensor_parallel
        self.seat = Seat(0, 0, num_local, host, listener.getsockname()[1])
        # Only this object holds the store's server, so dropping it wakes all that wait on it.
        self._store: Store | None = TCPStore(
            host,
            self.seat.port,
            None,
            True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        self._children: dict[int, subprocess.Popen[bytes]] = {}
        self._changes: dict[int, tuple[object, float]] = {}  # by rank: its last sign, and when
        self._closing, self._watcher = (
            threading.Event(),
            threading.Thread(target=self._watch, daemon=True),
        )
        self.failure, self.is_loading = "", True
        self.step: int | None = None  # the number of the step that runs

    def start(self, model_dir: str) -> Store:
        """Returns a connection to the store, once every rank has joined."""
        try:
            for rank in range(1, self.seat.num_local):
                seat = self.seat._replace(rank=rank, local_rank=rank)
                self._children[rank] = start_follower(self._settings, model_dir, seat)
        finally:
            self._watcher.start()
        seconds = self._settings.join_timeout
        store = TCPStore(self.seat.host, self.seat.port, timeout=timedelta(seconds=seconds))
        ours, deadline = fingerprint(self._settings), time.monotonic() + seconds
        while absent := [r for r in self._followers if not store.check([JOINED.format(r)])]:
            if time.monotonic() > deadline:
                raise SetupError(
                    f"rank {', '.join(map(str, absent))} did not join within {seconds} seconds; "
                    "check `triton-lm join` on its machine, or raise --join-timeout"
                )
            time.sleep(0.1)
        for rank in self._followers:
            if (theirs := store.get(JOINED.format(rank)).decode()) != ours:
                raise SetupError(
                    f"rank {rank} runs {theirs}, and rank 0 runs {ours}; make them equal"
                )
        return store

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
            store.set(CLOSING, "")
            deadline = time.monotonic() + 4 * BEAT_SECONDS
            while store.add(LEFT, 0) < len(self._followers) and time.monotonic() < deadline:
                time.sleep(0.05)
        for child in self._children.values():
            child.kill()
            child.wait()
        self._store = None

    def _find_failure(self, store: Store) -> str:
        progress = {0: collectives.total()}
        limit = _LOADING_HANG_SECONDS if self.is_loading else _HANG_SECONDS
        for rank, child in self._children.items():  # first, as a death makes the others fail too
            if (status := child.poll()) is not None and not store.check([ERROR.format(rank)]):
                return f"rank {rank} has ended with the status {status}"
        for rank in self._followers:
            if store.check([ERROR.format(rank)]):
                return f"rank {rank} has failed: {store.get(ERROR.format(rank)).decode()}"
            if store.check([BEAT.format(rank)]):
                progress[rank] = int((beat := store.get(BEAT.format(rank))).split()[0])
                if self._unchanged_for(rank, beat) > limit:
                    return f"rank {rank} has not answered for {limit} seconds"
        step = self.step
        if self._unchanged_for(0, (step, progress[0])) > limit + 2 and step is not None:
            last = min(progress, key=progress.__getitem__)
            return f"rank {last} has held up a step for {limit} seconds"
        return ""

    def _unchanged_for(self, rank: int, sign: object) -> float:
        if rank not in self._changes or self._changes[rank][0] != sign:
            self._changes[rank] = sign, time.monotonic()
        return time.monotonic() - self._changes[rank][1]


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
