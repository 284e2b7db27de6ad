"""Weight memory, decoding speed and perplexity for each precision, on the bare engine."""

import argparse
import math
import statistics
import time
from contextlib import ExitStack

from triton_lm.api.request import Request
from triton_lm.api.settings import PRECISIONS, Settings
from triton_lm.frontend.engine import Engine, complete, open_engine

from .common import CODE, MODEL, PROSE

BATCHES = (1, 16)
PROMPT_TOKENS = 64


def perplexity(engine: Engine) -> float:
    windows = [engine.inputs.prompts.plain(text)[:256] for text in (PROSE, CODE)]
    rows = complete(engine, [Request(input_ids=tuple(ids), max_tokens=0) for ids in windows])
    scores = [token.log_prob for (output,) in rows for token in output.prompt[1:]]
    return math.exp(-statistics.mean(scores))


def decoding_rate(engine: Engine, batch: int, steps: int) -> float:
    """Tokens a second over `steps` steps, once every request is past its prompt."""
    text = engine.inputs.prompts.plain(PROSE)
    prompts = [tuple(text[i * PROMPT_TOKENS :][:PROMPT_TOKENS]) for i in range(batch)]
    limits = {"max_tokens": steps + 32, "temperature": 0, "ignore_eos": True}
    generations = [engine.add(Request(input_ids=ids, **limits)) for ids in prompts]
    while len(engine.core.step().sequences) < batch:
        pass
    start = time.perf_counter()
    for _ in range(steps):
        engine.step()
    seconds = time.perf_counter() - start
    for generation in generations:
        engine.outputs.remove(generation)
    return batch * steps / seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.precisions", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--precisions", nargs="+", default=PRECISIONS[1:], help="the base first")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=24)
    args = parser.parse_args()
    with ExitStack() as stack:
        engines = {
            name: stack.enter_context(
                open_engine(Settings(checkpoint=args.model, precision=name, speculative_tokens=0))
            )
            for name in args.precisions
        }
        rates: dict[tuple[str, int], list[float]] = {}
        for _ in range(args.rounds):  # in turns, since a shared machine's speed drifts
            for batch in BATCHES:
                for name, engine in engines.items():
                    rate = decoding_rate(engine, batch, args.steps)
                    rates.setdefault((name, batch), []).append(rate)
        base = args.precisions[0]
        speeds = "".join(f" Tokens/s for {batch} | Over `{base}` |" for batch in BATCHES)
        print(f"| Precision | Weights, MiB |{speeds} Perplexity |\n{'|---' * 7}|")
        for name, engine in engines.items():
            cells = [
                f"`{name}`",
                f"{engine.core.executor.runner.loaded.model.get_memory_footprint() / 2**20:.0f}",
            ]
            for batch in BATCHES:
                ours = rates[name, batch]
                ratios = [a / b for a, b in zip(ours, rates[base, batch], strict=True)]
                cells += [
                    f"{statistics.median(ours):.1f}",
                    f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
                ]
            print("|", " | ".join([*cells, f"{perplexity(engine):.3f}"]), "|", flush=True)


if __name__ == "__main__":
    main()
