"""Holds a runner to the stock model's logits on two short sequences."""

import torch
from torch import Tensor

from ..errors import SetupError
from ..scheduling.sequence import Batch, Chunk, Sequence
from ..transfer import Upload
from .loading import Loaded
from .runner import Runner

PAGES = 4
# Where each step ends in each sequence: a prefill, a chunk across a page's edge, and decodes.
_ENDS = ((30, 5), (35, 7), (36, 8), (37, 8))


def relative_error(got: Tensor, expected: Tensor) -> float:
    """The RMS difference of two [rows, vocab] logits as a share of their spread; inf for NaN."""
    got, expected = (x.float().log_softmax(-1).clamp(min=-1e3) for x in (got, expected))
    error = (got - expected).square().mean().sqrt() / expected.std(-1).mean().clamp(min=1e-6)
    return float(error.nan_to_num(torch.inf))


class Probe:
    def __init__(self, loaded: Loaded) -> None:
        """Must see the model before anything has changed it."""
        model, device = loaded.model, loaded.device
        known = model.config.get_text_config(decoder=True).vocab_size
        self._ends = [[min(end, loaded.context) for end in ends] for ends in _ENDS]
        generator = torch.Generator().manual_seed(0)
        # Low ids are common tokens, and the lowest are often padding.
        ids = [
            torch.randint(4, min(known, 2000), (n,), generator=generator) for n in self._ends[-1]
        ]
        self._tokens = [each.tolist() for each in ids]
        self._expected = []
        for each in ids:
            inputs = {"input_ids": each[None].to(device)}
            if model.config.is_encoder_decoder:
                inputs["decoder_input_ids"] = inputs["input_ids"]
            self._expected.append(model(**inputs, use_cache=False).logits[0].to(device))
        if not all(each.float().logsumexp(-1).isfinite().all() for each in self._expected):
            raise SetupError(
                f"the model's logits are not finite in {loaded.precision.name}; "
                "use --precision bf16 or fp32, or check the weights"
            )
        self.vocab_size: int = min(known, self._expected[0].shape[1])

    def error(self, runner: Runner) -> float:
        sequences = [
            Sequence(tokens, next_logit=0, encoder_tokens=tokens, pages=pages)
            for tokens, pages in zip(self._tokens, ([2, 0, 3], [1]), strict=True)
        ]
        got, expected = [], []
        for ends in self._ends:
            chunks = []
            for sequence, end, logits in zip(sequences, ends, self._expected, strict=True):
                if end > sequence.num_computed:
                    chunks.append(Chunk(sequence, sequence.num_computed, end))
                    expected.append(logits[sequence.num_computed : end])
                    sequence.num_computed = end
            if chunks:
                got.append(
                    runner.forward(Batch(tuple(chunks)), Upload(runner.loaded.device)).clone()
                )
        return relative_error(torch.cat(got), torch.cat(expected))
