"""The rate of 16 requests over 8 LoRAs of rank 16, beside the same requests on the base alone."""

import argparse
import statistics
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from triton_lm.api.loras import Lora
from triton_lm.api.request import Request
from triton_lm.api.settings import Settings
from triton_lm.frontend.engine import Engine, complete, open_engine

from .common import MODEL, PROSE, spread, timed

TARGETS = {"q and v": ["q_proj", "v_proj"], "all seven": "all-linear"}
REQUESTS, LORAS, RANK, PROMPT_TOKENS, NEW_TOKENS = 16, 8, 16, 32, 64


def save_loras(checkpoint: str, folder: Path, targets: list[str] | str) -> tuple[Lora, ...]:
    """Random, and in fp32, as PEFT saves them."""
    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    adapted = get_peft_model(model, LoraConfig(r=RANK, target_modules=targets))
    loras = tuple(Lora(f"l{n}", str(folder / str(n))) for n in range(LORAS))
    for lora in loras:
        for weight in adapted.parameters():
            if weight.requires_grad:
                torch.nn.init.normal_(weight, std=0.01)
        adapted.save_pretrained(lora.source)
    return loras


def rate(engine: Engine, names: list[str]) -> float:
    ids = engine.inputs.prompts.encode(Request(text_input=PROSE[:8000])).ids
    requests = [
        Request(
            input_ids=tuple(ids[n * PROMPT_TOKENS :][:PROMPT_TOKENS]),
            lora_name=names[n % len(names)],
            max_tokens=NEW_TOKENS,
            ignore_eos=True,
        )
        for n in range(REQUESTS)
    ]
    return REQUESTS * NEW_TOKENS / timed(lambda: complete(engine, requests))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.loras", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--precisions", nargs="+", default=["fp32", "bf16", "int8"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print("| Matrices | Precision | Base, tokens/s | With LoRAs | Loaded but unused |")
    print("|---|---|---|---|---|")
    for label, targets in TARGETS.items():
        with TemporaryDirectory() as folder:
            loras = save_loras(args.model, Path(folder), targets)
            names = [lora.name for lora in loras]
            for precision in args.precisions:
                common = {"checkpoint": args.model, "precision": precision, "prefix_cache": False}
                with (
                    open_engine(Settings(**common)) as base,
                    open_engine(Settings(**common, lora=loras)) as adapted,
                ):
                    runs = (base, [""]), (adapted, names), (adapted, [""])
                    rounds = [[rate(*run) for run in runs] for _ in range(args.rounds)]
                shares = " | ".join(spread([it[n] / it[0] for it in rounds]) for n in (1, 2))
                base_rate = statistics.median(it[0] for it in rounds)
                print(f"| {label} | {precision} | {base_rate:.0f} | {shares} |", flush=True)


if __name__ == "__main__":
    main()
