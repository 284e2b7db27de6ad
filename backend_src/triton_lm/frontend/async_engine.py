"""The engine as a server uses it: in a process of its own, for many calls on one event loop."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from ..api.output import Send, Update
from ..api.request import Request
from ..api.settings import Settings
from ..checkpoint.tokenizer import open_tokenizer
from ..concurrency import Kind, off_loop
from ..engine.messages import Abort, Load, Report
from ..images.cache import cache_for
from ..images.intake import ImageIntake, Room
from ..images.processor import has_processor
from ..images.worker import ImageWorker
from ..processes import Child
from .admission import Admission
from .answers import Answers
from .engine_client import EngineClient
from .input_processor import Images, InputProcessor, ProcessedRequest, processor_for
from .output_processor import OutputProcessor
from .vectors import QueuedEmbeddings


class AsyncEngine(Admission):
    def __init__(
        self, inputs: InputProcessor, images: ImageIntake, client: EngineClient, settings: Settings
    ) -> None:
        self._images = images
        self._inputs = inputs
        self._outputs = OutputProcessor(inputs.vocabulary, self._abort)
        self._has_sent_text_tools = False
        self._embeddings = QueuedEmbeddings()
        self._rooms: dict[int, Room] = {}  # by the id of a call's last row, until it has output
        super().__init__(client, settings, self._outputs.stats)

    async def generate(self, requests: list[Request], send: Send) -> Update:
        """Returns the last update, or raises RequestError. Cancelling it stops the work."""
        requests = self._inputs.defaults.with_search(requests)
        size = sum(request.num_sequences for request in requests)
        timeouts = [request.timeout_seconds for request in requests]
        with self._embeddings.holding(requests):
            return await self._admit(partial(self._run, requests, send), size, timeouts)

    async def lora_names(self) -> list[str]:
        return await asyncio.to_thread(self._inputs.dialects.names)

    async def _run(self, requests: list[Request], send: Send) -> Update:
        arrival = time.monotonic()
        if any(map(self._inputs.dialects.is_in_folder, requests)):
            await asyncio.to_thread(self._inputs.dialects.find_loras, requests)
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
            with self._phases.following([row.engine for row in rows]):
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
        super()._on_report(report)
        self._inputs.context = report.context
        if self._rooms:
            for output in report.output.sequences:
                if room := self._rooms.pop(output.request_id, None):
                    room.free()
        self._outputs.process(report.output, report.time)


def _prompt_size(request: Request, images: Images) -> int:
    """About how many bytes there are to tokenize. An image counts by its text, not by its file."""
    file_bytes = sum(map(len, request.images))
    return request.size() - file_bytes + sum(len(image.text) for image in images)


@asynccontextmanager
async def open_async_engine(load: Load, child: Child | None = None) -> AsyncIterator[AsyncEngine]:
    """The tokenizer loads here, while the weights and the image processor load elsewhere."""
    settings = load.settings
    async with AsyncExitStack() as resources:
        client = EngineClient(load, child)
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
        engine.stats.note_load(info)
        yield engine
