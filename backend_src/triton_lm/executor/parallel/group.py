"""What every rank does alike: join torch.distributed, and load its part of the model."""

import hashlib
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
import transformers
from torch._C._distributed_c10d import Store

from ...api.errors import SetupError
from ...api.settings import Settings
from ...devices.machine import cpu_limit, start_cuda
from ...loading.placement import gpus_for
from ...loading.shards.loader import ShardLoader
from ..local import LocalExecutor
from ..startup.build import ALONE, Tenancy, open_executor
from .channel import Channel
from .launch import Member

BEAT_SECONDS = 0.5
_CONNECT_TIMEOUT = timedelta(seconds=20)  # all ranks connect at the same moment
_LOAD_TIMEOUT = timedelta(hours=1)  # the first collective waits for the slowest rank's download


def fingerprint(settings: Settings) -> str:
    """Ranks must take the same decisions at load, or they would wait in different collectives."""
    package = Path(__file__).parents[2]
    sources = sorted(package.rglob("*.py"))
    code = hashlib.sha256(b"".join(map(Path.read_bytes, sources)))
    code.update(repr(settings.to_parameters()).encode())
    device = "CUDA" if gpus_for(settings) else "the CPU"
    versions = f"torch {torch.__version__} and transformers {transformers.__version__}"
    return f"the stamp {code.hexdigest()[:8]} with {versions} on {device}"


@contextmanager
def open_shard(
    settings: Settings, model_dir: str, member: Member, tenancy: Tenancy = ALONE
) -> Iterator[LocalExecutor]:
    """The executor of this rank's part, on its own GPU or with its share of the CPU."""
    on_gpu = bool(gpus_for(settings))
    threads = torch.get_num_threads()
    if not on_gpu:
        torch.set_num_threads(max(1, min(threads, cpu_limit() // member.num_local)))
    device = str(member.local_rank) if on_gpu else "cpu"
    own = replace(settings, tensor_parallel=1, local_ranks=0, rank_address="", device_map=device)
    tenancy = tenancy._replace(
        # Rank 0 cannot see the memory of other machines.
        resizable=tenancy.resizable and member.num_local == settings.tensor_parallel,
        share=1 if on_gpu else 1 / member.num_local,
        mirrors=tuple(range(1, member.num_local)) if on_gpu and not member.rank else (),
        follows=bool(member.rank),
    )
    try:
        with open_executor(own, model_dir, tenancy, ShardLoader) as opened:
            yield opened
    finally:
        torch.set_num_threads(threads)


def require_devices(settings: Settings, member: Member) -> None:
    count = len(gpus_for(settings))
    if 0 < count < member.num_local:
        raise SetupError(
            f"{member.num_local} ranks need a GPU each, and this machine has {count}; "
            "lower --tensor-parallel or --local-ranks"
        )


@contextmanager
def joined(store: Store, member: Member, settings: Settings) -> Iterator[Channel]:
    """Inside, torch.distributed's default group is that of the ranks."""
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # or they choose a public one
        if not settings.rank_address or variable not in os.environ:
            os.environ[variable] = _interface_towards(member.host, member.port)
    backend = "nccl" if gpus_for(settings) else "gloo"
    if backend == "nccl":
        start_cuda(member.local_rank)
    dist.init_process_group(
        backend, None, _CONNECT_TIMEOUT, settings.tensor_parallel, member.rank, store
    )
    try:
        channel = Channel(_CONNECT_TIMEOUT)
        world = dist.group.WORLD
        assert world is not None
        world.set_timeout(_LOAD_TIMEOUT)
        store.set_timeout(_LOAD_TIMEOUT)  # NCCL connects through it at the first collective
        yield channel
    finally:
        if backend == "gloo":  # NCCL would wait for ranks that are gone; it ends with the process
            dist.destroy_process_group()


def abort_collectives() -> None:
    """gloo gives up when a rank's connection closes, but NCCL has to be told.

    Its abort ends the running collectives at once, but returns only when every graph that holds one
    has been destroyed. That is up to the engine's thread, so nobody may wait for the abort.
    """
    if dist.group.WORLD is not None and dist.get_backend() == "nccl":
        threading.Thread(target=dist.group.WORLD.abort, daemon=True).start()


def _interface_towards(host: str, port: int) -> str:
    family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # sends nothing, and only chooses a route
        own = probe.getsockname()[0]
    interfaces = psutil.net_if_addrs()
    return next(name for name in interfaces if own in (entry.address for entry in interfaces[name]))
