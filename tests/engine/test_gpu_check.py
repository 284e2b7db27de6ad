"""`make gpu-check`, with tiny shapes so that it runs anywhere."""

import inspect
import logging
import math
import os
import re
import time

import pytest
import torch
from transformers import AutoTokenizer

from benchmarks.gpu import checks, job, paths, suite, table
from benchmarks.gpu import main as gpu
from benchmarks.gpu.machine import Workspace
from benchmarks.gpu.reference import DEVICE, stock_model
from benchmarks.gpu.report import Row
from benchmarks.gpu.server import stamp, starting
from benchmarks.isolation import Subprocess, TimedOut
from tests.support.forking import forking
from tests.support.platforms import add_kernels

# Each differs from a path that is rehearsed only in its model or format, which has an engine test.
REPEATS = {
    "int8-weights",
    "int4",
    "nf4",
    "a hybrid with Mamba 2",
    "a hybrid with convolutions",
    "ALiBi",
    "chunked attention",
    "local attention",
    "sparse attention, qwen4_text",
    "sparse attention, deepseek_v4",
    "a hybrid with n-grams",
    "images, with two-way attention",
}


def parse(report):
    """Each row's outcome and the rest of its line, by its name."""
    lines = re.findall(r"^(ok|FAILED|not run) {2,}(.+?)(?: {2,}(.*))?$", report, re.MULTILINE)
    return {name: (outcome, rest) for outcome, name, rest in lines}


