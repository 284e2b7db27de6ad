"""The requests in the README and the request reference, run as written."""

import re
import subprocess
import sys

import pytest

from tests.support.server import strict_json
from tests.support.tiny import ROOT


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)


def readme_requests():
    return [block for block in blocks("README.md", "sh") if block.startswith("curl")]


def run(server, interpreter, code):
    code = code.replace("localhost:8000", server.address.url).replace(
        "localhost:8001", server.target
    )
    return subprocess.run(
        [interpreter, "-c", code], capture_output=True, text=True, check=True
    ).stdout


def test_the_readmes_reply_is_real(server):
    request, _ = readme_requests()
    reply, shown = (
        strict_json(run(server, "sh", request)),
        strict_json(blocks("README.md", "json")[0]),
    )
    assert len(shown) > 4
    for name, value in shown.items():
        assert reply[name] == pytest.approx(value, abs=0.01)


def test_the_readmes_ensemble_answers(server):
    _, request = readme_requests()
    assert "SKY" in strict_json(run(server, "sh", request))["answer"]


def test_the_request_references_examples(server):
    whole, streamed, guided = (
        run(server, "sh", block) for block in blocks("docs/requests.md", "sh")
    )
    assert strict_json(whole)["text_output"] == " Paris"
    assert isinstance(strict_json(strict_json(guided)["text_output"])["age"], int)
    chunks = [strict_json(line[6:]) for line in streamed.splitlines() if line]
    assert "Paris" in "".join(chunk["text_output"] for chunk in chunks)
    assert "Paris" in run(server, sys.executable, *blocks("docs/requests.md", "python"))
