"""`LLM` and `triton-lm batch` on a real engine. tests/unit/test_batch_files.py has the files."""

import codecs
import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.support.forking import forking
from tests.support.reference import Reference
from tests.support.tiny import save_tiny
from triton_lm import LLM, RequestError, SetupError
from triton_lm.cli.main import main
from triton_lm.cli.signals import stopping_on_signals

PROMPTS = [f"prompt {number}" for number in range(7)]  # more than are let in at once
SETTINGS = {"kv_cache_memory": "8MiB", "max_sequences": 2, "eager": True}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = Path(save_tiny(tmp_path_factory.mktemp("offline") / "tiny"))
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}!{% endfor %}"
    )
    return str(folder)


@pytest.fixture(scope="module")
def reference(tiny):
    return Reference(tiny)


def test_an_llm_answers_as_transformers_does_until_it_is_closed(tiny, reference):
    expected = [reference.greedy(prompt, 4) for prompt in PROMPTS]
    messages = [{"role": "user", "content": "Hi"}]
    chat = reference.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    with forking(), LLM(tiny, **SETTINGS) as llm:

        def ids(prompts):
            return [result.answers[0].token_ids for result in llm.generate(prompts, max_tokens=4)]

        with ThreadPoolExecutor(2) as threads:
            assert list(threads.map(ids, [PROMPTS, PROMPTS[::-1]])) == [expected, expected[::-1]]
        assert llm.generate(PROMPTS[0], max_tokens=4).text == reference.decode(expected[0])
        (answer,) = llm.chat(messages, max_tokens=4).answers
        assert answer.token_ids == reference.greedy(chat["input_ids"], 4)

        with pytest.raises(RequestError, match="nearest known name is max_tokens"):
            llm.generate("a", max_token=4)
        mixed = [PROMPTS[0], {"text_input": "a", "top_p": 2}]
        with pytest.raises(RequestError, match=r"top_p: .* index 1"):
            llm.generate(mixed, max_tokens=4)
        good, bad = llm.generate(mixed, max_tokens=4, raise_errors=False)
        assert (good.answers[0].token_ids, bad.error.field) == (expected[0], "top_p")

        with stopping_on_signals(), pytest.raises(KeyboardInterrupt):  # a job may ignore SIGINT
            threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
            llm.generate(PROMPTS * 1000, max_tokens=50, ignore_eos=True)
        assert ids(PROMPTS) == expected
    with pytest.raises(RequestError, match="closed"):
        llm.generate("a")


def test_an_llm_names_a_wrong_setting(tiny):
    with pytest.raises(SetupError, match="nearest known name is precision"):
        LLM(tiny, precison="int8")


def whole_characters(reference, ids):
    """The text of these ids, without a last character that their end cuts in two."""
    byte_of = {char: byte for byte, char in bytes_to_unicode().items()}
    tokens = reference.tokenizer.convert_ids_to_tokens(ids, skip_special_tokens=True)
    data = bytes(byte_of[char] for char in "".join(tokens))
    return codecs.getincrementaldecoder("utf-8")("replace").decode(data)


def test_a_batch_answers_each_line_once_and_a_bad_one_harms_no_other(tiny, reference, tmp_path):
    def line(custom_id, url="/v1/completions", **body):
        return json.dumps({"custom_id": custom_id, "url": url, "body": body}) + "\n"

    lines = [line(prompt, prompt=prompt, max_tokens=4, temperature=0) for prompt in PROMPTS]
    lines += [
        line("responses", "/v1/responses", input="Hi", max_output_tokens=16),
        line("url", "/v1/images"),
        line("stream", prompt="a", stream=True),
        line("long", prompt="a", max_tokens=10**6),
        line("model", prompt="a", model="another"),
        "{broken",
    ]
    (source := tmp_path / "in.jsonl").write_text("".join(lines))
    output = tmp_path / "out.jsonl"
    command = ["batch", tiny, f"--input={source}", f"--output={output}"]
    with forking(), pytest.raises(SystemExit, match="3"):
        main([*command, "--kv-cache-memory=8MiB", "--max-sequences=2", "--eager"])
    written = output.read_text()
    records = {record["custom_id"]: record for record in map(json.loads, written.splitlines())}
    assert len(records) == written.count("\n") == len(lines)
    for prompt in PROMPTS:
        (choice,) = records[prompt]["response"]["body"]["choices"]
        assert choice["text"] == whole_characters(reference, reference.greedy(prompt, 4))
    assert records["responses"]["response"]["body"]["object"] == "response"
    assert {name: r["error"]["code"] for name, r in records.items() if r["error"]} == {
        "url": "invalid_url",
        "stream": "invalid_request_error",
        "long": "context_length_exceeded",
        "model": "model_not_found",
        None: "invalid_json_line",
    }

    with pytest.raises(SystemExit, match="3"):
        main(command)
    assert main([*command, "--precision=bf16"]) == 1
    assert output.read_text() == written
