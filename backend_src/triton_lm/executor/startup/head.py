"""Gives the served model its draft head: an EAGLE-3 draft model, or else the checkpoint's own."""

from contextlib import ExitStack
from typing import TypeGuard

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
from ...loading.loaded import LoadedModel
from ...loading.self_check import Unsupported
from ...logs import log
from ..cache_spec import CacheConfig
from ..heads.head import Head
from ..runners.packed import PackedRunner
from ..runners.runner import Runner
from ..runners.sparse.runner import SparseRunner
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
            if settings.draft_model:
                layout = _find_eagle(served.loaded, settings, model_dir, resources)
            else:
                layout = _find_own(served.loaded, settings)
            if layout is None:
                return None
            is_rewindable = CacheConfig(served.cache_specs, 0).rewindable
            if not (is_rewindable and isinstance(served, PackedRunner)):
                raise Unsupported("the checkpoint cannot take back a wrong draft")
            log.info("loading the draft head")
            loaded = HeadLoader(layout, served.loaded, settings, resources).load(lease)
        return _attach(served, loaded, layout, settings.eager, token_budget)
    except Exception as error:  # a head that we do not fit may fail in any way
        problem = first_line(error)
        if settings.draft_model:
            raise SetupError(f"in the draft model: {problem}") from error
        served.loaded.fall_back(f"serving without the multi-token prediction head: {problem}")
        return None


def _find_own(served: LoadedModel, settings: Settings) -> HeadLayout | None:
    config = read_config(served.folder, settings.trust_remote_code)
    with ExitStack() as files:
        names = list(stored_tensors(served.folder, files, with_pickles=False))
    layout = find_mtp(served.model, config, served.folder, names)
    if layout is None and names_a_head(config):  # as in most fine-tunes, so it is no fallback
        log.info("the config names a draft head, but the files have no weights for it that we know")
    return layout


def _find_eagle(
    served: LoadedModel, settings: Settings, model_dir: str, resources: ExitStack
) -> HeadLayout | None:
    path = fetch(settings.draft_model, settings.draft_revision, model_dir)
    eagle = read_eagle(path)
    if eagle is None:
        return None
    folder = ascii_alias(path, resources)
    return eagle_layout(served.model, eagle, folder, stored_tensors(folder, resources))


def _attach(
    served: PackedRunner, loaded: LoadedModel, layout: HeadLayout, eager: bool, token_budget: int
) -> Head:
    runner, check = choose_runner(loaded)
    if not _attends_once(runner):
        raise Unsupported("its attention does not fit one layer of the paged cache")
    if not eager:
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


def _attends_once(runner: Runner) -> TypeGuard[PackedRunner]:
    """The head's cache is written by a forward that ends at the first call of attention."""
    if type(runner) is SparseRunner:  # it has checked for one call a layer
        return True
    return type(runner) is PackedRunner and len(runner.cache_specs) == 1
