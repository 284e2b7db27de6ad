"""Gives a runner its cache, and resizes it as other models come to the same GPU and leave it.

A resized cache starts empty, and the graphs, which hold its addresses, are recorded again.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace

import torch

from ..api.settings import Device, Settings, format_size
from ..devices.machine import give_back_memory
from ..devices.memory import driver
from ..devices.memory.lease import Lease
from ..devices.memory.plan import Holder, NoRoomError, Wants
from ..layers.collectives import rank_0_first, smallest
from ..logs import log
from .cache_spec import CacheConfig
from .runners.runner import Runner
from .startup.capacity import CacheSizer, default_cpu_room
from .startup.record import GraphRecorder

_WORTH_GROWING = 1.1  # a smaller gain does not pay for the pause


class CacheMemory:
    def __init__(
        self,
        runner: Runner,
        settings: Settings,
        lease: Lease,
        working: Mapping[str, int],
        recorder: GraphRecorder | None,
        head: torch.nn.Module | None,
    ) -> None:
        """A step needs `working` bytes on each device that has memory of its own."""
        loaded = runner.loaded
        self._runner = runner
        self._lease = lease
        self._recorder = recorder
        runner.expect_drafts(settings.speculative_tokens)
        self._specs = runner.cache_specs
        self._sizer = CacheSizer(self._specs, settings, loaded.context)
        self._is_chosen = bool(settings.kv_cache_memory)
        self._resizable = False
        self._cache = CacheConfig(self._specs, 0)
        self._failed_size = math.inf  # of a cache that ran out of memory
        self._held_when_idle: dict[str, int] = {}  # by torch, before any step
        self._published: dict[str, Holder] = {}
        weights = Counter[str]()
        for model in filter(None, (loaded.model, head)):
            for tensor in (*model.parameters(), *model.buffers()):
                weights[str(tensor.device)] += tensor.numel() * tensor.itemsize
        self._holders = {  # by a spec's device, and without the cache's present size
            device: replace(
                lease.blank,
                weights=weights[device],
                working=working.get(device, 0),
                wants=self._sizer.wants(device),
            )
            for device in self._sizer.devices
        }

    def allocate(
        self, graph_bytes: Mapping[str, int], share: float, resizable: bool
    ) -> CacheConfig:
        """The first cache, sized as if only `share` of the free memory were there."""
        loaded = self._runner.loaded
        with rank_0_first() if loaded.is_shard else nullcontext():
            rooms = self._first_rooms(graph_bytes, share)
        cache = self._sizer.fit(rooms)
        if loaded.is_shard:  # rank 0 schedules for all
            cache = replace(cache, num_blocks=smallest(cache.num_blocks, loaded.device))
        is_shared = any(self._lease.is_shared(_place(device)) for device in self._holders)
        self._resizable = resizable and is_shared and not self._is_chosen
        self._fill(cache)
        return cache

    @contextmanager
    def next_size(self, may_grow: bool) -> Iterator[CacheConfig]:
        """The cache that is right for now. Inside, no other model takes the memory for it."""
        self._publish()
        if not self._resizable:
            yield self._cache
        elif smaller := self._asked_for():
            yield smaller
        else:
            with self._lease.turn_if_free() if may_grow else nullcontext(False) as has_turn:
                yield self._grown() if has_turn else self._cache

    @torch.inference_mode(False)
    @torch.no_grad()
    def resize(self, cache: CacheConfig) -> CacheConfig:
        """Returns the cache that it got."""
        before = self._cache
        self._free()
        try:
            self._fill(cache)
        except torch.OutOfMemoryError:  # another program was quicker
            if self._runner.loaded.is_shard or cache.size < before.size:
                raise
        if self._cache is not cache:
            self._failed_size = cache.size
            self._free()
            self._fill(before)
        sizes = format_size(before.size), format_size(self._cache.size)
        log.info("the cache went from %s to %s, as another model came or left", *sizes)
        return self._cache

    def release(self) -> None:
        """Give up the cache and the graphs for good. Closing the lease tells the other models."""
        with suppress(RuntimeError):  # after a device error, only the process's end frees them
            self._free()

    def _first_rooms(self, graph_bytes: Mapping[str, int], share: float) -> dict[str, int]:
        needs = {}
        for device, holder in self._holders.items():
            if share < 1 and not self._is_chosen:
                limit = int(share * self._lease.card(_place(device)).obtainable)
                holder = replace(holder, wants=holder.wants.capped(limit))
            # Until they are recorded, the graphs' memory looks free too.
            needs[device] = replace(holder, working=holder.working + graph_bytes.get(device, 0))
        self._lease.make_room({_place(device): holder for device, holder in needs.items()})
        rooms = {}
        for device, holder in needs.items():
            if device == "cpu" and not self._lease.is_shared(device):
                free = int(share * self._lease.card(device).free)
                default = default_cpu_room(free, holder.wants, bool(self._runner.loaded.vision))
                rooms[device] = free if self._is_chosen else default
            else:
                rooms[device] = self._lease.available(_place(device), holder)
        return rooms

    def _present_rooms(self) -> dict[str, int]:
        return {
            device: max(self._cache.size_on(device), holder.wants.least)
            for device, holder in self._holders.items()
        }

    def _asked_for(self) -> CacheConfig | None:
        """A smaller cache, if a model that is loading needs one."""
        rooms = self._present_rooms()
        must_shrink = False
        for device in rooms:
            asked = self._lease.asked_size(_place(device))
            if asked is not None:
                rooms[device] = asked
                must_shrink |= asked < self._cache.size_on(device)
        return self._sizer.fit(rooms) if must_shrink else None

    def _grown(self) -> CacheConfig:
        """A larger cache if that is worth a pause, and otherwise the present one."""
        cache = self._cache
        context = self._runner.loaded.context
        rooms = self._present_rooms()
        for device, holder in self._holdings().items():
            if self._lease.is_shared(_place(device)):
                rooms[device] = self._lease.available(_place(device), holder)
        with suppress(NoRoomError):
            larger = self._sizer.fit(rooms)
            restores_context = cache.longest_sequence < context <= larger.longest_sequence
            is_worth_it = restores_context or larger.size > _WORTH_GROWING * cache.size
            if (
                is_worth_it
                and larger.num_blocks >= cache.num_blocks
                and larger.size < self._failed_size
            ):
                return larger
        return cache

    def _free(self) -> None:
        nothing = CacheConfig(self._specs, 0)
        self._runner.allocate(nothing)
        self._settle(nothing)

    def _fill(self, cache: CacheConfig) -> None:
        self._runner.allocate(cache)
        if self._recorder:
            self._recorder.record()
        self._settle(cache)
        self._publish()

    def _settle(self, cache: CacheConfig) -> None:
        give_back_memory()
        self._cache = cache
        self._held_when_idle = {d: driver.held_by_torch(_place(d)) for d in self._holders}

    def _publish(self) -> None:
        holdings = self._holdings()
        if holdings != self._published:
            self._lease.publish({_place(device): held for device, held in holdings.items()})
            self._published = holdings

    def _holdings(self) -> dict[str, Holder]:
        holdings = {}
        for device, holder in self._holders.items():
            size = self._cache.size_on(device)
            wants = holder.wants._replace(least=min(size, holder.wants.least))
            # torch keeps what steps have used, and that is where a late cache lies too.
            kept = driver.held_by_torch(_place(device)) - self._held_when_idle[device]
            holdings[device] = replace(
                holder,
                cache=size,
                allocated=kept + (size if self._cache.is_preallocated else 0),
                wants=wants if self._resizable else Wants.exactly(size),
            )
        return holdings


def _place(device: str) -> Device:
    """A spec's device as a device map names it."""
    parsed = torch.device(device)
    return parsed.index if parsed.type == "cuda" else parsed.type
