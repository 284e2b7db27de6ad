"""The routes that editors use, with the bodies that llama.vim and Continue send."""

import json
import urllib.request

import pytest

from tests.support.agent import CODE
from tests.support.reference import GPT2, SMOL, reference
from tests.support.server import post

AUTHORIZED = {"Authorization": "Bearer open-sesame"}
PREFIX, SUFFIX, MIDDLE = CODE
LLAMA_VIM = {
    "model": "agent",
    "id_slot": 0,
    "input_prefix": PREFIX,
    "input_suffix": SUFFIX,
    "input_extra": [],
    "prompt": "",
    "n_predict": 128,
    "stop": [],
    "n_indent": 0,
    "top_k": 40,
    "top_p": 0.9,
    "samplers": ["top_k", "top_p", "infill"],
    "stream": False,
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 600_000,
    "response_fields": ["content", "timings/prompt_n", "timings/prompt_ms", "truncated"],
}


def answer(url, route, **body):
    status, reply = post(url + route, body, AUTHORIZED)
    assert status == 200, reply
    return reply


def events(url, route, **body):
    request = urllib.request.Request(url + route, json.dumps(body).encode(), AUTHORIZED)
    with urllib.request.urlopen(request) as response:
        return [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]


@pytest.mark.parametrize(
    ("changes", "content"),
    [
        ({}, MIDDLE),
        ({"prompt": "    retu"}, "rn one\n    pass\nprint(two)"),
        ({"n_indent": 4}, "    return one\n    pass"),
        ({"t_max_predict_ms": 1e-6}, "    return one"),
        ({"stop": ["pass"]}, "    return one\n    "),
    ],
)
def test_llama_vims_completion(url, changes, content):
    reply = answer(url, "/infill", **LLAMA_VIM | changes)
    assert reply.pop("timings/prompt_n") > 0
    assert reply == {"content": content, "truncated": False}


def test_llama_vims_warm_up_and_its_instructions(url):
    extra = [{"text": "x = 1\n" * 20_000, "time": [1, 2], "filename": "a.py"}]
    warm_up = {"input_extra": extra, "n_predict": 0, "temperature": 0.0, "samplers": []}
    assert answer(url, "/infill", **LLAMA_VIM | warm_up | {"response_fields": [""]}) == {}
    reply = answer(url, "/infill", **LLAMA_VIM | {"input_extra": extra})
    assert (reply["truncated"], reply["timings/prompt_n"]) == (True, 2048 - 128)
    chat = {"model": "agent", "messages": [{"role": "user", "content": "Hello"}], "id_slot": 1}
    chat |= {"samplers": [], "cache_prompt": True}
    warmed = answer(url, "/v1/chat/completions", **chat, n_predict=0, response_fields=[""])
    assert warmed["usage"]["completion_tokens"] == 1


def test_a_streamed_infill(url):
    asked = {"model": "agent", "input_prefix": PREFIX, "input_suffix": SUFFIX, "stream": True}
    chunks = events(url, "/infill", **asked)
    assert "".join(chunk["content"] for chunk in chunks) == MIDDLE
    assert [chunk["stop"] for chunk in chunks] == [False] * (len(chunks) - 1) + [True]


def test_continues_fim_completion(url):
    asked = {"model": "agent", "prompt": PREFIX, "suffix": SUFFIX, "max_tokens": 64}
    asked |= {"temperature": 0.01, "stop": ["\nprint", "<|file_sep|>"]}
    chunks = events(url, "/v1/fim/completions", **asked, stream=True)
    text = "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks)
    (choice,) = answer(url, "/v1/fim/completions", **asked)["choices"]
    assert text == choice["message"]["content"] == "    return one\n    pass"


def test_token_healing_is_on_only_for_the_editors_routes(url, server):
    model, asked = reference(GPT2), {"model": "gpt2", "max_tokens": 4, "temperature": 0}
    start, cut = "The President of the United", " Stat"
    healed = model.decode(model.greedy(start, 4)).removeprefix(cut)
    plain = model.decode(model.greedy(start + cut, 4))
    assert healed.startswith("es") and healed != plain

    def text(**more):
        reply = answer(url, "/v1/completions", **asked, prompt=start + cut, **more)
        return reply["choices"][0]["text"]

    assert (text(), text(token_healing=True)) == (plain, healed)
    fim = answer(url, "/v1/fim/completions", **asked, prompt=start + cut)
    assert fim["choices"][0]["message"]["content"] == healed
    native = server.generate("gpt2", text_input=start + cut, max_tokens=4, token_healing=True)
    assert native["text_output"] == healed


def test_a_suffix_needs_a_model_that_can_fill_in(url):
    body = {"model": "gpt2", "input_prefix": "a", "input_suffix": "b"}
    status, reply = post(f"{url}/infill", body, AUTHORIZED)
    assert (status, reply["error"]["param"]) == (400, "input_suffix")


def test_tokenize_and_detokenize(url):
    name, tokenizer = "smollm2-135m-instruct", reference(SMOL).tokenizer
    text = "Café 🙂<|im_end|>"
    ids = tokenizer.encode(text)
    assert answer(url, "/tokenize", model=name, prompt=text) == {
        "tokens": ids,
        "count": len(ids),
        "max_model_len": 8192,
    }
    pieces = answer(url, "/tokenize", model=name, content=text, with_pieces=True)["tokens"]
    parts = [each["piece"] for each in pieces]
    assert b"".join(bytes(p) if isinstance(p, list) else p.encode() for p in parts) == text.encode()
    assert answer(url, "/detokenize", model=name, tokens=ids) == {"content": text, "prompt": text}
    chat = [{"role": "user", "content": "Hi"}]
    expected = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert answer(url, "/tokenize", model=name, messages=chat)["tokens"] == expected
    with_bos = answer(url, "/tokenize", model="pieces", prompt="the")["tokens"]
    assert answer(url, "/tokenize", model="pieces", content="the")["tokens"] == with_bos[1:]
    assert answer(url, "/detokenize", model=name, tokens=[])["content"] == ""
    status, reply = post(f"{url}/detokenize", {"model": name, "tokens": [10**6]}, AUTHORIZED)
    assert (status, reply["error"]["param"]) == (400, "tokens")
