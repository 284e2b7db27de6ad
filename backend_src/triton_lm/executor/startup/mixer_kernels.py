"""Moves a hybrid's mixers to the kernels, if its logits stay right with and without drafts."""

from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor

from ...api.errors import first_line
from ...kernels.reference import mixers as reference
from ...layers.edits import Edits
from ...loading.self_check import SelfCheck
from ..runners.hybrid import HybridRunner
from ..runners.runner import Runner
from ..step import ForwardInput
from .selection import in_steps

_DRAFTS = 4
_RIGHT_DRAFTS = 2, 4, 0  # in each of a sequence's last steps but one


def add_mixer_kernels(runner: Runner, check: SelfCheck) -> None:
    """The reference goes token by token, so without kernels transformers' own code is faster."""
    if not isinstance(runner, HybridRunner) or runner.loaded.kernels.recur is reference.recur:
        return
    try:
        with Edits() as edits:
            if runner.pack_mixers(_DRAFTS, edits):
                check.require(in_steps(runner))
            if all(spec.rewindable for spec in runner.cache_specs):
                check.require(partial(_logits_with_drafts, runner))
            edits.keep()
    except Exception as error:
        runner.loaded.fall_back(f"serving without the mixers' kernels: {first_line(error)}")


def _logits_with_drafts(runner: HybridRunner, sequences: list[list[int]]) -> Tensor:
    pairs = zip(sequences, (runner.loaded.checked_lora, 0), strict=True)
    return torch.cat([_drafted(runner, tokens, lora) for tokens, lora in pairs])


def _drafted(runner: HybridRunner, tokens: list[int], lora: int) -> Tensor:
    """A prefill, steps whose drafts are partly wrong if there is room for them, and the rest."""
    whole = runner.cache.first_chunk(tokens, len(tokens), lora)
    rows = []
    start = 0
    num_accepted = 0

    def step(num_right: int, wrong: list[int], num_drafts: int) -> None:
        nonlocal start, num_accepted
        new = tokens[start : start + num_right] + wrong
        chunk = replace(whole, token_ids=new, start=start, num_logits=len(new))
        chunk = replace(chunk, num_drafts=num_drafts, num_accepted=num_accepted)
        rows.append(runner.forward(ForwardInput.of([chunk]))[:num_right].clone())
        start += num_right
        num_accepted = num_drafts - len(wrong)

    prefill = len(tokens) - len(_RIGHT_DRAFTS) * (1 + _DRAFTS)
    if prefill > 0:
        step(prefill, [], 0)
        for count in _RIGHT_DRAFTS:
            step(1 + count, tokens[: _DRAFTS - count], _DRAFTS)
    step(len(tokens) - start, [], 0)
    return torch.cat(rows)
