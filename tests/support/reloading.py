"""Restamps and reloads a model while clients use it, and checks that nothing is lost."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from benchmarks.common import free_ports
from tests.support.fragile import set_instances
from tests.support.reference import Reference
from tests.support.server import build, eventually, post, serving
from tests.support.tiny import save_tiny
from triton_lm.gateway.server import in_background

ASK = {"input_ids": [7, 8, 9], "max_tokens": 24, "ignore_eos": True}
MODELS = ("tiny", "tiny-unary", "ensemble")
MODES = {
    "explicit": ("--model-control-mode=explicit", "--load-model=*"),
    "poll": ("--model-control-mode=poll", "--repository-poll-secs=1"),
}


def reload_under_load(folder, times, mode="explicit", instances=1, forked=False):
    checkpoint, repository = save_tiny(folder / "tiny"), folder / "repository"
    flags = (checkpoint, "--clients=tensorrt-llm", "--kv-cache-memory=8MiB", "--precision=fp32")
    expected = Reference(checkpoint).greedy(ASK["input_ids"], 24, eos_token_id=None)

    def stamp():
        build(repository, *flags)
        if instances > 1:  # not in poll mode, which could load the stamp before this edit
            set_instances(repository / "tiny", instances)

    stamp()
    (port,) = free_ports(1)
    with (
        serving(repository, *MODES[mode], forked=forked) as server,
        in_background(server.target, "127.0.0.1", port),
    ):

        def ask(route):
            if route == "gateway":
                body = {"prompt": ASK["input_ids"], "max_tokens": 24, "ignore_eos": True}
                status, reply = post(f"http://127.0.0.1:{port}/v1/completions", body)
                assert (status, reply.get("usage", {}).get("completion_tokens")) == (200, 24), reply
            elif route == "ensemble":
                chunks = server.stream(route, **ASK, stream=True)
                assert [i for c in chunks for i in c["output_ids"][0, 0].tolist()] == expected
            else:
                assert server.generate(route, **ASK)["output_ids"] == expected

        def client(route):
            count = 0
            while not done.wait(0.1):
                ask(route)
                count += 1
            return count

        def successes():
            return server.metric("requests_total", "tiny", outcome="success")

        def replace_all():
            old = [stub for model in MODELS for stub in server.stubs(model)]
            stamp()
            for model in MODELS if mode == "explicit" else ():
                server.grpc.load_model(model)
            eventually(lambda: not any(stub.is_running() for stub in old), seconds=180)

        def wait_for_more(total):
            eventually(lambda: successes() > total or any(c.done() for c in clients))

        done = threading.Event()
        routes = [*MODELS, "gateway"]
        totals = [0]  # then the count right after each reload
        with ThreadPoolExecutor(len(routes)) as pool:
            clients = [pool.submit(client, route) for route in routes]
            try:
                for _ in range(times):
                    wait_for_more(totals[-1])
                    replace_all()
                    eventually(lambda: server.has_metrics("tiny"))
                    totals.append(successes())
                wait_for_more(totals[-1])
            finally:
                done.set()
        answered = Counter({route: c.result() for route, c in zip(routes, clients, strict=True)})
        server.wait_until_idle("tiny")
        assert min(answered.values()) > 0
        assert all(earlier < later for earlier, later in pairwise([*totals, successes()])), totals
        eventually(lambda: successes() == answered.total())
        assert server.metric("generated_tokens_total", "tiny") == 24 * answered.total()
        eventually(lambda: len(server.stubs("tiny")) == instances)
    assert "triton_lm/" not in server.log.read_text(), "the log has a traceback"
    assert "Signal (11)" not in server.log.read_text()
    return {"reloads": times, **answered}
