"""Holds a runner to the stock model's logits on two short sequences."""

from contextlib import suppress

import torch
from torch import Tensor

from ..attention.cache import Unsupported
from ..errors import SetupError
from ..scheduling.sequence import Batch, Chunk, Sequence
from ..transfer import Upload
from .experts import expert_weights
from .fallback import FallbackRunner
from .int8 import is_llm_int8
from .loading import Loaded
from .runner import Runner

PAGES = 4
# Where each step ends in each sequence: a prefill, a chunk across a page's edge, and decodes.
_ENDS = ((30, 5), (35, 7), (36, 8), (37, 8))
# The `relative_error` that rounding alone may cause in any model, by dtype and for LLM.int8.
_NOISE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.1}
_LLM_INT8_NOISE = 0.1
# Rounding can send a token to another of two experts that nearly tie. The logits then jump, and by
# as much in fp16 as in bf16.
_ROUTING_NOISE = 0.1
_BROKEN = 0.5  # no rounding explains this much


def relative_error(got: Tensor, expected: Tensor) -> float:
    """The RMS difference of two [rows, vocab] logits as a share of their spread; inf for NaN."""
    got, expected = (x.float().log_softmax(-1).clamp(min=-1e3) for x in (got, expected))
    error = (got - expected).square().mean().sqrt() / expected.std(-1).mean().clamp(min=1e-6)
    return float(error.nan_to_num(torch.inf))


class Probe:
    def __init__(self, loaded: Loaded) -> None:
        """Must see the model while it still has transformers' attention and modules."""
        self._loaded = loaded
        known = loaded.model.config.get_text_config(decoder=True).vocab_size
        self._ends = [[min(end, loaded.context) for end in ends] for ends in _ENDS]
        generator = torch.Generator().manual_seed(0)
        # Low ids are common tokens, and the lowest are often padding.
        self._tokens = [
            torch.randint(4, min(known, 2000), (length,), generator=generator).tolist()
            for length in self._ends[-1]
        ]
        self._expect(torch.cat([self._uncached(each, each) for each in self._tokens]))
        self.vocab_size: int = min(known, self._expected.shape[1])
        self.tolerance = self._find_tolerance()

    def check(self, runner: Runner) -> None:
        if (error := relative_error(self._logits(runner), self._expected)) > self.tolerance:
            raise Unsupported(
                f"the logits differ from the stock model's by {error:.2g} of their spread, "
                f"where rounding explains {self.tolerance:.2g}"
            )

    def expect(self, runner: Runner) -> None:
        """From now on, compare with this runner's logits."""
        self._expect(self._logits(runner))

    def _expect(self, logits: Tensor) -> None:
        if not logits.float().logsumexp(-1).isfinite().all():
            raise SetupError(
                f"the model's logits are not finite in {self._loaded.precision.name}; "
                "use --precision bf16 or fp32, or check the weights"
            )
        self._expected = logits

    def _find_tolerance(self) -> float:
        """In a narrow precision, some models amplify rounding far more than others.

        transformers' own cache shows by how much: it computes the same logits in another order.
        """
        loaded = self._loaded
        noise = _NOISE[loaded.precision.dtype]
        if any(map(is_llm_int8, loaded.model.modules())):
            noise = max(noise, _LLM_INT8_NOISE)
        if noise == _NOISE[torch.float32]:
            return noise
        if expert_weights(loaded.model):
            noise += _ROUTING_NOISE
        with suppress(Exception):  # not every model's cache works
            own = relative_error(self._logits(FallbackRunner(loaded, "many")), self._expected)
            # A broken cache and a model that is not causal also differ, and excuse nothing.
            if noise < 3 * own < 1.5 * _BROKEN and self._leak() <= 2 * noise:
                return min(3 * own, _BROKEN)
        return noise

    def _leak(self) -> float:
        """How far a sequence's first logits move when its later tokens change."""
        tokens = self._tokens[0]
        half = len(tokens) // 2
        changed = self._uncached(tokens[:half] + tokens[: len(tokens) - half], tokens)
        return relative_error(changed[:half], self._expected[:half])

    def _uncached(self, tokens: list[int], encoder_tokens: list[int]) -> Tensor:
        model, device = self._loaded.model, self._loaded.device
        inputs = {"input_ids": tokens}
        if model.config.is_encoder_decoder:
            inputs = {"input_ids": encoder_tokens, "decoder_input_ids": tokens}
        tensors = {name: torch.tensor([ids], device=device) for name, ids in inputs.items()}
        logits: Tensor = model(**tensors, use_cache=False).logits[0]
        return logits.to(device)

    def _logits(self, runner: Runner) -> Tensor:
        """[tokens, vocab]: the first sequence's logits, then the second's."""
        sequences = [
            Sequence(tokens, next_logit=0, encoder_tokens=tokens, pages=pages)
            for tokens, pages in zip(self._tokens, ([2, 0, 3], [1]), strict=True)
        ]
        rows: tuple[list[Tensor], ...] = ([], [])
        for ends in self._ends:
            chunks = {
                index: Chunk(sequence, sequence.num_computed, end)
                for index, (sequence, end) in enumerate(zip(sequences, ends, strict=True))
                if end > sequence.num_computed
            }
            if not chunks:
                continue
            logits = runner.forward(Batch(tuple(chunks.values())), Upload(runner.loaded.device))
            parts = logits.clone().split([chunk.end - chunk.start for chunk in chunks.values()])
            for (index, chunk), part in zip(chunks.items(), parts, strict=True):
                rows[index].append(part)
                chunk.sequence.num_computed = chunk.end
        return torch.cat(rows[0] + rows[1])
