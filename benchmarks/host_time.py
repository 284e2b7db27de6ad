"""The time that the engine's decode step spends outside the model, on a tiny random Llama."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from triton_lm.api.request import Request
from triton_lm.api.settings import Settings
from triton_lm.frontend.engine import Engine, open_engine

from .common import spread, timed
from .gpu.checkpoints import save_model

STYLES: dict[str, dict[str, Any]] = {
    "Greedy": {"temperature": 0},
    "Top-p": {"temperature": 0.8, "top_p": 0.9},
    "Repetition penalty": {"temperature": 0, "repetition_penalty": 1.1},
}
STEPS = 30


@contextmanager
def tiny_engine(folder: str, **settings: Any) -> Iterator[Engine]:
    fixed = {"device_map": "cpu", "speculative_tokens": 0, "max_batch_tokens": 2048}
    with open_engine(Settings(checkpoint=folder, **fixed, **settings)) as engine:
        yield engine


def skip_the_model(engine: Any) -> None:
    """Everything runs but transformers' forward, which is the part that a GPU would do."""
    runner, logits = engine.core.executor.runner, torch.randn(512, engine.inputs.vocab_size)
    runner.graphs, runner.call_model = {}, lambda batch: logits[: len(batch.logit_rows)]


def add_device_time(engine: Any, seconds: float) -> None:
    """Each result arrives only after a pretend device has worked for this long on the step."""
    submit, device = engine.core.executor.submit, ThreadPoolExecutor(1)

    def queue(step: Any) -> Callable[[], Any]:
        wait = submit(step)
        return device.submit(lambda: time.sleep(seconds) or wait()).result

    engine.core.executor.submit = queue


def step_ms(engine: Engine, sequences: int, length: int, style: dict[str, Any]) -> float:
    """The median over STEPS decode steps. The sequences share all but the end of their prompt."""
    generator = torch.Generator().manual_seed(0)
    stem = torch.randint(3, 500, (length - 1,), generator=generator).tolist()
    generations = [
        engine.add(Request(input_ids=(*stem, 3 + i), max_tokens=999, ignore_eos=True, **style))
        for i in range(sequences)
    ]
    while len(engine.core.step().sequences) < sequences:
        pass
    median = statistics.median(timed(engine.core.step) for _ in range(STEPS))
    for generation in generations:
        engine.outputs.remove(generation)
    return 1000 * median


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host_time", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = range(parser.parse_args().rounds)
    with TemporaryDirectory() as folder:
        save_model("llama-tiny", Path(folder))
        with tiny_engine(folder) as engine:
            styles = STYLES["Repetition penalty"], STYLES["Greedy"]
            pairs = [[step_ms(engine, 128, 2000, style) for style in styles] for _ in [*rounds] * 5]
            print(
                "A whole step of 128 sequences of 2,000 tokens, ms:", spread([b for _, b in pairs])
            )
            print("With a repetition penalty, over that:", spread([a / b for a, b in pairs]))

            skip_the_model(engine)
            shapes = [(1, 100), (64, 100), (256, 100), (256, 2000)]
            print(
                "\n| Host time, ms |", " | ".join(f"{n} of {length}" for n, length in shapes), "|"
            )
            for name, style in STYLES.items():
                times = [[step_ms(engine, *shape, style) for shape in shapes] for _ in rounds]
                cells = (f"{statistics.median(each):.2f}" for each in zip(*times, strict=True))
                print(f"| {name} |", " | ".join(cells), "|")

        print("\nA step of 256 sequences on a pretend device that takes 10 ms:")
        for overlap in ("off", "on"):
            with tiny_engine(folder, overlap=overlap) as engine:
                skip_the_model(engine)
                add_device_time(engine, 0.01)
                times_ms = [step_ms(engine, 256, 100, STYLES["Greedy"]) for _ in rounds]
                print(f"  overlap {overlap}, ms: {spread(times_ms)}")


if __name__ == "__main__":
    main()
