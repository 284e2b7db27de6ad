"""Each system under test behind one interface: greedy, EOS ignored, ids in."""

import json
import multiprocessing
import os
import re
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from triton_lm.api.errors import SetupError
from triton_lm.cli.health import call

from .common import free_ports, timed, triton

Ids = list[int]
THREADS = len(os.sched_getaffinity(0))


class System:
    pid: int

    def stream(self, prompt: Ids, count: int, reuse: bool = False) -> list[float]:
        """Seconds from the request to each token. Without `reuse`, no earlier prompt helps."""
        raise NotImplementedError

    def batch(self, prompts: list[Ids], count: int) -> float:
        """Seconds to answer all the prompts."""
        raise NotImplementedError

    def memory(self, field: str = "VmHWM") -> float:
        """Resident megabytes over its processes: the peak, or with VmRSS the present."""
        root = psutil.Process(self.pid)
        texts = (
            Path(f"/proc/{each.pid}/status").read_text()
            for each in (root, *root.children(recursive=True))
        )
        return sum(int(re.findall(rf"{field}:\s+(\d+)", text)[0]) for text in texts) * 1024 / 1e6


class Http(System):
    def __init__(
        self, pid: int, urls: tuple[str, str], body: Callable[[Ids, int, bool], dict[str, Any]]
    ) -> None:
        self.pid, (self._whole, self._streamed), self._body = pid, urls, body

    def stream(self, prompt: Ids, count: int, reuse: bool = False) -> list[float]:
        data = json.dumps({**self._body(prompt, count, reuse), "stream": True}).encode()
        start, times = time.perf_counter(), list[float]()
        headers = {"Content-Type": "application/json"}
        with urllib.request.urlopen(
            urllib.request.Request(self._streamed, data, headers)
        ) as response:
            for line in response:
                if line.startswith(b"data: "):
                    chunk = json.loads(line[6:])
                    so_far = (
                        chunk.get("tokens_predicted") or len(times) + chunk["num_output_tokens"]
                    )
                    times += [time.perf_counter() - start] * (so_far - len(times))
        if len(times) != count:
            raise RuntimeError(f"{self._streamed} gave {len(times)} of {count} tokens")
        return times

    def batch(self, prompts: list[Ids], count: int) -> float:
        def ask(prompt: Ids) -> None:
            call(self._whole, self._body(prompt, count, False), timeout=600)

        with ThreadPoolExecutor(len(prompts)) as pool:
            return timed(lambda: list(pool.map(ask, prompts)))


@contextmanager
def ours(checkpoint: str, *flags: str) -> Iterator[System]:
    def body(prompt: Ids, count: int, reuse: bool) -> dict[str, Any]:
        salt = "" if reuse else os.urandom(8).hex()
        return {
            "input_ids": prompt,
            "max_tokens": count,
            "temperature": 0,
            "ignore_eos": True,
            "cache_salt": salt,
        }

    with triton(checkpoint, *flags) as server:
        url = f"{server.address.url}/v2/models/m/generate"
        yield Http(server.process.pid, (url, f"{url}_stream"), body)


@contextmanager
def llama_cpp(binary: str, gguf: str) -> Iterator[System]:
    def body(prompt: Ids, count: int, reuse: bool) -> dict[str, Any]:
        return {
            "prompt": prompt,
            "n_predict": count,
            "temperature": 0,
            "ignore_eos": True,
            "cache_prompt": reuse,
        }

    (port,) = free_ports(1)
    flags = f"--host 127.0.0.1 --port {port} --threads {THREADS}"
    flags += " --parallel 16 --ctx-size 24576 --cache-ram 0"
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        [binary, "--model", gguf, *flags.split()], stdout=quiet, stderr=quiet
    ) as process:
        try:
            url = f"http://127.0.0.1:{port}"
            while process.poll() is None:
                try:
                    call(f"{url}/health")
                    break
                except SetupError:
                    time.sleep(0.2)
            yield Http(process.pid, (f"{url}/completion",) * 2, body)
        finally:
            process.terminate()


Tick = Callable[[], None]
Generate = Callable[[list[Ids], int, Tick], object]  # ticks once a step


