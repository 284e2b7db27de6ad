"""What each precision means on this machine."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers import BitsAndBytesConfig

from ..errors import SetupError
from .linear import quantize


class Traits(NamedTuple):
    bounds: tuple[float, float]  # for `verify`: mean log-probability error, disagreeing tokens
    dtype: torch.dtype | None = None  # of the arithmetic; None is that of `auto`
    bitsandbytes: dict[str, Any] | None = None  # its config
    linear_bytes: float = 0  # for each linear weight, if it is quantized while loading
    convert: Callable[[Any], None] | None = None  # runs on the loaded model, on one device
    fp16_inside: bool = False  # whatever dtype it is given
    reads_on_host: bool = False  # in every step, which rules out graphs
    noise: float = 0  # if above its dtype's


TRAITS = {
    "fp32": Traits((0.002, 0.02), torch.float32),
    "fp16": Traits((0.05, 0.1), torch.float16),
    "bf16": Traits((0.15, 0.2), torch.bfloat16),
    "int8": Traits(
        (0.25, 0.25),
        bitsandbytes={"load_in_8bit": True},
        linear_bytes=1,
        fp16_inside=True,
        reads_on_host=True,
        noise=0.1,
    ),
    "nf4": Traits(
        (0.75, 0.45),
        bitsandbytes={"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
        linear_bytes=0.5625,
    ),
    "int8-weights": Traits((0.1, 0.15), convert=quantize),
}
_OTHER = Traits(TRAITS["nf4"].bounds, linear_bytes=0.5)  # a stored format, such as GPTQ
_NOISE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.1}


@dataclass(frozen=True)
class Precision:
    name: str
    dtype: torch.dtype  # of activations, and of weights that are not quantized
    prequantized: bool = False

    @property
    def traits(self) -> Traits:
        return TRAITS.get(self.name, _OTHER)

    @property
    def noise(self) -> float:
        """How far two right computations of the same logits may differ, over their spread."""
        return max(self.traits.noise, _NOISE[self.dtype])

    def load_arguments(self) -> dict[str, Any]:
        if self.prequantized or not (options := self.traits.bitsandbytes):
            return {"dtype": self.dtype}
        quantization = BitsAndBytesConfig(**options, bnb_4bit_compute_dtype=self.dtype)
        return {"dtype": self.dtype, "quantization_config": quantization}


def choose_precision(asked: str, config: Any, cuda: bool, cuda_bf16: bool) -> Precision:
    stored = getattr(config, "quantization_config", None)
    if stored:
        name = stored.get("quant_method", "bitsandbytes")
        if name == "bitsandbytes":
            name = "nf4" if stored.get("load_in_4bit") else "int8"
        if asked not in ("auto", name):
            raise SetupError(
                f"the checkpoint is stored as {name}, not {asked}; use --precision auto"
            )
        asked = name
    traits, natural = TRAITS.get(asked, _OTHER), ("fp32", torch.float32)
    if traits.dtype == torch.bfloat16 and cuda and not cuda_bf16:
        raise SetupError("this GPU has no bf16; use --precision fp16 or fp32")
    if cuda:
        wide = cuda_bf16 and config.dtype == torch.bfloat16 and not traits.fp16_inside
        natural = ("bf16", torch.bfloat16) if wide else ("fp16", torch.float16)
    if asked == "auto":
        return Precision(*natural)
    return Precision(asked, traits.dtype or natural[1], bool(stored))
