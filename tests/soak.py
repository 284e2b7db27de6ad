"""A bounded soak on loopback: `python -m tests.soak [--requests N] [--clients N]`.

A tenth of the requests are cancelled and a tenth are invalid. Half go through a forwarding model.
With `--reloads N`, it instead restamps and reloads a model N times while clients use it.
"""

import argparse
import queue
import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from tritonclient.utils import InferenceServerException

from tests.support.reloading import MODES, reload_under_load
from tests.support.server import build, serving
from tests.support.tiny import save_tiny
from triton_lm.api.errors import OUTCOMES
from triton_lm.processes import ENGINE_PROCESS

INVALID = [{"top_p": 2.0}, {"max_tokens": 99999}, {"input_ids": [512]}, {"logit_bias": "{"}]
ALLOWED_GROWTH = 40e6  # bytes, over all stubs and engines


def own_memory(server):
    """What the stubs and the engines have allocated, without mapped files and shared memory.

    Triton's own process is left out. It keeps about 5.5 KB for each gRPC chunk that it has sent,
    so its size follows how fast the streams happened to flow.
    """
    total = 0
    for stub in psutil.Process(server.pid).children():
        engines = [child for child in stub.children() if child.name() == ENGINE_PROCESS]
        for process in (stub, *engines):
            status = Path(f"/proc/{process.pid}/status").read_text()
            total += 1024 * int(re.search(r"^RssAnon:\s*(\d+) kB", status, re.M)[1])
    return total


def soak(server, requests, clients, cancelled=0.1, invalid=0.1, forwarded=0.5):
    rng = random.Random(0)
    prompts = [
        {
            "input_ids": [rng.randrange(6, 500) for _ in range(rng.randint(1, 60))],
            "max_tokens": rng.randint(2, 24),
            "ignore_eos": True,
        }
        for _ in range(100)
    ]
    solo = [server.generate("soak", **prompt)["output_ids"] for prompt in prompts]
    endless = {"input_ids": [7], "max_tokens": 16000, "ignore_eos": True, "temperature": 1.0}

    def one(number):
        rng = random.Random(number)
        index, kind, forward = rng.randrange(len(prompts)), rng.random(), rng.random() < forwarded
        streamer, plain = ("ensemble", "soak-unary") if forward else ("soak", "soak")
        if kind < invalid:
            assert server.refusal(plain, **prompts[index] | rng.choice(INVALID))
            return "invalid"
        if kind < invalid + cancelled:
            if forward and rng.random() < 0.5:
                endings = queue.SimpleQueue()
                call = server.grpc.async_infer(
                    plain, server.tensors(plain, endless), lambda result, error: endings.put(error)
                )
                time.sleep(rng.random() / 5)
                call.cancel()
                assert isinstance(endings.get(timeout=300), InferenceServerException)
            else:
                with closing(server.stream(streamer, **endless, stream=True)) as chunks:
                    next(chunks)
            return "cancelled"
        route = rng.randrange(3)
        if route == 0:
            ids = server.generate(plain, **prompts[index])["output_ids"]
        elif route == 1 and forward:
            ids = server.infer(plain, **prompts[index])["output_ids"][0, 0].tolist()
        else:
            chunks = list(server.stream(streamer, **prompts[index], stream=True))
            assert [c["finish_reason"].item() for c in chunks] == [""] * (len(chunks) - 1) + [
                "length"
            ]
            ids = [token for chunk in chunks for token in chunk["output_ids"][0, 0].tolist()]
        assert ids == solo[index], f"request {number} differs from its solo run"
        return "answered"

    def memory():
        server.wait_until_idle("soak")  # so blocks in use are back to zero
        return own_memory(server)

    def outcomes():
        return Counter(
            {name: int(server.metric("requests_total", "soak", outcome=name)) for name in OUTCOMES}
        )

    memory()
    before, started, warm_up = outcomes(), time.monotonic(), requests * 2 // 5
    with ThreadPoolExecutor(clients) as pool:
        endings = Counter(pool.map(one, range(warm_up)))
        warm = memory()
        endings.update(pool.map(one, range(warm_up, requests)))
    growth, served = memory() - warm, outcomes() - before
    assert endings.total() == requests
    assert served["success"] == endings["answered"], served
    assert served.keys() <= {"success", "invalid", "cancelled"}, served
    assert growth < ALLOWED_GROWTH, f"memory grew by {growth / 1e6:.0f} MB"
    assert "triton_lm/" not in server.log.read_text(), "the log has a traceback"
    return {
        **endings,
        "seconds": round(time.monotonic() - started),
        "growth_mb": round(growth / 1e6, 1),
    }


@contextmanager
def soak_server(folder):
    checkpoint = save_tiny(folder / "soak", max_position_embeddings=16384)
    flags = ("--clients=tensorrt-llm", "--precision=fp32", "--kv-cache-memory=8MiB")
    build(folder / "repository", checkpoint, *flags)
    with serving(folder / "repository") as server:
        yield server


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--reloads", type=int, default=0)
    parser.add_argument("--mode", choices=MODES, default="explicit")
    parser.add_argument("--instances", type=int, default=1, help="of the model that is reloaded")
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        if arguments.reloads:
            how = (arguments.mode, arguments.instances)
            print(reload_under_load(Path(scratch), arguments.reloads, *how))
        else:
            with soak_server(Path(scratch)) as server:
                print(soak(server, arguments.requests, arguments.clients))
