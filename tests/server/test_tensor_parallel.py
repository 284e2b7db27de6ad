"""Two ranks over gloo, with rank 0 in the real Triton."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import torch

from benchmarks.common import free_ports
from tests.support.forking import forking
from tests.support.reference import Reference
from tests.support.reloading import MODES
from tests.support.server import build, eventually, serving
from tests.support.tiny import byte_level_tokenizer, tiny_model
from triton_lm.cli.main import main
from triton_lm.cli.verify import PROMPTS

FLAGS = ("--tensor-parallel=2", "--no-streaming", "--kv-cache-memory=8MiB", "--precision=fp32")
EXPLICIT = "--model-control-mode=explicit"
ASK = {"input_ids": [7, 8, 9], "max_tokens": 8, "ignore_eos": True}
# For a stamp's engine. NCCL's abort returns only once the graphs that use it are destroyed.
ABORTING_AS_NCCL = """
import gc, time, types
from ..executor.parallel import group, supervisor
from ..executor.runners.graphs import Graphs

def abort(world):
    while any(issubclass(type(thing), Graphs) for thing in gc.get_objects()):
        time.sleep(0.2)

group.dist.ProcessGroup.abort = abort
group.dist = types.SimpleNamespace(**vars(group.dist) | {"get_backend": lambda: "nccl"})
supervisor._HANG_SECONDS = 5
"""


def save_trained(folder):
    """`verify` refuses a model that predicts its prompts worse than chance."""
    model, tokenizer = tiny_model("llama"), byte_level_tokenizer()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for prompt in PROMPTS * 6:
        ids = torch.tensor([tokenizer.encode(prompt)[:64]])
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def followers():
    """Among all the processes under the test's own."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "parallel.follower" in " ".join(process.cmdline()):
                found.append(process)
    return found


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_mixed_batch_gives_transformers_tokens_and_a_rank_ends_with_its_model(tmp_path):
    checkpoint = save_trained(tmp_path / "llama")
    repository = tmp_path / "repository"
    with forking():
        build(repository, checkpoint, *FLAGS, "--max-batch-tokens=32", "--verify")
    reference = Reference(checkpoint)
    asks = [
        {"input_ids": list(range(40, 40 + length)), "max_tokens": count, "ignore_eos": True}
        for length, count in ((3, 60), (90, 8), (17, 30), (50, 20))
    ]
    with (
        serving(repository, *MODES["explicit"], "--exit-timeout-secs=1", forked=True) as server,
        ThreadPoolExecutor(len(asks)) as pool,
    ):
        replies = list(pool.map(lambda ask: server.generate("llama", **ask), asks))
        assert server.metric("fallbacks", "llama") == 0

        (old,) = followers()
        build(repository, checkpoint, *FLAGS)
        server.grpc.load_model("llama")
        eventually(lambda: len(server.stubs("llama")) == 1)
        assert is_gone(old)
        assert server.generate("llama", **asks[0])["output_ids"] == replies[0]["output_ids"]

        (new,) = followers()
        server.stubs("llama")[0].kill()
        eventually(lambda: is_gone(new), 10)
    for ask, reply in zip(asks, replies, strict=True):
        expected = reference.greedy(ask["input_ids"], ask["max_tokens"], eos_token_id=None)
        assert reply["output_ids"] == expected


def test_no_fault_leaves_a_request_waiting_or_a_rank_running_and_a_reload_mends_it(tiny, tmp_path):
    repository = tmp_path / "repository"
    repository.mkdir()
    expected = Reference(tiny).greedy(ASK["input_ids"], 8, eos_token_id=None)

    def restamp_and_load():
        build(repository, tiny, *FLAGS)
        with (repository / "tiny/1/triton_lm/engine/startup.py").open("a") as file:
            file.write(ABORTING_AS_NCCL)
        server.grpc.load_model("tiny")
        eventually(lambda: len(server.stubs("tiny")) == 1)
        assert server.generate("tiny", **ASK)["output_ids"] == expected
        assert main(["health", "--url", server.address.url]) == 0
        return server.engine_of("tiny")

    with serving(repository, EXPLICIT) as server:
        for fault, message in (("suspend", "has not answered"), ("kill", "has ended")):
            engine = restamp_and_load()
            (follower,) = engine.children()
            getattr(follower, fault)()
            start = time.monotonic()
            status, reply = server.post("tiny", ASK)
            assert time.monotonic() - start < 15
            assert status != 200
            assert f"rank 1 {message}" in reply["error"]
            assert main(["health", "--url", server.address.url]) == 1
            eventually(partial(is_gone, follower), 5)
            eventually(partial(is_gone, engine), 15)  # and with it, all of its memory
        server.grpc.unload_model("tiny")
        eventually(lambda: not server.stubs("tiny"))


def test_join_runs_a_rank_until_the_model_is_unloaded(tiny, tmp_path, capsys):
    repository, (port,) = tmp_path / "repository", free_ports(1)
    build(repository, tiny, *FLAGS, "--local-ranks=1", f"--rank-address=127.0.0.1:{port}")
    assert main(["join", str(repository / "tiny"), "--ranks=0"]) == 1
    assert "--ranks must be distinct, from 1 to 1" in capsys.readouterr().err
    command = [
        Path(sys.executable).with_name("triton-lm"),
        "join",
        repository / "tiny",
        "--ranks=1",
    ]
    with subprocess.Popen(command) as other, serving(repository, EXPLICIT, forked=True) as server:
        try:
            server.grpc.load_model("tiny")
            expected = Reference(tiny).greedy(ASK["input_ids"], 8, eos_token_id=None)
            assert server.generate("tiny", **ASK)["output_ids"] == expected
            assert [follower.ppid() for follower in followers()] == [other.pid]
            server.grpc.unload_model("tiny")
            assert other.wait(30) == 0
        finally:
            other.terminate()
