"""What was written against release 14ce080, or stamped by it, keeps working.

A checkout may have no history, so the release is kept beside the tests. That file is the output of

    git archive 14ce080 backend_src Makefile | xz -9e > tests/releases/14ce080.tar.xz
"""

import argparse
import importlib
import json
import re
import shutil
import sys
import tarfile
import urllib.request

import numpy as np
import pytest
from openai import OpenAI

from benchmarks.common import free_ports
from tests.support.reference import Reference
from tests.support.server import build, post, serving
from tests.support.tiny import ROOT, save_tiny
from triton_lm.cli.config import read_config

RELEASE = "14ce080"
PROMPT, COUNT = "The Work and", 6
FAMILIES = ("fauxpilot", "fastertransformer", "tensorrt-llm", "vllm")
FORWARDERS = (  # each is named FAMILY.MODEL here, because families share model names
    "native.new-unary",
    "fauxpilot.py-model",
    "fauxpilot.fastertransformer",
    "fastertransformer.fastertransformer",
    "fastertransformer.ensemble",
    "tensorrt-llm.ensemble",
    "vllm.vllm_model",
)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The release's files. Its package can be imported as `released`."""
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(ROOT / f"tests/releases/{RELEASE}.tar.xz") as archive:
        assert archive.pax_headers["comment"].startswith(RELEASE)  # git records the commit here
        archive.extractall(folder, filter="data")
    (folder / "backend_src/triton_lm").rename(folder / "backend_src/released")
    sys.path.append(str(folder / "backend_src"))
    yield folder
    sys.path.remove(str(folder / "backend_src"))


@pytest.fixture
def both(release):
    """Gives a module of the release, and today's."""
    return lambda then, now=None: [
        importlib.import_module(name) for name in (f"released.{then}", f"triton_lm.{now or then}")
    ]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints") / "new"
    save_tiny(folder)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    return folder


@pytest.fixture(scope="module")
def expected(checkpoint):
    """The prompt's ids, the answer's ids, and the answer's text."""
    model = Reference(checkpoint)
    new = model.greedy(PROMPT, COUNT)
    assert len(new) == COUNT
    return model.encode(PROMPT), new, model.decode(new)


@pytest.fixture(scope="module")
def stamps(release, checkpoint, tmp_path_factory):
    """Two folders of the same models: the release's stamps, and today's."""
    folder = tmp_path_factory.mktemp("stamps")
    old_main = importlib.import_module("released.tools.cli").main
    for family in ("native", *FAMILIES):
        flags = [
            "--kv-cache-memory=16MiB",
            *([f"--clients={family}"] if family in FAMILIES else []),
        ]
        old, new = folder / "old" / family, folder / "new" / family
        assert old_main(["build", str(checkpoint), *flags, f"--output={old}"]) == 0
        build(shutil.copytree(old, new), checkpoint, *flags)  # an upgrade is a restamp
    return folder / "old", folder / "new"


@pytest.fixture(scope="module")
def mixed(stamps, checkpoint, tmp_path_factory):
    """One Triton with the release's stamps, today's runtime under the release's configs, or both.

    `old` is the release's engine. `new` is today's, and all of FORWARDERS forward to it: the plain
    names with the release's runtime, and those that end in .upgraded with today's.
    """
    repository, (old, new) = tmp_path_factory.mktemp("mixed") / "repository", stamps
    arguments = [str(checkpoint), "--name=old", "--eager", "--kv-cache-memory=16MiB"]
    old_main = importlib.import_module("released.tools.cli").main
    assert old_main(["build", *arguments, f"--output={repository}"]) == 0

    def upgrade(path, name):
        shutil.copytree(new / path, repository / name)
        shutil.copy(old / path / "config.pbtxt", repository / name)

    upgrade("native/new", "new")
    for name in FORWARDERS:
        shutil.copytree(old / name.replace(".", "/"), repository / name)
        upgrade(name.replace(".", "/"), f"{name}.upgraded")
    with serving(repository) as client:
        yield client


@pytest.mark.parametrize("model", ["new", "old"])
def test_the_releases_config_loads_and_answers_alike(mixed, expected, model):
    _, ids, text = expected
    reply = mixed.generate(model, text_input=PROMPT, max_tokens=COUNT)
    assert (reply["output_ids"], reply["text_output"]) == (ids, text)


@pytest.mark.parametrize("runtime", ["", ".upgraded"])
@pytest.mark.parametrize("name", FORWARDERS)
def test_the_releases_forwarding_models_reach_todays_engine(mixed, expected, name, runtime):
    (prompt, ids, text), model = expected, name + runtime
    if name.endswith(("py-model", ".fastertransformer")):
        row = {"input_ids": prompt, "input_lengths": len(prompt)}
        reply = mixed.infer(model, **row, request_output_len=COUNT)
        assert reply["output_ids"].tolist() == [[prompt + ids]]
    elif name == "fastertransformer.ensemble":
        assert mixed.infer(model, INPUT_0=PROMPT, INPUT_1=COUNT)["OUTPUT_0"].item() == PROMPT + text
    elif name == "native.new-unary":
        assert mixed.infer(model, text_input=PROMPT, max_tokens=COUNT)["text_output"].item() == text
        assert "exceed the context" in mixed.refusal(model, text_input=PROMPT, max_tokens=999)
    else:
        values = {"max_tokens": COUNT, "temperature": 0}
        if name == "vllm.vllm_model":
            values = {"sampling_parameters": json.dumps(values)}
        chunks = mixed.stream(model, text_input=PROMPT, stream=True, **values)
        assert "".join(chunk["text_output"].item() for chunk in chunks) == text


