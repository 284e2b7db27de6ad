import shutil

import pytest

from tests.support.reference import GPT2, SMOL
from tests.support.server import build, serving
from tests.support.tiny import ROOT, save_tiny, sentencepiece_tokenizer


@pytest.fixture(scope="session")
def pieces(tmp_path_factory):
    """A tiny Llama with a SentencePiece tokenizer."""
    return save_tiny(
        tmp_path_factory.mktemp("checkpoints") / "pieces", tokenizer=sentencepiece_tokenizer()
    )


@pytest.fixture(scope="session")
def server(tmp_path_factory, pieces):
    """SmolLM2 and GPT-2 in fp32 with their client families, `pieces`, and the example ensembles."""
    repository = tmp_path_factory.mktemp("server") / "repository"
    shutil.copytree(
        ROOT / "examples/ensembles", repository, ignore=shutil.ignore_patterns("__pycache__")
    )
    settings = ("--precision", "fp32", "--kv-cache-memory", "1GiB")
    build(repository, SMOL, "--clients", "tensorrt-llm,vllm", *settings)
    build(repository, GPT2, "--clients", "fauxpilot", *settings)
    # This family's models have the same names as others here, so they get a prefix.
    build(other := repository.with_name("other"), GPT2, "--clients", "fastertransformer")
    for name in ("fastertransformer", "ensemble"):
        shutil.move(other / name, repository / f"ft.{name}")
    build(repository, pieces, *settings, "--overlap", "on")
    with serving(repository) as client:
        yield client
