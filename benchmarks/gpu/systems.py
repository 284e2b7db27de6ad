"""Our engine and its peers, each as a function that serves jobs and reports how long they took."""

import random
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from triton_lm.api.request import Request
from triton_lm.frontend.engine import Engine
from triton_lm.quantization.precision import Precision

from .checkpoints import CONTEXT, DTYPES
from .reference import DEVICE


class Job(NamedTuple):
    prompt: list[int]
    num_tokens: int  # to generate
    due: float = 0  # seconds after the start


def jobs(count: int, length: int, num_tokens: int) -> list[Job]:
    rng = random.Random(0)
    return [Job(rng.choices(range(3, 500), k=length), num_tokens) for _ in range(count)]


class System(NamedTuple):
    add: Callable[[Job], Hashable]  # returns a key for the job
    step: Callable[[], Iterable[Hashable]]  # does some work, and returns the jobs that it finished
    paths: str = ""  # a peer's attention, which decides much of its speed

    def serve(self, jobs: list[Job]) -> list[float]:
        """The seconds from each job's arrival to its last token."""
        waiting, due, seconds, start = deque(jobs), {}, [], time.perf_counter()
        while waiting or due:
            while waiting and waiting[0].due <= time.perf_counter() - start:
                job = waiting.popleft()
                due[self.add(job)] = job.due
            if due:
                seconds += [time.perf_counter() - start - due.pop(key) for key in self.step()]
        return seconds


def ours(engine: Engine, **sampling: Any) -> System:
    def add(job: Job) -> Hashable:
        limits = {"max_tokens": job.num_tokens, "ignore_eos": True}
        return engine.add(Request(input_ids=tuple(job.prompt), **limits, **sampling))

    def step() -> list[Hashable]:
        return [generation for generation in engine.step() if generation.take().final]

    return System(add, step)


def _stock(folder: str, precision: str) -> Any:
    arguments = {"dtype": DTYPES[precision], "use_kernels": False}
    if config := Precision(precision, DTYPES[precision]).bitsandbytes_config():
        arguments["quantization_config"] = config
    return AutoModelForCausalLM.from_pretrained(folder, device_map=DEVICE, **arguments)


@contextmanager
def padded_generate(folder: str, precision: str) -> Iterator[System]:
    """Each call takes all the jobs that have arrived, as Triton's dynamic batcher would."""
    model, jobs, keys = _stock(folder, precision), {}, count()

    def add(job: Job) -> Hashable:
        jobs[key := next(keys)] = job
        return key

    def step() -> list[Hashable]:
        width = max(len(job.prompt) for job in jobs.values())
        rows = [[0] * (width - len(job.prompt)) + job.prompt for job in jobs.values()]
        ids, new = torch.tensor(rows, device=DEVICE), max(job.num_tokens for job in jobs.values())
        settings = {"max_new_tokens": new, "min_new_tokens": new, "pad_token_id": 0}
        model.generate(ids, attention_mask=(ids != 0).long(), **settings).tolist()
        finished = list(jobs)
        jobs.clear()
        return finished

    yield System(add, step, model.config._attn_implementation)


@contextmanager
def continuous_batching(folder: str, precision: str) -> Iterator[System]:
    model = _stock(folder, precision)
    batching = ContinuousBatchingConfig(num_blocks=320, allow_block_sharing=False)
    with model.continuous_batching_context_manager(
        GenerationConfig(max_new_tokens=256, eos_token_id=-1, pad_token_id=0),
        timeout=5,
        continuous_batching_config=batching,
    ) as manager:
        lengths = {}

        def add(job: Job) -> Hashable:
            key = manager.add_request(job.prompt, max_new_tokens=job.num_tokens)
            lengths[key] = job.num_tokens
            return key

        def step() -> Iterator[Hashable]:
            if not manager.is_running():
                raise RuntimeError("its thread has ended")
            if (result := manager.get_result(timeout=0.02)) and result.is_finished():
                if len(result.generated_tokens) != lengths.pop(result.request_id):
                    raise RuntimeError(f"it did not generate every token: {result.error}")
                yield result.request_id

        yield System(add, step, model.config._attn_implementation)


@contextmanager
def vllm(folder: str, precision: str) -> Iterator[System]:
    from vllm import LLM, SamplingParams

    settings = {"dtype": DTYPES[precision], "enable_prefix_caching": False}
    engine, keys = LLM(folder, max_model_len=CONTEXT, **settings).llm_engine, map(str, count())

    def add(job: Job) -> Hashable:
        sampling = SamplingParams(temperature=0, max_tokens=job.num_tokens, ignore_eos=True)
        engine.add_request(key := next(keys), {"prompt_token_ids": job.prompt}, sampling)
        return key

    yield System(add, lambda: [each.request_id for each in engine.step() if each.finished])


# Each peer, with the precisions that it has.
PEERS = {
    "transformers batching": (continuous_batching, ("bf16", "fp16", "int8")),
    "transformers generate": (padded_generate, ("bf16", "fp16", "int8")),
    "vLLM": (vllm, ("bf16", "fp16")),
}
