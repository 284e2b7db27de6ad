"""Runs the workloads through Triton, interleaved with the peers, and prints ratios."""

import argparse
import importlib.util
import json
import re
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from triton_lm.kernels.cpu import library

from . import systems
from .common import MODEL, bandwidth, cpu_flops, spread
from .workloads import Workloads

PLAIN = ("--no-prefix-cache", "--speculative-tokens=0")
OURS, DEFAULTS = "triton-lm", "triton-lm defaults"
MAIN_WORKLOADS = ("single", "batch", "long")
FOUR_BITS = ("int4", "nf4")
SAME_WIDTH = {  # by our precision, a pattern of the peers whose weights are as wide
    OURS: ".* (f32|float32)",
    **{f"{OURS} {name}": "(llama.cpp|OpenVINO) (b?f|fp)16" for name in ("bf16", "fp16")},
    **{f"{OURS} {name}": "(?!triton-lm).* (int8|q8_0)" for name in ("int8", "int8-weights")},
    **{f"{OURS} {name}": "(?!triton-lm).* (int4|q4_0)" for name in FOUR_BITS},
}
TAKING_PART = {  # by workload, a pattern of system names
    **dict.fromkeys(MAIN_WORKLOADS, "(?!triton-lm defaults).*"),
    "editor": "triton-lm( defaults)?|llama.cpp f.*",
    "arrivals": "triton-lm defaults|llama.cpp f.*",
    "copy": "triton-lm( defaults)?",
    "prose": "triton-lm( defaults)?",
    "crowd": "triton-lm",
    "stall": "triton-lm",
}
REPEATS = {"single": 2, "long": 3, "prose": 5}  # times the rounds: these are short, and so noisy
COMPARISONS = [  # workload, our system, and a pattern of the systems whose best it is held to
    *((workload, *pair) for pair in SAME_WIDTH.items() for workload in MAIN_WORKLOADS),
    *(
        (workload, f"{OURS} {name}", f"{OURS} int8")
        for name in FOUR_BITS
        for workload in MAIN_WORKLOADS
    ),
    *((workload, OURS, "transformers") for workload in MAIN_WORKLOADS),
    *((workload, OURS, "bare engine") for workload in MAIN_WORKLOADS),
    ("editor", DEFAULTS, "llama.cpp f.*"),
    ("editor", DEFAULTS, OURS),
    ("arrivals", DEFAULTS, "llama.cpp f.*"),
    ("copy", DEFAULTS, OURS),
    ("prose", DEFAULTS, OURS),
]
Samples = dict[str, dict[str, dict[str, list[float]]]]  # workload, figure, system, round


def openers(args: argparse.Namespace) -> dict[str, Any]:
    half = "bf16" if AutoConfig.from_pretrained(args.model).dtype == torch.bfloat16 else "fp16"
    found: dict[str, Any] = {
        OURS: partial(systems.ours, args.model, *PLAIN),
        DEFAULTS: partial(systems.ours, args.model),
        **{
            f"{OURS} {name}": partial(systems.ours, args.model, *PLAIN, f"--precision={name}")
            for name in (half, "int8", "int8-weights", *FOUR_BITS)
        },
        "bare engine": partial(systems.library, systems.bare_engine, args.model),
        "transformers": partial(systems.library, systems.transformers_generate, args.model),
    }
    for kind in ("float32", "int8") if importlib.util.find_spec("ctranslate2") else ():
        found[f"CTranslate2 {kind}"] = partial(
            systems.library, partial(systems.ctranslate2_generate, kind), args.model
        )
    for kind, file in (each.split("=", 1) for each in args.gguf):
        found[f"llama.cpp {kind}"] = partial(systems.llama_cpp, args.llama_server, file)
    for kind, folder in (each.split("=", 1) for each in args.openvino):
        found[f"OpenVINO {kind}"] = partial(systems.library, systems.openvino_generate, folder)
    return {name: opener for name, opener in found.items() if re.fullmatch(args.systems, name)}


def ratios(samples: Samples) -> dict[str, list[float]]:
    """Round by round. Above 1, ours is better."""
    found = {}
    for workload, ours, pattern in COMPARISONS:
        for figure, by_system in samples.get(workload, {}).items():
            if ours in by_system and (peers := [n for n in by_system if re.fullmatch(pattern, n)]):
                power = 1 if figure.endswith("/s") else -1
                best = max(peers, key=lambda name: statistics.median(by_system[name]) ** power)
                pairs = zip(by_system[ours], by_system[best], strict=True)
                found[f"{workload}, {figure}: {ours} against {best}"] = [
                    (a / b) ** power for a, b in pairs
                ]
    return found


