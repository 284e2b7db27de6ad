"""What each precision means on this machine."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers import BitsAndBytesConfig

from ..api.errors import SetupError
from ..kernels.reference.matrix import Products
from .int8_read import Int8WeightsConfig


class Traits(NamedTuple):
    bounds: tuple[float, float]  # for `verify`: mean log-probability error, disagreeing tokens
    dtype: torch.dtype | None = None  # of the weights and the cache; None is that of `auto`
    quantization: Callable[[torch.dtype], Any] | None = None  # makes from_pretrained's config
    linear_bytes: float = 0  # for each linear weight, if it is quantized
    offloads: bool = True  # whether weights may wait in the CPU's memory or on disk
    cpu_products: Products = "fp32"


TRAITS = {
    "fp32": Traits((0.002, 0.02), torch.float32),
    "fp16": Traits((0.05, 0.1), torch.float16, cpu_products="int16"),
    "bf16": Traits((0.15, 0.2), torch.bfloat16, cpu_products="bf16"),
    "int8": Traits(
        (0.25, 0.25),
        quantization=lambda dtype: BitsAndBytesConfig(load_in_8bit=True),
        linear_bytes=1,
        offloads=False,
        cpu_products="int16",
    ),
    "nf4": Traits(
        (0.75, 0.45),
        quantization=lambda dtype: BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        ),
        linear_bytes=0.5625,
        offloads=False,
    ),
    "int8-weights": Traits(
        (0.1, 0.15),
        quantization=lambda dtype: Int8WeightsConfig(),
        linear_bytes=1.0625,
        cpu_products="int16",
    ),
}
# A stored format, such as GPTQ.
_OTHER = Traits(TRAITS["nf4"].bounds, linear_bytes=0.5, offloads=False)


def traits_of(name: str) -> Traits:
    return TRAITS.get(name, _OTHER)


@dataclass(frozen=True)
class Precision:
    name: str
    dtype: torch.dtype  # of the cache, and of weights that are not quantized
    prequantized: bool = False

    @property
    def traits(self) -> Traits:
        return traits_of(self.name)

    @property
    def quantizes(self) -> bool:
        """Whether the load rounds the weights."""
        return bool(self.traits.quantization) and not self.prequantized

    def unquantized(self) -> "Precision":
        name = next(name for name, traits in TRAITS.items() if traits.dtype == self.dtype)
        return Precision(name, self.dtype)

    def load_arguments(self) -> dict[str, Any]:
        """For from_pretrained, which by default downloads kernels from the hub and runs them."""
        arguments: dict[str, Any] = {"dtype": self.dtype, "use_kernels": False}
        if self.traits.quantization and not self.prequantized:
            arguments["quantization_config"] = self.traits.quantization(self.dtype)
        return arguments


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
    traits, natural = traits_of(asked), ("fp32", torch.float32)
    if traits.dtype == torch.bfloat16 and cuda and not cuda_bf16:
        raise SetupError("this GPU has no bf16; use --precision fp16 or fp32")
    if cuda:
        wide = cuda_bf16 and config.dtype == torch.bfloat16
        natural = ("bf16", torch.bfloat16) if wide else ("fp16", torch.float16)
    if asked == "auto":
        return Precision(*natural)
    return Precision(asked, traits.dtype or natural[1], bool(stored))
