"""The workloads. Each gives named figures; a name that ends in /s is better high, the rest low."""

import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numpy as np

from .common import CODE, PROSE
from .systems import Ids, System

Figures = dict[str, float]


def _decode_rate(times: list[float]) -> Figures:
    return {"tokens/s": (len(times) - 1) / (times[-1] - times[0])}


class Workloads:
    def __init__(self, tokenizer: Any) -> None:
        self._prose: Ids = tokenizer.encode(PROSE, verbose=False)
        self._code: Ids = tokenizer.encode(CODE, verbose=False)
        self._story: Ids = tokenizer.encode("The old harbour town woke slowly that winter, and")

    def _prompts(self, count: int, length: int) -> list[Ids]:
        return [self._prose[100 * i :][:length] for i in range(count)]

    def single(self, system: System) -> Figures:
        return _decode_rate(system.stream(self._prose[:64], 64))

    def batch(self, system: System, size: int = 16) -> Figures:
        return {"tokens/s": size * 64 / system.batch(self._prompts(size, 64), 64)}

    def long(self, system: System) -> Figures:
        return {"first token, s": system.stream(self._prose[:1024], 16)[0]}

    def editor(self, system: System) -> Figures:
        start = random.randrange(2500)  # a file that no earlier round has cached
        file = self._code[start:]
        system.stream(file[:1024], 1, reuse=True)
        latencies = [system.stream(file[: 1024 + 16 * i], 16, reuse=True)[-1] for i in (1, 2, 3)]
        return {"latency, s": statistics.median(latencies)}

    def arrivals(self, system: System) -> Figures:
        """20 requests at one a second, with 16 to 256 prompt tokens and 16 to 64 new."""
        rng, pending = random.Random(0), []
        with ThreadPoolExecutor(20) as pool:
            for prompt in self._prompts(20, 256):
                pending.append(
                    pool.submit(system.stream, prompt[: rng.randint(16, 256)], rng.randint(16, 64))
                )
                time.sleep(rng.expovariate(1))
        streams = [each.result() for each in pending]
        delays = {
            "first token": [times[0] for times in streams],
            "between tokens": [b - a for times in streams for a, b in pairwise(times)],
        }
        return {
            f"{name} p{p}, s": float(np.percentile(v, p))
            for name, v in delays.items()
            for p in (50, 99)
        }

    def copy(self, system: System) -> Figures:
        """The prompt is a piece of code twice, then its beginning, so the model copies it."""
        piece = self._code[600:720]
        return _decode_rate(system.stream(2 * piece + piece[:20], 96))

    def prose(self, system: System) -> Figures:
        return _decode_rate(system.stream(self._story, 64))

    def crowd(self, system: System) -> Figures:
        """The two sizes one after the other, since the machine's speed drifts."""
        few, many = (self.batch(system, size)["tokens/s"] for size in (16, 160))
        return {"tokens/s": many, "rate over that of 16 requests": many / few}

    def stall(self, system: System) -> Figures:
        """A 1,024-token prompt arrives while another request streams."""
        with ThreadPoolExecutor() as pool:
            running = pool.submit(system.stream, self._story, 64)
            time.sleep(0.3)
            prefill = system.stream(self._prose[:1024], 1)[0]
        return {
            "longest gap, s": max(b - a for a, b in pairwise(running.result())),
            "prefill, s": prefill,
        }
