"""What the benchmarks share: text, servers, the hardware's limits and summaries."""

import inspect
import os
import socket
import statistics
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory

from triton_lm.cli.main import main as triton_lm
from triton_lm.cli.process import Address, Server, run_server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Real prose and real code that every Python has.
PROSE = " ".join(" ".join(topics[name] for name in ("types", "specialnames", "compound")).split())
CODE = inspect.getsource(textwrap)


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


@contextmanager
def triton(checkpoint: str, *flags: str) -> Iterator[Server]:
    """A server with the checkpoint stamped as "m"."""
    with TemporaryDirectory() as repository, open(os.devnull, "w") as nowhere:
        with redirect_stdout(nowhere):
            if triton_lm(["build", checkpoint, "--name", "m", "--output", repository, *flags]):
                raise SystemExit(1)
        with run_server(
            Path(repository), Address("127.0.0.1", *free_ports(3)), [], nowhere
        ) as server:
            yield server


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def bandwidth(device: str) -> float:
    """Bytes a second that the device reads."""
    import torch

    data = torch.ones(1 << (29 if device == "cuda" else 27), device=device)
    return data.nbytes / min(timed(lambda: data.sum().item()) for _ in range(8))


def cpu_flops() -> float:
    """The fp32 rate of torch's fastest large matrix product."""
    import torch

    x = torch.randn(2048, 2048)
    weight = torch.ops.mkldnn._reorder_linear_weight(x, 2048)
    ways = (
        lambda: x @ x,
        lambda: torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], ""),
    )
    return 2 * 2048**3 / min(timed(way) for way in ways for _ in range(5))


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.4g} ({min(values):.4g} to {max(values):.4g})"