@pytest.fixture
def offline_forks(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # as make does
    with forking():
        yield


def test_the_rehearsal_passes_through_the_real_server(tmp_path, capsys, offline_forks):
    """It leaves out only what repeats other rows."""
    file = tmp_path / "report.txt"
    only = f"main job|fp16 speed|path: (?!({'|'.join(REPEATS)})$)"
    only += "|llama-tiny (fp16|int8 triton-lm)|codegen-tiny bf16 triton-lm"
    only += "|llama-tiny int4|MXFP4 triton-lm"
    flags = ["--tiny", "--no-tests", "--seconds=3000", f"--only={only}", f"--report={file}"]
    status = gpu.main(flags)
    report = capsys.readouterr().out
    assert status == 0, report
    assert report == file.read_text()
    rows = parse(report)
    passed = {name: rest for name, (outcome, rest) in rows.items() if outcome == "ok"}

    for precision in ("fp16", "int8"):
        for check in (*checks.CHECKS, "fast paths", "reload under load", "reloaded fast paths"):
            assert f"llama-tiny {precision} through Triton: {check}" in passed
    for count in (1, 64, 256):
        systems = ("bare engine", "through Triton", "through the gateway")
        figures = [passed[f"llama-tiny fp16 {name}: {count} at once"].split() for name in systems]
        for rate, share, *_ in figures:
            expected = 100 * float(rate) / float(figures[0][0])
            assert float(share.removesuffix("%")) == pytest.approx(expected, rel=0.1, abs=0.1)
    assert {f"path: {path}" for path in paths.PATHS.keys() - REPEATS} < set(rows)
    assert paths.PATHS.keys() > REPEATS
    assert "path: an encoder that embeds" in passed
    assert "path: count: 2 on one card, through Triton" in passed
    if not torch.cuda.is_available():
        not_run = [rest for name, (_, rest) in rows.items() if name not in passed]
        assert len(not_run) == 5
        assert all(re.match("it needs (a GPU|two GPUs)", reason) for reason in not_run)
    for name in ("llama-tiny fp16", "llama-tiny int8", "llama-tiny int4", "codegen-tiny bf16"):
        cells = " ".join(passed[f"{name} triton-lm"].split())
        assert re.fullmatch(r"([\d.]+%? ){10}packed, \d+ kernels, graphs to \d+.*", cells)
    assert "gpt-oss-tiny MXFP4 triton-lm" in passed
    for peer in ("batching", "generate"):
        assert f"llama-tiny fp16 transformers {peer}" in passed


def test_a_server_with_other_weights_and_no_graphs_fails_its_checks(tmp_path, offline_forks):
    workspace = Workspace(tmp_path, tmp_path / "log", tiny=True)
    checkpoint, repository = workspace.checkpoint("llama-tiny"), tmp_path / "repository"
    offloaded = '{"model": "cpu", "lm_head": "disk"}'
    stamp(repository, checkpoint, "fp16", "--device-map", offloaded, f"--offload-folder={tmp_path}")
    with (repository / "fp16/1/triton_lm/kernels/cpu/tape.py").open("a") as file:
        file.write("del TapeCapture.begin\n")  # so that every recording fails
    job.add_ensemble(repository, "fp16")
    other = stock_model(checkpoint)
    other.lm_head.weight.data = other.lm_head.weight.data.roll(1, 0)
    with starting(repository, workspace.log) as server:
        server.wait_until_ready()
        subject = checks.Subject(server, "fp16", other, AutoTokenizer.from_pretrained(checkpoint))
        for name, check in checks.CHECKS.items():
            with pytest.raises(checks.Mismatch, match=r"transformers'|nucleus|the error is"):
                pytest.fail(f"{name} passed: {check(subject)}")
        with pytest.raises(checks.Mismatch, match=r"graphs are off.*the weights are on cpu\+disk"):
            job.fast_paths(subject, 1)


class InProcess(Subprocess):
    """So that a test's patches reach the parts."""

    def stream(self, seconds, function, *arguments):
        result = function(*arguments)
        yield from result if inspect.isgenerator(result) else [result]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Gives the exit status and the rows."""
    monkeypatch.setattr(gpu, "Subprocess", InProcess)
    monkeypatch.setattr(Workspace, "prepare_process", lambda self: None)
    logger = logging.getLogger("triton_lm")
    level = logger.level
    logger.setLevel(logging.INFO)

    def run(only, *flags, tests=False):
        file = tmp_path / "report.txt"
        flags = ["--tiny", f"--only={only}", f"--report={file}", *flags]
        return gpu.main(flags if tests else [*flags, "--no-tests"]), parse(file.read_text())

    yield run
    logger.setLevel(level)


def test_a_nan_fails_the_run(run, monkeypatch):
    monkeypatch.setattr(table, "decoding_rate", lambda *_: math.nan)
    monkeypatch.setattr(paths, "of_tokens", lambda rows, tokens: rows[:, 0] * math.nan)
    status, rows = run("llama-tiny fp16 triton-lm|path: fp16")
    assert status == 1
    assert re.fullmatch("FAILED .*one is nan.*", " ".join(rows["llama-tiny fp16 triton-lm"]))
    assert re.fullmatch("FAILED .*error is nan", " ".join(rows["path: fp16"]))


def test_a_lost_fast_path_fails_the_run(run, monkeypatch):
    add_kernels(monkeypatch, DEVICE, silu_gate=lambda x: x.chunk(2, -1)[0])
    status, rows = run("llama-tiny fp16 triton-lm|path: (CodeGen|fp16)")
    assert (status, rows["path: CodeGen"][0]) == (1, "ok")  # it has no gate
    for name in ("llama-tiny fp16 triton-lm", "path: fp16"):
        assert re.fullmatch("FAILED .*serving without the silu_gate kernel.*", " ".join(rows[name]))


def test_a_wrong_answer_fails_the_run(run, monkeypatch):
    peft_reference = paths.peft_reference
    monkeypatch.setattr(paths, "peft_reference", lambda base, lora: peft_reference(base))
    status, rows = run("path: (LoRAs|fp16)")
    assert (status, rows["path: fp16"][0]) == (1, "ok")
    assert re.fullmatch("FAILED .*the error is over 0.05", " ".join(rows["path: LoRAs"]))


def test_a_failed_test_fails_the_run_and_costs_no_figure(run, monkeypatch):
    monkeypatch.setattr(suite, "TESTS", ["--noconftest", "--no-such-option"])
    status, rows = run("llama-tiny fp16 transformers generate", tests=True)
    assert (status, rows["tests"][0]) == (1, "FAILED")
    assert rows["llama-tiny fp16 transformers generate"][0] == "ok"


def test_a_main_job_that_is_cut_keeps_its_rows_and_fails(run, monkeypatch, tmp_path):
    def cut(workspace):
        yield Row("first")
        assert "first" in parse((tmp_path / "report.txt").read_text())
        raise TimedOut("over 60 s")

    monkeypatch.setattr(job, "main_job", cut)
    expected = {"first": ("ok", ""), "llama-tiny main job": ("FAILED", "over 60 s")}
    assert run("main job", "--seconds=60") == (1, expected)


def test_a_run_that_checks_nothing_fails(run):
    assert run("mian job") == (1, {"--only": ("FAILED", "'mian job' picks no part")})
    assert run("path: fp16", "--seconds=1") == (1, {"path: fp16": ("not run", "out of time")})


def test_the_measuring_process_survives_a_crash_and_a_hang():
    process = Subprocess()
    try:
        with pytest.raises(RuntimeError, match="over 1 s"):
            process.call(1, time.sleep, 300)
        with pytest.raises(RuntimeError, match="its process crashed"):
            process.call(300, os._exit, 1)
        assert process.call(300, abs, -2) == 2
    finally:
        process.stop()
