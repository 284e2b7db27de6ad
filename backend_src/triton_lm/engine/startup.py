"""Builds a warm engine from settings."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from ..decoding.generation import Generation
from ..decoding.guides import GuideCompiler
from ..errors import RequestError, SetupError
from ..output import Output
from ..request import Request
from ..runners.choosing import choose_runner
from ..runners.loading import Checkpoint
from ..runners.machine import cpu_limit, frugal_allocation, give_back_memory
from ..runners.packed import PackedRunner
from ..runners.preparing import prepare
from ..scheduling.pages import PagePool
from ..scheduling.scheduler import Scheduler
from ..scheduling.sequence import PAGE_SIZE
from ..settings import Settings, format_size
from ..text.planning import Planner
from .loop import Engine

log = logging.getLogger("triton_lm")

# Generation-config settings that `generate` applies and we do not, with their neutral values.
_NOT_APPLIED = {
    "num_beams": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "max_new_tokens": None,
    "length_penalty": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "encoder_no_repeat_ngram_size": 0,
    "forced_eos_token_id": None,
    "begin_suppress_tokens": None,
    "sequence_bias": None,
    "stop_strings": None,
}


@contextmanager
def open_engine(settings: Settings, model_dir: str = "") -> Iterator[Engine]:
    """Call it on the thread that will step: each thread gets its own OpenMP team."""
    torch.set_num_threads(min(torch.get_num_threads(), cpu_limit()))
    with ExitStack() as resources:
        with frugal_allocation():
            engine = _build(Checkpoint(settings, model_dir, resources), settings)
        give_back_memory()
        _warm_up(engine)
        yield engine


@torch.no_grad()
def _build(checkpoint: Checkpoint, settings: Settings) -> Engine:
    tokenizer = checkpoint.tokenizer()
    choice = choose_runner(checkpoint, settings.eager)
    runner, loaded = choice.runner, choice.runner.loaded
    pages, budget = prepare(choice, settings)
    context = min(loaded.context, pages * PAGE_SIZE)
    if context < loaded.context:
        log.warning("the KV cache limits the context to %d of %d tokens", context, loaded.context)
    generation = loaded.model.generation_config.to_dict()
    if ignored := [n for n, off in _NOT_APPLIED.items() if generation.get(n) not in (None, off)]:
        log.warning("the generation config's %s will not be applied", ", ".join(ignored))

    pool = PagePool(pages, keep_idle=settings.prefix_cache)
    paged = isinstance(runner, PackedRunner)
    scheduler = Scheduler[Generation](pool, budget, settings.max_sequences, paged)
    two_stacks = loaded.model.config.is_encoder_decoder
    trusted = settings.special_tokens_in_messages
    planner = Planner(tokenizer, generation, choice.vocab_size, context, two_stacks, trusted)
    guides = GuideCompiler(tokenizer, choice.vocab_size, planner.eos_ids)
    log.info(
        "precision %s, placement %s, runner %s, weights %s, cache %d tokens (%s), context %d",
        loaded.precision.name,
        "+".join(f"cuda:{d}" if isinstance(d, int) else d for d in loaded.places),
        runner.name,
        format_size(loaded.model.get_memory_footprint()),
        pages * PAGE_SIZE,
        format_size(pages * sum(runner.page_bytes.values())),
        context,
    )
    return Engine(runner, scheduler, planner, guides, settings)


def complete(engine: Engine, requests: list[Request]) -> list[list[Output]]:
    """Run requests to their end on an otherwise idle engine. Raises the first error."""
    plans = [engine.plan(request) for request in requests]
    outputs = {p: [p.blank() for _ in range(p.request.num_outputs)] for p in plans}
    for plan in plans:
        engine.add(plan)
    while engine.busy:
        for plan, index, news in engine.step():
            if isinstance(news, RequestError):
                for each in plans:
                    engine.abort(each)
                raise news
            outputs[plan][index].extend(news)
    return list(outputs.values())


def _warm_up(engine: Engine) -> None:
    """Take the first request's one-time costs: the tokenizer, the sampler and the allocator."""
    planner = engine.planner
    planner.vocabulary.join([planner.vocab_size - 1])
    prompt = tuple(
        i % planner.vocab_size for i in range(4, 4 + max(1, min(24, planner.context - 3)))
    )
    request = Request(
        input_ids=prompt,
        max_tokens=min(3, planner.context - len(prompt)),
        temperature=1,
        top_p=0.9,
        num_top_log_probs=1,
        cache_salt="warm-up",
    )
    try:
        complete(engine, [request])
    except RequestError as error:
        raise SetupError(f"the warm-up request failed: {error}") from None
