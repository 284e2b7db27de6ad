"""What each precision means on this machine."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers import BitsAndBytesConfig

from ..api.errors import SetupError
from ..checkpoint.quantization import is_weight_only
from ..kernels.reference.matrix import Products
from .formats import INT4, INT8_GROUPS, INT8_ROWS, NF4, Format


class Traits(NamedTuple):
    bounds: tuple[float, float]  # for `verify`: mean log-probability error, disagreeing tokens
    dtype: torch.dtype | None = None  # of the weights and the cache; None is that of `auto`
    linears: Format | None = None  # to which a load rounds the linear layers
    sensitive: Format | None = None  # for the output layer, and those that a model keeps in fp32
    token_table: Format | None = None  # for the input embedding, and an output layer tied to it
    experts: Format | None = None  # to which it rounds a mixture's experts
    bitsandbytes: dict[str, Any] | None = None  # its config for the same precision, if it has one
    library_bytes: float = 0  # for each linear weight, where another library holds the codes
    merges_adapter: bool = False  # before rounding. Otherwise it stays beside the codes
    offloads: bool = True  # whether weights may wait in the CPU's memory or on disk
    cpu_products: Products = "fp32"


TRAITS = {
    "fp32": Traits((0.002, 0.02), torch.float32),
    "fp16": Traits((0.05, 0.1), torch.float16, cpu_products="int16"),
    "bf16": Traits((0.15, 0.2), torch.bfloat16, cpu_products="bf16"),
    "int8": Traits(
        (0.25, 0.25),
        linears=INT8_ROWS,
        experts=INT8_GROUPS,
        bitsandbytes={"load_in_8bit": True},
        library_bytes=1,
        offloads=False,
        cpu_products="int16",
    ),
    "nf4": Traits(
        (0.75, 0.45),
        linears=NF4,
        experts=NF4,
        bitsandbytes={"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
        library_bytes=0.5625,
        offloads=False,
        cpu_products="int16",
    ),
    "int4": Traits(
        (0.75, 0.45),
        linears=INT4,
        sensitive=INT8_ROWS,
        token_table=INT8_ROWS,
        experts=INT4,
        offloads=False,
        cpu_products="int16",
    ),
    "int8-weights": Traits(
        (0.1, 0.15),
        linears=INT8_GROUPS,
        sensitive=INT8_GROUPS,
        experts=INT8_GROUPS,
        merges_adapter=True,
        cpu_products="int16",
    ),
}
# A stored format, such as GPTQ. `verify` compares it on the same weights, so only arithmetic errs.
_OTHER = Traits(TRAITS["int8"].bounds, library_bytes=0.5, offloads=False, cpu_products="int16")


def traits_of(name: str) -> Traits:
    return TRAITS.get(name, _OTHER)


@dataclass(frozen=True)
class Precision:
    name: str
    dtype: torch.dtype  # of the cache, and of weights that are not quantized
    prequantized: bool = False
    weight_only: bool = False  # whether it was quantized for activations that are not rounded

    @property
    def traits(self) -> Traits:
        return traits_of(self.name)

    def unquantized(self) -> "Precision":
        name = next(name for name, traits in TRAITS.items() if traits.dtype == self.dtype)
        return Precision(name, self.dtype)

    def bitsandbytes_config(self) -> BitsAndBytesConfig | None:
        """With it, stock transformers quantizes a checkpoint to this precision."""
        if self.prequantized or self.traits.bitsandbytes is None:
            return None
        return BitsAndBytesConfig(**self.traits.bitsandbytes, bnb_4bit_compute_dtype=self.dtype)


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
    traits = traits_of(asked)
    if traits.dtype == torch.bfloat16 and cuda and not cuda_bf16:
        raise SetupError("this GPU has no bf16; use --precision fp16 or fp32")
    automatic = "fp32"
    if cuda:
        # gpt-oss names no dtype, and is stored in bf16. Only bf16 is sure to have the range.
        wants_bf16 = config.dtype == torch.bfloat16 or (stored and config.dtype is None)
        automatic = "bf16" if cuda_bf16 and wants_bf16 else "fp16"
    dtype = traits.dtype or TRAITS[automatic].dtype
    assert dtype is not None
    name = automatic if asked == "auto" else asked
    return Precision(name, dtype, bool(stored), bool(stored and is_weight_only(stored)))
