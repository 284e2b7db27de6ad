"""Compares a faster way of running the model with the stock model, on two short sequences."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from ..api.errors import SetupError
from ..layers.experts import is_mixture
from ..layers.lora import using_loras
from ..quantization.bitsandbytes import is_llm_int8
from .loaded import LoadedModel

# Takes two sequences of token ids, and gives the logits [tokens, vocab] of one after the other.
# The first has the model's `checked_lora`, and the second has none.
Forward = Callable[[list[list[int]]], Tensor]

_LENGTHS = (37, 8)
# The `relative_error` that rounding alone may cause in any model, by dtype and for LLM.int8.
NOISE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.1}
_LLM_INT8_NOISE = 0.1
# Rounding can send a token to another of two experts that nearly tie. The logits then jump, and by
# as much in fp16 as in bf16.
ROUTING_NOISE = 0.1
_BROKEN = 0.5  # no rounding explains this much
DIFFERENT_LOAD = "this load differs from the one that was checked; load the model again"


class Unsupported(Exception):
    """A fast path does not fit this model."""


def relative_error(got: Tensor, expected: Tensor) -> float:
    """The RMS difference of two [rows, vocab] logits as a share of their spread; inf for NaN."""
    got, expected = (x.float().log_softmax(-1).clamp(min=-1e3) for x in (got, expected))
    error = (got - expected).square().mean().sqrt() / expected.std(-1).mean().clamp(min=1e-6)
    return float(error.nan_to_num(torch.inf))


class SelfCheck:
    def __init__(self, loaded: LoadedModel, stock_cache: Forward) -> None:
        """The model must still have transformers' attention and modules.

        `stock_cache` computes the sequences in several steps, on transformers' own cache.
        """
        self._loaded = loaded
        known = loaded.model.config.get_text_config(decoder=True).vocab_size
        generator = torch.Generator().manual_seed(0)
        # Low ids are common tokens, and the lowest are often padding.
        self._sequences = [
            torch.randint(
                4, min(known, 2000), (min(n, loaded.context),), generator=generator
            ).tolist()
            for n in _LENGTHS
        ]
        self.is_skipped = loaded.findings.are_kept  # then it has no logits to compare with
        # Whether a skipped check still runs each forward, for what the model's parts learn in it.
        self.rehearses = True
        found = loaded.findings.values
        if not self.is_skipped:
            self.expect(self._stock)
            found["vocab_size"] = min(known, self._expected.shape[1])
            found["tolerance"] = self._find_tolerance(stock_cache)
        self.vocab_size: int = found["vocab_size"]
        self.tolerance: float = found["tolerance"]

    def require(self, forward: Forward) -> None:
        """Raise Unsupported unless `forward` gives the expected logits."""
        if self.is_skipped:
            if not self._loaded.findings.are_kept:
                raise Unsupported(DIFFERENT_LOAD)
            if self.rehearses:
                forward(self._sequences)
            return
        error = relative_error(forward(self._sequences), self._expected)
        if error > self.tolerance:
            raise Unsupported(
                f"the logits differ from the stock model's by {error:.2g} of their spread, "
                f"where rounding explains {self.tolerance:.2g}"
            )

    def allow_rounding_to(self, dtype: torch.dtype) -> None:
        """From now on, also allow the error of computing in `dtype`."""
        routing = ROUTING_NOISE if is_mixture(self._loaded.model) else 0
        self.tolerance = max(self.tolerance, NOISE[dtype] + routing)

    def expect(self, forward: Forward) -> None:
        """From now on, compare with the logits of `forward`."""
        if self.is_skipped:
            return
        self._expected = forward(self._sequences)
        if not self._expected.float().logsumexp(-1).isfinite().all():
            raise SetupError(
                f"the model's logits are not finite in {self._loaded.precision.name}; "
                "use --precision bf16 or fp32, or check the weights"
            )

    def _find_tolerance(self, stock_cache: Forward) -> float:
        """In a narrow precision, some models amplify rounding far more than others.

        transformers' own cache shows by how much: it computes the same logits in another order.
        """
        loaded = self._loaded
        noise = NOISE[loaded.precision.dtype]
        if any(map(is_llm_int8, loaded.model.modules())):
            noise = max(noise, _LLM_INT8_NOISE)
        if noise == NOISE[torch.float32]:
            return noise
        if is_mixture(loaded.model):
            noise += ROUTING_NOISE
        with suppress(Exception):  # not every model's cache works
            own = relative_error(stock_cache(self._sequences), self._expected)
            # The error must not come from a broken cache, or from a model that is not causal.
            if noise < 3 * own < 1.5 * _BROKEN and self._leak() <= 2 * noise:
                return min(3 * own, _BROKEN)
        return noise

    def _leak(self) -> float:
        """How far a sequence's first logits move when its later tokens change."""
        tokens = self._sequences[0]
        half = len(tokens) // 2
        changed = tokens[:half] + tokens[: len(tokens) - half]
        logits = self._uncached(changed, tokens, self._loaded.checked_lora)
        return relative_error(logits[:half], self._expected[:half])

    def _stock(self, sequences: list[list[int]]) -> Tensor:
        pairs = zip(sequences, (self._loaded.checked_lora, 0), strict=True)
        return torch.cat([self._uncached(tokens, tokens, lora) for tokens, lora in pairs])

    def _uncached(self, tokens: list[int], encoder_tokens: list[int], lora: int) -> Tensor:
        model = self._loaded.model
        device = self._loaded.device
        inputs = {"input_ids": tokens}
        if model.config.is_encoder_decoder:
            inputs = {"input_ids": encoder_tokens, "decoder_input_ids": tokens}
        tensors = {name: torch.tensor([ids], device=device) for name, ids in inputs.items()}
        with using_loras(torch.tensor([lora], device=device)):
            logits: Tensor = model(**tensors, use_cache=False).logits[0]
        return logits.to(device)
