import os
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.common import free_ports
from tests.image.engines import container_engine
from tests.support.reference import SMOL, reference
from tests.support.server import Client, build, eventually, post
from triton_lm.cli.process import Address

MOST_BYTES = 2.5e9
PROMPT = "The capital of France is"


@contextmanager
def serving(engine, arguments, **options):
    """Yields once the image's own health check passes. The ports are not the default ones."""
    *ports, gateway = free_ports(4)
    names = ("http", "grpc", "metrics", "openai")
    flags = [f"--{name}-port={port}" for name, port in zip(names, (*ports, gateway), strict=True)]
    _, *health = engine.config["Healthcheck"]["Test"]
    with engine.start([*arguments, "--host=127.0.0.1", *flags], **options) as process:
        eventually(lambda: process.poll() is not None or not engine.execute(health).returncode, 600)
        assert process.poll() is None, "the container has exited"
        yield process, Client(Address("127.0.0.1", *ports)), f"http://127.0.0.1:{gateway}/v1"


def check_by_name(engine):
    volumes, environment = [], {}
    if certificates := os.environ.get("SSL_CERT_FILE"):
        volumes, environment = [f"{certificates}:/hub.pem:ro"], {"SSL_CERT_FILE": "/hub.pem"}
    arguments = [SMOL, "--name=m", "--precision=int8"]
    with serving(engine, arguments, volumes=volumes, environment=environment) as running:
        process, triton, gateway = running
        assert engine.execute(["id", "-u"]).stdout.strip() == b"10001"
        assert can_build_launcher(engine)
        assert triton.generate("m", text_input=PROMPT, stop_words=["."])["text_output"] == " Paris"
        _, reply = post(f"{gateway}/completions", {"prompt": PROMPT, "stop": ".", "temperature": 0})
        assert reply["choices"][0]["text"] == " Paris"
        assert triton.metric("fallbacks", "m") == 0

        stream = triton.events("m", text_input=PROMPT, max_tokens=300, ignore_eos=True, stream=True)
        next(stream)
        engine.terminate(process)
        assert [*stream][-1]["finish_reason"] == "length"
        assert process.wait(60) == 0
    return "serves a checkpoint by name in int8 on both ports, drains on SIGTERM, and exits with 0"


def check_mounted(engine):
    with TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        build(repository := Path(folder, "models"), SMOL, "--name=m", "--bundle")
        options = {"volumes": [f"{repository}:/models:ro"], "environment": {"HF_HUB_OFFLINE": 1}}
        with serving(engine, engine.config["Cmd"], user="23456", **options) as (_, triton, _):
            reply = triton.generate("m-unary", text_input=PROMPT, max_tokens=8)
            assert reply["output_ids"] == reference(SMOL).greedy(PROMPT, 8)
            assert engine.execute(["sh", "-c", "ls /cache/triton-lm/*.so"]).returncode == 0
    return "serves a read-only bundle offline, as a user with no account"


def can_build_launcher(engine):
    """The CPU image has no triton package, so this compiles what its launcher includes."""
    source = "#include <dlfcn.h>\n#include <stdio.h>\n#include <Python.h>"
    script = (
        "import subprocess, sysconfig; headers = sysconfig.get_path('include'); "
        "command = ['gcc', '-xc', '-', '-shared', '-fPIC', '-I', headers, '-o', '/cache/a.so']; "
        f"subprocess.run(command, input={source!r}, text=True, check=True)"
    )
    return engine.execute(["python3", "-c", script]).returncode == 0


def check_empty(engine):
    with engine.start([*engine.config["Cmd"], "--host=127.0.0.1"], environment={}) as process:
        assert process.wait(60) == 1
    return "refuses an empty /models"


if __name__ == "__main__":
    with container_engine() as found:
        found.build()
        results = [f"takes {found.size / 1e9:.2f} GB"]
        assert found.size < MOST_BYTES, f"it {results[0]}; let pip find a CPU build of torch"
        results += [check(found) for check in (check_empty, check_by_name, check_mounted)]
    print(*(f"With {type(found).__name__}, the image {each}." for each in results), sep="\n")
