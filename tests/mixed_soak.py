"""A soak with LoRAs, a draft model, tool calls, a hybrid and reloads: `python -m tests.mixed_soak`.

Every answer must equal its solo run. The reloads come in the first part, since each starts a new
process, and memory is measured over the last.
"""

import argparse
import json
import os
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.common import free_ports
from tests.engine.test_architectures import HYBRID
from tests.soak import ALLOWED_GROWTH, own_memory
from tests.support.agent import TEMPLATE, WEATHER, save_agent
from tests.support.loras import save_lora
from tests.support.reloading import MODES
from tests.support.server import build, eventually, post, serving
from tests.support.tiny import save_tiny
from triton_lm.gateway.server import in_background

LORAS = ("a", "b", "c")
QUESTIONS = ("Weather in Paris?", "Weather in two cities?", "Hello")


def stamps(folder):
    """For each model, a function that stamps it."""
    base = save_tiny(folder / "adapted")
    loras = [f"--lora={name}={save_lora(base, folder / name).source}" for name in LORAS]
    flags = {
        "adapted": (base, *loras, f"--draft-model={base}"),
        "hybrid": (save_tiny(folder / "hybrid", "lfm2", **HYBRID["lfm2"]),),
        "agent": (save_agent(folder / "agent"), f"--chat-template={TEMPLATE}"),
    }
    common = ("--precision=fp32", "--kv-cache-memory=8MiB")
    return {name: partial(build, folder / "repository", *it, *common) for name, it in flags.items()}


def generate(server, model, values, rng):
    """By one of three routes, or else cancelled after its first chunk, which gives None."""
    if (route := rng.random()) < 0.6:
        return server.generate(model + "-unary" * (route < 0.3), **values)["output_ids"]
    with closing(server.events(model, **values, stream=True)) as chunks:
        if route > 0.95:
            next(chunks)
            return None
        parts = [chunk["output_ids"] for chunk in chunks]
    return [token for part in parts for token in (part if isinstance(part, list) else [part])]


def chat(url, question, tools, rng):
    body = {"messages": [{"role": "user", "content": question}], "tools": tools, "temperature": 0}
    status, reply = post(f"{url}/v1/chat/completions", {"model": "agent", **body})
    assert status == 200, reply
    message = reply["choices"][0]["message"]
    calls = [json.loads(it["function"]["arguments"]) for it in message.get("tool_calls", ())]
    return message["content"], calls


def kinds_of_request(server, url):
    rng, asks = random.Random(0), {"adapted": [], "hybrid": [], "agent": []}
    for model in ("adapted", "hybrid") * 60:
        values = {
            "input_ids": [rng.randrange(6, 500) for _ in range(rng.randint(1, 60))],
            "max_tokens": rng.randint(2, 16),
            "ignore_eos": True,
        }
        for lora in ("", *LORAS) if model == "adapted" else ("",):  # one prompt under each
            asks[model].append(partial(generate, server, model, values | {"lora_name": lora}))
    strict = WEATHER | {"function": WEATHER["function"] | {"strict": True}}
    asks["agent"] = [partial(chat, url, q, [tool]) for q in QUESTIONS for tool in (WEATHER, strict)]
    return asks


def soak(server, url, stamp, requests, clients, reloads):
    asks = kinds_of_request(server, url)
    solo = {ask: ask(random.Random(1)) for each in asks.values() for ask in each}
    assert None not in solo.values()
    assert solo[asks["agent"][0]] == (None, [{"city": "Paris"}])

    def one(number):
        rng = random.Random(number)
        (model,) = rng.choices(list(asks), (6, 3, 1))
        ask = rng.choice(asks[model])
        answer = ask(rng)
        assert answer in (None, solo[ask]), f"request {number} differs from its solo run"
        return "cancelled" if answer is None else model

    def memory():
        for model in asks:
            server.wait_until_idle(model)
        return own_memory(server)

    started, endings, half = time.monotonic(), Counter(), requests // 2
    with ThreadPoolExecutor(clients) as pool:
        first = pool.map(one, range(half))
        for model in (list(asks) * reloads)[:reloads]:
            (old,) = server.stubs(model)
            stamp[model]()
            server.grpc.load_model(model)
            eventually(lambda old=old: not old.is_running(), 180)
        endings.update(first)
        warm = memory()
        endings.update(pool.map(one, range(half, requests)))
    growth = memory() - warm
    assert endings.total() == requests
    assert growth < ALLOWED_GROWTH, f"memory grew by {growth / 1e6:.0f} MB"
    assert "triton_lm/" not in server.log.read_text(), "the log has a traceback"
    seconds = round(time.monotonic() - started)
    return {**endings, "reloads": reloads, "seconds": seconds, "growth_mb": round(growth / 1e6, 1)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=50000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--reloads", type=int, default=3)
    args, (port,) = parser.parse_args(), free_ports(1)
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # or the three engines spin on each other
    with TemporaryDirectory() as scratch:
        for each in (stamp := stamps(Path(scratch))).values():
            each()
        with (
            serving(Path(scratch, "repository"), *MODES["explicit"]) as server,
            in_background(server.target, "127.0.0.1", port),
        ):
            url = f"http://127.0.0.1:{port}"
            print(soak(server, url, stamp, args.requests, args.clients, args.reloads))


if __name__ == "__main__":
    main()
