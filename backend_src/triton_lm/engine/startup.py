"""Builds a warm engine from settings."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from ..api.errors import RequestError, SetupError
from ..api.generation_config import usable_config
from ..api.output import Output
from ..api.request import Request
from ..api.settings import Settings
from ..checkpoint.tokenizer import open_tokenizer
from ..executor.interface import Executor, ExecutorInfo
from ..executor.parallel.leader import open_parallel_executor
from ..executor.startup.build import Tenancy, open_draft_executor, open_executor
from ..text.planner import Planner
from .drafts.lookup import PromptLookup
from .drafts.model import DraftModel
from .drafts.policy import DraftPolicy, StepTimer
from .drafts.proposer import Proposer
from .drafts.speculation import Speculation
from .loop import Engine


@contextmanager
def open_engine(settings: Settings, model_dir: str = "", served_as: str = "") -> Iterator[Engine]:
    """Call it on the thread that will step.

    A caller that gives the name under which the model is served must poll a CacheResizer.
    """
    tenancy = Tenancy(served_as, resizable=True) if served_as else Tenancy()
    open_served = open_parallel_executor if settings.tensor_parallel > 1 else open_executor
    # The draft model loads first, since the served model's cache takes the memory that is left.
    with (
        open_tokenizer(settings, model_dir) as loaded,
        open_draft_executor(settings, model_dir, tenancy.name)
        if settings.draft_model
        else nullcontext() as draft,
        open_served(settings, model_dir, tenancy) as executor,
    ):
        tokenizer = loaded.tokenizer
        loaded.require_rows(executor.info.vocab_size)
        info = executor.info
        planner = Planner(
            tokenizer,
            usable_config(info.generation_config, settings.drop_generation_settings),
            info.vocab_size,
            info.model_context,
            info.cache.has_encoder,
            settings.special_tokens_in_messages,
            settings.tool_format,
            loaded.lora_styles,
        )
        planner.context = info.context
        engine = Engine(executor, planner, _speculation(settings, info, draft), settings)
        _warm_up(engine)
        if draft:  # or its first steps would look too slow to be worth taking
            _warm_up(Engine(draft, planner, _speculation(settings, draft.info, None), settings))
        yield engine


def _speculation(settings: Settings, info: ExecutorInfo, draft: Executor | None) -> Speculation:
    timer = StepTimer(info.cheap_tokens)
    proposers: list[Proposer] = [PromptLookup()]
    if draft:
        for role, each in (("checkpoint", info), ("draft model", draft.info)):
            if not each.cache.rewindable:
                raise SetupError(
                    f"the {role} cannot take back a wrong draft, as it has recurrent layers, an "
                    "encoder or the fallback runner; drop --draft-model"
                )
        info.fallbacks.extend(f"the draft model: {each}" for each in draft.info.fallbacks)
        policy = DraftPolicy(timer)
        proposers.append(DraftModel(draft, policy, info.vocab_size, settings.prefix_cache))
    max_drafts = settings.speculative_tokens if info.cache.rewindable else 0
    return Speculation(proposers, timer, max_drafts, info.cheap_tokens)


def complete(engine: Engine, requests: list[Request]) -> list[list[Output]]:
    """Run requests to their end on an engine with no others. Raises the first error."""
    planner = engine.planner
    plans = [planner.plan(request) for request in planner.defaults.with_search(requests)]
    outputs = {p: [p.blank() for _ in range(p.request.num_outputs)] for p in plans}
    for plan in plans:
        engine.add(plan)
    while engine.busy:
        for plan, index, output in engine.step():
            if isinstance(output, RequestError):
                for each in plans:
                    engine.abort(each)
                raise output
            outputs[plan][index].extend(output)
    return list(outputs.values())


def _warm_up(engine: Engine) -> None:
    """Take the first request's one-time costs: the tokenizer, the sampler and the allocator."""
    planner = engine.planner
    planner.vocabulary.join([planner.vocab_size - 1])
    info = engine.executor.info
    prompt = tuple(i % info.vocab_size for i in range(4, 4 + max(1, min(24, info.context - 3))))
    request = Request(
        input_ids=prompt,
        max_tokens=min(3, info.context - len(prompt)),
        temperature=1,
        top_p=0.9,
        num_top_log_probs=1,
        cache_salt="warm-up",
    )
    try:
        complete(engine, [request])
    except RequestError as error:
        raise SetupError(f"the warm-up request failed: {error}") from None
