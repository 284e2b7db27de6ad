"""Puts one instance of a stamped model together, and takes it apart in the reverse order."""

import json
import os
import resource
import sys
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils

from ..api.errors import SetupError, suggest
from ..api.settings import Settings
from ..api.stamp import Stamp
from ..api.versions import edits_of, stamp_of
from ..checkpoint.files import native_path
from ..contracts import CONTRACTS, GENERATING, POOLING
from ..logs import log
from ..processes import calm_the_collector, start_engine_process
from ..tracing import exporting_spans
from .forwarding import ForwardedCalls, Forwarder
from .generation import GenerationHandler
from .handler import Handler
from .instances import Instances, Status
from .metrics import exporting
from .peers import Peer, Peers
from .pooling import PoolingHandler
from .rollout import wait_for_engine
from .status import engine_status
from .stopping import Stopper
from .tensors import empty_tensor

_STAMPED_AT = os.stat(__file__).st_ctime_ns  # each stamp has its own copy of this file


@asynccontextmanager
async def open_model(args: dict[str, str]) -> AsyncIterator[Handler]:
    """`args` are those of `initialize`."""
    config = json.loads(args["model_config"])
    folder = native_path(args["model_repository"]) / args["model_version"]
    stamp = _read_stamp(folder, config)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)  # a forwarded call has a socket
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    async with AsyncExitStack() as resources:
        resources.enter_context(exporting_spans(f"triton-lm/{args['model_name']}"))
        if isinstance(stamp.source, Settings):
            opened = _with_engine(stamp.contract, stamp.source, args, config)
        else:
            opened = _forwarding(stamp.contract, folder.parents[1] / stamp.source, args, config)
        handler = await resources.enter_async_context(opened)
        resources.callback(empty_tensor.cache_clear)
        calm_the_collector()
        yield handler


@asynccontextmanager
async def _with_engine(
    contract: str, settings: Settings, args: dict[str, str], config: dict[str, Any]
) -> AsyncIterator[Handler]:
    child = start_engine_process()  # first, so that its imports run beside ours
    _import_transformers_without_torch()
    from ..engine.messages import Load
    from ..frontend.async_engine import open_async_engine
    from ..frontend.async_pooler import AsyncPooler, open_async_pooler

    if settings.device_map == "auto" and args["model_instance_kind"] == "GPU":
        settings = replace(settings, device_map=args["model_instance_device_id"])
    elif settings.device_map == "auto" and args["model_instance_kind"] == "CPU":
        settings = replace(settings, device_map="cpu")
    load = Load(settings, args["model_repository"], args["model_name"])
    open_engine = open_async_pooler if contract in POOLING else open_async_engine
    async with open_engine(load, child) as engine:
        stats = engine.stats

        def status() -> Status:
            return {"failure": str(engine.failure or ""), "loras": stats.loras, **stats.values}

        peers = Peers(_identity(args, config))
        instances = Instances(peers, config, status)
        forwarded = ForwardedCalls(engine, instances, engine.stats, peers)
        get_status = partial(engine_status, settings, stats, instances)
        handler: Handler
        if isinstance(engine, AsyncPooler):
            handler = PoolingHandler(POOLING[contract], engine, instances.check, get_status)
        else:
            handler = GenerationHandler(
                GENERATING[contract],
                engine,
                Stopper(peers),
                instances.check,
                is_decoupled=pb_utils.using_decoupled_model_transaction_policy(config),
                stats=engine.stats,
                get_status=get_status,
                lora_names=engine.lora_names,
            )
        labels = {"model": args["model_name"], "version": args["model_version"]}
        async with peers.joined(), exporting(engine.stats, instances, labels):
            yield handler
            await forwarded.drain()


@asynccontextmanager
async def _forwarding(
    contract: str, engine_dir: Path, args: dict[str, str], config: dict[str, Any]
) -> AsyncIterator[Handler]:
    peers = Peers(_identity(args, config))
    instances = Instances(peers, config, status=lambda: {"failure": ""})
    forwarder = Forwarder(engine_dir.name, peers)

    async def check_health() -> None:
        await instances.check()
        await forwarder.check()

    is_decoupled = pb_utils.using_decoupled_model_transaction_policy(config)
    stopper = Stopper(peers)
    handler = GenerationHandler(
        GENERATING[contract], forwarder, stopper, check_health, is_decoupled
    )
    async with peers.joined():
        await wait_for_engine(engine_dir, peers)
        yield handler


def _read_stamp(folder: Path, config: dict[str, Any]) -> Stamp:
    """`folder` is that of the version which is loading."""
    parameters = {name: value["string_value"] for name, value in config["parameters"].items()}
    stamp = stamp_of(folder, parameters)
    if stamp.contract not in CONTRACTS:
        raise SetupError(f"unknown contract; {suggest(stamp.contract, CONTRACTS)}")
    task = stamp.source.task if isinstance(stamp.source, Settings) else "generate"
    if task != (stamp.contract if stamp.contract in POOLING else "generate"):
        raise SetupError(
            f"the contract {stamp.contract} does not serve the task {task}; stamp the model again"
        )
    if edits := ", ".join(edits_of(folder, parameters)):
        log.info("version %s takes these from the edited config.pbtxt: %s", folder.name, edits)
    return stamp


def _identity(args: dict[str, str], config: dict[str, Any]) -> Peer:
    # If only `instance_group` changes, Triton keeps the instances that it has.
    load = [args["model_version"], _STAMPED_AT, config | {"instance_group": None}]
    return Peer(
        pid=os.getpid(),
        model=args["model_name"],
        version=int(args["model_version"]),
        instance=f"{args['model_instance_name']} on device {args['model_instance_device_id']}",
        load=blake2b(json.dumps(load, sort_keys=True).encode(), digest_size=16).hexdigest(),
        loaded_at=time.monotonic(),
    )


def _import_transformers_without_torch() -> None:
    """Its tokenizers import torch if they can, which takes seconds and hundreds of MB.

    It looks only once, so a checkpoint's own tokenizer code can still import torch later.
    """
    if "torch" in sys.modules:  # an edited model.py has imported it
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # "PyTorch was not found"
    try:
        import transformers

        transformers.is_torch_available()
    finally:
        del sys.modules["torch"]
