"""Replies that are larger than the free /dev/shm, which is 64 MB in a container by default."""

import copy
import subprocess
import sys

import pytest
from tokenizers import Regex, normalizers
from tritonclient.utils import InferenceServerException

from benchmarks.common import free_ports
from tests.support.forking import forking
from tests.support.server import Client, build, eventually
from tests.support.tiny import byte_level_tokenizer, save_tiny
from triton_lm.cli.health import is_ready
from triton_lm.cli.process import Address

# Runs a command with a small /dev/shm of its own, which needs no privileges on most systems.
CRAMPED = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
CRAMPED += ['mount -t tmpfs -o size=10m tmpfs /dev/shm && exec "$@"', "sh"]
SERVE = "import sys; from triton_lm.cli.main import main; sys.exit(main(sys.argv[1:]))"


@pytest.fixture(scope="module")
def cramped(tmp_path_factory):
    if subprocess.run(["env", *CRAMPED, "true"]).returncode:
        pytest.skip("this system does not let a process mount a /dev/shm of its own")
    folder, address = tmp_path_factory.mktemp("cramped"), Address("127.0.0.1", *free_ports(3))
    # This tokenizer drops all but letters, so a long prompt costs one token.
    tokenizer = copy.deepcopy(byte_level_tokenizer())
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace(Regex("[^a-z]"), "")
    checkpoint = save_tiny(folder / "tiny", tokenizer=tokenizer)
    build(folder / "repository", checkpoint, "--clients=tensorrt-llm", "--kv-cache-memory=64MiB")
    ports = [f"--{s}-port={getattr(address, f'{s}_port')}" for s in ("http", "grpc", "metrics")]
    command = [sys.executable, "-c", SERVE, "serve", f"--model-repository={folder}/repository"]
    with forking():
        process = subprocess.Popen([*CRAMPED, *command, *ports])
    with process:
        try:
            eventually(lambda: process.poll() is not None or is_ready(address.url), seconds=180)
            yield Client(address)
        finally:
            process.terminate()


def echo(size):
    """A request whose reply has about `size` bytes: its prompt, once for each sequence."""
    return {
        "text_input": "x" + "\U0001f600" * 15_000,
        "num_return_sequences": size // 60_000,
        "max_tokens": 1,
        "exclude_input_in_output": False,
    }


def outcomes(server):
    server.wait_until_idle("tiny")
    return [server.metric("requests_total", "tiny", outcome=name) for name in ("success", "error")]


@pytest.mark.parametrize(
    ("model", "stream"),
    [
        ("tiny", False),
        ("tiny", True),
        ("tiny-unary", False),
        ("ensemble", True),
    ],
)
def test_a_reply_that_does_not_fit_is_an_error_that_says_so(cramped, model, stream):
    successes, errors = outcomes(cramped)
    asked = echo(12_000_000) | {
        "stream": stream,
        "max_tokens": 99 if stream else 1,
        "ignore_eos": True,
    }
    with pytest.raises(InferenceServerException, match="not fit in shared memory, as /dev/shm has"):
        list(cramped.stream(model, **asked))
    if model == "tiny":
        assert outcomes(cramped) == [successes, errors + 1]
    elif not stream:  # the engine's model has done its part
        assert outcomes(cramped) == [successes + 1, errors]
    else:  # the stream is dropped, unless it has ended already
        assert outcomes(cramped)[1] == errors
    texts = cramped.generate("tiny", **echo(300_000))["text_output"]
    assert [text[:15_001] for text in texts] == [echo(0)["text_input"]] * 5


def test_a_forwarded_reply_needs_its_size_only_once(cramped):
    """Twice this size would not fit beside the three stubs."""
    texts = cramped.generate("tiny-unary", **echo(4_000_000))["text_output"]
    assert [text[:15_001] for text in texts] == [echo(0)["text_input"]] * 66
