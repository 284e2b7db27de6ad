"""Rank 0's executor, which has its followers compute every step with it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np

from ...api.errors import SetupError
from ...api.settings import Settings
from ..cache_spec import CacheConfig
from ..interface import DeviceError, Executor, Pending
from ..local import LocalExecutor
from ..startup.build import Tenancy
from ..step import StepInput, ints
from .channel import Channel
from .group import joined, open_shard, require_devices
from .supervisor import Supervisor


class ParallelExecutor(LocalExecutor):
    def __init__(self, local: LocalExecutor, channel: Channel, supervisor: Supervisor) -> None:
        info = replace(local.info, asynchronous=False)
        super().__init__(local.runner, local.sampler, local.memory, info, local.head, local.images)
        self._channel = channel
        self._supervisor = supervisor
        self._sampled_on_host = ints(())

    def submit(self, step: StepInput) -> Pending:
        ids = step.forward.token_ids.copy()
        placeholders = np.flatnonzero(ids < 0)  # only rank 0 knows what was sampled
        ids[placeholders] = self._sampled_on_host[-1 - ids[placeholders]]
        with self._supervised():
            self._channel.send(replace(step.forward, token_ids=ids))
            output = super().submit(step)()
        self._sampled_on_host = output.token_ids
        return lambda: output

    def resize_cache(self, cache: CacheConfig) -> None:
        with self._supervised():
            self._channel.send(cache.num_blocks)
            super().resize_cache(cache)

    def failure(self) -> str:
        return self._supervisor.failure

    @contextmanager
    def _supervised(self) -> Iterator[None]:
        """Work that fails may leave the ranks in different collectives, so it ends them all."""
        self._supervisor.is_in_step = True
        try:
            yield
        except Exception as error:
            self._supervisor.fail(error)
            raise DeviceError(self._supervisor.failure) from error
        if self._supervisor.failure:  # an aborted NCCL collective raises nothing, and gives garbage
            raise DeviceError(self._supervisor.failure)
        self._supervisor.is_in_step = False


@contextmanager
def open_parallel_executor(
    settings: Settings, model_dir: str, tenancy: Tenancy
) -> Iterator[Executor]:
    """As `open_executor`. Leaving it ends every rank."""
    supervisor = Supervisor(settings)
    member = supervisor.member
    require_devices(settings, member)
    with ExitStack() as resources:
        try:
            store = supervisor.start(model_dir)
            channel = resources.enter_context(joined(store, member, settings))
            local = resources.enter_context(open_shard(settings, model_dir, member, tenancy))
            supervisor.wait_for_loads(store)
        except Exception as error:
            supervisor.fail(error)
            raise SetupError(supervisor.failure) from error
        resources.callback(supervisor.close)
        yield ParallelExecutor(local, channel, supervisor)
