"""Rank 0's executor, which has its followers compute every step with it."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from ...api.errors import SetupError
from ...api.settings import Settings
from ..interface import DeviceError, Executor
from ..local import LocalExecutor
from ..step import StepInput, StepOutput, ints
from .channel import Channel
from .group import joined, open_shard, require_devices
from .supervisor import Supervisor


class ParallelExecutor:
    def __init__(self, local: LocalExecutor, channel: Channel, supervisor: Supervisor) -> None:
        self.runner, self._local = local.runner, local
        self._channel, self._supervisor = channel, supervisor
        self.info = replace(local.info, asynchronous=False)
        self._numbers, self._sampled = count(), ints(())

    def submit(self, step: StepInput) -> Future[StepOutput]:
        """A step that fails may leave the ranks in different collectives, so it ends them all."""
        ids = step.forward.token_ids.copy()
        placeholders = np.flatnonzero(ids < 0)  # only rank 0 knows what was sampled
        ids[placeholders] = self._sampled[-1 - ids[placeholders]]
        self._supervisor.step = next(self._numbers)
        try:
            self._channel.send(replace(step.forward, token_ids=ids))
            future = self._local.submit(step)
            self._sampled = future.result().token_ids
        except Exception as error:
            self._supervisor.fail(error)
            raise DeviceError(self._supervisor.failure) from error
        self._supervisor.step = None
        return future

    def free_states(self) -> None:
        self._local.free_states()

    def failure(self) -> str:
        return self._supervisor.failure


@contextmanager
def open_parallel_executor(settings: Settings, model_dir: str) -> Iterator[tuple[Executor, Any]]:
    """As `open_executor`. Leaving it ends every rank."""
    supervisor = Supervisor(settings)
    require_devices(settings, seat := supervisor.seat)
    with ExitStack() as resources:
        try:
            store = supervisor.start(model_dir)
            channel = resources.enter_context(joined(store, seat, settings))
            local, tokenizer = resources.enter_context(open_shard(settings, model_dir, seat))
            supervisor.wait_for_loads(store)
        except Exception as error:
            supervisor.fail(error)
            raise SetupError(supervisor.failure) from error
        resources.callback(supervisor.close)
        yield ParallelExecutor(local, channel, supervisor), tokenizer
