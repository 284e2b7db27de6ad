"""One Triton serves the stamps of earlier releases as they are, and as `upgrade` leaves them."""

import json
import re
import shutil
import urllib.request

import pytest

from benchmarks.common import free_ports
from tests.support.loras import peft_reference, save_lora
from tests.support.reference import Reference
from tests.support.releases import ENGINES, unpack
from tests.support.server import post, serving
from triton_lm.cli.main import main
from triton_lm.gateway.server import in_background

PROMPT = "The Work and"
COUNT = 6
MODELS = {
    "14ce080": ("first", "first-unary", "py-model", "fastertransformer", "ensemble"),
    "dea3ff3": ("second", "second-unary", "fastertransformer", "ensemble", "vllm_model"),
}
AGES = ("old", "upgraded")  # a model is served as AGE.RELEASE.NAME


@pytest.fixture(scope="module")
def lora(tiny, tmp_path_factory):
    return save_lora(tiny, tmp_path_factory.mktemp("loras") / "sql")


@pytest.fixture(scope="module")
def expected(tiny):
    """The prompt's ids, the answer's ids, and the answer's text."""
    model = Reference(tiny)
    new = model.greedy(PROMPT, COUNT)
    assert len(new) == COUNT
    return model.encode(PROMPT), new, model.decode(new)


@pytest.fixture(scope="module")
def mixed(tiny, lora, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    for release, models in MODELS.items():
        for stamp in unpack(release, folder / release, tiny, lora, models).iterdir():
            for age in AGES:
                prefix = f"{age}.{release}."
                copy = shutil.copytree(stamp, folder / age / (prefix + stamp.name))
                config = copy / "config.pbtxt"
                engine = ENGINES[release]
                config.write_text(config.read_text().replace(f'"{engine}"', f'"{prefix}{engine}"'))
    assert main(["upgrade", str(folder / "upgraded")]) == 0
    upgraded = f"--model-repository={folder / 'upgraded'}"
    with serving(folder / "old", upgraded, forked=True) as client:
        yield client


@pytest.fixture(scope="module")
def complete(mixed):
    """Asks today's gateway."""
    (port,) = free_ports(1)
    body = {"prompt": PROMPT, "max_tokens": COUNT, "temperature": 0}
    with in_background(mixed.target, "127.0.0.1", port):
        yield lambda model: post(f"http://127.0.0.1:{port}/v1/completions", body | {"model": model})


@pytest.mark.parametrize("age", AGES)
@pytest.mark.parametrize(
    ("release", "name"), [(release, name) for release in MODELS for name in MODELS[release]]
)
def test_every_model_answers_as_transformers_does(mixed, expected, release, name, age):
    prompt, ids, text = expected
    model = f"{age}.{release}.{name}"
    if name.startswith(ENGINES[release]):
        reply = mixed.generate(model, text_input=PROMPT, max_tokens=COUNT)
        assert (reply["output_ids"], reply["text_output"]) == (ids, text)
        assert "exceed the context" in mixed.refusal(model, text_input=PROMPT, max_tokens=999)
    elif name in ("py-model", "fastertransformer"):
        row = {"input_ids": prompt, "input_lengths": len(prompt)}
        reply = mixed.infer(model, **row, request_output_len=COUNT)
        assert reply["output_ids"].tolist() == [[prompt + ids]]
    elif (release, name) == ("dea3ff3", "ensemble"):  # FasterTransformer's
        assert mixed.infer(model, INPUT_0=PROMPT, INPUT_1=COUNT)["OUTPUT_0"].item() == PROMPT + text
    else:
        values = {"max_tokens": COUNT, "temperature": 0}
        if name == "vllm_model":
            values = {"sampling_parameters": json.dumps(values)}
        chunks = mixed.stream(model, text_input=PROMPT, stream=True, **values)
        assert "".join(chunk["text_output"].item() for chunk in chunks) == text


@pytest.mark.parametrize("age", AGES)
def test_the_lora_and_the_chat_template_are_served(mixed, tiny, lora, expected, age):
    model = f"{age}.dea3ff3.second-unary"
    adapted = peft_reference(tiny, lora).greedy(PROMPT, COUNT)
    assert adapted != expected[1]
    reply = mixed.generate(model, text_input=PROMPT, max_tokens=COUNT, lora_name="sql")
    assert reply["output_ids"] == adapted
    chat = json.dumps([{"role": "user", "content": PROMPT.removeprefix("The ")}])
    assert mixed.generate(model, messages=chat, max_tokens=COUNT)["output_ids"] == expected[1]


@pytest.mark.parametrize(("release", "engine"), ENGINES.items())
def test_the_gateway_serves_an_upgraded_engine(complete, expected, release, engine):
    status, reply = complete(f"upgraded.{release}.{engine}")
    assert status == 200, reply
    assert reply["choices"][0]["text"] == expected[2]


@pytest.mark.parametrize(("release", "engine"), ENGINES.items())
def test_the_gateway_says_how_to_upgrade_an_old_engine(complete, release, engine):
    status, reply = complete(f"old.{release}.{engine}")
    assert status >= 400
    assert "triton-lm upgrade" in reply["error"]["message"]


@pytest.mark.parametrize(("release", "engine"), ENGINES.items())
def test_no_metric_is_lost(mixed, release, engine):
    url = f"http://{mixed.address.target(mixed.address.metrics_port)}/metrics"
    with urllib.request.urlopen(url) as response:
        series = re.findall(r"^(triton_lm_\w+)\{(.*)\} ", response.read().decode(), re.M)

    def series_of(age):
        """Each as a set of its name and its labels, but for the model's."""
        own = f'model="{age}.{release}.{engine}"'
        return [{name, *labels.split(",")} - {own} for name, labels in series if own in labels]

    old = series_of("old")
    new = series_of("upgraded")
    assert len(old) > 60
    assert [lost for lost in old if not any(lost <= kept for kept in new)] == []
