"""Weight memory, decoding speed and perplexity for each precision, on the bare engine."""

import argparse
import math
from functools import partial

from triton_lm.engine.startup import complete, open_engine
from triton_lm.request import Request
from triton_lm.runners.linear import memory_footprint
from triton_lm.settings import PRECISIONS, Settings

from .common import CODE, MODEL, PROSE, timed


def measure(checkpoint: str, precision: str) -> str:
    settings = Settings(
        checkpoint=checkpoint, precision=precision, prefix_cache=False, speculative_tokens=0
    )
    with open_engine(settings) as engine:
        prose, code = (engine.planner.prompts.plain(text) for text in (PROSE, CODE))
        windows = [prose[:256], code[:256]]
        rows = complete(engine, [Request(input_ids=tuple(ids), max_tokens=0) for ids in windows])
        scores = [token.log_prob for (output,) in rows for token in output.prompt[1:]]
        ask = partial(Request, input_ids=tuple(prose[:8]), temperature=0, ignore_eos=True)
        short, long = (
            min(timed(partial(complete, engine, [ask(max_tokens=n)])) for _ in range(2))
            for n in (1, 9)
        )
        memory = memory_footprint(engine.runner.loaded.model) / 2**20
    perplexity = math.exp(-sum(scores) / len(scores))
    return f"| `{precision}` | {memory:.0f} | {8 / (long - short):.1f} | {perplexity:.3f} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.precisions", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--precisions", nargs="+", default=PRECISIONS[1:])
    args = parser.parse_args()
    print("| Precision | Weights, MiB | Tokens/s | Perplexity |\n|---|---|---|---|")
    for name in args.precisions:
        print(measure(args.model, name), flush=True)
