"""Sizes a runner's steps and its cache to the memory that the weights have left."""

from array import array
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

import torch

from ...api.settings import Settings, format_size, parse_size
from ...devices.machine import give_back_memory
from ...devices.memory.plan import NoRoomError, Wants
from ...kernels.blocks import BLOCK_SIZE, blocks_for
from ...loading.placement import most_logit_rows
from ..cache_spec import CacheConfig, CacheSpec
from ..interface import IMAGE_CACHE_BYTES
from ..runners.runner import Runner
from ..step import Chunk, ForwardInput

Sizes = Mapping[str, int]  # in bytes, by a spec's device
_SMALLEST_BUDGET = 64
_SHORTEST_CONTEXT = 2048  # no cache shrinks further to make room for another model
_CPU_CACHE = 4 << 30  # the OS backs it lazily, so several models may each count on the same memory
_CPU_IMAGES = IMAGE_CACHE_BYTES + (1 << 30)  # and one that is being encoded


class CacheSizer:
    """The cache that fits a given room. A block spans all devices."""

    def __init__(self, specs: tuple[CacheSpec, ...], settings: Settings, context: int) -> None:
        self._specs = specs
        self._settings = settings
        self._context = context
        self._empty = CacheConfig(specs, 0)
        self._block_bytes = Counter[str]()
        self._state_bytes = Counter[str]()
        for spec in specs:
            self._block_bytes[spec.device] = self._empty.block_bytes_on(spec.device)
            self._state_bytes[spec.device] += spec.state_bytes
        self.devices = list(self._block_bytes)
        # With prefix reuse, each running sequence's state has a snapshot beside it.
        self._has_snapshots = settings.prefix_cache and self._empty.shareable
        self._most_slots = settings.max_sequences * (2 if self._has_snapshots else 1)
        # A model with both kinds of layer gives up to half of its cache to the states.
        is_hybrid = self._block_bytes.total() and self._state_bytes.total()
        self._parts = 2 if is_hybrid else 1

    def wants(self, device: str) -> Wants:
        if self._settings.kv_cache_memory:
            return Wants.exactly(self._chosen().size_on(device))

        def room_for(blocks: int, slots: int) -> int:
            larger = max(blocks * self._block_bytes[device], slots * self._state_bytes[device])
            return self._parts * larger

        return Wants(
            least=room_for(self._empty.blocks_for(min(self._context, _SHORTEST_CONTEXT)), 1),
            context=room_for(self._empty.blocks_for(self._context), 1),
            most=room_for(self._most_blocks(), self._most_slots),
        )

    def fit(self, rooms: Sizes) -> CacheConfig:
        if self._settings.kv_cache_memory:
            cache = self._chosen()
            for device, room in rooms.items():
                excess = cache.size_on(device) - room
                if excess > 0:
                    raise NoRoomError(
                        f"the KV cache is {format_size(excess)} too large for {device}; "
                        "lower --kv-cache-memory"
                    )
            return cache
        slots = self._most_slots
        for device, size in (+self._state_bytes).items():
            slots = min(slots, rooms[device] // self._parts // size)
        blocks = self._most_blocks()
        for device, size in (+self._block_bytes).items():
            blocks = min(blocks, (rooms[device] - slots * self._state_bytes[device]) // size)
        return self._config(blocks, slots)

    def _chosen(self) -> CacheConfig:
        """The cache of the size that the user has set."""
        room = parse_size(self._settings.kv_cache_memory)
        state_bytes = self._state_bytes.total()
        slots = min(self._most_slots, room // self._parts // max(1, state_bytes))
        if not self._block_bytes.total():  # with no attention, blocks only name prefixes
            return self._config(self._most_blocks(), slots)
        return self._config((room - slots * state_bytes) // self._block_bytes.total(), slots)

    def _config(self, blocks: int, slots: int) -> CacheConfig:
        """`slots` is the number of states and snapshots, if the model has any."""
        state_bytes = self._state_bytes.total()
        if state_bytes and slots < 1:
            raise NoRoomError(
                f"no room for the cache, which needs {format_size(state_bytes * self._parts)} "
                "for one sequence; raise --kv-cache-memory, or lower --max-memory"
            )
        if blocks < self._empty.num_groups:
            least = self._empty.num_groups * self._block_bytes.total()
            raise NoRoomError(
                f"no room for the KV cache, which needs {format_size(least)} "
                f"for {BLOCK_SIZE} tokens; "
                "raise --kv-cache-memory, or lower --max-memory or --max-batch-tokens"
            )
        if not state_bytes:
            return CacheConfig(self._specs, blocks)
        least_snapshots = slots // 4 if self._has_snapshots else 0
        running = min(self._settings.max_sequences, slots - least_snapshots)
        return CacheConfig(self._specs, blocks, running, slots - running)

    def _most_blocks(self) -> int:
        return self._settings.max_sequences * self._empty.blocks_for(self._context)


def default_cpu_room(free: int, wants: Wants, reads_images: bool) -> int:
    """For a cache whose size is not set, in memory that the OS shares."""
    for_images = min(_CPU_IMAGES, free // 2) if reads_images else 0
    return min((free - for_images) // 2, max(_CPU_CACHE, wants.context))


def fit_budget(runner: Runner, settings: Settings, budget: int, extra_tokens: int = 0) -> int:
    """Try the largest step. If it runs out of memory, halve a budget that the user did not set.

    A step may pass the budget by `extra_tokens`.
    """
    loaded = runner.loaded
    wanted = budget
    splits_prompts = all(spec.splittable for spec in runner.cache_specs)
    while True:
        rows = min(budget, most_logit_rows(settings))
        context = loaded.context if splits_prompts else min(budget, loaded.context)
        with suppress(torch.OutOfMemoryError):
            runner.forward(largest_step(budget + extra_tokens, rows, context))
            if any(spec.state_bytes for spec in runner.cache_specs):  # decoding may copy the states
                decode = Chunk([0], 1, 1, array("q", [0]))
                runner.forward(ForwardInput.of([decode] * min(budget, settings.max_sequences)))
            break
        # A rank cannot try again alone, since the others wait inside the step that it has left.
        if settings.max_batch_tokens or loaded.is_shard or budget <= _SMALLEST_BUDGET:
            raise NoRoomError(
                f"a step of {budget} tokens does not fit in the GPU's memory beside the weights; "
                "lower --max-batch-tokens, --max-sequences or --max-memory"
            )
        budget //= 2
        give_back_memory()
    if budget < wanted:
        loaded.fall_back(f"steps take {budget} tokens at most, as {wanted} ran out of memory")
    return budget


def largest_step(budget: int, rows: int, context: int) -> ForwardInput:
    """The worst case: `budget` tokens at the end of full contexts, `rows` of them with logits."""
    chunks = []
    table = array("q", [0] * blocks_for(context))
    while budget:
        count = min(budget, context)
        wanted = min(rows, count)
        chunks.append(Chunk([0] * count, context - count, wanted, table))
        budget -= count
        rows -= wanted
    return ForwardInput.of(chunks)
