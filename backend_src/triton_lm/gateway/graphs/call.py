"""One client's call to a graph. Each prompt is a request of its own, as a graph may not batch."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Collection
from functools import partial

from ...api.errors import RequestError, as_request_error
from ...api.output import Output, Update
from ...concurrency import Turns, off_loop
from ...contracts.base import Arrays
from ...contracts.relay import Reply
from ...contracts.translation import Ask
from ..catalog import Served
from ..mailbox import KEEP_ALIVE_SECONDS, Mailbox
from ..triton import Triton
from .inputs import write_inputs
from .outputs import Answer

_NAMES = {"describe_tokens": "logprobs"}  # the client's, on every route that has them


class GraphCall:
    def __init__(self, triton: Triton, graph: Served, ask: Ask, unasked: Collection[str]) -> None:
        self._triton = triton
        self._graph = graph
        self._ask = ask
        self._unasked = unasked
        self._answers = [Answer(graph.signature, request) for request in ask.requests]
        self._num_open = len(self._answers)
        self._mailbox = Mailbox()
        self._numbers = itertools.count()

    async def updates(self, size: int) -> AsyncGenerator[Update | None, None]:
        """As `Engines.generate` gives them. Closing this cancels the call."""
        is_stream = self._ask.requests[0].stream
        rows = await off_loop(self._inputs, size)
        work = [self._receive(row, tensors) for row, tensors in enumerate(rows)]
        if is_stream:
            work.append(self._mailbox.keep_waking(KEEP_ALIVE_SECONDS))
        tasks = [*map(asyncio.create_task, work)]
        turns = Turns()
        try:
            update = await self._mailbox.take()
            while not (update and update.final):
                if is_stream:
                    yield update and self._with_counts(update)
                    update = None
                await turns.wait()
                later = await self._mailbox.take()
                update = later.after(update) if later and update else later
            yield self._with_counts(update)
        finally:
            for task in tasks:
                task.cancel()

    def _inputs(self) -> list[Arrays]:
        write = partial(write_inputs, named=self._ask.names, unasked=self._unasked)
        try:
            return [write(self._graph.signature, request) for request in self._ask.requests]
        except RequestError as error:
            raise error.renamed(_NAMES) from None

    async def _receive(self, row: int, tensors: Arrays) -> None:
        answer = self._answers[row]
        call = (self._graph.engine, tensors, answer.output_names)
        try:
            if self._graph.signature.decoupled:
                await self._triton.infer_decoupled(*call, lambda r: self._put(row, answer.read(r)))
            else:
                self._put(row, answer.read(await self._triton.infer(*call)))
            self._num_open -= 1
            self._put(row, answer.ending())
        except Exception as error:
            prompt = self._ask.requests[row].prompt_field  # the graph may have got another
            names = dict.fromkeys(("text_input", "messages"), prompt)
            self._mailbox.fail(as_request_error(error).renamed(names))

    def _put(self, row: int, outputs: list[Output]) -> None:
        grid = [answer.blank() for answer in self._answers]
        grid[row] = outputs
        self._mailbox.put(Reply("", next(self._numbers), Update(grid, final=not self._num_open)))

    def _with_counts(self, update: Update) -> Update:
        """A graph may tell the size of its prompt in any of its responses."""
        for answer, outputs in zip(self._answers, update.grid, strict=True):
            for output in outputs:
                output.num_input_tokens = answer.num_input_tokens
        return update
