"""200 LoRAs of rank 16 on 8 slots: rates, a first request's delay, and another stream's gaps."""

import argparse
import os
import shutil
import statistics
import time
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

from triton_lm.api.request import Request
from triton_lm.api.settings import Settings
from triton_lm.frontend.engine import Engine, complete, open_engine

from .common import MODEL, spread, timed
from .loras import rate, save_loras

COUNT = 200
PROMPT = tuple(range(100, 132))
NEW_TOKENS = 16


def fill(checkpoint: str, scratch: Path) -> list[str]:
    """To spare the disk, the names share eight sets of files. Each is still read on its own."""
    loras = save_loras(checkpoint, scratch, "all-linear")
    names = [f"l{n}" for n in range(COUNT)]
    for n, name in enumerate(names):
        source = loras[n % len(loras)].source
        shutil.copytree(source, scratch / "folder" / name, copy_function=os.link)
    return names


def ask(name: str, max_tokens: int, stream: bool = False) -> Request:
    return Request(
        input_ids=PROMPT, lora_name=name, max_tokens=max_tokens, ignore_eos=True, stream=stream
    )


def burst_rate(engine: Engine, names: list[str]) -> float:
    requests = [ask(name, NEW_TOKENS) for name in names]
    return len(names) * NEW_TOKENS / timed(lambda: complete(engine, requests))


def beside_a_stream(engine: Engine, names: list[str]) -> tuple[float, float]:
    """One request after another: the median wait for its token, and the stream's longest gap."""
    stream = engine.add(ask("", 2000, stream=True))
    engine.step()
    stream.take()
    times = [time.perf_counter()]
    waits = []
    for name in names:
        start = time.perf_counter()
        generation = engine.add(ask(name, 1))
        while not generation.has_news:
            engine.step()
            if stream.has_news:
                stream.take()
                times.append(time.perf_counter())
        generation.take()
        waits.append(time.perf_counter() - start)
    engine.outputs.remove(stream)
    return statistics.median(waits), max(later - earlier for earlier, later in pairwise(times))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.lora_folder", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--precision", default="bf16")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    common = {"checkpoint": args.model, "precision": args.precision, "prefix_cache": False}
    common |= {"kv_cache_memory": "256MiB", "speculative_tokens": 0}
    with TemporaryDirectory() as scratch:
        names = fill(args.model, Path(scratch))
        with (
            open_engine(Settings(**common)) as base,
            open_engine(Settings(**common, lora_folder=f"{scratch}/folder")) as engine,
        ):
            shares = [rate(engine, [""]) / rate(base, [""]) for _ in range(args.rounds)]
            print(f"No request uses a LoRA: {spread(shares)} of the rate without slots")
            for label in ("to load", "in a slot"):
                wait, gap = beside_a_stream(engine, names[:8])
                figures = f"first token {wait * 1e3:.0f} ms, another stream's longest gap"
                print(f"A LoRA {label}: {figures} {gap * 1e3:.0f} ms")
            for label, asked in (("8", names[:8] * 5), (str(COUNT), names[::-1])):
                tokens = burst_rate(engine, asked)
                print(f"{len(asked)} requests over {label} LoRAs: {tokens:.0f} tokens/s")


if __name__ == "__main__":
    main()
