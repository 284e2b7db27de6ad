"""The bare engine beside its peers. A row is one system, on one shape, in one precision."""

import math
import random
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
import triton

from triton_lm.api.request import Request
from triton_lm.api.settings import Settings
from triton_lm.devices.machine import give_back_memory
from triton_lm.frontend.engine import Engine, complete
from triton_lm.layers.experts import is_mixture
from triton_lm.quantization.precision import TRAITS

from .checkpoints import FORCED, PROMPT, STORED, save_random, save_stored
from .fast_paths import in_use, watched_engine
from .machine import Workspace, bytes_a_second
from .packers import lacking_package
from .reference import mean_error
from .report import Cells, Row
from .systems import PEERS, Job, System, jobs, ours

# docs/gpu-check.md explains each.
COLUMNS = {"one": "6.1f", "bandwidth": "9.0%", "64": "6.0f", "256": "6.0f", "sampled": "7.0f"}
COLUMNS |= {"arrivals": "8.1f", "long": "6.1f", "error": "6.3f", "GiB": "5.2f", "load": "4.0f"}
COLUMNS |= {"paths": "0"}
OURS = "triton-lm"
SAMPLED = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1}


class Sizes(NamedTuple):
    tokens: int = 64  # in a prompt, and in an answer
    crowds: tuple[int, int] = (64, 256)
    long_prompt: int = 8000
    arrivals_a_second: float = 32
    patience: float = 4  # the seconds after which a workload is not run again


TINY_SIZES = Sizes(4, (2, 4), 64, 1000, 0)
_ATTEMPTS = 10
_ROUTING_ERROR = 0.1  # rounding sends some of a mixture's tokens to other experts


def _best(run: Callable[[], float], sizes: Sizes, runs: int = 3) -> float:
    """The least of a few times. A slow system gets fewer runs, to keep the report short."""
    deadline, times = time.monotonic() + sizes.patience, [run()]
    while len(times) < runs and time.monotonic() < deadline:
        times.append(run())
    return min(times)


def decoding_rate(system: System, length: int, sizes: Sizes) -> float:
    """Tokens a second for one request, without its prefill. NaN if noise always hides it."""
    system.serve(jobs(1, length, 4))
    for _ in range(_ATTEMPTS):
        prefill = _best(lambda: system.serve(jobs(1, length, 1))[0], sizes)
        whole = _best(lambda: system.serve(jobs(1, length, sizes.tokens + 1))[0], sizes)
        if whole > prefill:
            return sizes.tokens / (whole - prefill)
    return math.nan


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


def _greedy_rates(system: System, sizes: Sizes) -> Cells:
    return {
        "one": decoding_rate(system, sizes.tokens, sizes),
        "64": crowd_rate(system, sizes.crowds[0], sizes),
        "256": crowd_rate(system, sizes.crowds[1], sizes),
        "arrivals": arrivals_rate(system, sizes),
        "long": decoding_rate(system, sizes.long_prompt, sizes),
    }


def _log_prob_error(engine: Engine, expected: torch.Tensor) -> float:
    """The mean error over a scored prompt and some decoding steps."""
    forcing = {"logit_bias": {FORCED[0]: 100}, "max_tokens": len(FORCED), "temperature": 0}
    request = Request(input_ids=tuple(PROMPT), return_prompt_log_probs=True, **forcing)
    ((output,),) = complete(engine, [request])
    return mean_error([token.log_prob for token in output.prompt[1:] + output.tokens], expected)


@contextmanager
def _compilations() -> Iterator[list[str]]:
    """Yields a problem for each kernel that Triton compiles inside."""
    problems: list[str] = []
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = lambda fn, **_: problems.append(
            f"{fn.name} compiled after the load"
        )
        yield problems


def measure(workspace: Workspace, shape: str, precision: str, system: str) -> Row:
    workspace.prepare_process()
    name = f"{shape} {precision} {system}"
    sizes = TINY_SIZES if workspace.tiny else Sizes()
    if lacking := lacking_package(precision):
        return Row(name, missing=lacking)
    if precision in STORED:
        with TemporaryDirectory(dir=workspace.scratch) as scratch:
            expected = save_stored(shape, precision, Path(scratch))
            return _measure(name, Path(scratch), "auto", system, sizes, expected)
    folder = workspace.scratch / shape
    return _measure(name, folder, precision, system, sizes, save_random(shape, folder)[precision])


def _measure(
    name: str, folder: Path, precision: str, system: str, sizes: Sizes, expected: torch.Tensor
) -> Row:
    reads = bytes_a_second()
    give_back_memory()
    if system in PEERS:
        with PEERS[system][0](str(folder), precision) as peer:
            return Row(name, _greedy_rates(peer, sizes) | {"paths": peer.paths})
    settings = Settings(
        checkpoint=str(folder), precision=precision, prefix_cache=False, speculative_tokens=0
    )
    start = time.monotonic()
    with watched_engine(settings) as (engine, lost), _compilations() as problems:
        cells: Cells = {"load": time.monotonic() - start}
        cells |= _greedy_rates(ours(engine, temperature=0), sizes)
        cells["sampled"] = crowd_rate(ours(engine, **SAMPLED), sizes.crowds[1], sizes)
        model = engine.core.executor.runner.loaded.model
        size = model.get_memory_footprint()
        limit = TRAITS["bf16" if precision in ("bf16", "auto") else "fp16"].bounds[0]
        if is_mixture(model):  # a step reads only some of its weights
            limit += _ROUTING_ERROR
        else:
            token_table = sum(x.nbytes for x in model.get_input_embeddings().parameters())
            cells["bandwidth"] = cells["one"] * (size - token_table) / reads
        error = _log_prob_error(engine, expected)
        if error > limit:
            problems.append(f"the error is over {limit}")
        cells |= {"error": error, "GiB": size / 2**30, "paths": in_use(engine)}
    return Row(name, cells, lost + problems)
