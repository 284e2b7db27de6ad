"""Builds a warm engine from settings."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..api.errors import SetupError
from ..api.request import Sampling
from ..api.settings import Settings
from ..executor.interface import Executor
from ..executor.parallel.leader import open_parallel_executor
from ..executor.pooling.build import open_pooling_executor
from ..executor.startup.build import Tenancy, open_draft_executor, open_executor
from .core import EngineCore
from .drafts.head import DraftHead
from .drafts.lookup import PromptLookup
from .drafts.model import DraftModel
from .drafts.policy import DraftPolicy, StepTimer
from .drafts.proposer import Proposer
from .drafts.speculation import Speculation
from .pooling import PoolingCore
from .request import EngineRequest


@contextmanager
def open_core(settings: Settings, model_dir: str = "", served_as: str = "") -> Iterator[EngineCore]:
    """Call it on the thread that will step.

    A caller that gives the name under which the model is served must poll a CacheResizer.
    """
    tenancy = Tenancy(served_as, resizable=True) if served_as else Tenancy()
    if settings.task != "generate":
        with open_pooling_executor(settings, model_dir, tenancy.name) as pooling:
            yield PoolingCore(pooling, _speculation(settings, pooling, None), settings)
        return
    open_served = open_parallel_executor if settings.tensor_parallel > 1 else open_executor
    # The draft model loads first, since the served model's cache takes the memory that is left.
    with (
        open_draft_executor(settings, model_dir, tenancy.name) as draft,
        open_served(settings, model_dir, tenancy) as executor,
    ):
        core = EngineCore(executor, _speculation(settings, executor, draft), settings)
        _warm_up(core)
        if draft:  # or its first steps would look too slow to be worth taking
            _warm_up(EngineCore(draft, _speculation(settings, draft, None), settings))
        yield core


def _speculation(settings: Settings, executor: Executor, draft: Executor | None) -> Speculation:
    info = executor.info
    timer = StepTimer(info.cheap_tokens)
    proposers: list[Proposer] = [PromptLookup()]
    if draft:
        for role, cache in (("checkpoint", info.cache), ("draft model", draft.info.cache)):
            if not cache.rewindable:
                raise SetupError(
                    f"the {role} cannot take back a wrong draft, as it has recurrent layers "
                    "that no kernel covers, an encoder or the fallback runner; drop --draft-model"
                )
        if draft.info.cache.num_states:  # they can go back only within their latest step
            raise SetupError(
                "the draft model cannot take back a wrong draft, as it has recurrent layers; "
                "choose one with attention alone, or drop --draft-model"
            )
        info.fallbacks.extend(f"the draft model: {fallback}" for fallback in draft.info.fallbacks)
        proposers.append(DraftModel(draft, DraftPolicy(timer), info.vocab_size, settings))
    if info.has_head:
        proposers.append(DraftHead(executor, DraftPolicy(timer), settings.max_sequences))
    max_drafts = settings.speculative_tokens if info.cache.rewindable else 0
    return Speculation(proposers, timer, max_drafts, info.cheap_tokens)


def _warm_up(core: EngineCore) -> None:
    """Take the first request's one-time costs in the sampler and the allocator."""
    info = core.executor.info
    length = max(1, min(24, info.context - 3))
    prompt = [token % info.vocab_size for token in range(4, 4 + length)]
    request = EngineRequest(
        prompt=prompt[:1] if info.cache.has_encoder else prompt,
        encoder_prompt=prompt if info.cache.has_encoder else [],
        max_tokens=min(3, info.context - length),
        sampling=Sampling(temperature=1, top_p=0.9),
        num_top_log_probs=1,
        cache_salt="warm-up",
    )
    core.add(request)
    while core.busy:
        for error in core.step().errors.values():
            raise SetupError(f"the warm-up request failed: {error}")
