"""Lets the cache shrink and grow while the engine serves, without losing a request."""

import logging
import time
from dataclasses import replace

from .loop import Engine, Event

log = logging.getLogger("triton_lm")

POLL_SECONDS = 0.25
_NEARLY_FULL = 0.9


class CacheResizer:
    """Running sequences lose their blocks to a resize, and are computed again."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._next_poll = 0.0

    def poll(self) -> list[Event]:
        """Call it between steps, busy or not. Returns the output of any step that it waits for."""
        if time.monotonic() < self._next_poll:
            return []
        self._next_poll = time.monotonic() + POLL_SECONDS
        engine, executor = self._engine, self._engine.executor
        with executor.next_cache(self._may_grow()) as cache:
            # From now on, new requests must fit. Those that were accepted and do not, finish first.
            context = replace(executor.info, cache=cache).context
            engine.planner.context = min(context, executor.info.context)
            if cache is executor.info.cache or any(plan.length > context for plan in engine.plans):
                return []
            events = engine.drain()
            executor.resize_cache(cache)
        info = executor.info
        engine.scheduler.start_over(info.cache)
        engine.planner.context = info.context
        info.warn_of_short_context()
        return events

    def _may_grow(self) -> bool:
        """Growing costs a pause, so a busy engine does it only if its cache holds it back."""
        info, blocks = self._engine.executor.info, self._engine.scheduler.blocks
        is_short = blocks.in_use > _NEARLY_FULL * blocks.size or info.context < info.model_context
        return is_short or not self._engine.busy
