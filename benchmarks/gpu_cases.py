"""What `make gpu-check` measures: the bare engine and its peers, on random weights."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    ContinuousBatchingConfig,
    GenerationConfig,
    PreTrainedTokenizerFast,
)

from triton_lm.api.request import Request
from triton_lm.api.settings import Settings
from triton_lm.engine.startup import complete, open_engine
from triton_lm.model.machine import give_back_memory
from triton_lm.model.precision import Precision

from .common import bandwidth, timed

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CONTEXT = 8192
Generate = Callable[[list[list[int]], int], object]


def _llama(width: int, inner: int, layers: int, vocab: int = 128256) -> dict[str, Any]:
    heads = {
        "num_attention_heads": min(32, width // 16),
        "num_key_value_heads": min(8, width // 32),
    }
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    limits = {"vocab_size": vocab, "max_position_embeddings": CONTEXT}
    return {"model_type": "llama", **limits, **sizes, **heads}


def _codegen(width: int, heads: int, layers: int, vocab: int = 51200) -> dict[str, Any]:
    sizes = {
        "n_embd": width,
        "n_head": heads,
        "n_layer": layers,
        "n_positions": CONTEXT,
        "rotary_dim": min(64, width // heads),
    }
    return {
        "model_type": "codegen",
        "vocab_size": vocab,
        "bos_token_id": 1,
        "eos_token_id": 2,
        **sizes,
    }


SHAPES = {
    "llama-1b": _llama(2048, 8192, 16),
    "codegen-2b": _codegen(2560, 32, 32),
    "llama-8b": _llama(4096, 14336, 32),
}
TINY = {"llama-tiny": _llama(64, 128, 2, 512), "codegen-tiny": _codegen(64, 4, 2, 512)}
DTYPES = {"bf16": torch.bfloat16, **dict.fromkeys(("fp16", "int8", "int8-weights"), torch.float16)}


def save_random(shape: dict[str, Any], folder: Path) -> int:
    """Saves a checkpoint unless it is there. Returns how many weights a decode step reads."""
    saved = (folder / "tokenizer.json").exists()  # written last
    with torch.device("meta" if saved else DEVICE):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape), dtype=torch.float16)
    if not saved:
        model.save_pretrained(folder)
        words = ["?", "a", *map(str, range(2, shape["vocab_size"]))]
        vocabulary = models.WordLevel({word: i for i, word in enumerate(words)}, "?")
        PreTrainedTokenizerFast(tokenizer_object=Tokenizer(vocabulary)).save_pretrained(folder)
    return int(model.num_parameters(exclude_embeddings=True))


def _stock(folder: str, precision: str) -> Any:
    arguments = Precision(precision, DTYPES[precision]).load_arguments()
    return AutoModelForCausalLM.from_pretrained(folder, device_map=DEVICE, **arguments)


@contextmanager
def padded_generate(folder: str, precision: str) -> Iterator[Generate]:
    model = _stock(folder, precision)

    def generate(prompts: list[list[int]], count: int) -> object:
        ids = torch.tensor(prompts, device=DEVICE)
        settings = {"max_new_tokens": count, "min_new_tokens": count, "pad_token_id": 0}
        return model.generate(ids, attention_mask=torch.ones_like(ids), **settings).tolist()

    yield generate


@contextmanager
def continuous_batching(folder: str, precision: str) -> Iterator[Generate]:
    model = _stock(folder, precision)
    batching = ContinuousBatchingConfig(
        num_blocks=128, max_batch_tokens=2048, allow_block_sharing=False
    )

    def generate(prompts: list[list[int]], count: int) -> None:
        config = GenerationConfig(max_new_tokens=256, eos_token_id=-1, pad_token_id=0)
        results = model.generate_batch(
            prompts, config, batching, persistent_manager=True, max_new_tokens=count
        )
        if [len(each.generated_tokens) for each in results.values()] != [count] * len(prompts):
            raise RuntimeError("it did not generate every token")

    try:
        yield generate
    finally:
        model.destroy_cached_continuous_batching_manager()


@contextmanager
def vllm(folder: str, precision: str) -> Iterator[Generate]:
    from vllm import LLM, SamplingParams

    engine = LLM(folder, dtype=DTYPES[precision], enable_prefix_caching=False, max_model_len=2048)
    yield lambda prompts, count: engine.generate(
        [{"prompt_token_ids": prompt} for prompt in prompts],
        SamplingParams(temperature=0, max_tokens=count, ignore_eos=True),
        use_tqdm=False,
    )


# Each peer, with the precisions that it has.
PEERS = {
    "transformers generate": (padded_generate, ("bf16", "fp16", "int8")),
    "transformers batching": (continuous_batching, ("bf16", "fp16", "int8")),
    "vLLM": (vllm, ("bf16", "fp16")),
}


@cache
def _bandwidth() -> float:
    return bandwidth(DEVICE)


def describe_device() -> tuple[str, bool]:
    """A line about the device, and whether it has bf16."""
    card = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    bf16 = DEVICE == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False)
    return f"{card}: {_bandwidth() / 1e9:.0f} GB/s measured, torch {torch.__version__}", bf16


def _prompts(count: int, length: int) -> list[list[int]]:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(3, 500, (count, length), generator=generator).tolist()


def _decoding_rate(generate: Generate, length: int, new: int) -> float:
    """Tokens a second for one request, without its prefill. NaN if noise hides the difference."""
    run = partial(generate, _prompts(1, length))
    run(4)
    prefill, whole = (min(timed(partial(run, n)) for _ in range(2)) for n in (1, new + 1))
    return new / (whole - prefill) if whole > prefill else math.nan


def _crowd_rate(generate: Generate, crowd: int, new: int) -> float:
    """Tokens a second over all requests, with their prefill."""
    run = partial(generate, _prompts(crowd, new))
    run(4)
    return crowd * new / timed(partial(run, new))


def measure(system: str, shape: str, precision: str, scratch: str) -> dict[str, str]:
    """One row of the report, by column."""
    new, crowd, long = (16, 4, 256) if shape in TINY else (64, 64, 4096)
    folder = Path(scratch, shape)
    step_bytes = save_random((SHAPES | TINY)[shape], folder) * (1 if "int8" in precision else 2)
    reads = _bandwidth()
    give_back_memory()

    def greedy_rates(generate: Generate) -> dict[str, str]:
        many, one = _crowd_rate(generate, crowd, new), _decoding_rate(generate, new, new)
        share = one * step_bytes / reads
        return {"one": f"{one:.1f}", "bandwidth": f"{share:.0%}", "crowd": f"{many:.0f}"}

    if system in PEERS:
        with PEERS[system][0](str(folder), precision) as generate:
            return greedy_rates(generate)
    settings = Settings(
        checkpoint=str(folder), precision=precision, prefix_cache=False, speculative_tokens=0
    )
    with open_engine(settings) as engine:

        def ours(prompts: list[list[int]], count: int, **sampling: Any) -> object:
            ask = partial(Request, max_tokens=count, ignore_eos=True, **sampling)
            return complete(engine, [ask(input_ids=tuple(prompt)) for prompt in prompts])

        greedy, runner = partial(ours, temperature=0), engine.executor.runner
        graphs = getattr(runner, "graphs", None)
        return {
            **greedy_rates(greedy),
            "sampled": f"{_crowd_rate(partial(ours, temperature=0.8, top_p=0.9), crowd, new):.0f}",
            "long": f"{_decoding_rate(greedy, long, new):.1f}",
            "GiB": f"{runner.loaded.model.get_memory_footprint() / 2**30:.2f}",
            "paths": f"{runner.name}, graphs " + (f"to {graphs.buckets[-1]}" if graphs else "off"),
            "problem": "; ".join(runner.loaded.fallbacks),
        }
