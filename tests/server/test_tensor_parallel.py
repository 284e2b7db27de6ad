"""Two ranks over gloo, with rank 0 in the real Triton."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

from benchmarks.common import free_ports
from tests.support.reference import Reference
from tests.support.server import build, eventually, serving
from tests.support.tiny import byte_level_tokenizer, tiny_model
from triton_lm.cli.main import main
from triton_lm.cli.verify import PROMPTS

FLAGS = ("--tensor-parallel=2", "--no-streaming", "--kv-cache-memory=8MiB", "--precision=fp32")
EXPLICIT = "--model-control-mode=explicit"
ASK = {"input_ids": [7, 8, 9], "max_tokens": 8, "ignore_eos": True}
# For a stamp's model.py. NCCL's abort returns only once the graphs that use it are destroyed.
ABORTING_AS_NCCL = """
import gc, time, types
from ..executor.parallel import group
from ..executor.runners.graphs import Graphs

def abort(world):
    while any(issubclass(type(thing), Graphs) for thing in gc.get_objects()):
        time.sleep(0.2)
    print("the abort has returned", flush=True)

group.dist.ProcessGroup.abort = abort
group.dist = types.SimpleNamespace(**vars(group.dist) | {"get_backend": lambda: "nccl"})
"""


def save_trained(folder, name):
    """`verify` refuses a model that predicts its prompts worse than chance."""
    model, tokenizer = tiny_model(name), byte_level_tokenizer()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for prompt in PROMPTS * 6:
        ids = torch.tensor([tokenizer.encode(prompt)[:64]])
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("name", ["llama", "gptj", "codegen", "mixtral"])
def test_a_mixed_batch_gives_transformers_tokens(name, tmp_path):
    checkpoint, repository = save_trained(tmp_path / name, name), tmp_path / "repository"
    build(repository, checkpoint, *FLAGS, "--max-batch-tokens=32", "--verify")
    reference = Reference(checkpoint)
    asks = [
        {"input_ids": list(range(40, 40 + length)), "max_tokens": count, "ignore_eos": True}
        for length, count in ((3, 60), (90, 8), (17, 30), (50, 20))
    ]
    with serving(repository) as server, ThreadPoolExecutor(len(asks)) as pool:
        replies = list(pool.map(lambda ask: server.generate(name, **ask), asks))
        assert server.metric("fallbacks", name) == 0
        (follower,) = server.engine_of(name).children()
        if name == "gptj":  # the other three end with an orderly shutdown
            server.stubs(name)[0].kill()
            eventually(lambda: is_gone(follower), 10)
    for ask, reply in zip(asks, replies, strict=True):
        expected = reference.greedy(ask["input_ids"], ask["max_tokens"], eos_token_id=None)
        assert reply["output_ids"] == expected
    assert is_gone(follower)


def test_no_fault_and_no_reload_leaves_a_request_waiting_or_a_rank_running(tiny, tmp_path):
    build(repository := tmp_path / "repository", tiny, *FLAGS)
    expected = Reference(tiny).greedy(ASK["input_ids"], 8, eos_token_id=None)

    def load():
        server.grpc.load_model("tiny")
        eventually(lambda: len(server.stubs("tiny")) == 1)
        assert server.generate("tiny", **ASK)["output_ids"] == expected
        assert main(["health", "--url", server.address.url]) == 0
        (follower,) = server.engine_of("tiny").children()
        return follower

    def restamp_and_load():
        build(repository, tiny, *FLAGS)
        with (repository / "tiny/1/triton_lm/engine/startup.py").open("a") as file:
            file.write(ABORTING_AS_NCCL)
        return load()

    with serving(repository, EXPLICIT) as server:
        first, follower = load(), restamp_and_load()
        assert is_gone(first)
        for fault, message in (("suspend", "has not answered"), ("kill", "has ended")):
            getattr(follower, fault)()
            start, (status, reply) = time.monotonic(), server.post("tiny", ASK)
            assert time.monotonic() - start < 30
            assert status != 200
            assert f"rank 1 {message}" in reply["error"]
            assert main(["health", "--url", server.address.url]) == 1
            eventually(lambda follower=follower: is_gone(follower), 5)
            if fault == "suspend":  # a reload mends it
                follower = restamp_and_load()
        eventually(lambda: server.log.read_text().count("the abort has returned") == 2)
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
    with subprocess.Popen(command) as other, serving(repository, EXPLICIT) as server:
        try:
            server.grpc.load_model("tiny")
            expected = Reference(tiny).greedy(ASK["input_ids"], 8, eos_token_id=None)
            assert server.generate("tiny", **ASK)["output_ids"] == expected
            assert server.engine_of("tiny").children() == []
            server.grpc.unload_model("tiny")
            assert other.wait(30) == 0
        finally:
            other.terminate()
