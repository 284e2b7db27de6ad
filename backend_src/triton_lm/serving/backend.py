"""The class that Triton's Python backend loads."""

import gc
import json
import logging
import os
import threading
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from ..api.errors import SetupError, suggest
from ..api.loras import lora_names
from ..api.settings import Settings
from ..api.stamp import Stamp
from ..api.versions import edits_of, stamp_of
from ..checkpoint.files import native_path
from ..contracts import CONTRACTS
from .forwarder import Forwarder
from .instances import Instances
from .intake import Intake
from .metrics import exporting
from .peers import Peers
from .responder import Responder
from .rollout import mark_loaded, wait_for_engine
from .roster import Roster
from .source import Source
from .stats import Stats

log = logging.getLogger("triton_lm")

_CLOSE_SECONDS = 10
_CANNOT_CLOSE = (
    f"an instance has not closed after {_CLOSE_SECONDS} seconds. If `count` was lowered while it "
    "had requests, they and the load will never end: restart Triton, and restamp to lower `count`"
)


class _TritonLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        logger = pb_utils.Logger
        levels = {logging.INFO: logger.log_info, logging.WARNING: logger.log_warn}
        message = self.format(record).encode(errors="backslashreplace").decode()
        levels.get(record.levelno, logger.log_error)(message)


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        handler = _TritonLog()
        handler.setFormatter(
            logging.Formatter(f"{args['model_name'].replace('%', '%%')}: %(message)s")
        )
        log.handlers, log.propagate = [handler], False
        log.setLevel(logging.INFO)
        try:
            with ExitStack() as resources:
                self._start(args, resources)
                self._resources = resources.pop_all()
        except (SetupError, ModuleNotFoundError) as error:
            missing = isinstance(error, ModuleNotFoundError)
            remedy = "; install triton-lm in the Python that Triton uses" if missing else ""
            log.error("cannot load: %s%s", error, remedy)
            raise pb_utils.TritonModelException(f"{error}{remedy}") from None

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            self._intake.take(request)

    def is_ready(self) -> bool:
        """Triton 26.03 and later ask each instance before every BLS call, so it must not wait."""
        return self._source.is_ready()

    def finalize(self) -> None:
        """Triton 2.51 has stopped serving responses and BLS calls by now, so any late one hangs.

        We must not give up on it: if we return with one pending, the whole server crashes.
        """
        alarm = threading.Timer(_CLOSE_SECONDS, log.error, [_CANNOT_CLOSE])
        alarm.start()
        try:
            self._resources.close()
        finally:
            alarm.cancel()

    def _start(self, args: dict[str, str], resources: ExitStack) -> None:
        _check_numpy()
        config = json.loads(args["model_config"])
        folder = native_path(args["model_repository"]) / args["model_version"]
        stamp = _read_stamp(folder, config)
        if stamp.contract not in CONTRACTS:
            raise SetupError(f"unknown contract; {suggest(stamp.contract, CONTRACTS)}")
        # Work ends first, then its responses go out, and only then the last of their counts.
        closed_last = resources.enter_context(ExitStack())
        stats, holds_engine = Stats(), isinstance(stamp.source, Settings)
        responder = resources.enter_context(closing(Responder(stats if holds_engine else None)))
        source: Source
        if isinstance(stamp.source, Settings):
            source = _start_engine(stamp.source, args, stats)
        else:
            wait_for_engine(folder.parent.parent / stamp.source, int(folder.name))
            source = Forwarder(stamp.source, responder.flush, args["model_name"], folder)
        resources.enter_context(closing(source))
        # Only now: a stub that is loading could keep its peers waiting for answers.
        peers = closed_last.enter_context(closing(Peers(args["model_name"])))
        check = source.check
        if holds_engine:
            instances = Instances(peers, source, stats, args)
            labels = {"model": args["model_name"], "version": args["model_version"]}
            closed_last.enter_context(exporting(stats, instances, peers, labels))
            check = instances.check
        roster = closed_last.enter_context(closing(Roster(peers, args["model_version"], config)))
        check = roster.guarding(check)
        decoupled = pb_utils.using_decoupled_model_transaction_policy(config)
        contract, version = CONTRACTS[stamp.contract], args["model_version"]
        loras = lora_names(stamp.to_parameters())
        intake = Intake(contract, source, check, responder, peers, decoupled, version, loras)
        self._source, self._intake = source, resources.enter_context(closing(intake))
        resources.enter_context(mark_loaded())


def _read_stamp(folder: Path, config: dict[str, Any]) -> Stamp:
    """`folder` is that of the version which is loading."""
    parameters = {name: value["string_value"] for name, value in config["parameters"].items()}
    stamp = stamp_of(folder, parameters)
    if edits := ", ".join(edits_of(folder, parameters)):
        log.info("version %s takes these from the edited config.pbtxt: %s", folder.name, edits)
    return stamp


def _check_numpy() -> None:
    """With numpy 2, the stub of Triton 2.51 and older corrupts tensors without a word."""
    sent = np.array([1, 2, 3], np.int32)
    try:
        intact = np.array_equal(np.from_dlpack(pb_utils.Tensor("check", sent)), sent)
    except Exception:
        intact = False
    if not intact and not np.__version__.startswith("1."):
        raise SetupError(f"this Triton cannot use numpy {np.__version__}; pip install 'numpy<2'")


def _start_engine(settings: Settings, args: dict[str, str], stats: Stats) -> Source:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # These imports make many objects that live for good. A collector that walked through
    # them would slow the load, and later pause a step for a fifth of a second.
    gc.disable()
    from .worker import Worker  # imports torch, which a forwarding model must not

    gc.freeze()
    gc.enable()

    if settings.device_map == "auto" and args["model_instance_kind"] in ("GPU", "CPU"):
        gpu = args["model_instance_kind"] == "GPU"
        settings = replace(settings, device_map=args["model_instance_device_id"] if gpu else "cpu")
    return Worker(settings, args["model_name"], args["model_repository"], stats)
