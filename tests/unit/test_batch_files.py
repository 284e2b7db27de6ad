import json

import pytest

from triton_lm.api.errors import SetupError
from triton_lm.api.settings import Settings
from triton_lm.batch.identity import model_digest
from triton_lm.batch.input_file import open_input
from triton_lm.batch.output_file import open_output

MODEL = "0123456789ab"


def request(custom_id):
    values = {"custom_id": custom_id, "url": "/v1/completions", "body": {"prompt": "é\u2028"}}
    return json.dumps(values, ensure_ascii=False) + "\n"


def read(path):
    with open_input(path) as requests:
        return list(requests.lines())


def answer_all(source, target, model=MODEL):
    with open_input(source) as requests, open_output(target, requests, model) as output:
        for line in requests.lines():
            if not output.has(line):
                output.add(line, 200, line.body, None)


@pytest.fixture
def source(tmp_path):
    (path := tmp_path / "in.jsonl").write_text(request("a") + "\n" + request("b"), "utf-8")
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_windows_is_read(source, encoding):
    source.write_text(source.read_text("utf-8").strip(), encoding, newline="\r\n")
    found = [(line.number, line.custom_id, line.body["prompt"]) for line in read(source)]
    assert found == [(1, "a", "é\u2028"), (3, "b", "é\u2028")]


def test_a_bad_line_is_the_only_one_with_a_fault(source):
    latin = request("c").encode("latin-1", "ignore")
    source.write_bytes(latin + "".join(map(request, ["a", "a", None, 5, "b"])).encode())
    assert [(line.custom_id, line.fault and line.fault.code) for line in read(source)] == [
        (None, "invalid_json_line"),
        ("a", None),
        (None, "duplicate_custom_id"),
        (None, "invalid_custom_id"),
        (None, "invalid_custom_id"),
        ("b", None),
    ]


@pytest.mark.parametrize("content", ["", "a,b\n1,2\n", f"[\n{request('a')}]"])
def test_a_file_of_another_kind_is_refused(source, content):
    source.write_text(content, "utf-8")
    with pytest.raises(SetupError, match="one whole object"):
        read(source)


def test_an_output_that_was_cut_anywhere_is_completed(source, tmp_path):
    answer_all(source, target := tmp_path / "out.jsonl")
    whole = target.read_bytes()
    assert [json.loads(line)["custom_id"] for line in whole.splitlines()] == ["a", "b"]
    first = whole.index(b"\n")
    for size in (0, 1, 20, 45, 130, first, first + 1, first + 9, len(whole) - 1, len(whole)):
        target.write_bytes(whole[:size])
        answer_all(source, target)
        assert target.read_bytes() == whole


def test_only_its_own_output_is_ever_changed(source, tmp_path):
    answer_all(source, target := tmp_path / "out.jsonl")
    whole = target.read_bytes()
    (other := tmp_path / "other.jsonl").write_text(request("a"), "utf-8")
    for given, content, model, problem in [
        (source, b"notes", MODEL, "did not write"),
        (source, whole + b"notes", MODEL, "did not write"),
        (source, whole + whole, MODEL, "twice"),
        (source, whole[:70] + b"\n", MODEL, "damaged"),
        (source, whole[:-9], "f" * 12, "another model"),
        (other, whole[:-9], MODEL, "another input"),
    ]:
        target.write_bytes(content)
        with pytest.raises(SetupError, match=problem):
            answer_all(given, target, model)
        assert target.read_bytes() == content


def test_a_second_run_at_once_is_refused(source, tmp_path):
    target = tmp_path / "out.jsonl"
    with (
        open_input(source) as requests,
        open_output(target, requests, MODEL),
        pytest.raises(SetupError, match="another run"),
    ):
        answer_all(source, target)


def test_a_run_can_go_on_with_larger_lora_slots():
    given = {"checkpoint": "org/model", "lora_folder": "/loras"}
    larger = Settings(**given, lora_slots=9, max_lora_rank=64, lora_targets="q_proj")
    assert model_digest(larger, "model") == model_digest(Settings(**given), "model")
