"""What serving costs: a model that takes almost no time, through Triton and the gateway.

Its rate is the most that any GPU could deliver to clients on this machine.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import psutil

from .common import free_ports, spread
from .gpu.checkpoints import save_model
from .gpu.client import Route, timed_streams
from .gpu.machine import ROOT

NEW_TOKENS = 200
WORKLOADS: dict[str, tuple[str, dict[str, Any]]] = {
    "Whole answers, greedy": ("triton", {"temperature": 0}),
    "Whole answers, top-p": ("triton", {"temperature": 0.8, "top_p": 0.9}),
    "/generate_stream": ("triton", {"temperature": 0, "stream": True}),
    "The gateway's stream": ("gateway", {"temperature": 0, "stream": True}),
}
_SERVE = "from triton_lm.cli.main import main; raise SystemExit(main())"


class Server(NamedTuple):
    process: psutil.Process  # of `serve`, which also runs the gateway
    routes: dict[str, Route]

    def cpu_seconds(self) -> dict[str, float]:
        (triton,) = (child for child in self.process.children() if child.name() == "tritonserver")
        parts = {
            "model": triton.children(recursive=True),
            "Triton": [triton],
            "gateway": [self.process],
        }
        return {
            name: sum(sum(process.cpu_times()[:2]) for process in processes)
            for name, processes in parts.items()
        }

    def cpu_seconds_once_idle(self) -> dict[str, float]:
        """Metrics are exported after the replies. That is part of their cost, and of no other's."""
        later = self.cpu_seconds()
        while True:
            earlier = later
            time.sleep(0.3)
            later = self.cpu_seconds()
            if sum(later.values()) - sum(earlier.values()) < 0.03:
                return later


@contextmanager
def serving(checkout: Path, checkpoint: Path) -> Iterator[Server]:
    ports = dict(zip(("http", "grpc", "metrics", "openai"), free_ports(4), strict=True))
    command = [sys.executable, "-c", _SERVE, "serve", str(checkpoint), "--name=m"]
    command += ["--device-map=cpu", "--speculative-tokens=0", "--max-batch-tokens=2048"]
    command += [f"--{service}-port={port}" for service, port in ports.items()]
    # One thread steps, as it does beside a GPU.
    settings = {"PYTHONPATH": str(checkout / "backend_src"), "OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=os.environ | settings, text=True, **pipes) as process:
        try:
            if not any("Ctrl-C" in line for line in process.stdout or ()):
                raise SystemExit(f"the server of {checkout} did not start")
            routes = {
                "triton": Route(ports["http"], "/v2/models/m/generate_stream"),
                "gateway": Route(ports["openai"], "/v1/completions"),
            }
            yield Server(psutil.Process(process.pid), routes)
        finally:
            process.terminate()


def measure(server: Server, workload: str, num_requests: int) -> dict[str, float]:
    route, style = WORKLOADS[workload]
    prompt = "input_ids" if route == "triton" else "prompt"
    shared = {"max_tokens": NEW_TOKENS, "ignore_eos": True, **style}
    bodies = [{prompt: [3 + i] * 16, **shared} for i in range(num_requests)]
    before = server.cpu_seconds()
    streams = timed_streams(server.routes[route], bodies)
    after = server.cpu_seconds_once_idle()
    times = [[seconds for seconds, _ in stream] for stream in streams]
    num_tokens = num_requests * NEW_TOKENS
    num_gaps = sum(len(stream) - 1 for stream in times)
    streaming_seconds = sum(stream[-1] - stream[0] for stream in times)
    return {
        "tokens/s": num_tokens / max(map(max, times)),
        "first chunk, ms": 1e3 * statistics.median(stream[0] for stream in times),
        "gap, ms": 1e3 * streaming_seconds / max(1, num_gaps),
        **{f"{part}, µs": 1e6 * (after[part] - before[part]) / num_tokens for part in before},
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--beside", type=Path, help="another checkout, which takes turns with this")
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    checkouts = {"this": ROOT} | ({"other": args.beside.absolute()} if args.beside else {})
    results: defaultdict[tuple[str, str], list[dict[str, float]]] = defaultdict(list)
    with TemporaryDirectory() as folder, ExitStack() as stack:
        save_model("llama-instant", Path(folder))
        servers = {
            name: stack.enter_context(serving(checkout, Path(folder)))
            for name, checkout in checkouts.items()
        }
        for _ in range(1 + args.rounds):
            for workload in WORKLOADS:
                for name, server in servers.items():
                    results[workload, name].append(measure(server, workload, args.requests))
    print("Medians and ranges. The last three columns are CPU time for each token.\n")
    columns = list(results[next(iter(results))][0])
    print("| Workload | Checkout |", " | ".join(columns), "|")
    for (workload, name), (_warm_up, *rounds) in results.items():
        cells = (spread([figures[column] for figures in rounds]) for column in columns)
        print(f"| {workload} | {name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
