"""The engine as a server uses it: in a process of its own, for many calls on one event loop."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

from ..api.errors import RequestError
from ..api.output import Send, Update
from ..api.request import Request
from ..api.settings import Settings
from ..api.vectors import MAX_QUEUED_EMBEDDING_BYTES
from ..checkpoint.tokenizer import open_tokenizer
from ..concurrency import Kind, off_loop
from ..engine.messages import Abort, Load, Report
from ..images.cache import cache_for
from ..images.intake import ImageIntake, Room
from ..images.processor import has_processor
from ..images.worker import ImageWorker
from .answers import Answers
from .engine_client import EngineClient
from .input_processor import Images, InputProcessor, ProcessedRequest, processor_for
from .output_processor import OutputProcessor


class AsyncEngine:
    def __init__(
        self, inputs: InputProcessor, images: ImageIntake, client: EngineClient, settings: Settings
    ) -> None:
        self._images = images
        self._inputs = inputs
        self._client = client
        self._settings = settings
        self._outputs = OutputProcessor(inputs.vocabulary, self._abort)
        self.stats = self._outputs.stats
        self._has_sent_text_tools = False
        self._interruptions: set[asyncio.Future[RequestError]] = set()  # one for each call
        self._num_sequences = 0  # running or waiting, of all calls
        self._embedding_bytes = 0  # likewise
        self._rooms: dict[int, Room] = {}  # by the id of a call's last row, until it has output
        client.listen(self._on_report, self._on_failure)

    async def generate(self, requests: list[Request], send: Send) -> Update:
        """Returns the last update, or raises RequestError. Cancelling it stops the work."""
        if self.failure:
            raise self.failure.renamed({})
        requests = self._inputs.defaults.with_search(requests)
        size = sum(request.num_sequences for request in requests)
        limit = self._settings.max_sequences + self._settings.max_queue
        if self._num_sequences and self._num_sequences + size > limit:
            problem = f"the queue is full, with {self._num_sequences} of {limit} sequences"
            raise RequestError("max_queue", f"{problem}; retry later", "UNAVAILABLE")
        embedding_bytes = sum(request.embedding_bytes for request in requests)
        if self._embedding_bytes + embedding_bytes > MAX_QUEUED_EMBEDDING_BYTES:
            problem = f"the queue is full, at {MAX_QUEUED_EMBEDDING_BYTES} bytes; retry later"
            raise RequestError("input_embeddings", problem, "UNAVAILABLE")
        timeout = min(row.timeout_seconds or self._settings.request_timeout for row in requests)
        work = asyncio.create_task(self._run(requests, send))
        interruption: asyncio.Future[RequestError] = asyncio.Future()
        self._interruptions.add(interruption)
        self._num_sequences += size
        self._embedding_bytes += embedding_bytes
        endings: list[asyncio.Future[Any]] = [work, interruption]
        try:
            await asyncio.wait(endings, timeout=timeout, return_when="FIRST_COMPLETED")
        finally:
            self._num_sequences -= size
            self._embedding_bytes -= embedding_bytes
            self._interruptions.discard(interruption)
            work.cancel()
        if work.done():
            return work.result()
        if interruption.done():
            raise interruption.result()
        problem = f"the deadline of {timeout:g} seconds passed"
        raise RequestError("timeout_seconds", problem, "UNAVAILABLE")

    @property
    def failure(self) -> RequestError | None:
        """Why no request can be served now."""
        return self._client.failure

    def is_ready(self) -> bool:
        return not self.failure

    async def _run(self, requests: list[Request], send: Send) -> Update:
        arrival = time.monotonic()
        is_guided = any(map(self._inputs.is_guided, requests))
        with self._images.room() as room:
            images = await self._images.process(requests, self._inputs.context, room)
            size = sum(map(_prompt_size, requests, images))
            if requests[0].tokenize_only:
                outputs = map(self._inputs.tokenize, requests, images)
                grid = await off_loop(lambda: [[output] for output in outputs], size, "tokenizer")
                return Update(grid, final=True)
            kind: Kind = "sandbox" if is_guided else "tokenizer"
            rows = await off_loop(partial(self._inputs.process_call, requests, images), size, kind)
            del images  # it would keep the pixels until the last token
            return await self._follow(rows, arrival, is_guided, room, send)

    async def _follow(
        self, rows: list[ProcessedRequest], arrival: float, is_guided: bool, room: Room, send: Send
    ) -> Update:
        woken = asyncio.Event()
        generation = self._outputs.add(rows, arrival, notify=lambda _: woken.set())
        answers = Answers(rows)
        self._rooms[rows[-1].engine.id] = room
        try:
            self._submit(rows)
            if generation.is_stream and not is_guided:  # the engine may still refuse a grammar
                await send(None)
            while True:
                await woken.wait()
                woken.clear()
                update = generation.take()
                for check in answers.checks(update):
                    await asyncio.to_thread(check)  # not behind the guides that are compiling
                if update.final:
                    return update
                await send(update)
        finally:
            self._rooms.pop(rows[-1].engine.id, None)
            self._outputs.remove(generation)

    def _submit(self, rows: list[ProcessedRequest]) -> None:
        for row in rows:
            if row.engine.needs_tokenizer and not self._has_sent_text_tools:
                self._client.send(self._inputs.text_tools())
                self._has_sent_text_tools = True
            self._client.send(row.engine)
            row.engine.images = []  # the outbox keeps the pixels for as long as it needs them

    def _abort(self, request_id: int, index: int | None) -> None:
        self._client.send(Abort(request_id, index))

    def _on_report(self, report: Report) -> None:
        self._inputs.context = report.context
        self.stats.values.update(report.stats)
        if self._rooms:
            for output in report.output.sequences:
                if room := self._rooms.pop(output.request_id, None):
                    room.free()
        self._outputs.process(report.output, report.time)

    def _on_failure(self, failure: RequestError) -> None:
        self.stats.values.update(requests_running=0, requests_waiting=0, kv_cache_usage=0)
        while self._interruptions:
            self._interruptions.pop().set_result(failure.renamed({}))


def _prompt_size(request: Request, images: Images) -> int:
    """About how many bytes there are to tokenize. An image counts by its text, not by its file."""
    file_bytes = sum(map(len, request.images))
    return request.size() - file_bytes + sum(len(image.text) for image in images)


@asynccontextmanager
async def open_async_engine(load: Load) -> AsyncIterator[AsyncEngine]:
    """The tokenizer loads here, while the weights and the image processor load elsewhere."""
    settings = load.settings
    async with AsyncExitStack() as resources:
        client = EngineClient(load)
        resources.push_async_callback(client.close)
        tokenizer = resources.enter_context(open_tokenizer(settings, load.model_dir))
        worker = ImageWorker(tokenizer.folder, settings.trust_remote_code)
        resources.callback(worker.close)
        if not settings.text_only and has_processor(tokenizer.folder):
            worker.start()
        info = await client.loaded()
        markup = None
        if info.no_images:
            worker.close()
        else:
            markup = await worker.markup()
        inputs = processor_for(tokenizer, info, settings, markup)
        images = ImageIntake(worker, cache_for(settings), info.no_images, settings.image_hosts)
        engine = AsyncEngine(inputs, images, client, settings)
        engine.stats.values["fallbacks"] = len(info.fallbacks)
        yield engine
