"""Runs two ranks in two network namespaces, as two machines, and then cuts the link between them.

It needs root and iproute2's `ip`, so it is no part of the test suite.
"""

import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.reference import Reference
from tests.support.server import build, serving
from tests.support.tiny import save_tiny

ADDRESSES = ("10.77.0.1", "10.77.0.2")
ASK = {"input_ids": [7, 8, 9], "max_tokens": 24, "ignore_eos": True}


def ip(*words):
    subprocess.run(["ip", *words], check=True)


def main():
    names = [f"triton-lm-{os.getpid()}-{rank}" for rank in (0, 1)]
    with ExitStack() as stack:
        for name in names:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for link in ("lo", "wire"):
                ip("-n", name, "link", "set", link, "up")
        ip("netns", "exec", names[0], sys.executable, "-m", "tests.namespaces", names[1])


def on_the_first_machine(other):
    with TemporaryDirectory() as folder, ExitStack() as stack:
        checkpoint, repository = save_tiny(Path(folder, "tiny")), Path(folder, "repository")
        flags = ["--tensor-parallel=2", "--local-ranks=1", f"--rank-address={ADDRESSES[0]}:29500"]
        build(repository, checkpoint, *flags, "--precision=fp32", "--no-streaming", "--bundle")
        command = [Path(sys.executable).with_name("triton-lm"), "join", repository / "tiny"]
        join = stack.enter_context(
            subprocess.Popen(["ip", "netns", "exec", other, *command, "--ranks=1"])
        )
        stack.callback(join.terminate)
        server = stack.enter_context(serving(repository))
        expected = Reference(checkpoint).greedy(ASK["input_ids"], 24, eos_token_id=None)
        assert server.generate("tiny", **ASK)["output_ids"] == expected
        print("two namespaces give transformers' tokens")

        ip("-n", other, "link", "set", "wire", "down")
        start, (status, reply) = time.monotonic(), server.post("tiny", ASK)
        print(f"with the link cut, after {time.monotonic() - start:.0f} s: {reply}")
        assert status != 200
        assert time.monotonic() - start < 30
        assert join.wait(30) == 1
        print(f"the other rank has ended after {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    on_the_first_machine(sys.argv[1]) if sys.argv[1:] else main()
