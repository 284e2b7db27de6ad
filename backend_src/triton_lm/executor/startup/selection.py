"""Chooses the fastest runner that gives the stock model's logits."""

from array import array
from functools import partial
from typing import get_args

import torch
from torch import Tensor

from ...api.errors import SetupError, first_line
from ...layers.edits import Edits
from ...loading.loaded import LoadedModel
from ...loading.self_check import Forward, SelfCheck
from ...loading.upcast import upcast, widen_matrices
from ...logs import log
from ..runners.encoder_decoder import EncoderDecoderRunner
from ..runners.fallback import Continuation, FallbackRunner
from ..runners.hybrid import HybridRunner
from ..runners.mixers import is_mixer
from ..runners.packed import PackedRunner
from ..runners.runner import Runner
from ..runners.sparse.runner import SparseHybridRunner, SparseRunner, is_sparse
from ..step import Chunk, ForwardInput
from .sparse_check import require_stock_choices

# The self-check's two sequences take a prefill, a chunk across a block's edge, and two decodes.
_CHUNKS = ((0, 30), (30, 35), (35, 36), (36, 37)), ((0, 5), (5, 7), (7, 8), (8, 8))
_BLOCK_TABLES = array("q", [2, 0, 3]), array("q", [1])
_COMMON_TOKEN = 4


def choose_runner(loaded: LoadedModel) -> tuple[Runner, SelfCheck]:
    """A runner on plain torch, and the check that it has passed."""
    upcast_failure = ""
    if loaded.half_dtype:
        # Only a packed model is upcast, since the fallback runner's cache would double with it.
        try:
            with Edits() as edits:
                upcast(loaded, loaded.half_dtype, edits)
                check = _self_check(loaded)
                runner = _packed(loaded, check)
                edits.keep()
                return runner, check
        except Exception as error:
            log.debug("the model cannot be upcast:", exc_info=True)
            loaded.findings.discard()
            upcast_failure = "" if loaded.dtype == torch.float32 else first_line(error)
        widen_matrices(loaded)
    check = _self_check(loaded)
    try:
        runner = _packed(loaded, check)
    except Exception as error:  # a model that we do not fit may fail in any way
        reason = f"for {loaded.model.config.model_type}: {first_line(error)}"
    else:
        if upcast_failure:
            loaded.fall_back(f"computing in 16 bits, which is slow on a CPU: {upcast_failure}")
        return runner, check
    loaded.fall_back(f"using the fallback runner, one request at a time, {reason}")
    if check.is_skipped:
        check = _self_check(loaded)
    return _fallback(loaded, check), check


def in_steps(runner: Runner) -> Forward:
    """The runner as the self-check calls it: both sequences in one batch, over several steps."""
    return partial(_logits_in_steps, runner)


def take_one_step(runner: Runner) -> None:
    """In place of a check that is skipped. A runner learns its layers in its first forward."""
    in_steps(runner)([[_COMMON_TOKEN] * min(2, runner.loaded.context), [_COMMON_TOKEN]])


def _logits_in_steps(runner: Runner, sequences: list[list[int]]) -> Tensor:
    rows: list[list[Tensor]] = [[] for _ in sequences]
    loras = runner.loaded.checked_lora, 0
    for bounds in zip(*_CHUNKS, strict=True):
        chunks = [
            Chunk(new, start, len(new), _BLOCK_TABLES[i], i, () if start else tokens, loras[i])
            for i, (tokens, (start, end)) in enumerate(zip(sequences, bounds, strict=True))
            if (new := tokens[start:end])
        ]
        if chunks:
            logits = runner.forward(ForwardInput.of(chunks)).clone()
            parts = logits.split([chunk.num_logits for chunk in chunks])
            for chunk, part in zip(chunks, parts, strict=True):
                rows[chunk.slot].append(part)
    return torch.cat([part for parts in rows for part in parts])


def _self_check(loaded: LoadedModel) -> SelfCheck:
    return SelfCheck(loaded, stock_cache=in_steps(FallbackRunner(loaded, "many")))


def packed_runner_for(loaded: LoadedModel) -> PackedRunner | EncoderDecoderRunner:
    """Unchecked, and with a cache that holds the self-check's sequences."""
    config = loaded.model.config
    num_blocks = sum(map(len, _BLOCK_TABLES))
    if config.is_encoder_decoder:
        return EncoderDecoderRunner(loaded)
    if any(map(is_mixer, loaded.model.modules())):
        hybrid = SparseHybridRunner if is_sparse(config) else HybridRunner
        return hybrid(loaded, num_blocks, len(_BLOCK_TABLES))
    return (SparseRunner if is_sparse(config) else PackedRunner)(loaded, num_blocks)


def _packed(loaded: LoadedModel, check: SelfCheck) -> Runner:
    config = loaded.model.config
    stock = config._attn_implementation
    try:
        runner = packed_runner_for(loaded)
        # Other runners learn from later steps too, and on a GPU the steps compile kernels.
        if check.is_skipped and type(runner) is PackedRunner and loaded.device.type == "cpu":
            check.rehearses = False
            take_one_step(runner)
        check.require(in_steps(runner))
        runner.check_layers()
        if isinstance(runner, SparseRunner):
            require_stock_choices(runner, check)
    except Exception:
        config._attn_implementation = stock
        raise
    return runner


def _fallback(loaded: LoadedModel, check: SelfCheck) -> Runner:
    problem = ""
    for continuation in get_args(Continuation):
        runner = FallbackRunner(loaded, continuation)
        try:
            check.require(in_steps(runner))
        except Exception as error:
            problem = first_line(error)
            continue
        if continuation == "none":
            loaded.fall_back("the model's cache does not work, so each step recomputes everything")
        return runner
    raise SetupError(
        f"the model's earlier logits depend on later tokens ({problem}); "
        f"it is not causal, or {loaded.precision.name} is too coarse for it: try --precision fp32"
    )