def shares_of_limit(samples: Samples, checkpoint: str) -> dict[str, float]:
    """Decoding must read every weight once; prefill must do two operations a weight and token."""
    config = AutoConfig.from_pretrained(checkpoint)
    width = (config.dtype or torch.float32).itemsize
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    head = model.get_output_embeddings().weight.numel()
    body = model.num_parameters(exclude_embeddings=True) - head * (not config.tie_word_embeddings)
    reads, flops = bandwidth("cpu"), cpu_flops()
    needs = {
        "single": lambda rate: rate * (body + head) * width / reads,
        "batch": lambda rate: rate * 2 * (2 * body + head) / flops,
        "long": lambda seconds: 1024 * 2 * body / seconds / flops,
    }
    shares = {"GB/s": reads / 1e9, "GFLOP/s": flops / 1e9}
    for workload, share in needs.items():
        for by_system in samples.get(workload, {}).values():
            if OURS in by_system:
                shares[workload] = share(statistics.median(by_system[OURS]))
    return shares


def measure(args: argparse.Namespace) -> dict[str, Any]:
    workloads = Workloads(AutoTokenizer.from_pretrained(args.model))
    samples: Samples = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    running, start_up, idle, loading = {}, {}, {}, {}
    kernels = library.load()
    instruction_set = kernels.instruction_set.name if kernels else "none"
    print(f"{args.model}; our kernels' instruction set: {instruction_set}")
    with ExitStack() as stack:
        for name, opener in openers(args).items():
            if any(re.fullmatch(TAKING_PART[workload], name) for workload in args.workloads):
                start = time.perf_counter()
                running[name] = system = stack.enter_context(opener())
                start_up[name], idle[name] = time.perf_counter() - start, system.memory("VmRSS")
                loading[name] = system.memory()
                system.stream(list(range(100, 164)), 8)
        for workload in args.workloads:
            for _ in range(args.rounds * REPEATS.get(workload, 1)):
                for name in [name for name in running if re.fullmatch(TAKING_PART[workload], name)]:
                    time.sleep(0.3)  # for the last system's threads to stop spinning
                    serial = (workload, name) == ("batch", "transformers")  # so four give its rate
                    figures = getattr(workloads, workload)(running[name], *[4] * serial)
                    for figure, value in figures.items():
                        samples[workload][figure][name].append(value)
            for figure, by_system in samples[workload].items():
                print(f"\n{workload}: {figure}")
                for name, values in by_system.items():
                    print(f"  {name:24}{spread(values)}", flush=True)
        peak = {name: system.memory() for name, system in running.items()}
    return {
        "model": args.model,
        "instruction set": instruction_set,
        "samples": samples,
        "start, s": start_up,
        "idle MB": idle,
        "peak MB while loading": loading,
        "peak MB": peak,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--workloads", nargs="+", choices=[*TAKING_PART], default=[*TAKING_PART])
    parser.add_argument("--systems", default=".*", help="a pattern of the systems to run")
    parser.add_argument("--rounds", type=int, default=3, help="short workloads get a multiple")
    parser.add_argument("--llama-server", default="llama-server", help="a native build of it")
    parser.add_argument(
        "--gguf", nargs="+", default=[], metavar="TYPE=FILE", help="as in f16=model.gguf"
    )
    parser.add_argument(
        "--openvino", nargs="+", default=[], metavar="TYPE=FOLDER", help="as in int8=export"
    )
    parser.add_argument("--json", type=Path, help="write every sample here")
    parser.add_argument("--chart", type=Path, help="draw single, batch and long here")
    args = parser.parse_args()
    results = measure(args)
    results["ratios"] = ratios(results["samples"])
    results["share of the hardware's limit"] = shares_of_limit(results["samples"], args.model)
    print("\nratios: median (range); above 1, ours is better")
    for name, values in results["ratios"].items():
        print(f"  {name}: {spread(values)}")
    memory = ("idle MB", "peak MB while loading", "peak MB")
    for heading in ("start, s", *memory, "share of the hardware's limit"):
        print(f"\n{heading}\n" + "\n".join(f"  {k:24}{v:.4g}" for k, v in results[heading].items()))
    if args.json:
        args.json.write_text(json.dumps(results, indent=1) + "\n", "utf-8")
    if args.chart:
        from .chart import draw

        draw(results["samples"], args.chart)


if __name__ == "__main__":
    main()
