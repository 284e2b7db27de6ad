"""docs/requests.md, held to a stamp's config.pbtxt and to what the codec does with each input."""

import json
import re
from typing import NamedTuple

import numpy as np
import pytest
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import DataType, ModelConfig
from tritonclient.utils import triton_to_np_dtype

from tests.support.server import build
from tests.unit.test_docs import section
from triton_lm.api.errors import RequestError
from triton_lm.api.output import Output, Token
from triton_lm.contracts import CONTRACTS, native
from triton_lm.contracts.base import Message


class Tensor(NamedTuple):
    dtype: str
    dims: list[int]  # without the batch axis; -1 is any size
    meaning: str


def documented(heading):
    pattern = r"^\| `(\w+)` \| (\w+) \| `\[B,(.*?)\]` \| (.*) \|$"
    tensors = {}
    for name, dtype, axes, meaning in re.findall(pattern, section("requests.md", heading), re.M):
        assert name not in tensors
        dims = [1 if axis == "1" else -1 for axis in axes.split(",")]
        tensors[name] = Tensor(dtype, dims, meaning)
    return tensors


INPUTS = documented("Inputs")
FLAGS = {name for name, tensor in INPUTS.items() if tensor.dtype == "BOOL"}
IGNORED = {"return_num_input_tokens", "return_num_output_tokens"}

MESSAGES = ({"role": "user", "content": "Hello"},)
TOOLS = ({"type": "function", "function": {"name": "f"}},)
CHAT = {"text_input": None, "messages": json.dumps(MESSAGES)}
# A valid value for each input that is not a flag and has no range.
SAMPLES = {
    "text_input": "Bonjour",
    "messages": MESSAGES,
    "input_ids": (5, 6),
    "images": ("https://example.com/a.png",),
    "suffix": "end",
    "lora_name": "sql",
    "truncate_prompt_tokens": -1,
    "tools": TOOLS,
    "tool_choice": "none",
    "reasoning_effort": "low",
    "chat_template_kwargs": {"enable_thinking": False},
    "max_tokens": 7,
    "min_tokens": 3,
    "end_id": -1,
    "stop_words": ("a", "b"),
    "stop_token_ids": (5, 6),
    "top_k": 4,
    "seed": 2**64 - 1,
    "logit_bias": {5: 1.5},
    "bad_words": ("a", "b"),
    "num_return_sequences": 2,
    "guided_decoding_guide_type": "json",
    "guided_decoding_guide": "a+",
    "cache_salt": "tenant",
    "timeout_seconds": 2.5,
}
# What must be sent with an input for it to be valid. None leaves an input out.
NEEDS = {
    "messages": {"text_input": None},
    "input_ids": {"text_input": None},
    "tools": CHAT,
    "return_reasoning": CHAT,
    "reasoning_effort": CHAT,
    "chat_template_kwargs": CHAT,
    "continue_final_message": CHAT,
    "add_generation_prompt": CHAT,
    "guided_decoding_guide": {"guided_decoding_guide_type": "regex"},
}


def stated(pattern):
    """The inputs whose meaning matches, each with its match."""
    matches = {name: re.search(pattern, tensor.meaning) for name, tensor in INPUTS.items()}
    return {name: match for name, match in matches.items() if match}


RANGES = {name: (int(m[1]), int(m[2])) for name, m in stated(r"^(-?\d+) to (\d+)").items()}
OTHER_NAMES = {name: m[1] for name, m in stated(r"^Another name for `(\w+)`").items()}


def as_array(name, value):
    """One row, in the documented type and shape."""
    dtype, dims, _ = INPUTS[name]
    items = [value] if dims == [1] else value
    if dtype != "STRING":
        return np.array([items], triton_to_np_dtype(dtype))
    texts = [item if isinstance(item, str) else json.dumps(item) for item in items]
    return np.array([[text.encode() for text in texts]], object)


def decode_call(inputs, parameters=None):
    inputs = {"text_input": "Hello", **inputs}
    tensors = {name: as_array(name, value) for name, value in inputs.items() if value is not None}
    return CONTRACTS["native"].decode(Message(tensors, parameters or {}))


def decode(inputs, parameters=None):
    (request,) = decode_call(inputs, parameters).requests
    return request


def send(name, value):
    return decode({**NEEDS.get(name, {}), name: value})


def assert_refused(name, value):
    with pytest.raises(RequestError, match=f"^{name}: "):
        send(name, value)


