"""What each precision means on this machine."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import BitsAndBytesConfig

from ..errors import SetupError

_FLOATS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_QUANTIZED_BYTES = {"int8": 1.0, "nf4": 0.5625}  # per linear weight, scales included


@dataclass(frozen=True)
class Precision:
    name: str
    dtype: torch.dtype  # of activations, and of weights that are not quantized
    prequantized: bool = False

    @property
    def bitsandbytes(self) -> bool:
        return self.name in _QUANTIZED_BYTES

    @property
    def linear_bytes(self) -> float:
        """Per weight of a linear layer while loading. int8-weights quantizes after that."""
        return _QUANTIZED_BYTES.get(self.name, 0.5 if self.prequantized else self.dtype.itemsize)

    @property
    def noise(self) -> float:
        """How far two right computations of the same logits may differ, over their spread."""
        if self.name == "int8" or self.dtype == torch.bfloat16:
            return 0.1
        return 1e-3 if self.dtype == torch.float32 else 0.03

    def load_arguments(self) -> dict[str, Any]:
        if self.prequantized or not self.bitsandbytes:
            return {"dtype": self.dtype}
        quantization = BitsAndBytesConfig(
            load_in_8bit=self.name == "int8",
            load_in_4bit=self.name == "nf4",
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=self.dtype,
        )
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
    if asked == "bf16" and cuda and not cuda_bf16:
        raise SetupError("this GPU has no bf16; use --precision fp16 or fp32")
    if asked in _FLOATS:
        return Precision(asked, _FLOATS[asked])
    natural = "fp32"
    if cuda:  # bitsandbytes int8 computes in fp16 whatever it is given
        wide = cuda_bf16 and config.dtype == torch.bfloat16 and asked != "int8"
        natural = "bf16" if wide else "fp16"
    return Precision(natural if asked == "auto" else asked, _FLOATS[natural], bool(stored))
