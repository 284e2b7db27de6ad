"""Rolling a version out and back on a real Triton, while clients use it."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from tritonclient.utils import InferenceServerException

from benchmarks.common import free_ports
from tests.support.loras import save_lora
from tests.support.reference import Reference
from tests.support.reloading import MODES
from tests.support.server import build, eventually, post, serving
from tests.support.tiny import save_tiny
from triton_lm.cli.health import check_engines
from triton_lm.cli.main import main
from triton_lm.gateway.server import in_background

PROMPT, COUNT = "The Work and", 12
FLAGS = ("--eager", "--precision=fp32", "--kv-cache-memory=8MiB")
MODELS = ("tiny", "tiny-unary", "vllm_model")


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("checkpoints") / "second", num_hidden_layers=1)


@pytest.fixture(scope="module")
def texts(tiny, second):
    """What each version answers."""
    models = {1: Reference(tiny), 2: Reference(second)}
    texts = {n: model.decode(model.greedy(PROMPT, COUNT)) for n, model in models.items()}
    assert texts[1] != texts[2]
    return texts


def ask(server, model, version=None):
    route = f"{model}/versions/{version}" if version else model
    values = {"max_tokens": COUNT, "temperature": 0}
    if model != "vllm_model":
        return server.generate(route, text_input=PROMPT, **values)["text_output"]
    body = {"text_input": PROMPT, "stream": True, "sampling_parameters": json.dumps(values)}
    events = list(server.events(route, **body))
    assert not any("error" in event for event in events), events
    return "".join(event["text_output"] for event in events)


def loaded(server, model):
    _, index = post(f"{server.address.url}/v2/repository/index", {"ready": True})
    return [int(entry["version"]) for entry in index if entry["name"] == model]


@contextmanager
def traffic(server, texts):
    """Every request that names no version must get one version's whole answer."""

    def client(model):
        answers = set()
        while not done.wait(0.25):
            answers.add(ask(server, model))
        return answers

    done = threading.Event()
    with ThreadPoolExecutor(len(MODELS)) as pool:
        clients = [pool.submit(client, model) for model in MODELS]
        try:
            yield
        finally:
            done.set()
    for answers in (client.result() for client in clients):
        assert answers
        assert answers <= set(texts.values())


def assert_each_version_answers(server, texts):
    for model in MODELS:
        assert {version: ask(server, model, version) for version in texts} == texts, model
        assert ask(server, model) == texts[2], model


def assert_rolled_back(server, texts):
    """An engine answers forwarded requests until Triton closes it, a moment after the unload."""
    assert ask(server, "tiny") == texts[1]
    eventually(lambda: not server.stubs("tiny", version=2))
    assert [ask(server, name) for name in MODELS] == [texts[1]] * len(MODELS)


def test_a_version_rolls_out_and_back_while_triton_polls(tmp_path, tiny, second, texts):
    repository = tmp_path / "repository"
    build(repository, tiny, *FLAGS, "--clients=vllm")
    with serving(repository, *MODES["poll"], forked=True) as server, traffic(server, texts):
        first = server.stubs("tiny")
        build(
            repository,
            second,
            "--name=tiny",
            *FLAGS,
            "--version=2",
            "--bundle",
            "--max-model-len=64",
        )
        eventually(lambda: 2 in loaded(server, "tiny-unary"), seconds=180)
        assert ask(server, "tiny-unary", 2) == texts[2], "it was ready before its engine"
        eventually(lambda: 2 in loaded(server, "vllm_model"))
        assert_each_version_answers(server, texts)
        long = {"input_ids": [7] * 70, "max_tokens": 1}
        assert server.generate("tiny-unary/versions/1", **long)["num_input_tokens"] == 70
        assert "exceed the context" in server.refusal("tiny-unary/versions/2", **long)

        for model in MODELS:  # the engine first, which leaves the others without theirs
            (repository / model / "2").rename(tmp_path / model)
            eventually(lambda model=model: loaded(server, model) == [1])
            assert_rolled_back(server, texts)
        assert server.stubs("tiny") == first, "version 1 was reloaded"


@pytest.fixture(scope="module")
def explicit(tmp_path_factory, tiny, second):
    """A repository and its server. `tiny` has one version, and `copy` has a copied 2/."""
    folder = tmp_path_factory.mktemp("explicit")
    repository, template = folder / "repository", folder / "template.jinja"
    build(repository, tiny, "--name=tiny", *FLAGS, "--clients=vllm", "--bundle")
    template.write_text("first {{ messages[0].content }}")
    build(repository, tiny, "--name=copy", *FLAGS, "--bundle", "--chat-template", template)
    copy = shutil.copytree(repository / "copy/1", repository / "copy/2")
    shutil.copytree(second, copy / "checkpoint", dirs_exist_ok=True)
    (copy / "chat_template.jinja").write_text("The {{ messages[0].content }}")
    with serving(repository, *MODES["explicit"], forked=True) as server:
        yield repository, server


def test_a_version_joins_and_leaves_again_under_explicit_loads(explicit, second, texts):
    repository, server = explicit
    lora = save_lora(second, repository.with_name("sql"))
    (port,) = free_ports(1)

    def listed():
        return sorted(
            card["id"] for card in post(f"http://127.0.0.1:{port}/v1/models", None)[1]["data"]
        )

    with traffic(server, texts), in_background(server.target, "127.0.0.1", port):
        build(repository, second, "--name=tiny", *FLAGS, "--version=2", f"--lora=sql={lora.source}")
        for model in MODELS:
            server.grpc.load_model(model)
        assert_each_version_answers(server, texts)
        assert listed() == ["copy", "sql", "tiny"]
        assert sorted(check_engines(server.address.url)) == ["copy", "tiny"]
        assert "sql" in server.refusal("tiny/versions/1", text_input=PROMPT, lora_name="sql")
        assert main(["remove", str(repository / "tiny"), "--version=2"]) == 0
        for model in MODELS:
            server.grpc.load_model(model)
            assert_rolled_back(server, texts)
        assert listed() == ["copy", "tiny"]


def test_a_copied_bundle_serves_its_own_weights_and_template(explicit, texts):
    _, server = explicit
    assert ask(server, "copy", 2) == ask(server, "copy-unary") == texts[2]
    chat = json.dumps([{"role": "user", "content": "Work and"}])
    reply = server.generate("copy", messages=chat, max_tokens=COUNT)
    assert reply["text_output"].strip() == texts[2].strip()


def test_no_other_version_answers_for_one_that_a_request_has_named(explicit, texts):
    repository, server = explicit
    unary = repository / "copy-unary"
    shutil.copytree(unary / "1", unary / "2")
    with (unary / "config.pbtxt").open("a") as config:
        config.write("version_policy { all {} }")
    server.grpc.load_model("copy-unary")
    assert ask(server, "copy-unary", 2) == texts[2]
    assert "is not loaded" in server.refusal("copy-unary/versions/1", text_input=PROMPT)


def test_a_version_that_fails_to_load_leaves_the_server_healthy(explicit, texts):
    repository, server = explicit
    broken = shutil.copytree(repository / "copy/2", repository / "copy/3")
    (broken / "settings.json").write_text("{")
    with pytest.raises(InferenceServerException, match=r"3/settings\.json"):
        server.grpc.load_model("copy")
    assert ask(server, "copy") == texts[2]
    assert "copy" in check_engines(server.address.url)
