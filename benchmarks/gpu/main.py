"""Checks and measures triton-lm on this machine's GPU, with the most important things first.

It needs no network. A part that fails, crashes or hangs costs its own rows, and the rest still run.
"""

import argparse
import importlib.util
import re
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from triton_lm import start_cache
from triton_lm.cli.signals import stopping_on_signals

from ..isolation import Subprocess, TimedOut
from . import job, paths, pooling, products, speed, suite, sweep, table
from .checkpoints import DTYPES, SHAPES, STORED, TINY, is_measured_in
from .machine import Machine, Workspace, describe
from .reference import DEVICE
from .report import Columns, Report, Row
from .systems import PEERS

_SHORTEST_PART = 10  # seconds
# A part has hung once it has taken its limit, or a third of the run if that is more.
_LONG_LIMIT = 300
_SHORT_LIMIT = 180
_MEMORY_FOR_8B = 64 << 30  # the server and the bare engine each hold a copy
_OUT_OF_TIME = "out of time"


class Run:
    def __init__(
        self, args: argparse.Namespace, report: Report, workspace: Workspace, child: Subprocess
    ) -> None:
        self._report, self._workspace, self._child = report, workspace, child
        self._only = args.only
        self._deadline = time.monotonic() + args.seconds
        self._third = args.seconds / 3
        self._has_picked = False

    def everything(self, with_tests: bool, only_sweep: bool) -> None:
        try:
            machine = self._child.call(min(_SHORT_LIMIT, self._seconds_left()), describe)
        except RuntimeError as error:
            self._report.add(Row("the device", problems=[str(error)]))
            return
        self._report.write(machine.summary)
        if only_sweep:
            self._sweep(machine)
        else:
            self._checks(machine, with_tests)
        if not self._has_picked:
            self._report.add(Row("--only", problems=[f"{self._only.pattern!r} picks no part"]))

    def _checks(self, machine: Machine, with_tests: bool) -> None:
        self._main_job()
        self._speed(machine, "fp16")
        self._paths(machine)
        self._speed(machine, "int8")
        if with_tests:
            self._tests()
        self._table(machine)
        self._products(machine)

    def _main_job(self) -> None:
        name = f"{self._workspace.small_shape} main job"
        if self._picks(name):
            self._report.begin(name, job.COLUMNS)
            self._part(name, job.main_job, limit=_LONG_LIMIT, must_end=True)

    def _speed(self, machine: Machine, precision: str) -> None:
        is_large = machine.memory >= _MEMORY_FOR_8B and not self._workspace.tiny
        shape = "llama-8b" if is_large else self._workspace.small_shape
        name = f"{shape} {precision} speed"
        if self._picks(name):
            self._report.begin(name, speed.COLUMNS)
            self._part(name, speed.compare, shape, precision, limit=_LONG_LIMIT)

    def _paths(self, machine: Machine) -> None:
        names = {path: f"path: {path}" for path in paths.PATHS}
        wanted = [path for path, name in names.items() if self._picks(name)]
        instances = "path: count: 2 on one card, through Triton"
        if wanted or self._picks(instances) or self._picks(pooling.NAME):
            self._report.begin("other paths", paths.COLUMNS)
        for path in wanted:
            lacking = paths.lacking(path, machine)
            if lacking:
                self._report.add(Row(names[path], missing=lacking))
            else:
                self._part(names[path], paths.check_path, path, names[path])
        if self._picks(pooling.NAME):
            self._part(pooling.NAME, pooling.check_encoder)
        if self._picks(instances):
            self._part(instances, job.two_instances, instances)

    def _tests(self) -> None:
        self._report.begin("tests", suite.COLUMNS)
        seconds, is_cut_short = self._allowance(_LONG_LIMIT)
        if seconds < _SHORTEST_PART:
            self._report.add(Row("tests", missing=_OUT_OF_TIME))
            return
        self._child.stop()  # it still holds some of the card's memory
        for row in suite.run_tests(seconds, may_be_cut=is_cut_short):
            self._report.add(row)

    def _table(self, machine: Machine) -> None:
        systems = {table.OURS: (*DTYPES, *STORED)}
        systems |= {name: has for name, (_, has) in PEERS.items()}
        if not importlib.util.find_spec("vllm"):
            del systems["vLLM"]
        # If time runs out, it does so on the later shapes.
        wanted = [
            (shape, precision, system)
            for shape in (TINY if self._workspace.tiny else SHAPES)
            for system, precisions in systems.items()
            for precision in precisions
            if machine.has_bf16 or precision not in ("bf16", *STORED)
            if is_measured_in(shape, precision)
            if self._picks(f"{shape} {precision} {system}")
        ]
        if wanted:
            self._report.begin("the bare engine and its peers", table.COLUMNS)
        for shape, precision, system in wanted:
            name = f"{shape} {precision} {system}"
            is_peer = system in PEERS
            self._part(name, table.measure, shape, precision, system, is_peer=is_peer)
            if system == "vLLM":  # it keeps the GPU's memory
                self._child.stop()

    def _products(self, machine: Machine) -> None:
        parts = {}
        for name in products.NAMES:
            parts[f"products: {name}"] = products.ours, name
            if name in products.HUMMING:
                parts[f"products: {name}, humming"] = products.humming, name
        self._kernel_parts(machine, "µs for a layer's products", products.COLUMNS, parts)

    def _sweep(self, machine: Machine) -> None:
        parts = {f"tiles: {name}": (sweep.sweep, name) for name in sweep.NAMES}
        self._kernel_parts(machine, "other tiles", sweep.COLUMNS, parts)

    def _kernel_parts(
        self, machine: Machine, heading: str, columns: Columns, parts: dict[str, Any]
    ) -> None:
        wanted = {title: part for title, part in parts.items() if self._picks(title)}
        if wanted:
            self._report.begin(heading, columns)
        for title, (function, name) in wanted.items():
            if machine.gpus:
                self._part(title, function, name, title, is_peer=function is products.humming)
            else:
                self._report.add(Row(title, missing="it needs a GPU"))

    def _part(
        self,
        name: str,
        function: Callable[..., Any],
        *arguments: Any,
        limit: float = _SHORT_LIMIT,
        must_end: bool = False,
        is_peer: bool = False,
    ) -> None:
        """Reports the function's rows, and one more if it does not get to its end."""
        seconds, is_cut_short = self._allowance(limit)
        try:
            if seconds < _SHORTEST_PART:
                raise TimedOut(_OUT_OF_TIME)
            for row in self._child.stream(seconds, function, self._workspace, *arguments):
                self._report.add(row)
        except RuntimeError as error:
            if isinstance(error, TimedOut) and is_cut_short and not must_end:
                self._report.add(Row(name, missing=_OUT_OF_TIME))
            elif is_peer:
                self._report.add(Row(name, missing=f"the peer failed: {error}"))
            else:
                self._report.add(Row(name, problems=[str(error)]))

    def _seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def _allowance(self, limit: float) -> tuple[float, bool]:
        """The seconds for a part, and whether the end of the run makes them fewer than its due."""
        due = max(limit, self._third)
        left = self._seconds_left()
        return min(due, left), left < due

    def _picks(self, name: str) -> bool:
        is_picked = bool(self._only.search(name))
        self._has_picked |= is_picked
        return is_picked


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="tiny shapes, as without a GPU")
    parser.add_argument("--seconds", type=float, default=540, help="the time for everything")
    parser.add_argument(
        "--only",
        type=re.compile,
        default="",
        help="a regular expression that picks parts, as in 'main job', 'fp16 speed', 'path: LoRAs' "
        "or 'llama-8b (fp16|int8) triton-lm'",
    )
    parser.add_argument("--no-tests", action="store_true", help="leave out the test suite")
    parser.add_argument(
        "--sweep", action="store_true", help="time the quantized products on other tiles instead"
    )
    parser.add_argument(
        "--report",
        type=Path,
        default=Path("build/gpu-check.txt"),
        help="the file that gets each row as it comes; the log goes beside it, with .log added",
    )
    return parser


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    log = Path(f"{args.report}.log").absolute()
    with ExitStack() as stack:
        try:
            args.report.parent.mkdir(parents=True, exist_ok=True)
            report = Report(stack.enter_context(args.report.open("w", encoding="utf-8")))
            log.write_bytes(b"")
        except OSError as error:
            parser.error(f"cannot write --report: {error}")
        stack.enter_context(stopping_on_signals())
        stack.enter_context(start_cache.switched_off())  # so that every check runs
        scratch = Path(stack.enter_context(TemporaryDirectory()))
        child = Subprocess()
        stack.callback(child.stop)
        workspace = Workspace(scratch, log, tiny=args.tiny or DEVICE == "cpu")
        Run(args, report, workspace, child).everything(not args.no_tests, args.sweep)
        return report.finish()
