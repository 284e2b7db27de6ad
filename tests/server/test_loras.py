"""LoRAs and a draft model on the real Triton: every route, and a reload that adds a LoRA."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from benchmarks.common import free_ports
from tests.support.loras import peft_reference, save_lora
from tests.support.reloading import MODES
from tests.support.server import build, eventually, post, serving
from triton_lm.gateway.catalog import Served, _with_loras
from triton_lm.gateway.server import in_background

PROMPT = "the license"


def test_every_route_chooses_a_lora_and_a_reload_adds_one(tiny, tmp_path):
    repository, (port,) = tmp_path / "repository", free_ports(1)
    loras = {name: save_lora(tiny, tmp_path / name) for name in ("sql", "chat")}
    expected = {}
    for name, lora in {"": None, **loras}.items():
        reference = peft_reference(tiny, lora)
        expected[name] = reference.decode(reference.greedy(PROMPT, 12))
    assert len(set(expected.values())) == 3

    def stamp(*names):
        flags = [f"--lora={name}={loras[name].source}" for name in names]
        build(repository, tiny, *flags, "--clients=vllm", "--draft-model", tiny, "--precision=fp32")

    def native(name, model="tiny"):
        return server.generate(model, text_input=PROMPT, max_tokens=12, lora_name=name)[
            "text_output"
        ]

    def vllm(name):
        settings = json.dumps({"lora_name": name or None, "temperature": 0, "max_tokens": 12})
        body = {"text_input": PROMPT, "sampling_parameters": settings}
        return server.generate("vllm_model", **body, exclude_input_in_output=True)["text_output"]

    def gateway(name):
        reply = client.completions.create(model=name, prompt=PROMPT, max_tokens=12, temperature=0)
        assert reply.model == (name or "tiny")
        return reply.choices[0].text

    def keep_asking(route):
        count = 0
        while not (done.wait(0.25) and count):
            assert [route(name) for name in ("sql", "")] == [expected["sql"], expected[""]]
            count += 1

    stamp("sql")
    routes, done = (
        [native, lambda name: native(name, "tiny-unary"), vllm, gateway],
        threading.Event(),
    )
    with (
        serving(repository, *MODES["explicit"], forked=True) as server,
        in_background(server.target, "127.0.0.1", port),
        openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="x", max_retries=0) as client,
        ThreadPoolExecutor(len(routes)) as pool,
    ):
        assert server.refusal("tiny", text_input="a", lora_name="chat").endswith("LoRAs are sql")
        with pytest.raises(openai.NotFoundError, match="the served models are tiny, sql"):
            gateway("chat")
        askers = [pool.submit(keep_asking, route) for route in routes]
        try:
            (old,) = server.stubs("tiny")
            stamp("sql", "chat")  # which gives `sql` another number
            server.grpc.load_model("tiny")
            eventually(lambda: not old.is_running())
            assert [route("chat") for route in routes] == [expected["chat"]] * len(routes)
        finally:
            done.set()
        for asker in askers:
            asker.result()
        cards = [(each.id, each.model_extra.get("parent")) for each in client.models.list()]
        assert cards == [("tiny", None), ("chat", "tiny"), ("sql", "tiny")]
        route = f"http://127.0.0.1:{port}/v1/engines/{{}}/completions".format
        assert [post(route(n), {"prompt": "a"})[0] for n in ("sql", "sqll")] == [200, 404]
        named = ("tiny", "sql", "sqll")  # in the body, against the path
        statuses = [post(route("tiny"), {"prompt": "a", "model": name})[0] for name in named]
        assert statuses == [200, 400, 404]
        for path, body in (
            ("infill", {"input_prefix": "a", "n_predict": 1}),
            ("tokenize", {"content": "a"}),
            ("detokenize", {"tokens": [7]}),
        ):
            url = f"http://127.0.0.1:{port}/{path}"
            statuses = [post(url, body | {"model": name})[0] for name in ("", "sql", "sqll")]
            assert statuses == [200, 200, 404], path
        assert client.models.retrieve("tiny:sql").id == "sql"


def test_a_name_that_is_taken_twice_gets_its_models_name_in_front():
    models = [Served("a", "a"), Served("b", "b")]
    names = [each.name for each in _with_loras(models, {"a": ["sql", "b", "own"], "b": ["sql"]})]
    assert names == ["a", "a:sql", "a:b", "own", "b", "b:sql"]
