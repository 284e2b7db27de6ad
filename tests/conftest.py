import gc
import os
from contextlib import ExitStack
from itertools import groupby

import pytest
from _pytest import runner
from hypothesis import settings as hypothesis_settings

from tests.support.forking import import_cache
from tests.support.platforms import change_platform
from tests.support.stack import with_room
from tests.support.steps import Delayed
from tests.support.tiny import save_tiny
from triton_lm.api.settings import Settings
from triton_lm.frontend.engine import open_engine
from triton_lm.kernels.cpu import library

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")
# We compile nothing with torch. bitsandbytes would load its compiler in each process that has PEFT.
os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
# A test that breaks a kernel expects the load to notice, and none may fill the user's cache.
os.environ["TRITON_LM_START_CACHE"] = "off"


def pytest_configure():
    """Before xdist starts its workers, so that they share both."""
    library.load()
    import_cache()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a server, or else a file, run in one process."""
    for item in items:
        file = f"{item.path.parent.name}.{item.path.stem}"
        group = "server" if "server" in item.fixturenames else file
        if item.path.parent.name == "retrieval":  # it has a server of its own
            group = "retrieval"
        if {"FORKS", "ForkedFollower"} & vars(item.module).keys():  # their server imports torch
            group = "forks"
        item.add_marker(pytest.mark.xdist_group(group))
    if "PYTEST_XDIST_WORKER" in os.environ:
        mix_folders(items)


def mix_folders(items):
    """Takes the folders' files in turns, so that other tests compute while a server's tests wait.

    The quick unit tests come last, so that all processes end together.
    """
    files = sorted({item.path for item in items})
    places = {}
    for folder, its_files in groupby(files, lambda file: file.parent.name):
        its_files = list(its_files)
        for index, file in enumerate(its_files):
            places[file] = 1 if folder == "unit" else index / len(its_files)
    items.sort(key=lambda item: places[item.path])


def pytest_collection_finish():
    gc.freeze()


def pytest_runtest_protocol(item, nextitem):
    return with_room(runner.pytest_runtest_protocol, item, nextitem)


def pytest_runtest_setup():
    """Each load collects garbage, which would otherwise walk through all that tests have kept."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny Llama checkpoint."""
    return save_tiny(tmp_path_factory.mktemp("checkpoints") / "tiny")


@pytest.fixture
def few_buckets(monkeypatch):
    """Recording a tape for each of the CPU's ten buckets would take half of a tiny model's load."""
    change_platform(monkeypatch, "cpu", decode_buckets=(1, 9, 32))


@pytest.fixture
def start_engine(few_buckets):
    """Opens in-process engines, in fp32 unless told otherwise."""
    with ExitStack() as stack:

        def start(checkpoint, **settings):
            settings = {"precision": "fp32", "kv_cache_memory": "64MiB", **settings}
            engine = stack.enter_context(
                open_engine(Settings(checkpoint=str(checkpoint), **settings))
            )
            if settings.get("overlap") == "on":
                engine.core.executor = Delayed(engine.core.executor)
            return engine

        yield start
