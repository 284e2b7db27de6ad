"""Gives the served model its draft head: an EAGLE-3 draft model, or else the checkpoint's own."""

from contextlib import ExitStack
from dataclasses import replace

from ...api.errors import SetupError, first_line
from ...api.settings import Settings, format_size
from ...checkpoint.eagle import read_eagle
from ...checkpoint.files import ascii_alias
from ...checkpoint.hub import fetch
from ...devices.memory.lease import Lease
from ...kernels.reference.attention import attend as reference_attention
from ...layers.edits import Edits
from ...loading.architectures import read_config
from ...loading.heads.eagle import eagle_layout
from ...loading.heads.loader import HeadLoader, stored_tensors
from ...loading.heads.mtp import find_mtp, names_a_head
from ...loading.heads.parts import HeadLayout
from ...loading.self_check import Unsupported
from ...logs import log
from ..cache_spec import CacheConfig
from ..heads.head import Head
from ..runners.packed import PackedRunner
from ..runners.runner import Runner
from .fast_paths import add_fast_paths
from .selection import choose_runner


def add_head(
    served: Runner, settings: Settings, model_dir: str, lease: Lease, token_budget: int
) -> Head | None:
    """Call it after the fast paths, and before the cache is sized.

    A head that the user has named must work. The checkpoint's own is left out if it does not.
    """
    if not settings.speculative_tokens:
        return None
    try:
        with ExitStack() as resources:
            find = _find_eagle if settings.draft_model else _find_own
            layout = find(served, settings, model_dir, resources)
            if layout is None:
                return None
            if not (isinstance(served, PackedRunner) and _is_rewindable(served)):
                raise Unsupported("the checkpoint cannot take back a wrong draft")
            precision = settings.draft_precision if settings.draft_model else settings.precision
            own = replace(settings, precision=precision)
            loader = HeadLoader(layout, served.loaded, own, model_dir, resources)
            return _attach(served, loader, layout, settings, lease, token_budget)
    except Exception as error:  # a head that we do not fit may fail in any way
        if settings.draft_model:
            raise SetupError(f"in the draft model: {first_line(error)}") from error
        problem = first_line(error)
        served.loaded.fall_back(f"serving without the multi-token prediction head: {problem}")
        return None


def _find_own(
    served: Runner, settings: Settings, model_dir: str, resources: ExitStack
) -> HeadLayout | None:
    folder = ascii_alias(fetch(settings.checkpoint, settings.revision, model_dir), resources)
    config = read_config(folder, settings.trust_remote_code)
    names = stored_tensors(folder, resources, with_pickles=False)
    layout = find_mtp(served.loaded.model, config, folder, names)
    if layout is None and names_a_head(config):
        log.info(
            "serving without the multi-token prediction head that the config names: "
            "the checkpoint has no weights for it in a layout that we read"
        )
    return layout


def _find_eagle(
    served: Runner, settings: Settings, model_dir: str, resources: ExitStack
) -> HeadLayout | None:
    path = fetch(settings.draft_model, settings.draft_revision, model_dir)
    eagle = read_eagle(path)
    if eagle is None:
        return None
    folder = ascii_alias(path, resources)
    return eagle_layout(served.loaded.model, eagle, folder, stored_tensors(folder, resources))


def _is_rewindable(runner: Runner) -> bool:
    return CacheConfig(runner.cache_specs, 0).rewindable


def _attach(
    served: PackedRunner,
    loader: HeadLoader,
    layout: HeadLayout,
    settings: Settings,
    lease: Lease,
    token_budget: int,
) -> Head:
    log.info("loading the draft head")
    loaded = loader.load(lease)
    runner, check = choose_runner(loaded)
    if type(runner) is not PackedRunner:
        raise Unsupported("its layer cannot use the paged cache")
    if not settings.eager:
        add_fast_paths(runner, check)
    with Edits() as edits:
        had_kernels = reference_attention not in served.cache.attention_functions
        head = Head(served, runner, layout, check, token_budget, edits)
        if had_kernels and reference_attention in served.cache.attention_functions:
            raise Unsupported("no attention kernel covers it, so the model would lose its graphs")
        # Rank 0 alone has the head, and all ranks must divide their layers into the same groups.
        if served.loaded.is_shard and any(layer.window for layer in served.cache.layers):
            raise Unsupported("it cannot be used with both tensor_parallel and sliding windows")
        edits.keep()
    log.info("the draft head's weights take %s", format_size(loaded.model.get_memory_footprint()))
    return head
