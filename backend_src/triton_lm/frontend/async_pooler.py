"""A pooling model as a server uses it: in a process of its own, for many calls on one loop."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from ..api.output import Send, Update
from ..api.pooling import PoolingRequest, Result
from ..api.request import MAX_ROWS, Request
from ..api.settings import Settings
from ..api.tasks import wrong_task
from ..checkpoint.recipe import read_recipe
from ..checkpoint.tokenizer import open_tokenizer
from ..concurrency import off_loop
from ..engine.messages import Abort, Load, Report
from ..processes import Child
from .admission import Admission
from .engine_client import EngineClient
from .pooling_inputs import PoolingInputs, inputs_for
from .pooling_outputs import Gathering, PoolingOutputs
from .stats import Stats

_BYTES_PER_TEXT = 32  # tokenizing so many takes as long as the rest of the work on a text


class AsyncPooler(Admission):
    def __init__(
        self,
        inputs: PoolingInputs,
        outputs: PoolingOutputs,
        client: EngineClient,
        settings: Settings,
    ) -> None:
        super().__init__(client, settings, Stats())
        self._inputs = inputs
        self._outputs = outputs

    async def run(self, requests: list[PoolingRequest]) -> list[Result]:
        """Raises RequestError. Cancelling it stops the work."""
        # One search can bring a thousand documents, and must not need an empty queue for that.
        places = min(MAX_ROWS, sum(request.num_texts for request in requests))
        timeouts = [request.timeout_seconds for request in requests]
        return await self._admit(partial(self._run, requests), max(1, places), timeouts)

    async def generate(self, requests: list[Request], send: Send) -> Update:
        """What a forwarding model gets that names this one as its engine."""
        raise wrong_task("", self._settings.task, "forward to a model that generates")

    async def _run(self, requests: list[PoolingRequest]) -> list[Result]:
        size = sum(request.size() + _BYTES_PER_TEXT * request.num_texts for request in requests)
        rows = await off_loop(partial(self._inputs.process_call, requests), size, "tokenizer")
        ended = asyncio.Event()
        gathering = Gathering(requests, rows, on_end=ended.set)
        self.stats.values["prompt_tokens"] += sum(len(text.prompt) for text in gathering.texts)
        self._outputs.add(gathering)
        try:
            with self._phases.following(gathering.texts):
                self._client.send(gathering.texts)
                await ended.wait()
        finally:
            if unfinished := self._outputs.remove(gathering):
                self._client.send([Abort(request_id, None) for request_id in unfinished])
        return self._outputs.results(gathering)

    def _on_report(self, report: Report) -> None:
        super()._on_report(report)
        self._inputs.context = report.context
        self._outputs.process(report.output)


@asynccontextmanager
async def open_async_pooler(load: Load, child: Child | None = None) -> AsyncIterator[AsyncPooler]:
    """The tokenizer loads here, while the weights load elsewhere."""
    settings = load.settings
    async with AsyncExitStack() as resources:
        client = EngineClient(load, child)
        resources.push_async_callback(client.close)
        tokenizer = resources.enter_context(open_tokenizer(settings, load.model_dir))
        recipe = read_recipe(tokenizer.folder, settings.task)
        info = await client.loaded()
        inputs = inputs_for(tokenizer, recipe, info, settings)
        pooler = AsyncPooler(inputs, PoolingOutputs(recipe), client, settings)
        pooler.stats.note_load(info)
        yield pooler
