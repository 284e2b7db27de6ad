import shutil
from contextlib import ExitStack

import openai
import pytest

from benchmarks.common import free_ports
from tests.support.agent import ENSEMBLE, TEMPLATE, save_agent
from tests.support.reference import GPT2, PYTHIA, SMOL
from tests.support.server import build, serving
from tests.support.tiny import ROOT, save_tiny, sentencepiece_tokenizer
from triton_lm.gateway.server import in_background


@pytest.fixture(scope="session")
def pieces(tmp_path_factory):
    """A tiny Llama with a SentencePiece tokenizer."""
    return save_tiny(
        tmp_path_factory.mktemp("checkpoints") / "pieces", tokenizer=sentencepiece_tokenizer()
    )


@pytest.fixture(scope="session")
def server(tmp_path_factory, pieces):
    """SmolLM2 and GPT-2 in fp32 with their clients, Pythia, `pieces`, `agent` and ensembles."""
    repository = tmp_path_factory.mktemp("server") / "repository"
    shutil.copytree(
        ROOT / "examples/ensembles", repository, ignore=shutil.ignore_patterns("__pycache__")
    )

    def stamp(checkpoint, cache, *flags):
        build(repository, checkpoint, "--precision=fp32", f"--kv-cache-memory={cache}", *flags)

    stamp(SMOL, "384MiB", "--clients=tensorrt-llm,vllm")
    stamp(GPT2, "128MiB", "--clients=fauxpilot")
    stamp(PYTHIA, "5MiB", "--max-batch-tokens=48", "--no-streaming")  # 13 blocks, so it preempts
    # This family's models have the same names as others here, so they get a prefix.
    build(other := repository.with_name("other"), GPT2, "--clients", "fastertransformer")
    for name in ("fastertransformer", "ensemble"):
        shutil.move(other / name, repository / f"ft.{name}")
    stamp(pieces, "16MiB", "--overlap=on")
    # The checkpoint has no template of its own.
    agent = save_agent(repository.with_name("agent"))
    stamp(agent, "16MiB", f"--chat-template={TEMPLATE}", "--overlap=on")
    (repository / "agent-ensemble/1").mkdir(parents=True)
    (repository / "agent-ensemble/config.pbtxt").write_text(ENSEMBLE)
    with serving(repository, forked=True) as client:
        yield client


@pytest.fixture(scope="session")
def url(server):
    """The gateway in front of `server`."""
    (port,) = free_ports(1)
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_LM_API_KEY", "open-sesame")
            stack.enter_context(in_background(server.target, "127.0.0.1", port))
        yield f"http://127.0.0.1:{port}"


@pytest.fixture
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="open-sesame", max_retries=0) as client:
        yield client
