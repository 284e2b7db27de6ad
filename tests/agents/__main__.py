"""Runs real agents against the gateway on a real Triton, each through a tool call and its result.
It also runs the clients that embed and rerank.

It needs the programs that `make agents-check` installs, so it is no part of the test suite.
Arguments choose the runs whose names contain one of them, such as `codex` or `native/openai`.
"""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.common import free_ports
from tests.agents import retrieval
from tests.agents.models import ANSWER, NOTE, TEMPLATES, prompt, save_model
from tests.agents.programs import KEY, programs
from tests.support.server import build, serving
from triton_lm.gateway.server import in_background


def failure(name, program):
    """What went wrong, if the program has not printed the answer."""
    searches = name.startswith("retrieval/")
    question, answer = (retrieval.QUESTION, NOTE) if searches else (prompt(program.tool), ANSWER)
    try:
        done = program.run(question, NOTE)
    except subprocess.TimeoutExpired as error:
        return str(error)
    if done.returncode == 0 and done.stdout.strip() == answer:
        return None
    return f"exit status {done.returncode}\n{done.stdout[-1000:]}\n{done.stderr[-1000:]}"


def choose(url, words):
    runs = {
        f"{model}/{name}": program
        for model in TEMPLATES
        for name, program in programs(url, model).items()
    }
    runs |= {f"retrieval/{name}": program for name, program in retrieval.programs(url).items()}
    chosen = [name for name in runs if not words or any(word in name for word in words)]
    if not chosen:
        raise SystemExit(f"choose among {', '.join(runs)}")
    return {name: runs[name] for name in chosen}


def main():
    (port,) = free_ports(1)
    runs = choose(f"http://127.0.0.1:{port}", sys.argv[1:])
    failed = []
    os.environ["TRITON_LM_API_KEY"] = KEY
    os.environ["TIKTOKEN_CACHE_DIR"] = retrieval.tiktoken_cache()
    with TemporaryDirectory() as scratch:
        repository = Path(scratch, "repository")
        for model in {name.partition("/")[0] for name in runs}:
            if model == "retrieval":
                build(repository, *retrieval.CHECKPOINTS, "--precision=fp32")
                continue
            checkpoint = save_model(Path(scratch, model))
            build(repository, checkpoint, "--precision=fp32", "--kv-cache-memory=256MiB")
        with (
            serving(repository) as server,
            in_background(server.target, "127.0.0.1", port),
        ):
            for name, program in runs.items():
                problem = failure(name, program)
                print(f"{name}: {problem or 'passed'}", flush=True)
                if problem:
                    failed.append(name)
    if failed:
        raise SystemExit(f"{len(failed)} of {len(runs)} runs failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
