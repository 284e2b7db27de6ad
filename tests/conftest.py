import gc
from contextlib import ExitStack

import pytest
from hypothesis import settings as hypothesis_settings

from tests.support.platforms import change_platform
from tests.support.steps import Delayed
from tests.support.tiny import save_tiny
from triton_lm.api.settings import Settings
from triton_lm.frontend.engine import open_engine

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a server run in one process."""
    for item in items:
        group = "server" if "server" in item.fixturenames else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))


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