@pytest.mark.parametrize("age", [0, 1], ids=["the release's gateway", "today's gateway"])
def test_either_gateway_serves_either_engine(mixed, both, expected, age):
    (port,), text = free_ports(1), expected[2]
    url, ask = f"http://127.0.0.1:{port}", {"max_tokens": COUNT, "temperature": 0}
    with (
        both("gateway.running", "gateway.server")[age].in_background(
            mixed.target, "127.0.0.1", port
        ),
        OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client,
    ):
        assert sorted(model.id for model in client.models.list()) == ["new", "old"]
        assert post(f"{url}/health", None)[0] == 200
        for model in ("old", "new"):
            (choice,) = client.completions.create(
                model=model, prompt=PROMPT, logprobs=2, **ask
            ).choices
            assert (choice.text, len(choice.logprobs.tokens)) == (text, COUNT)
            chunks = client.chat.completions.create(
                model=model, messages=[{"role": "user", "content": PROMPT}], stream=True, **ask
            )
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text


def test_no_metric_is_lost(mixed):
    url = f"http://{mixed.address.target(mixed.address.metrics_port)}/metrics"
    with urllib.request.urlopen(url) as response:
        series = re.findall(r"^(triton_lm_\w+)\{(.*)\} ", response.read().decode(), re.M)

    def of(model):
        labelled = [(name, set(labels.split(","))) for name, labels in series]
        own = f'model="{model}"'
        return [{name, *labels} - {own} for name, labels in labelled if own in labels]

    old, new = of("old"), of("new")
    assert len(old) > 60
    assert [each for each in old if not any(each <= other for other in new)] == []


@pytest.mark.parametrize("name", ["native.new", *FORWARDERS])
def test_no_tensor_is_lost(stamps, name):
    old, new = (read_config(folder / name.replace(".", "/")) for folder in stamps)
    assert old.input
    assert [tensor.name for tensor in old.input if tensor not in new.input] == []
    assert all(tensor.optional for tensor in new.input if tensor not in old.input)
    assert [tensor.name for tensor in old.output if tensor not in new.output] == []
    assert new.max_batch_size >= old.max_batch_size
    assert new.model_transaction_policy == old.model_transaction_policy


def test_no_input_has_another_default(both):
    least = {"text_input": b"a", "INPUT_0": b"a", "INPUT_1": 5}
    least_ids = {"input_ids": 7, "input_lengths": 1, "request_output_len": 5}

    def defaults(contracts, base, name):
        contract = contracts.CONTRACTS[name]
        names = {tensor.name for tensor in contract.inputs}
        shape = (1, 1) if contract.batched else (1,)
        tensors = {
            key: np.full(shape, value, object if isinstance(value, bytes) else np.int32)
            for key, value in (least if names & least.keys() else least_ids).items()
            if key in names
        }
        (request,) = contract.decode(base.Message(tensors)).requests
        return vars(request)

    old, new = zip(both("contracts"), both("contracts.base"), strict=True)
    for name in old[0].CONTRACTS:
        before, now = defaults(*old, name), defaults(*new, name)
        assert {key: now[key] for key in before} == before, name


def test_an_unset_max_tokens_and_other_names_for_inputs_are_kept(both):
    old, new = both("text.planning", "text.planner")
    assert new.DEFAULT_MAX_TOKENS == old.DEFAULT_MAX_TOKENS
    old, new = both("contracts.native")
    assert old.ALIASES.items() <= new.ALIASES.items()


def test_no_command_flag_or_default_is_lost(both):
    def flags(root):
        (commands,) = [
            each for each in root._actions if isinstance(each, argparse._SubParsersAction)
        ]
        return {
            (command, name, action.nargs, action.default)
            for command, parser in commands.choices.items()
            for action in parser._actions
            for name in action.option_strings or [action.dest]
        }

    old, new = both("tools.cli", "cli.arguments")
    old, new = flags(old._parser()), flags(new.make_parser())
    assert len(old) > 50
    assert old - new == set()
    old, new = both("settings", "api.settings")
    assert vars(old.Settings()).items() <= vars(new.Settings()).items()
    assert set(old.PRECISIONS) <= set(new.PRECISIONS)


def test_no_route_is_lost(both):
    def routes(app):
        paths = app.create_app("127.0.0.1:1").openapi()["paths"]  # it connects only when it runs
        return {(method, path) for path, methods in paths.items() for method in methods}

    old, new = map(routes, both("gateway.app"))
    assert ("post", "/v1/chat/completions") in old
    assert old - new == set()


def test_no_make_target_or_variable_is_lost(release):
    old, new = (
        set(re.findall(r"^[\w-]+(?::(?!=)| \?=)", (folder / "Makefile").read_text("utf-8"), re.M))
        for folder in (release, ROOT)
    )
    assert {"gpu-check:", "OPENAI_PORT ?="} < old
    assert old - new == set()
