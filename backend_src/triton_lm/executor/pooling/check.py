"""Compares a faster way of running a model that pools with the stock model, on three texts."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ...api.errors import SetupError
from ...layers.experts import is_mixture
from ...loading.loaded import LoadedModel
from ...loading.self_check import NOISE, ROUTING_NOISE, Unsupported
from .head import possible_heads
from .pooler import Pooler
from .runners import OneByOne, Packed
from .texts import Texts

# One reaches past ModernBERT's window. The short one shows anything that leaks from its neighbours.
LENGTHS = (70, 3, 21)


class PoolingCheck:
    def __init__(self, loaded: LoadedModel, stock: OneByOne) -> None:
        """The model must still have transformers' attention and modules."""
        self._loaded = loaded
        self.vocab_size: int = loaded.model.config.get_text_config().vocab_size
        self._generator = torch.Generator().manual_seed(0)
        self._texts = self.random_texts(LENGTHS)
        # A head's few logits may all be near 0, where only their absolute error means anything.
        self._least_size = 1e-6 if stock.pooler else 1.0
        self._expected = stock.run(self._texts)
        if not self._expected.vectors.isfinite().all():
            raise SetupError(
                f"the model's results are not finite in {loaded.precision.name}; "
                "use --precision bf16 or fp32, or check the weights"
            )
        self.pooled_size = self._expected.vectors.shape[1]
        self.tolerance = 0.0
        self.allow_rounding_to(loaded.precision.dtype)

    def allow_rounding_to(self, dtype: torch.dtype) -> None:
        may_reroute = is_mixture(self._loaded.model) and dtype != torch.float32
        self.tolerance = max(self.tolerance, NOISE[dtype] + may_reroute * ROUTING_NOISE)

    def find_head(self) -> Pooler:
        """The one that turns the stock model's hidden states into its logits."""
        vectors, hidden = self._expected
        heads = possible_heads(self._loaded.model)
        errors = [distance(head(hidden, self._texts), vectors) for head in heads]
        if min(errors) > self.tolerance:
            raise Unsupported("its head pools in a way of its own")
        return heads[errors.index(min(errors))]

    def require(self, runner: Packed | OneByOne) -> None:
        """Raise Unsupported unless it gives the expected vectors and hidden states."""
        got = runner.run(self._texts)
        vectors, hidden = self._expected
        errors = [distance(got.vectors, vectors, self._least_size)]
        if isinstance(runner, Packed) and runner.drops_rows_after:
            assert runner.pooler.rows
            errors.append(distance(got.hidden, hidden[runner.pooler.rows(self._texts).tolist()]))
        else:
            lengths = self._texts.lengths.tolist()
            errors += map(distance, got.hidden.split(lengths), hidden.split(lengths))
        if max(errors) > self.tolerance:
            raise Unsupported(
                f"the results differ from the stock model's by {max(errors):.2g} of their size, "
                f"where rounding explains {self.tolerance:.2g}"
            )

    def texts_of(self, num_tokens: int) -> Texts:
        """Two or more, with so many tokens in all."""
        length = min(num_tokens - 3, self._loaded.context)
        starts = range(0, num_tokens, length)
        return self.random_texts(min(length, num_tokens - start) for start in starts)

    def random_texts(self, lengths: Iterable[int]) -> Texts:
        """Low ids are common tokens, and the lowest are often padding."""
        highest = min(self.vocab_size, 2000)
        shapes = [(min(length, self._loaded.context),) for length in lengths]
        prompts = [torch.randint(4, highest, x, generator=self._generator).tolist() for x in shapes]
        config = self._loaded.model.config
        if config.is_encoder_decoder:  # BART's head reads the EOS
            prompts = [[*ids[1:], config.eos_token_id] for ids in prompts]
        return Texts.of(prompts)


def distance(got: Tensor, expected: Tensor, least_size: float = 1e-6) -> float:
    """The RMS difference as a share of the expected RMS; inf for NaN."""
    size = expected.float().square().mean().sqrt().clamp(min=least_size)
    error = (got.float() - expected.float()).square().mean().sqrt() / size
    return float(error.nan_to_num(torch.inf))
