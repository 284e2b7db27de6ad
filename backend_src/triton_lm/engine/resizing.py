"""Lets the cache shrink and grow while the engine serves, without losing a request."""

import time
from collections.abc import Callable
from dataclasses import replace

from ..executor.cache_spec import CacheConfig
from .core import EngineCore

POLL_SECONDS = 0.25
_NEARLY_FULL = 0.9


class CacheResizer:
    """Running sequences lose their blocks to a resize, and are computed again."""

    def __init__(self, core: EngineCore, announce: Callable[[], None]) -> None:
        """`announce` is called before a resize, which can take a minute."""
        self._core = core
        self._announce = announce
        self._next_poll = 0.0

    def poll(self) -> None:
        """Call it between steps, busy or not."""
        if time.monotonic() < self._next_poll:
            return
        self._next_poll = time.monotonic() + POLL_SECONDS
        core = self._core
        executor = core.executor
        with executor.next_cache(self._may_grow()) as cache:
            # From now on, new requests must fit. Those that were accepted and do not, finish first.
            context = replace(executor.info, cache=cache).context
            core.context = min(context, executor.info.context)
            if cache is executor.info.cache or not self._all_fit(cache, context):
                return
            self._announce()
            core.drain()
            executor.resize_cache(cache)
        core.scheduler.start_over(core.empty_cache())
        core.context = executor.info.context
        executor.info.warn_of_short_context()

    def _all_fit(self, cache: CacheConfig, context: int) -> bool:
        requests = (sequences[0].request for sequences in self._core.sequences.values())
        return all(r.length <= context and r.blocks_in(cache) <= cache.num_blocks for r in requests)

    def _may_grow(self) -> bool:
        """Growing costs a pause, so a busy engine does it only if its cache holds it back."""
        info = self._core.executor.info
        blocks = self._core.scheduler.cache.blocks
        is_short = blocks.in_use > _NEARLY_FULL * blocks.size or info.context < info.model_context
        return is_short or not self._core.busy
