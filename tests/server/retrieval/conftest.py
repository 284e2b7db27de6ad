"""One Triton for all these tests: examples/rag, a classifier and small graphs, with a gateway."""

import shutil

import pytest

from benchmarks.common import free_ports
from tests.support.reference import SMOL
from tests.support.server import NO_AUTO_COMPLETE, build, serving
from tests.support.tiny import ROOT
from triton_lm.gateway.server import in_background

POOLING_MODELS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
)
GRAPHS = ("examples/rag/models", "tests/server/retrieval/graphs")


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Each stamp has its default name, such as all-minilm-l6-v2."""
    repository = tmp_path_factory.mktemp("retrieval") / "repository"
    for folder in filter(lambda path: path.is_dir(), map(ROOT.joinpath, GRAPHS)):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(folder, repository, ignore=ignore, dirs_exist_ok=True)
    build(repository, SMOL, "--precision=fp32", "--kv-cache-memory=128MiB")
    build(repository, *POOLING_MODELS, "--precision=fp32")
    with serving(repository, NO_AUTO_COMPLETE, forked=True) as client:
        yield client


@pytest.fixture(scope="session")
def url(server):
    """The gateway in front of `server`. It needs no key."""
    (port,) = free_ports(1)
    with in_background(server.target, "127.0.0.1", port):
        yield f"http://127.0.0.1:{port}"
