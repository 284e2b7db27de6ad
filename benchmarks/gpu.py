"""The bare engine on random weights, beside transformers and vLLM. No network and no Triton."""

import argparse
import importlib.util
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from tempfile import TemporaryDirectory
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

from triton_lm.engine.startup import complete, open_engine
from triton_lm.errors import first_line
from triton_lm.request import Request
from triton_lm.runners.machine import give_back_memory
from triton_lm.runners.precision import Precision
from triton_lm.settings import Settings

from .common import bandwidth, timed

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Generate = Callable[[list[list[int]], int], object]


def _llama(width: int, inner: int, layers: int, vocab: int = 128256) -> dict[str, Any]:
    heads = {
        "num_attention_heads": min(32, width // 16),
        "num_key_value_heads": min(8, width // 32),
    }
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    return {"model_type": "llama", "vocab_size": vocab, **sizes, **heads}


def _codegen(width: int, heads: int, layers: int, vocab: int = 51200) -> dict[str, Any]:
    sizes = {
        "n_embd": width,
        "n_head": heads,
        "n_layer": layers,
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
    "llama-8b": _llama(4096, 14336, 32),
    "llama-1b": _llama(2048, 8192, 16),
    "codegen-2b": _codegen(2560, 32, 32),
}
TINY = {"llama-tiny": _llama(64, 128, 2, 512), "codegen-tiny": _codegen(64, 4, 2, 512)}
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "int8": torch.float16}


def save_random(shape: dict[str, Any], folder: str) -> int:
    """Returns the number of weights that a decode step reads."""
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape), dtype=torch.float16)
    model.save_pretrained(folder)
    words = {word: i for i, word in enumerate(["?", "a", *map(str, range(2, shape["vocab_size"]))])}
    PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel(words, "?"))
    ).save_pretrained(folder)
    return int(model.num_parameters(exclude_embeddings=True))


@contextmanager
def ours(folder: str, precision: str) -> Iterator[Generate]:
    settings = Settings(
        checkpoint=folder, precision=precision, prefix_cache=False, speculative_tokens=0
    )
    with open_engine(settings) as engine:
        ask = partial(Request, temperature=0, ignore_eos=True)
        yield lambda prompts, count: complete(
            engine, [ask(input_ids=tuple(p), max_tokens=count) for p in prompts]
        )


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

    if precision == "int8":
        raise RuntimeError("it has no LLM.int8")
    engine = LLM(folder, dtype=DTYPES[precision], enable_prefix_caching=False, max_model_len=2048)
    yield lambda prompts, count: engine.generate(
        [{"prompt_token_ids": prompt} for prompt in prompts],
        SamplingParams(temperature=0, max_tokens=count, ignore_eos=True),
        use_tqdm=False,
    )


def measure(
    system: AbstractContextManager[Generate], count: int, crowd: int
) -> tuple[float, float]:
    """Tokens a second: decoding one request, and in all for a crowd, prefill included."""
    prompts = torch.randint(
        3, 500, (crowd, count), generator=torch.Generator().manual_seed(0)
    ).tolist()
    with system as generate:
        generate(prompts, 4)
        generate(prompts[:1], 4)
        prefill, whole = (timed(partial(generate, prompts[:1], n)) for n in (1, count + 1))
        return count / (whole - prefill), crowd * count / timed(partial(generate, prompts, count))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "--tiny", action="store_true", help="tiny shapes; the default without a GPU"
    )
    parser.add_argument("--seconds", type=float, default=300, help="start no case after this long")
    args = parser.parse_args(argv)
    tiny = args.tiny or DEVICE == "cpu"
    count, crowd = (16, 4) if tiny else (64, 64)
    deadline, reads, failed = time.monotonic() + args.seconds, bandwidth(DEVICE), False
    systems = {
        "triton-lm": ours,
        "transformers generate": padded_generate,
        "transformers batching": continuous_batching,
    }
    if importlib.util.find_spec("vllm"):
        systems["vLLM"] = vllm
    precisions = [
        name for name in DTYPES if name != "int8" or importlib.util.find_spec("bitsandbytes")
    ]
    if DEVICE == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        precisions.remove("bf16")
    card = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    print(f"{card}: {reads / 1e9:.0f} GB/s measured")
    with TemporaryDirectory() as scratch:
        weights: dict[str, int] = {}
        for precision in precisions:  # outermost, so that time runs out on no one shape
            for shape, sizes in (TINY if tiny else SHAPES).items():
                for name, system in systems.items():
                    label = f"{shape:13}{precision:5}{name:23}"
                    if time.monotonic() > deadline:
                        print(f"{label}skipped: out of time")
                        continue
                    try:
                        weights[shape] = weights.get(shape) or save_random(
                            sizes, f"{scratch}/{shape}"
                        )
                        give_back_memory()
                        one, many = measure(system(f"{scratch}/{shape}", precision), count, crowd)
                    except Exception as error:  # a peer may lack a shape, and a card the memory
                        failed |= system is ours
                        print(f"{label}failed: {first_line(error)}")
                        continue
                    share = one * weights[shape] * (1 if precision == "int8" else 2) / reads
                    print(
                        f"{label}1 request: {one:6.1f} tokens/s, "
                        f"{share:4.0%} of bandwidth; {crowd}: {many:7.1f} tokens/s",
                        flush=True,
                    )
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
