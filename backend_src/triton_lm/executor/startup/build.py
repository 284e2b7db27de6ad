"""Loads a checkpoint and builds its executor, in the order that the memory needs."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from typing import NamedTuple

import torch

from ...api.errors import SetupError
from ...api.settings import Settings, format_size
from ...checkpoint.eagle import read_eagle
from ...checkpoint.hub import fetch
from ...devices.machine import cpu_limit, frugal_allocation, give_back_memory
from ...devices.memory.driver import spare_in_torch
from ...devices.memory.lease import Lease
from ...devices.platform import PLATFORMS
from ...kernels.blocks import BLOCK_SIZE
from ...kernels.cpu.threads import AdjustingThreads, adjust_threads_between_layers
from ...layers.collectives import smallest
from ...loading.loaded import LoadedModel
from ...loading.loader import CheckpointLoader
from ...loading.placement import gpus_for, sampler_bytes
from ...logs import log
from ..cache_memory import CacheMemory
from ..interface import Executor, ExecutorInfo
from ..local import LocalExecutor
from ..sampling.sampler import Sampler
from .capacity import fit_budget
from .fast_paths import add_fast_paths
from .findings_key import FindingsKey
from .head import add_head
from .image_check import ImageCheck
from .image_memory import ImageNeeds, measure_images
from .record import GraphRecorder
from .selection import choose_runner
from .vector_check import check_vectors

_DRAFT_MEMORY_SHARE = 0.1


class Tenancy(NamedTuple):
    """How a model shares its devices with others."""

    name: str = "a model outside Triton"  # for other models' logs and errors
    resizable: bool = False  # whether its engine polls for a new size of its cache
    share: float = 1  # a cache whose size is not set is sized as if only this much were free
    mirrors: tuple[int, ...] = ()  # for rank 0: the GPUs of its machine's other ranks
    follows: bool = False  # for the other ranks, which leave the dealings to rank 0


ALONE = Tenancy()


@contextmanager
def open_executor(
    settings: Settings,
    model_dir: str = "",
    tenancy: Tenancy = ALONE,
    loader_class: type[CheckpointLoader] = CheckpointLoader,
) -> Iterator[LocalExecutor]:
    """Submit on this thread: each has an OpenMP team of its own."""
    with ExitStack() as resources:
        with starting_up(settings):
            loader = loader_class(settings, model_dir, resources)
            devices = loader.start_devices()
            dealt_for = [] if tenancy.follows else devices
            lease = resources.enter_context(
                closing(Lease(tenancy.name, dealt_for, tenancy.mirrors))
            )
            key = FindingsKey(settings, model_dir)
            with lease.loading():
                loaded = loader.load(lease)
                loaded.findings = key.open(loaded)
                executor = _build(loaded, settings, model_dir, lease, tenancy)
            loaded.findings.keep()
            resources.callback(executor.memory.release)
        give_back_memory()
        _describe(executor)
        yield executor


@contextmanager
def starting_up(settings: Settings) -> Iterator[None]:
    """Sets torch's threads, and spares memory and other models' cores during a load."""
    torch.set_num_threads(min(torch.get_num_threads(), cpu_limit()))
    has_threads_to_share = torch.get_num_threads() > 1 and not gpus_for(settings)
    sharing_cores = AdjustingThreads() if has_threads_to_share else nullcontext()
    with frugal_allocation(), torch.no_grad(), sharing_cores:
        yield


@contextmanager
def open_draft_executor(settings: Settings, model_dir: str, name: str) -> Iterator[Executor | None]:
    """The same for the settings' draft model, which lies on the served model's first device.

    It is None if there is none, or if that is a head, which the served model's executor runs.
    """
    source = settings.draft_model
    if not source or read_eagle(fetch(source, settings.draft_revision, model_dir)):
        yield None
        return
    own = Settings(
        checkpoint=settings.draft_model,
        revision=settings.draft_revision,
        trust_remote_code=settings.trust_remote_code,
        precision=settings.draft_precision,
        device_map=str(next(iter(gpus_for(settings)), "cpu")),
        # No more sequences than these ever get drafts.
        max_sequences=max(platform.cheap_tokens for platform in PLATFORMS.values()) // 2,
        speculative_tokens=0,
        text_only=True,
        eager=settings.eager,
    )
    log.info("loading the draft model first")
    tenancy = Tenancy(f"the draft model of {name}", share=_DRAFT_MEMORY_SHARE)
    with ExitStack() as resources:
        try:
            opened = resources.enter_context(open_executor(own, model_dir, tenancy))
        except SetupError as error:
            raise SetupError(f"in the draft model: {error}") from error
        yield opened


def _build(
    loaded: LoadedModel, settings: Settings, model_dir: str, lease: Lease, tenancy: Tenancy
) -> LocalExecutor:
    runner, check = choose_runner(loaded)
    vectors = check_vectors(runner)
    image_check = ImageCheck(runner, loaded.vision) if loaded.vision else None
    if not settings.eager:
        add_fast_paths(runner, check)
    images = image_check.checked_encoder(check, settings.eager) if image_check else None
    del image_check  # which holds the tower, even if the model goes without
    sampler = Sampler(check.vocab_size, settings.max_sequences, loaded.device, loaded.kernels)
    platform = loaded.platform
    budget = settings.max_batch_tokens or platform.token_budget
    for_images = ImageNeeds(Counter())
    if images and platform.has_own_memory:
        for_images = measure_images(loaded, images, budget)
    if tenancy.follows:  # rank 0 encodes, and sends the vectors with each step
        loaded.vision = None
    if not loaded.vision:
        images = None  # which frees the tower
    head = None if tenancy.follows else add_head(runner, settings, model_dir, lease, budget)
    if images:
        images.towers.put_back()
    give_back_memory()
    step_bytes = Counter[str]()  # by device
    if platform.has_own_memory and runner.cache:
        budget = fit_budget(runner, settings, budget, for_images.extra_tokens)
        # torch has kept what that trial step needed at its peak.
        step_bytes.update({str(device): spare_in_torch(device) for device in loaded.devices})
        give_back_memory()
    if loaded.is_shard:  # rank 0 schedules for all
        budget = smallest(budget, loaded.device)
    recorder = None
    if runner.cache and not settings.eager:
        recorder = GraphRecorder(
            runner, runner.cache, budget, settings.max_sequences, check.vocab_size, check.tolerance
        )
    working = step_bytes + for_images.working
    if platform.has_own_memory:
        working[str(loaded.device)] += sampler_bytes(settings, check.vocab_size)
    head_model = head.runner.loaded.model if head else None
    memory = CacheMemory(runner, settings, lease, working, recorder, head_model)
    # The graphs need as much as a step does, in a pool of their own.
    cache = memory.allocate(step_bytes, tenancy.share, tenancy.resizable)
    if head:
        head.use_cache()
    if 0 < cache.num_states < settings.max_sequences:
        log.info("the cache has room for the states of %d running sequences", cache.num_states)
    info = ExecutorInfo(
        precision=loaded.precision.name,
        vocab_size=check.vocab_size,
        model_context=loaded.context,
        generation_config=loaded.model.generation_config.to_dict(),
        cache=cache,
        token_budget=budget,
        cheap_tokens=platform.cheap_tokens,
        asynchronous=platform.is_asynchronous and runner.never_waits,
        fallbacks=loaded.fallbacks,
        has_head=head is not None,
        no_images="" if images else loaded.no_images,
        vectors=vectors,
    )
    info.warn_of_short_context()
    if loaded.device.type == "cpu":
        adjust_threads_between_layers(loaded.model)
    return LocalExecutor(runner, sampler, memory, info, head, images)


def _describe(executor: LocalExecutor) -> None:
    loaded = executor.runner.loaded
    log.info(
        "precision %s, placement %s, runner %s, weights %s, cache %d tokens (%s), context %d",
        loaded.precision.name,
        "+".join(f"cuda:{d}" if isinstance(d, int) else d for d in loaded.places),
        executor.runner.name,
        format_size(loaded.model.get_memory_footprint()),
        executor.info.cache.num_blocks // executor.info.cache.num_groups * BLOCK_SIZE,
        format_size(executor.info.cache.size),
        executor.info.context,
    )
