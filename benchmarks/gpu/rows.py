"""Measures one row of the report: one system, on one shape, in one precision."""

import logging
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

from triton_lm.api.request import Request
from triton_lm.api.settings import Settings
from triton_lm.engine.loop import Engine
from triton_lm.engine.startup import complete, open_engine
from triton_lm.kernels.table import Kernels
from triton_lm.model.machine import give_back_memory
from triton_lm.model.precision import TRAITS

from ..common import bandwidth
from .checkpoints import DEVICE, FORCED, PROMPT, TINY, save_random
from .systems import PEERS, Job, System, ours

OURS = "triton-lm"
SAMPLED = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1}


class Sizes(NamedTuple):
    tokens: int = 64  # in a prompt, and in an answer
    crowds: tuple[int, int] = (64, 256)
    long_prompt: int = 8000
    arrivals_a_second: float = 32
    patience: float = 4  # the seconds after which a workload is not run again


TINY_SIZES = Sizes(4, (2, 4), 64, 1000, 0)


@cache
def _bandwidth() -> float:
    return bandwidth(DEVICE)


def describe_device() -> tuple[str, bool]:
    """A line about the device, and whether it has bf16."""
    card = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    bf16 = DEVICE == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False)
    versions = f"torch {torch.__version__}, triton {triton.__version__}"
    return f"{card}: {_bandwidth() / 1e9:.0f} GB/s measured, {versions}", bf16


def jobs(count: int, length: int, num_tokens: int) -> list[Job]:
    rng = random.Random(0)
    return [Job(rng.choices(range(3, 500), k=length), num_tokens) for _ in range(count)]


def _best(run: Callable[[], float], sizes: Sizes, runs: int = 3) -> float:
    """The least of a few times. A slow system gets fewer runs, to keep the report short."""
    deadline, times = time.monotonic() + sizes.patience, [run()]
    while len(times) < runs and time.monotonic() < deadline:
        times.append(run())
    return min(times)


def decoding_rate(system: System, length: int, sizes: Sizes) -> float:
    """Tokens a second for one request, without its prefill. NaN if noise hides the difference."""
    system.serve(jobs(1, length, 4))
    prefill, whole = (
        _best(lambda n=n: system.serve(jobs(1, length, n))[0], sizes) for n in (1, sizes.tokens + 1)
    )
    return sizes.tokens / (whole - prefill) if whole > prefill else math.nan


def crowd_rate(system: System, count: int, sizes: Sizes) -> float:
    """Tokens a second over requests that arrive together, with their prefill."""
    system.serve(jobs(count, sizes.tokens, 2))
    crowd = jobs(count, sizes.tokens, sizes.tokens)
    return count * sizes.tokens / _best(lambda: max(system.serve(crowd)), sizes)


def arrivals_rate(system: System, sizes: Sizes) -> float:
    """The median request's tokens a second, from its arrival, while others keep arriving."""
    rng, count = random.Random(0), sizes.crowds[0]
    times = accumulate(rng.expovariate(sizes.arrivals_a_second) for _ in range(count))
    arrivals = [
        Job(job.prompt[: rng.randint(sizes.tokens // 2, len(job.prompt))], sizes.tokens, due)
        for job, due in zip(jobs(count, 8 * sizes.tokens, 0), times, strict=True)
    ]
    return sizes.tokens / _best(lambda: statistics.median(system.serve(arrivals)), sizes, runs=2)


def _greedy_rates(system: System, sizes: Sizes) -> dict[str, Any]:
    return {
        "one": round(decoding_rate(system, sizes.tokens, sizes), 1),
        "64": round(crowd_rate(system, sizes.crowds[0], sizes)),
        "256": round(crowd_rate(system, sizes.crowds[1], sizes)),
        "arrivals": round(arrivals_rate(system, sizes), 1),
        "long": round(decoding_rate(system, sizes.long_prompt, sizes), 1),
    }


def _log_prob_error(engine: Engine, expected: torch.Tensor) -> float:
    """The mean error over a scored prompt and some decoding steps."""
    forcing = {"logit_bias": {FORCED[0]: 100}, "max_tokens": len(FORCED), "temperature": 0}
    request = Request(input_ids=tuple(PROMPT), return_prompt_log_probs=True, **forcing)
    ((output,),) = complete(engine, [request])
    got = torch.tensor([token.log_prob for token in output.prompt[1:] + output.tokens])
    return float((got - expected).abs().mean())


def _paths(runner: Any) -> str:
    kernels = sum(it is not getattr(Kernels, n) for n, it in vars(runner.loaded.kernels).items())
    limits = [str(graphs.buckets[-1]) for graphs in getattr(runner, "graphs", {}).values()]
    graphs = f"to {' and '.join(limits)}" if limits else "off"
    return f"{runner.name}, {kernels} kernels, graphs {graphs}"


@contextmanager
def _compilations() -> Iterator[list[str]]:
    """Yields a problem for each kernel that Triton compiles inside."""
    problems: list[str] = []
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = lambda fn, **_: problems.append(
            f"{fn.name} compiled after the load"
        )
        yield problems


def measure(shape: str, precision: str, system: str, scratch: str) -> dict[str, str]:
    """The row's cells, by column."""
    folder, sizes = Path(scratch, shape), TINY_SIZES if shape in TINY else Sizes()
    expected, reads = save_random(shape, folder)[precision], _bandwidth()
    give_back_memory()
    logging.basicConfig()
    logging.getLogger("triton_lm").setLevel(logging.DEBUG)  # shows why a fast path was lost
    if system in PEERS:
        with PEERS[system][0](str(folder), precision) as peer:
            rates = _greedy_rates(peer, sizes)
            return {name: str(rate) for name, rate in rates.items()} | {"paths": peer.paths}
    settings = Settings(
        checkpoint=str(folder), precision=precision, prefix_cache=False, speculative_tokens=0
    )
    start = time.monotonic()
    with open_engine(settings) as engine, _compilations() as problems:
        cells: dict[str, Any] = {"load": round(time.monotonic() - start)}
        cells |= _greedy_rates(ours(engine, temperature=0), sizes)
        cells["sampled"] = round(crowd_rate(ours(engine, **SAMPLED), sizes.crowds[1], sizes))
        bound = TRAITS["bf16" if precision == "bf16" else "fp16"].bounds[0]
        if not (error := _log_prob_error(engine, expected)) <= bound:
            problems.append(f"the error is over {bound}")
        runner = engine.executor.runner
        size = runner.loaded.model.get_memory_footprint()
        step_bytes = size - runner.loaded.model.get_input_embeddings().weight.nbytes
        cells |= {
            "bandwidth": f"{cells['one'] * step_bytes / reads:.0%}",
            "error": f"{error:.3f}",
            "GiB": f"{size / 2**30:.2f}",
            "paths": _paths(runner),
            "problem": "; ".join(runner.loaded.fallbacks + problems),
        }
    return {name: str(value) for name, value in cells.items()}
