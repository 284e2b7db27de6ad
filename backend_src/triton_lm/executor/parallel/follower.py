"""The program of every rank but 0. It ends, whatever it is doing, once rank 0 is gone.

It ends by `os._exit`, since an orderly exit would wait for the collective that is under way.
"""

import json
import logging
import os
import signal
import socket
import sys
import threading
import time
from dataclasses import replace
from datetime import timedelta
from typing import NoReturn

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store, TCPStore

from ...api.errors import first_line
from ...api.settings import Settings
from ...layers.collectives import collectives
from ...logs import log
from ...processes import calm_the_collector
from . import keys
from .group import BEAT_SECONDS, fingerprint, joined, open_shard, require_devices
from .launch import Member

_SILENCE_SECONDS = 30  # for which rank 0 may fail to answer
_LOADING_SILENCE_SECONDS = 90  # a load can keep the heartbeat's thread from running for a while


def main() -> NoReturn:
    parameters, model_dir, values, parent = json.loads(sys.argv[1])
    settings = Settings.from_parameters(parameters)
    member = Member(*values)
    logging.basicConfig(format=f"triton-lm rank {member.rank}: %(message)s")
    log.setLevel(logging.INFO)
    for number in (signal.SIGINT, signal.SIGTERM):  # Triton drains first, and rank 0 then ends us
        signal.signal(number, signal.SIG_IGN)
    _wait_for_leader(member, parent)
    _follow(settings, model_dir, member)


def _wait_for_leader(member: Member, parent: int) -> None:
    """For as long as the process that started this one lives: rank 0 itself, or `join`."""
    log.info("looking for rank 0 at %s:%d", member.host, member.port)
    while os.getppid() == parent:
        try:
            socket.create_connection((member.host, member.port), timeout=5).close()
            return
        except OSError:
            time.sleep(1)
    os._exit(1)


def _follow(settings: Settings, model_dir: str, member: Member) -> NoReturn:
    calm_the_collector()  # or each collection in the load would walk through all the imports
    signal.alarm(_SILENCE_SECONDS)
    store, beats = _connect(member), _connect(member)  # a connection serves one thread at a time
    if store.add(keys.CLAIMS.format(member.rank), 1) > 1:
        log.error("another process has this rank already")
        os._exit(1)
    loaded = threading.Event()
    threading.Thread(target=_beat, args=(beats, member.rank, loaded), daemon=True).start()
    try:
        require_devices(settings, member)
        store.set(keys.JOINED.format(member.rank), fingerprint(settings))
        store.wait([keys.STARTING], timedelta(seconds=settings.join_timeout + _SILENCE_SECONDS))
        with (
            joined(_connect(member), member, settings) as channel,
            open_shard(settings, model_dir, member) as executor,
            torch.inference_mode(),
        ):
            store.set(keys.LOADED.format(member.rank), "")
            loaded.set()
            while True:
                order = channel.receive()
                if isinstance(order, int):
                    executor.resize_cache(replace(executor.info.cache, num_blocks=order))
                else:
                    executor.runner.forward(order)
    except Exception as error:
        # A collective also fails when rank 0 leaves, and the heartbeat then knows why it did.
        time.sleep(2 * BEAT_SECONDS)
        log.error("%s", first_line(error))
        try:
            store.set(keys.ERROR.format(member.rank), first_line(error))
        finally:
            os._exit(1)


def _connect(member: Member) -> Store:
    return TCPStore(member.host, member.port, timeout=timedelta(seconds=_SILENCE_SECONDS))


def _beat(store: Store, rank: int, loaded: threading.Event) -> NoReturn:
    """Tell rank 0 how many collectives this rank has started."""
    try:
        while not store.check([keys.CLOSING]):
            # The alarm ends the process even while this thread is blocked.
            signal.alarm(_SILENCE_SECONDS if loaded.is_set() else _LOADING_SILENCE_SECONDS)
            store.set(keys.BEAT.format(rank), f"{collectives.total()} {time.monotonic()}")
            time.sleep(BEAT_SECONDS)
        store.add(keys.LEFT, 1)
    except dist.DistError:
        log.error("rank 0 is gone")
        os._exit(1)
    os._exit(0)
