"""Each hybrid's speed on the bare engine, as a share of a Llama's that has as many weights."""

import argparse
import random
import statistics
from contextlib import ExitStack
from tempfile import TemporaryDirectory
from typing import Any

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from triton_lm.api.request import Request
from triton_lm.api.settings import Settings
from triton_lm.frontend.engine import Engine, open_engine

from .common import spread, timed

_VOCAB = 16384  # cut like the layers, so that the output layer keeps about its share of the weights
_COMMON = {"vocab_size": _VOCAB, "tie_word_embeddings": True, "hidden_size": 1024}
_ATTENTION = {"num_attention_heads": 16, "num_key_value_heads": 8}
SHAPES: dict[str, dict[str, Any]] = {  # the layers of a published model, but fewer of them
    "qwen3_5_text": {  # Qwen3.5-0.8B
        "num_hidden_layers": 4,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
    },
    "mamba2": {"num_hidden_layers": 8, "num_heads": 32, "n_groups": 1},  # mamba2-370m
    "lfm2": {  # LFM2-350M
        "num_hidden_layers": 5,
        "intermediate_size": 6656,
        "layer_types": ["conv", "conv", "full_attention", "conv", "full_attention"],
        **_ATTENTION,
    },
}
_CONTEXT = 2048
_STEPS = 16  # in one turn; a hybrid saves a snapshot in one of them
_LONG_PROMPT = 256
Rounds = list[list[float]]  # tokens a second: the hybrid's, and the dense model's


def _config(name: str, **shape: Any) -> Any:
    return AutoConfig.for_model(name, **_COMMON, **shape)


def _count_weights(config: Any) -> int:
    with torch.device("meta"):
        count: int = AutoModelForCausalLM.from_config(config).num_parameters()
    return count


def _dense_like(hybrid: Any) -> Any:
    """As wide and as deep. Its MLPs make up the number of weights."""
    layers = hybrid.num_hidden_layers
    without_mlps = _config("llama", num_hidden_layers=layers, intermediate_size=1, **_ATTENTION)
    missing = _count_weights(hybrid) - _count_weights(without_mlps)
    width = 32 * round(missing / (3 * layers * hybrid.hidden_size) / 32)
    return _config("llama", num_hidden_layers=layers, intermediate_size=width, **_ATTENTION)


def _save_random(config: Any, checkpoint: str) -> None:
    """transformers' own initialization would take longer than the timing."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    noise = 0.02 * torch.randn(_VOCAB * config.hidden_size).bfloat16()
    for weight in model.parameters():
        weight.data.copy_(noise[: weight.numel()].view_as(weight) + (weight.ndim == 1))
    model.save_pretrained(checkpoint)
    words = Tokenizer(WordLevel({str(i): i for i in range(_VOCAB)}, "0"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(checkpoint)


def _open(config: Any, precision: str, stack: ExitStack) -> Engine:
    checkpoint = stack.enter_context(TemporaryDirectory())
    _save_random(config, checkpoint)
    settings = Settings(
        checkpoint=checkpoint,
        precision=precision,
        max_model_len=_CONTEXT,
        max_sequences=16,
        speculative_tokens=0,  # random models repeat themselves, so drafts would flatter them
    )
    return stack.enter_context(open_engine(settings))


def _add(engine: Engine, length: int, max_tokens: int) -> None:
    prompt = tuple(random.choices(range(_VOCAB), k=length))
    engine.add(Request(input_ids=prompt, max_tokens=max_tokens, temperature=0, ignore_eos=True))


def _finish(engine: Engine) -> None:
    while engine.core.busy:
        engine.step()


def _decode_rates(engines: list[Engine], num_requests: int, prompt: int, rounds: int) -> Rounds:
    """Timed only once every request has its first token."""
    for engine in engines:
        for _ in range(num_requests):
            _add(engine, prompt, _CONTEXT - prompt)
        sequences = [sequence for each in engine.core.sequences.values() for sequence in each]
        while not all(sequence.num_generated for sequence in sequences):
            engine.step()

    def rate(engine: Engine) -> float:
        return num_requests * _STEPS / timed(lambda: [engine.step() for _ in range(_STEPS)])

    rates = [list(map(rate, engines)) for _ in range(rounds)]
    for engine in engines:
        for request_id in list(engine.core.sequences):
            engine.core.abort(request_id)
    return rates


def _prefill_rates(engines: list[Engine], rounds: int) -> Rounds:
    def rate(engine: Engine) -> float:
        _add(engine, _LONG_PROMPT, 1)
        return _LONG_PROMPT / timed(lambda: _finish(engine))

    return [list(map(rate, engines)) for _ in range(rounds)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hybrids", description=__doc__)
    parser.add_argument("models", nargs="*", default=list(SHAPES))
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--prompt", type=int, default=128, help="tokens before the timed ones")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    print("| Model | Tokens/s for 1 | Share | For 16 | Share | In a prefill | Share |")
    print("|---" * 7 + "|")
    for name in args.models:
        config = _config(name, **SHAPES[name])
        with ExitStack() as stack:
            engines = [_open(each, args.precision, stack) for each in (config, _dense_like(config))]
            columns = [_decode_rates(engines, n, args.prompt, args.rounds) for n in (1, 16)]
            columns.append(_prefill_rates(engines, args.rounds))
        cells = [f"`{name}`, {_count_weights(config) / 1e6:.0f}M"]
        for rounds in columns:
            cells.append(f"{statistics.median(hybrid for hybrid, _ in rounds):.0f}")
            cells.append(spread([round(hybrid / dense, 2) for hybrid, dense in rounds]))
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
