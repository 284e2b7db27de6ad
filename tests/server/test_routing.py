"""What the gateway tells clients and endpoint pickers about the models."""

import re
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient
from transformers import AutoConfig

from tests.support.reference import GPT2
from tests.support.tiny import ROOT
from triton_lm.api.errors import SetupError
from triton_lm.api.loras import LoraUse
from triton_lm.cli.banner import banner
from triton_lm.cli.health import loaded_configs
from triton_lm.contracts.status import EngineStatus, Origin
from triton_lm.gateway import routing
from triton_lm.gateway.app import create_app
from triton_lm.gateway.catalog import Served, _with_loras
from triton_lm.gateway.key import Keys


def samples(text):
    """The picker reads one series of each metric, so there must be no other."""
    found = {}
    for family in text_string_to_metric_families(text):
        (found[family.name],) = family.samples
    return found


def test_a_card_says_what_was_loaded_and_has_no_path(client, pieces):
    cards = {card.id: card.model_extra for card in client.models.list()}
    config = AutoConfig.from_pretrained(GPT2)
    gpt2 = cards["gpt2"]
    assert gpt2["checkpoint"] == GPT2
    assert re.fullmatch("[0-9a-f]{40}", gpt2["revision"])
    assert (gpt2["precision"], gpt2["context"]) == ("fp32", config.n_positions)
    assert 0 < cards["pythia-70m"]["context"] <= 13 * 16  # its cache, and not its 2,048 positions
    folder = Path(pieces)
    assert (cards["pieces"]["checkpoint"], cards["pieces"]["revision"]) == (folder.name, None)
    assert str(folder.parent) not in str(cards)
    assert client.models.retrieve("gpt2").model_extra == gpt2


def test_the_banner_has_a_row_for_every_model(server):
    configs = loaded_configs(server.address.url)
    _, *lines = banner(server.address.url, configs).splitlines()
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in lines}
    assert rows.keys() == configs.keys()
    assert rows["gpt2"] == f"engine generate {server.address.url}/v2/models/gpt2/generate"
    assert rows["gpt2-unary"].startswith("forwards to gpt2 generate ")


def test_the_picker_finds_the_metrics_that_its_config_names(server, monkeypatch):
    values = yaml.safe_load((ROOT / "deploy/inference-gateway/values.yaml").read_text("utf-8"))
    (config,) = values["router"]["epp"]["pluginsCustomConfig"].values()
    plugins = {each["type"]: each.get("parameters") for each in yaml.safe_load(config)["plugins"]}
    (engine,) = plugins["core-metrics-extractor"]["engineConfigs"]

    def scrape():
        with TestClient(create_app(server.target, Keys("open-sesame"))) as gateway:
            return gateway.get(plugins["metrics-data-source"]["path"])

    assert scrape().status_code == 403
    monkeypatch.setenv(routing.OPEN_VARIABLE, "true")
    found = samples(scrape().text)
    assert found.keys() == {name for key, name in engine.items() if key.endswith("Spec")}
    assert int(found[engine["cacheInfoSpec"]].labels["num_gpu_blocks"]) > 0
    monkeypatch.setenv(routing.OPEN_VARIABLE, "yes")
    with pytest.raises(SetupError, match="must be true or false"):
        scrape()


def test_several_engines_count_as_one_and_loras_have_the_names_that_clients_send():
    def status(*load):
        return EngineStatus(Origin("x"), {}, "fp32", 128, *load)

    engines = {
        "a": status(1, 10, 0.25, 640, LoraUse(("chat", "sql"), (), 2)),
        "b": status(2, 20, 0.5, 128, LoraUse((), ("sql",), 1)),
        "hidden": status(4, 40, 0, 0, LoraUse(("secret",), (), 1)),
    }
    models = _with_loras([Served("a", "a"), Served("b", "b")], {"a": ["chat", "sql"], "b": ["sql"]})
    waiting, running, usage, cache, loras = samples(
        routing.render(engines, models).decode()
    ).values()
    assert (waiting.value, running.value, usage.value) == (70, 7, 0.5)
    assert cache.labels == {"block_size": "64", "num_gpu_blocks": "12"}
    assert loras.labels == {
        "max_lora": "4",
        "running_lora_adapters": "chat,a:sql",
        "waiting_lora_adapters": "b:sql",
    }
