"""A load skips the checks that an earlier one has passed, and only those."""

import logging
import os
import shutil

import pytest

from tests.support.platforms import change_platform
from triton_lm import start_cache
from triton_lm.api.request import Request
from triton_lm.api.settings import Settings
from triton_lm.executor.startup import fast_paths
from triton_lm.executor.startup.findings_key import FindingsKey
from triton_lm.frontend.engine import complete, open_engine
from triton_lm.kernels.cpu import library
from triton_lm.loading import self_check


@pytest.fixture
def cache(tmp_path, monkeypatch):
    library.load()  # from the usual folder
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv(start_cache.SWITCH, "")
    change_platform(monkeypatch, "cpu", decode_buckets=(1,))
    return start_cache.cache_folder()


def settings_of(folder, **changes):
    return Settings(str(folder), precision="fp32", kv_cache_memory="1MiB", **changes)


def load(folder):
    """The loaded model, and its answer."""
    with open_engine(settings_of(folder)) as engine:
        answer = complete(engine, [Request(input_ids=(5, 6, 7), max_tokens=6)])
        return engine.core.executor.runner.loaded, answer


def test_findings_serve_only_the_same_load(tiny, tmp_path, cache, monkeypatch, caplog):
    folder = shutil.copytree(tiny, tmp_path / "model")
    first, expected = load(folder)
    assert not first.findings.are_kept
    with monkeypatch.context() as patch, caplog.at_level(logging.INFO, "triton_lm"):
        patch.delattr(self_check, "relative_error")
        second, answer = load(folder)
    assert second.findings.are_kept
    assert answer == expected
    assert "skipping the checks" in caplog.text

    def is_hit(**changes):
        return FindingsKey(settings_of(folder, **changes), "").open(second).are_kept

    assert is_hit()
    assert not is_hit(eager=True)
    with start_cache.switched_off():
        assert not is_hit()
    with monkeypatch.context() as patch:
        patch.setenv("ATEN_CPU_CAPABILITY", "default")
        assert not is_hit()
    with monkeypatch.context() as patch:
        (tmp_path / "site/torch-99.dist-info").mkdir(parents=True)
        patch.syspath_prepend(tmp_path / "site")
        assert not is_hit()
    weights = folder / "model.safetensors"
    before = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not is_hit()


def test_a_load_that_loses_a_fast_path_keeps_nothing(tiny, cache, monkeypatch):
    def broken(loaded, edits):
        edits.set(loaded.model.model.norm, "forward", lambda x: -x)

    monkeypatch.setattr(fast_paths, "FUSIONS", {"a broken fusion": broken})
    monkeypatch.setattr(fast_paths, "SAMPLER_KERNELS", {})
    loaded, _ = load(tiny)
    assert "a broken fusion" in loaded.fallbacks[0]
    assert not list(cache.glob("findings/*"))


@pytest.mark.parametrize("fault", ["cut", "foreign", "shared", "link", "pipe", "unwritable"])
def test_a_bad_entry_is_a_miss(cache, monkeypatch, fault):
    entry = start_cache.Entry("kind", b"key")
    assert entry.write(b"value")
    assert entry.read() == b"value"
    match fault:
        case "cut":
            entry.path.write_bytes(entry.path.read_bytes()[:-1])
        case "foreign":
            monkeypatch.setattr(os, "geteuid", lambda: entry.path.stat().st_uid + 1)
        case "shared":
            entry.path.chmod(0o666)
        case "link":
            entry.path.symlink_to(entry.path.rename(cache / "elsewhere"))
        case "pipe":
            entry.path.unlink()
            os.mkfifo(entry.path, 0o600)
        case "unwritable":
            shutil.rmtree(cache)
            cache.touch()
            assert not entry.write(b"value")
    assert entry.read() is None


def test_a_write_deletes_the_entries_that_have_long_been_idle(cache):
    (cache / "kind").mkdir(parents=True)
    idle, recent = (start_cache.Entry("kind", key).path for key in (b"idle", b"recent"))
    other = cache / "kind/notes.txt"
    recent.touch()
    for path in (idle, other):
        path.touch()
        os.utime(path, (0, 0))
    assert start_cache.Entry("kind", b"new").write(b"value")
    assert [path.exists() for path in (idle, recent, other)] == [False, True, True]