def transformers_generate(checkpoint: str, resources: ExitStack) -> Generate:
    import torch
    from transformers import AutoModelForCausalLM

    model: Any = AutoModelForCausalLM.from_pretrained(
        checkpoint, dtype=torch.float32, use_kernels=False
    )

    def generate(prompts: list[Ids], count: int, tick: Tick) -> None:
        def observe(ids: Any, scores: Any) -> Any:
            tick()
            return scores

        for prompt in prompts:  # one request at a time, as a naive backend serves them
            ids = torch.tensor([prompt])
            settings = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
            model.generate(
                ids, attention_mask=torch.ones_like(ids), logits_processor=[observe], **settings
            )

    return generate


def ctranslate2_generate(compute_type: str, checkpoint: str, resources: ExitStack) -> Generate:
    import ctranslate2
    from transformers import AutoTokenizer

    folder = resources.enter_context(TemporaryDirectory())
    converter = "import sys, ctranslate2.converters as c\n"
    converter += "c.TransformersConverter(sys.argv[1]).convert(sys.argv[2], force=True)"
    subprocess.run(
        [sys.executable, "-c", converter, checkpoint, folder], check=True, capture_output=True
    )
    generator = ctranslate2.Generator(folder, compute_type=compute_type, intra_threads=THREADS)
    names = AutoTokenizer.from_pretrained(checkpoint).convert_ids_to_tokens

    def generate(prompts: list[Ids], count: int, tick: Tick) -> None:
        settings = {"max_length": count, "min_length": count, "include_prompt_in_result": False}
        generator.generate_batch([*map(names, prompts)], callback=lambda step: tick(), **settings)

    return generate


def openvino_generate(folder: str, resources: ExitStack) -> Generate:
    """`folder` is an export by optimum-cli. Everything else is left at OpenVINO's defaults."""
    import numpy as np

    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # or importing it reports each use
    import openvino
    import openvino_genai as genai

    scheduler = genai.SchedulerConfig()
    scheduler.cache_size, scheduler.enable_prefix_caching = 1, False
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU")

    def generate(prompts: list[Ids], count: int, tick: Tick) -> None:
        config = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)
        handles = [
            pipeline.add_request(index, openvino.Tensor(np.array([prompt], np.int64)), config)
            for index, prompt in enumerate(prompts)
        ]
        produced = 0
        while pipeline.has_non_finished_requests():
            pipeline.step()
            if ready := [handle.read() for handle in handles if handle.can_read()]:
                produced += sum(len(out.generated_ids) for each in ready for out in each.values())
                tick()
        if produced != count * len(prompts):
            raise RuntimeError(f"OpenVINO gave {produced} of {count * len(prompts)} tokens")

    return generate


def bare_engine(checkpoint: str, resources: ExitStack) -> Generate:
    from triton_lm.api.request import Request
    from triton_lm.api.settings import Settings
    from triton_lm.frontend.engine import open_engine

    settings = Settings(checkpoint=checkpoint, prefix_cache=False, speculative_tokens=0)
    engine = resources.enter_context(open_engine(settings))

    def generate(prompts: list[Ids], count: int, tick: Tick) -> None:
        for prompt in prompts:
            limits = {"max_tokens": count, "temperature": 0, "ignore_eos": True}
            engine.add(Request(input_ids=tuple(prompt), stream=True, **limits))
        while engine.core.busy:
            if [generation.take() for generation in engine.step()]:
                tick()

    return generate


Loader = Callable[[str, ExitStack], Generate]
_resources, _loaded = ExitStack(), list[Generate]()  # in a Library's process


def _load(loader: Loader, checkpoint: str) -> int:
    _loaded.append(loader(checkpoint, _resources))
    return os.getpid()


def _generate(prompts: list[Ids], count: int) -> list[float]:
    start, times = time.perf_counter(), list[float]()
    _loaded[0](prompts, count, lambda: times.append(time.perf_counter() - start))
    return times


def _unload() -> None:
    _resources.close()


class Library(System):
    """A library in a process of its own, so that its threads and memory are its own."""

    def __init__(self, process: ProcessPoolExecutor, pid: int) -> None:
        self._process, self.pid = process, pid

    def stream(self, prompt: Ids, count: int, reuse: bool = False) -> list[float]:
        return self._process.submit(_generate, [prompt], count).result()

    def batch(self, prompts: list[Ids], count: int) -> float:
        return self._process.submit(_generate, prompts, count).result()[-1]


@contextmanager
def library(loader: Loader, checkpoint: str) -> Iterator[System]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield Library(process, process.submit(_load, loader, checkpoint).result())
        process.submit(_unload).result()
