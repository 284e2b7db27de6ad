"""Checks what the self-check's short sequences cannot: that sparse attention chooses rightly.

A checkpoint's budget is thousands of tokens, and a shorter sequence attends to all of its own.
"""

from array import array
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from ...api.errors import first_line
from ...kernels.blocks import blocks_for
from ...kernels.reference import sparse as reference
from ...kernels.reference.sparse import SparseKernels
from ...kernels.sparse import EntryLayer, Span
from ...layers.edits import Edits
from ...loading.self_check import SelfCheck, Unsupported, relative_error
from ..runners.sparse.runner import SparseRunner
from ..step import Chunk, ForwardInput

_BUDGET = 8
_LENGTH = 64  # beyond two groups of the coarsest compressor
_RANDOM_BLOCKS = 23
_KERNEL_NOISE = 0.03  # 16-bit operands and results explain this relative error


def require_stock_choices(runner: SparseRunner, check: SelfCheck) -> None:
    """Run one longer sequence with a small budget, here and then in the stock model.

    Rounding may swap two keys that nearly tie, and the logits then jump. So the stock model grades
    each of our choices by its own scores, and goes on with ours.
    """
    loaded = runner.loaded
    rate = max(layer.rate for layer in runner.cache.layers if isinstance(layer, EntryLayer))
    length = min(loaded.context, _LENGTH + 2 * rate)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(4, min(check.vocab_size, 2000), (length,), generator=generator)
    logits, choices = _with_small_budget(runner, tokens.tolist())
    with Edits() as edits:
        edits.set(loaded.model.config, "_attn_implementation", runner.stock_implementation)
        graded = partial(_grade, iter(choices), check.tolerance)
        edits.set(runner.modeling_file, "select_topk_indices", graded)
        output = loaded.model(input_ids=tokens[None].to(loaded.device), use_cache=False)
    error = relative_error(logits, output.logits[0].to(loaded.device))
    if error > check.tolerance:
        raise Unsupported(f"attention over the chosen tokens is off by {error:.2g}")


def _with_small_budget(runner: SparseRunner, tokens: list[int]) -> tuple[Tensor, list[Tensor]]:
    """The logits, and each indexer's choices [tokens, budget], from two chunks and a decode."""
    steps: list[list[Tensor]] = []

    def choose(q: Tensor, weights: Tensor, keys: Span, budget: int, most: int) -> Tensor:
        steps[-1].append(reference.choose(q, weights, keys, min(budget, _BUDGET), most))
        return steps[-1][-1]

    before = runner.cache.config
    table = array("q", reversed(range(blocks_for(len(tokens)))))
    runner.cache.allocate(replace(before, num_blocks=len(table)))
    logits = []
    with Edits() as edits:
        edits.callback(runner.cache.allocate, before)
        edits.set(runner.loaded.kernels, "sparse", reference.KERNELS._replace(choose=choose))
        for start, end in pairwise(sorted({0, len(tokens) // 2 | 1, len(tokens) - 1, len(tokens)})):
            steps.append([])
            chunk = Chunk(tokens[start:end], start, end - start, table)
            logits.append(runner.forward(ForwardInput.of([chunk])).clone())
    return torch.cat(logits), [torch.cat(parts) for parts in zip(*steps, strict=True)]


def _grade(choices: Iterator[Tensor], tolerance: float, scores: Tensor, budget: int) -> Tensor:
    """Stands in for the stock model's top k of [1, tokens, keys], where unseen keys have -inf."""
    chosen = next(choices).long()[:, : scores.shape[2]]
    _require_best(chosen, scores[0], tolerance)
    return chosen[None]


def _require_best(chosen: Tensor, scores: Tensor, tolerance: float) -> None:
    """The chosen keys' scores may fall short of the best by this share of the scores' spread."""
    best = scores.topk(chosen.shape[1]).values
    ours = scores.gather(1, chosen.clamp(min=0)).masked_fill(chosen < 0, -torch.inf)
    ours = ours.sort(descending=True).values
    if not torch.equal(best.isfinite(), ours.isfinite()):
        raise Unsupported("its indexer sees other tokens than ours does")
    seen = scores.masked_fill(scores.isinf(), torch.nan)
    spread = (seen - seen.nanmean(1, keepdim=True)).abs().nanmean()
    shortfall = (best - ours).abs().nanmean()
    if shortfall > tolerance * spread:
        raise Unsupported(f"the chosen tokens' scores are off by {float(shortfall / spread):.2g}")


def check_sparse_kernels(runner: SparseRunner) -> None:
    """Keep them only if they equal the references past the real budget.

    A short step shows each call's shapes, and the call is then made again on a long random past.
    """
    kernels = runner.loaded.kernels
    fast = kernels.sparse
    if fast is reference.KERNELS:
        return
    compared = SparseKernels(partial(_compare_choose, fast), partial(_compare_attend, fast))
    tokens = [4, 5][: runner.loaded.context]
    try:
        kernels.sparse = compared
        runner.forward(ForwardInput.of([Chunk(tokens, 0, 1, array("q", [0]))]))
        kernels.sparse = fast
    except Exception as error:
        kernels.sparse = reference.KERNELS
        runner.loaded.fall_back(f"serving without the sparse kernel: {first_line(error)}")


def _compare_choose(
    fast: SparseKernels, q: Tensor, weights: Tensor, keys: Span, budget: int, most: int
) -> Tensor:
    length = min(most, 2 * budget + 5)
    far = _with_random_past(keys, length)
    scores = reference.score(q, weights, far.gather(length)[0][0, :, 0])
    _require_best(fast.choose(q, weights, far, budget, most).long(), scores, _KERNEL_NOISE)
    return fast.choose(q, weights, keys, budget, most)


def _compare_attend(
    fast: SparseKernels, q: Tensor, spans: Sequence[Span], scale: float, sinks: Tensor | None
) -> Tensor:
    far = []
    for span in spans:
        if span.chosen is None:
            far.append(_with_random_past(span, _LENGTH + 5))
        else:  # every other entry
            budget = span.chosen.shape[1]
            chosen = torch.arange(1, 2 * budget, 2).to(span.chosen).repeat(len(q), 1)
            far.append(_with_random_past(span, 2 * budget).narrowed_to(chosen))
    expected = reference.attend(q, far, scale, sinks).float()
    error = float((fast.attend(q, far, scale, sinks) - expected).norm() / expected.norm())
    if not error <= _KERNEL_NOISE:
        raise Unsupported(f"attention over a long context is off by {error:.2g}")
    return fast.attend(q, spans, scale, sinks)


def _with_random_past(span: Span, length: int) -> Span:
    """Each token sees `length` entries, in a layer of the same shape whose few blocks repeat."""
    generator = torch.Generator().manual_seed(0)
    layer = copy(span.layer)
    layer.allocate(_RANDOM_BLOCKS)
    layer.entries.copy_(torch.randn(layer.entries.shape, generator=generator))
    table = torch.randint(_RANDOM_BLOCKS, (blocks_for(length * layer.rate),), generator=generator)
    zeros = torch.zeros_like(span.counts)
    return Span(layer, table.to(layer.device), zeros, zeros, zeros + length)
