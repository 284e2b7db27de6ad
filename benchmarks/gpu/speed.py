"""What serving costs: the same streams on the bare engine, through Triton and the gateway."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import numpy as np

from triton_lm.api.request import Request
from triton_lm.api.settings import Settings
from triton_lm.frontend.engine import Engine

from .checks import require
from .client import timed_streams
from .fast_paths import watched_engine
from .machine import Workspace
from .report import Cells, Row
from .server import Server, stamp, starting
from .systems import Job, jobs

COLUMNS = {
    "tokens/s": "8.0f",
    "of bare": "7.1%",
    "first ms": "8.1f",
    "gap ms": "7.1f",
    "p99 gap": "7.1f",
}
_BARE = "bare engine"
_CROWDS = (1, 64, 256)


class _Sizes(NamedTuple):
    prompt: int = 64
    answer: int = 128
    rounds: int = 3
    cache: str = "8GiB"  # the largest crowd needs 6 GiB in the largest shape


_TINY_SIZES = _Sizes(prompt=4, answer=8, rounds=1, cache="64MiB")


class _Stream(NamedTuple):
    times: list[float]  # of its chunks, in seconds since all the requests were sent
    num_tokens: int


def compare(workspace: Workspace, shape: str, precision: str) -> Iterator[Row]:
    workspace.prepare_process()
    sizes = _TINY_SIZES if workspace.tiny else _Sizes()
    checkpoint = workspace.checkpoint(shape)
    repository = workspace.scratch / f"speed-{precision}"
    flags = ("--no-prefix-cache", "--speculative-tokens=0", f"--kv-cache-memory={sizes.cache}")
    stamp(repository, checkpoint, precision, *flags)
    settings = Settings(
        checkpoint=str(checkpoint),
        precision=precision,
        prefix_cache=False,
        speculative_tokens=0,
        kv_cache_memory=sizes.cache,
    )
    with starting(repository, workspace.log) as server, watched_engine(settings) as (engine, lost):
        server.wait_until_ready()
        systems = {
            _BARE: partial(_on_engine, engine),
            "through Triton": partial(_through_triton, server, precision),
            "through the gateway": partial(_through_gateway, server, precision),
        }
        for count in _CROWDS:
            rounds = _in_turns(systems, count, sizes)
            for system in systems:
                cells = _summary(rounds[system], rounds[_BARE])
                problems = lost if system == _BARE else server.lost_fast_paths(precision)
                yield Row(f"{shape} {precision} {system}: {count} at once", cells, problems)


def _in_turns(
    systems: dict[str, Callable[[list[Job]], list[_Stream]]], count: int, sizes: _Sizes
) -> dict[str, list[list[_Stream]]]:
    """Each system's streams in each round."""
    for serve in systems.values():
        serve(jobs(count, sizes.prompt, 2))
    rounds: dict[str, list[list[_Stream]]] = {name: [] for name in systems}
    for _ in range(sizes.rounds):
        for name, serve in systems.items():
            streams = serve(jobs(count, sizes.prompt, sizes.answer))
            lengths = {stream.num_tokens for stream in streams}
            require(lengths == {sizes.answer}, f"{name}: the answers have {lengths} tokens")
            rounds[name].append(streams)
    return rounds


def _rate(streams: list[_Stream]) -> float:
    seconds = max(stream.times[-1] for stream in streams)
    return sum(stream.num_tokens for stream in streams) / seconds


def _summary(rounds: list[list[_Stream]], bare: list[list[_Stream]]) -> Cells:
    streams = [stream for one_round in rounds for stream in one_round]
    cells: Cells = {
        "tokens/s": median(map(_rate, rounds)),
        "of bare": median(
            _rate(ours) / _rate(base) for ours, base in zip(rounds, bare, strict=True)
        ),
        "first ms": 1000 * median(stream.times[0] for stream in streams),
    }
    gaps = [later - earlier for stream in streams for earlier, later in pairwise(stream.times)]
    if not gaps:  # every answer came in one chunk
        return cells | {"gap ms": "none", "p99 gap": "none"}
    return cells | {"gap ms": 1000 * median(gaps), "p99 gap": 1000 * np.percentile(gaps, 99)}


def _on_engine(engine: Engine, crowd: list[Job]) -> list[_Stream]:
    start = time.perf_counter()
    times = {}
    for job in crowd:
        limits = {"max_tokens": job.num_tokens, "ignore_eos": True}
        times[engine.add(Request(input_ids=tuple(job.prompt), stream=True, **limits))] = []
    counts = dict.fromkeys(times, 0)
    while engine.core.busy:
        updated = engine.step()
        now = time.perf_counter() - start
        for generation in updated:
            ((output,),) = generation.take().grid
            times[generation].append(now)
            counts[generation] += len(output.tokens)
    return [_Stream(times[generation], counts[generation]) for generation in times]


def _through_triton(server: Server, model: str, crowd: list[Job]) -> list[_Stream]:
    shared = {"ignore_eos": True, "stream": True}
    bodies = [{"input_ids": job.prompt, "max_tokens": job.num_tokens, **shared} for job in crowd]
    streams = []
    for chunks in timed_streams(server.triton(model, "generate_stream"), bodies):
        num_tokens = sum(chunk["num_output_tokens"] for _, chunk in chunks)
        streams.append(_Stream([seconds for seconds, _ in chunks], num_tokens))
    return streams


def _through_gateway(server: Server, model: str, crowd: list[Job]) -> list[_Stream]:
    shared = {"model": model, "ignore_eos": True, "stream": True}
    shared["stream_options"] = {"include_usage": True}
    bodies = [{"prompt": job.prompt, "max_tokens": job.num_tokens, **shared} for job in crowd]
    streams = []
    for *chunks, (_, last) in timed_streams(server.gateway("completions"), bodies):
        num_tokens = last["usage"]["completion_tokens"]
        streams.append(_Stream([seconds for seconds, _ in chunks], num_tokens))
    return streams
