"""Answers the requests to a model that embeds, reranks or classifies."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING

from ..api.pooling import Result
from ..concurrency import off_loop
from ..contracts import relay
from ..contracts.base import Arrays, Message
from ..contracts.pooling import PoolingContract
from .calls import Call
from .handler import Handler

if TYPE_CHECKING:  # it imports transformers, which a forwarding model does without
    from ..frontend.async_pooler import AsyncPooler


class PoolingHandler(Handler):
    def __init__(
        self,
        contract: PoolingContract,
        pooler: "AsyncPooler",
        check_health: Callable[[], Awaitable[None]],
        get_status: Callable[[], Awaitable[Arrays]],
    ) -> None:
        super().__init__(contract, pooler.is_ready, open_calls={}, stats=pooler.stats)
        self._contract = contract
        self._pooler = pooler
        self._check_health = check_health
        self._get_status = get_status

    async def _respond(self, call: Call, message: Message) -> None:
        verb = message.parameters.get(relay.PARAMETER)
        if verb == relay.HEALTH:
            call.is_counted = False
            await self._check_health()
            call.finish({})
            return
        if verb == relay.STATUS:
            call.is_counted = False
            call.finish(await self._get_status())
            return
        if verb is not None:  # the relay carries only requests to generate
            raise self._contract.wrong_task("")
        requests = await self._parse(partial(self._contract.decode, message), message.size())
        results = await self._pooler.run(requests)
        # Vectors are copied whole, so only the labels' names take time.
        size = sum(len(result.labels) for result in results)
        call.finish(await off_loop(partial(self._render, results, message.named_outputs), size))

    def _render(self, results: list[Result], named: frozenset[str]) -> Arrays:
        return self._contract.arrays(self._contract.encode(results), named)
