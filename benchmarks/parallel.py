"""What tensor parallelism sends in each step, and the weights and speed of a rank."""

import argparse
from collections import Counter
from typing import Any

import torch
import torch.distributed as dist

from triton_lm.api.request import Request
from triton_lm.api.settings import Settings
from triton_lm.frontend.engine import open_engine
from triton_lm.layers.collectives import collectives

from .common import timed

PROMPT_TOKENS, STEPS = 64, 32
collective_bytes = Counter[str]()


def count_bytes(kind: str) -> None:
    """From now on, add up what rank 0 gives to this kind of collective."""
    name = kind.replace("-", "_")
    stock = getattr(dist, name)

    def counting(*arguments: Any) -> Any:
        collective_bytes[kind] += sum(x.nbytes for x in arguments if torch.is_tensor(x))
        return stock(*arguments)

    setattr(dist, name, counting)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.parallel", description=__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--ranks", type=int, default=2)
    args = parser.parse_args()
    for kind in ("all-reduce", "all-gather", "broadcast"):
        count_bytes(kind)
    print("| Ranks | Weights of rank 0, MiB | Sequences | ms for a step | Collectives in a step |")
    print("|---|---|---|---|---|")
    for ranks in (1, args.ranks):
        fixed = {"speculative_tokens": 0, "prefix_cache": False, "max_batch_tokens": 2048}
        settings = Settings(args.model, precision=args.precision, tensor_parallel=ranks, **fixed)
        with open_engine(settings) as engine:
            size = engine.core.executor.runner.loaded.model.get_memory_footprint() / 2**20
            for count in (1, 16):
                prompt = tuple(range(100, 100 + PROMPT_TOKENS))
                request = Request(input_ids=prompt, max_tokens=2 * STEPS, ignore_eos=True)
                generations = [engine.add(request) for _ in range(count)]
                for _ in range(3):  # the prefill, and the steps whose broadcast is sized by it
                    engine.step()
                calls, sent = collectives.copy(), collective_bytes.copy()
                seconds = sorted(timed(engine.step) for _ in range(STEPS))[STEPS // 2]
                calls, sent = collectives - calls, collective_bytes - sent
                traffic = "; ".join(
                    f"{kind}: {calls[kind] / STEPS:g} of {sent[kind] // calls[kind]:,} bytes"
                    for kind in sorted(calls)
                )
                print(f"| {ranks} | {size:.0f} | {count} | {seconds * 1000:.1f} | {traffic} |")
                for generation in generations:
                    engine.outputs.remove(generation)


if __name__ == "__main__":
    main()
