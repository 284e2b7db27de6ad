"""How much faster 16 requests run than one, for an encoder-decoder and a mixture."""

import argparse
import statistics
from contextlib import ExitStack
from tempfile import TemporaryDirectory

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from . import systems
from .common import MODEL, spread
from .workloads import Workloads

_COMMON = {"vocab_size": 49152, "tie_word_embeddings": True, "num_key_value_heads": 2}
SHAPES = {  # random bf16 weights, with the default model's tokenizer
    "qwen3_moe": {
        "hidden_size": 640,
        "moe_intermediate_size": 256,
        "num_hidden_layers": 12,
        "num_attention_heads": 10,
        "num_experts": 32,
        "num_experts_per_tok": 4,
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.batching", description=__doc__)
    parser.add_argument("models", nargs="*", default=[*SHAPES, "google/flan-t5-small"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print("| Model | Tokens/s for 1 | Tokens/s for 16 | Ratio |\n|---|---|---|---|")
    for name in args.models:
        with ExitStack() as stack:
            checkpoint = name
            if name in SHAPES:
                checkpoint = stack.enter_context(TemporaryDirectory())
                config = AutoConfig.for_model(name, **_COMMON, **SHAPES[name])
                model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
                model.save_pretrained(checkpoint)
                AutoTokenizer.from_pretrained(MODEL).save_pretrained(checkpoint)
                name = f"{name}, {model.num_parameters() / 1e6:.0f}M"
            workloads = Workloads(AutoTokenizer.from_pretrained(checkpoint))
            engine = stack.enter_context(systems.library(systems.bare_engine, checkpoint))
            rounds = [
                [workloads.batch(engine, size)["tokens/s"] for size in (1, 16)]
                for _ in range(args.rounds)
            ]
        one, many = (statistics.median(rates) for rates in zip(*rounds, strict=True))
        print(f"| {name} | {one:.3g} | {many:.3g} | {spread([b / a for a, b in rounds])} |")


if __name__ == "__main__":
    main()
