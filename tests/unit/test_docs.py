"""Docs and deployment files, held to the code and to their schemas."""

import json
import re
from dataclasses import fields

import kubernetes_validate
import pytest
import yaml

from tests.dashboard import queries
from tests.support.tiny import ROOT
from triton_lm.api.errors import OUTCOMES
from triton_lm.api.settings import PRECISIONS, Settings
from triton_lm.cli.arguments import make_parser
from triton_lm.cli.greeting import _SAMPLES
from triton_lm.frontend.stats import COUNTERS, GAUGES, HISTOGRAMS
from triton_lm.quantization.precision import TRAITS


def section(page, heading):
    text = (ROOT / "docs" / page).read_text("utf-8")
    return text.split(f"\n## {heading}\n")[1].split("\n## ")[0]


def test_every_setting_bound_and_outcome_is_documented():
    flags = re.findall(r"^\| `--(?:no-)?([\w-]+)`", section("models.md", "Settings"), re.M)
    assert ["checkpoint", *(flag.replace("-", "_") for flag in flags)] == [
        f.name for f in fields(Settings)
    ]
    assert ("auto", *TRAITS) == PRECISIONS
    for name, ((error, disagreement), *_) in TRAITS.items():
        assert f"`{name}`" in section("models.md", "Precision")
        assert re.search(
            rf"`{name}`.* \| {error} \| {1 - disagreement:.0%}", section("models.md", "Verify")
        )
    assert all(f"`{outcome}`" in section("operations.md", "Metrics") for outcome in OUTCOMES)


def test_no_example_sends_an_empty_list_to_generate():
    """Triton refuses one from release 26.04 on, and the Triton that the tests run does not."""
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    blocks = [b for page in pages for b in page.read_text("utf-8").split("```")[1::2]]
    examples = [block for block in blocks if "/generate" in block]
    assert len(examples) >= 5
    for example in (*examples, json.dumps(_SAMPLES)):
        assert not re.search(r"""["']\s*:\s*\[\s*\]""", example), example


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("kubernetes", ["Deployment", "Service", "Service", "HorizontalPodAutoscaler"]),
        ("two-machines", ["StatefulSet", "Service", "Service", "NetworkPolicy"]),
    ],
)
def test_the_kubernetes_objects_fit_their_schemas(name, kinds):
    objects = list(yaml.safe_load_all((ROOT / f"deploy/{name}.yaml").read_text("utf-8")))
    assert [each["kind"] for each in objects] == kinds
    for each in objects:
        kubernetes_validate.validate(each, "1.35", strict=True)


def test_the_dashboard_shows_every_metric_and_no_other():
    used = {name for _, query in queries() for name in re.findall(r"triton_lm_(\w+)", query)}
    counters = (f"{name}_total" for name in (*COUNTERS, "requests"))
    assert used == {*GAUGES, *counters, *(f"{name}_seconds_bucket" for name in HISTOGRAMS)}


def test_every_link_between_pages_leads_to_a_heading():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
                slugs = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
                assert anchor in slugs, (page.name, file, anchor)


def test_the_images_commands_parse():
    dockerfile = (ROOT / "Dockerfile").read_text("utf-8")
    health, entry, default = map(
        yaml.safe_load, re.findall(r"(?:ENTRYPOINT|CMD) (\[.*\])", dockerfile)
    )
    wrapper, *entry = entry
    assert wrapper == "/opt/nvidia/nvidia_entrypoint.sh"
    assert make_parser().parse_args(health[1:]).command == "health"
    assert str(make_parser().parse_args(entry[1:] + default).model_repository) == "/models"
    args = make_parser().parse_args([*entry[1:], "a/b", "--precision", "int8"])
    assert (args.checkpoints, args.precision, args.host) == (["a/b"], "int8", "0.0.0.0")
