"""Steps made by hand, and an executor that lags behind the engine as a GPU does."""

import pickle
from array import array
from collections import deque
from concurrent.futures import Future
from dataclasses import is_dataclass

import numpy as np
import torch

from triton_lm.executor.runners.layout import lay_out, pad_decode
from triton_lm.executor.step import Chunk, ForwardInput
from triton_lm.kernels.paged import PackedBatch


def chunk(start, end, num_logits, blocks):
    return Chunk([7] * (end - start), start, num_logits, array("q", blocks))


def packed(chunks, device, bucket=0, scratch_block=0):
    layout = lay_out(ForwardInput.of(chunks))
    layout = pad_decode(layout, bucket, scratch_block) if bucket else layout
    return PackedBatch(layout, torch.from_numpy(layout.flatten()).to(device))


def to_bytes(step):
    def is_plain(value):
        if is_dataclass(value):
            return all(map(is_plain, vars(value).values()))
        return value is None or isinstance(value, np.ndarray | int)

    assert is_plain(step)
    return pickle.dumps(step)


class Delayed:
    """Keeps only a step's bytes, and runs it only once the engine waits for its result."""

    def __init__(self, executor):
        self.executor = executor
        self.queue, self.steps, self.overlapped = deque(), [], 0

    def __getattr__(self, name):
        return getattr(self.executor, name)

    def submit(self, step):
        self.overlapped += bool(self.queue)
        self.steps.append(step)
        self.queue.append((to_bytes(step), future := Future()))

        def wait():
            while not future.done():
                self.run_oldest()
            return future.result()

        return wait

    def free_states(self):
        while self.queue:
            self.run_oldest()
        self.executor.free_states()

    def run_oldest(self):
        data, future = self.queue.popleft()
        try:
            future.set_result(self.executor.submit(pickle.loads(data))())
        except BaseException as error:
            future.set_exception(error)
