"""The main job: stamp with default settings, serve through Triton, and check the answers."""

import shutil
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from transformers import AutoTokenizer

from .checks import CHECKS, Subject, as_row, greedy_text, joined, logprobs, require
from .fast_paths import placements
from .machine import ROOT, Workspace
from .reference import DEVICE, stock_model
from .report import Row
from .server import stamp, starting

PRECISIONS = ("fp16", "int8")
COLUMNS = {"found": "0"}
_CLIENTS = 4  # of each model, during its reload
_TOKENS = 32
# On a CPU, clients that never paused would take the cores from the load.
_PAUSE = {"cuda": 0, "cpu": 1}[DEVICE]


def main_job(workspace: Workspace) -> Iterator[Row]:
    """Both precisions share one server and one card."""
    workspace.prepare_process()
    checkpoint = workspace.checkpoint(workspace.small_shape)
    repository = workspace.scratch / "main-job"
    for precision in PRECISIONS:
        stamp(repository, checkpoint, precision)
        add_ensemble(repository, precision)
    # Before the server, whose caches may take all the memory that is left.
    stock = stock_model(checkpoint)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)

    def name(subject: Subject, check: str) -> str:
        return f"{workspace.small_shape} {subject.precision} through Triton: {check}"

    with starting(repository, workspace.log) as server:
        server.wait_until_ready()
        subjects = [Subject(server, precision, stock, tokenizer) for precision in PRECISIONS]
        for subject in subjects:
            for title, check in CHECKS.items():
                yield as_row(name(subject, title), check, subject)
            yield as_row(name(subject, "fast paths"), fast_paths, subject, 1)
        with ThreadPoolExecutor() as pool:
            reloads = [
                pool.submit(_reload, subject, repository, checkpoint) for subject in subjects
            ]
        for subject, reload in zip(subjects, reloads, strict=True):
            yield as_row(
                name(subject, "reload under load"),
                lambda subject=subject, reload=reload: _judge_reload(subject, *reload.result()),
            )
            yield as_row(name(subject, "reloaded fast paths"), fast_paths, subject, 2)


def two_instances(workspace: Workspace, name: str) -> Row:
    """`count: 2` on one card, with default settings."""
    workspace.prepare_process()
    checkpoint = workspace.checkpoint(workspace.small_shape)
    repository = workspace.scratch / "two-instances"
    stamp(repository, checkpoint, "fp16")
    config = repository / "fp16/config.pbtxt"
    config.write_text(config.read_text("utf-8").replace("count: 1", "count: 2"), "utf-8")
    stock = stock_model(checkpoint)
    with starting(repository, workspace.log) as server:
        server.wait_until_ready()
        subject = Subject(server, "fp16", stock, AutoTokenizer.from_pretrained(checkpoint))

        def check() -> str:
            found = [logprobs(subject) for _ in range(4)]  # Triton deals requests out in turn
            return f"{found[-1]}; {fast_paths(subject, 2)}"

        return as_row(name, check)


def add_ensemble(repository: Path, model: str) -> None:
    examples = ROOT / "examples/ensembles"
    for step in ("template", "shout"):
        shutil.copytree(examples / step, repository / step, dirs_exist_ok=True)
    config = shutil.copytree(examples / "ask", repository / f"ask-{model}") / "config.pbtxt"
    config.write_text(config.read_text("utf-8").replace("smollm2-135m-instruct", model), "utf-8")


def fast_paths(subject: Subject, loads: int) -> str:
    lost = subject.server.lost_fast_paths(subject.precision)
    require(not lost, "; ".join(lost))
    places = placements(subject.server.messages(subject.precision))
    require(len(places) == loads, f"the log shows {len(places)} loads, not {loads}")
    return f"none is lost, on {' and '.join(places)}"


_Answer = tuple[tuple[int, ...], str]


def _reload(
    subject: Subject, repository: Path, checkpoint: Path
) -> tuple[list[_Answer], float, float]:
    """Returns the answers that came meanwhile, the slowest one's seconds, and the reload's."""
    done = threading.Event()
    answers: list[_Answer] = []
    waits: list[float] = []

    def keep_asking() -> None:
        is_last = False
        while not is_last:  # the last request begins after the reload
            is_last = done.wait(_PAUSE)
            asked = time.monotonic()
            ids, text = joined(subject.stream(max_tokens=_TOKENS))
            waits.append(time.monotonic() - asked)
            answers.append((tuple(ids), text))

    with ThreadPoolExecutor(_CLIENTS) as pool:
        clients = [pool.submit(keep_asking) for _ in range(_CLIENTS)]
        start = time.monotonic()
        try:
            stamp(repository, checkpoint, subject.precision)
            subject.server.load(subject.precision)
            seconds = time.monotonic() - start
        finally:
            done.set()
    for client in clients:
        client.result()  # raises if a request failed
    return answers, max(waits), seconds


def _judge_reload(subject: Subject, answers: list[_Answer], slowest: float, seconds: float) -> str:
    """Apart from `_reload`, since the models share transformers' copy, one at a time."""
    require(len(answers) > _CLIENTS, "no request was answered during the reload")
    for ids, text in set(answers):
        require(len(ids) == _TOKENS, f"an answer has {len(ids)} of {_TOKENS} tokens")
        subject.require_greedy(subject.prompt_ids, ids, text)
    greedy_text(subject)
    return f"{len(answers)} right answers in {seconds:.0f} s; the slowest took {slowest:.1f} s"
