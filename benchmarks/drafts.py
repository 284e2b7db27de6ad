"""One request's speed with a draft model, beside the same engine with prompt lookup alone."""

import argparse
import statistics

from triton_lm.api.request import Request
from triton_lm.api.settings import Settings
from triton_lm.frontend.engine import Engine, complete, open_engine

from .common import MODEL, spread, timed

TASKS = {
    "code": (
        "Write a Python function that merges two sorted lists.",
        "Write a Python class for a least-recently-used cache.",
        "Write a JavaScript function that debounces another function.",
        "Write a C function that reverses a linked list.",
    ),
    "prose": (
        "Explain why the sky is blue.",
        "Write a short story about a lighthouse keeper.",
        "What are the advantages and drawbacks of living in a large city?",
        "Describe how bread is made.",
    ),
}
NEW_TOKENS = 160
# For the estimate: a step takes as long as reading the weights, so a 1B draft costs 1/8 of one.
LARGE_COST = 1 / 8


def run(engine: Engine, prompts: tuple[str, ...], temperature: float) -> tuple[float, list[int]]:
    """The seconds for one request after another, and their tokens."""
    tokens: list[int] = []

    def ask() -> None:
        for prompt in prompts:
            messages = ({"role": "user", "content": prompt},)
            request = Request(
                messages=messages, max_tokens=NEW_TOKENS, temperature=temperature, seed=0
            )
            tokens.extend(token.id for token in complete(engine, [request])[0][0].tokens)

    return timed(ask), tokens


def best_speedup(acceptance: float, cost: float) -> float:
    """For the best fixed length, if each token is right independently (Leviathan et al., 2023)."""
    return max(sum(acceptance**i for i in range(n + 1)) / (1 + n * cost) for n in range(9))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.drafts", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft-model", default=MODEL)
    parser.add_argument("--draft-precision", default="int8")
    parser.add_argument("--precisions", nargs="+", default=["fp32", "int8"])
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(
        "| Precision | Text | Tokens/s alone | Speed-up | Acceptance | Draft's cost | 8B with 1B |"
    )
    print("|---|---|---|---|---|---|---|")
    for precision in args.precisions:
        common = {"checkpoint": args.model, "precision": precision, "prefix_cache": False}
        draft = {"draft_model": args.draft_model, "draft_precision": args.draft_precision}
        with (
            open_engine(Settings(**common)) as plain,
            open_engine(Settings(**common, **draft)) as drafted,
        ):
            drafter = drafted.core.speculation.proposers[-1]
            for text, prompts in TASKS.items():
                rates, ratios, drafter.accepted, drafter.rejected = [], [], 0, 0
                for _ in range(args.rounds):
                    without, expected = run(plain, prompts, args.temperature)
                    seconds, tokens = run(drafted, prompts, args.temperature)
                    assert tokens == expected, "the draft model changed the output"
                    rates.append(len(tokens) / without)
                    ratios.append(without / seconds)
                acceptance = drafter.accepted / max(1, drafter.accepted + drafter.rejected)
                print(
                    f"| {precision} | {text} | {statistics.median(rates):.1f} | {spread(ratios)} "
                    f"| {acceptance:.0%} | {drafter.policy.forward_cost.steps:.2f} "
                    f"| {best_speedup(acceptance, LARGE_COST):.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