def test_a_stamp_declares_the_documented_tensors(tmp_path, tiny):
    build(tmp_path, tiny)
    for model in ("tiny", "tiny-unary"):
        text = (tmp_path / model / "config.pbtxt").read_text("utf-8")
        config = text_format.Parse(text, ModelConfig())
        assert config.max_batch_size > 0  # so Triton adds the batch axis
        assert all(tensor.optional for tensor in config.input)
        for heading, tensors in (("Inputs", config.input), ("Outputs", config.output)):
            declared = {t.name: (DataType.Name(t.data_type), list(t.dims)) for t in tensors}
            expected = {n: (f"TYPE_{t.dtype}", t.dims) for n, t in documented(heading).items()}
            assert declared == expected


def test_no_documented_input_escapes_these_tests():
    tested = {
        *SAMPLES,
        *FLAGS,
        *RANGES,
        *OTHER_NAMES,
        "input_embeddings",
        "input_lengths",
        "pad_id",
    }
    assert tested == set(INPUTS)


@pytest.mark.parametrize(("name", "value"), SAMPLES.items())
def test_a_value_reaches_the_request(name, value):
    assert getattr(decode({}), name) != value
    assert getattr(send(name, value), name) == value


def test_input_embeddings_reach_the_request():
    vectors = [[0.5, 1.0], [2.0, -3.0]]
    request = decode({"text_input": None, "input_embeddings": vectors})
    assert request.input_embeddings.array.tolist() == vectors


def test_input_lengths_cuts_the_padding():
    request = decode({"text_input": None, "input_ids": (5, 6, 0), "input_lengths": 2})
    assert request.input_ids == (5, 6)


def test_pad_id_or_its_documented_default_fills_a_short_row():
    default = int(stated(r"default (-?\d+)")["pad_id"][1])
    answers = [[Output(1, tokens=[Token(5), Token(6)]), Output(1, tokens=[Token(7)])]]
    for pad_id, fill in ((None, default), (9, 9)):
        call = decode_call({"num_return_sequences": 2, "pad_id": pad_id})
        assert np.array_equal(call.encode(answers)["output_ids"], [[[5, 6], [7, fill]]])


@pytest.mark.parametrize("name", sorted(FLAGS - IGNORED))
def test_a_flag_has_its_documented_default_and_takes_both_values(name):
    for value in (True, False):
        assert getattr(send(name, value), name) is value
    default = INPUTS[name].meaning.startswith("Default true")
    if name == "add_generation_prompt":
        default = None  # left to the chat's renderer, which knows whether a message is continued
    assert getattr(send(name, None), name) is default


@pytest.mark.parametrize("name", sorted(IGNORED))
def test_an_input_that_is_only_accepted_changes_nothing(name):
    assert send(name, True) == send(name, False) == decode({})


@pytest.mark.parametrize("name", RANGES)
def test_a_documented_range_is_the_one_enforced(name):
    low, high = RANGES[name]
    step = 0.001 if INPUTS[name].dtype == "FP32" else 1
    for value in (low, high):
        assert getattr(send(name, value), name) == value
    assert_refused(name, low - step)
    assert_refused(name, high + step)


@pytest.mark.parametrize(
    ("name", "pattern", "value_of_size"),
    [
        ("cache_salt", r"Up to (\d+) bytes", lambda size: "a" * size),
        ("timeout_seconds", r"up to ([\d,]*\d)", lambda seconds: seconds),
        ("logit_bias", r"from -(\d+) to", lambda bias: {5: -bias}),
        ("logit_bias", r" to (\d+)$", lambda bias: {5: bias}),
    ],
)
def test_a_limit_within_a_sentence_is_the_one_enforced(name, pattern, value_of_size):
    limit = int(stated(pattern)[name][1].replace(",", ""))
    assert getattr(send(name, value_of_size(limit)), name) == value_of_size(limit)
    assert_refused(name, value_of_size(limit + 1))


@pytest.mark.parametrize("name", ["reasoning_effort", "guided_decoding_guide_type"])
def test_the_documented_choices_are_those_that_a_refusal_lists(name):
    choices = ", ".join(re.findall(r"`(\w+)`", INPUTS[name].meaning))
    with pytest.raises(RequestError, match=f"must be one of {choices}, got"):
        send(name, "other")


@pytest.mark.parametrize(("name", "original"), OTHER_NAMES.items())
def test_another_name_means_the_same(name, original):
    assert send(name, SAMPLES[original]) == send(original, SAMPLES[original])


def test_each_documented_parameter_changes_the_request():
    paragraph = section("requests.md", "Inputs").split("So may these names")[1]
    names = re.findall(r"`(\w+)`", paragraph.split("Any other name")[0])
    assert {*names, *OTHER_NAMES} >= set(native.ALIASES)
    for name in names:
        value = True if name in ("do_sample", "echo", "logprobs") else 2
        assert decode({}, {name: value}) != decode({}), name
