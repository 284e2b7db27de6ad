"""Validation, limits, and fuzzing of every codec."""

import copy
import json
import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.tiny import VOCAB, byte_level_tokenizer
from triton_lm.api import rules
from triton_lm.api.errors import RequestError
from triton_lm.api.output import Token, Update
from triton_lm.api.request import WHOLE_CONFIG, Request
from triton_lm.contracts import CONTRACTS, GENERATING, relay
from triton_lm.contracts.base import DTYPES, Message
from triton_lm.frontend.input_processor import InputProcessor
from triton_lm.gateway.app import ROUTES
from triton_lm.text.completion import Completion

PROCESSOR = InputProcessor(byte_level_tokenizer(), {}, VOCAB, 64, False)
NATIVE = CONTRACTS["native"]
CHAT_TOKENIZER = copy.deepcopy(byte_level_tokenizer())
CHAT_TOKENIZER.chat_template = "{% for each in messages %}{{ each.content }}{% endfor %}"
CHAT_PROCESSOR = InputProcessor(CHAT_TOKENIZER, {}, VOCAB, 64, False)


def decode_native(parameters=None, **values):
    dtypes = {tensor.name: DTYPES[tensor.dtype] for tensor in NATIVE.inputs}
    values = {name: v for name, v in {"text_input": b"a", **values}.items() if v is not None}
    tensors = {name: np.array(value, dtypes[name], ndmin=2) for name, value in values.items()}
    requests = NATIVE.decode(Message(tensors, parameters or {})).requests
    for request in requests:
        PROCESSOR.process(request)
    return requests


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"temperature": -1}, "temperature: must be a number from 0 to 100, got -1.0"),
        ({"top_p": np.nan}, "top_p: must be a number from 0 to 1, got nan"),
        ({"max_tokens": -1}, "max_tokens: must be an integer from 0 to"),
        ({"num_top_log_probs": 21}, "from 0 to 20, got 21"),
        (
            {"min_tokens": 5, "max_tokens": 4},
            r"min_tokens: must be from 0 to max_tokens \(4\), got 5",
        ),
        ({"max_tokens": 64}, "1 prompt tokens plus max_tokens 64 exceed the context of 64"),
        ({"text_input": b"\xff"}, "text_input: must be valid UTF-8"),
        ({"text_input": b"a" * 70_000}, "text_input: has 70000 bytes; the limit is 65536"),
        ({"text_input": [b"a", b"b"]}, "text_input: needs one value a row"),
        ({"text_input": [[b"a"], [b"b"]], "top_k": 1}, "top_k: has 1 rows"),
        ({"text_input": [[b"a"], [b"b"]], "stream": [[True], [False]]}, "stream: must be the same"),
        ({"text_input": [[b"a"]] * 3, "num_return_sequences": [[99]] * 3}, "297 sequences.*256"),
        ({"text_input": None, "top_k": 1}, "send exactly one of .* got none"),
        ({"input_ids": [1]}, "got text_input and input_ids"),
        ({"text_input": None, "input_ids": [-1]}, "input_ids: must be an integer from 0"),
        (
            {"text_input": None, "input_ids": [VOCAB]},
            "input_ids: token ids must be from 0 to 511, got 512",
        ),
        (
            {"text_input": None, "input_ids": [1], "input_lengths": 2},
            "input_lengths: .* 0 to 1, got 2",
        ),
        ({"text_input": None, "messages": b"[{"}, "messages: must be valid JSON"),
        ({"text_input": None, "messages": b'[{"role":"user","content":"a"}]'}, "no chat template"),
        ({"text_input": None, "messages": b'[{"role":"user"}]'}, "needs text as its content"),
        ({"logit_bias": b'{"a":1}'}, "logit_bias: keys must be token ids"),
        ({"logit_bias": b'{"1":NaN}'}, "logit_bias: must be valid JSON"),
        (
            {"logit_bias": b"[" * 70 + b"]" * 70},
            "logit_bias: is nested deeper than the limit of 64",
        ),
        ({"logit_bias": b"[" * 100_000}, "logit_bias: is nested deeper"),
        ({"stop_words": [b"a"] * 65}, "stop_words: has 65 items; the limit is 64"),
        ({"bad_words": [b"a" * 1025]}, "bad_words: has 1025 bytes; the limit is 1024"),
        ({"seed": 1, "random_seed": 2}, "random_seed: contradicts seed"),
        ({"beam_width": 2, "stream": True}, "stream: cannot be True with beam_width 2"),
        ({"beam_width": 2, "temperature": 0.5}, "temperature: cannot be 0.5 with beam_width 2"),
        ({"length_penalty": 2}, "length_penalty: must be 0 or 1 without beam search"),
        ({"guided_decoding_guide": b"a+"}, "guided_decoding_guide_type: must be"),
        (
            {"guided_decoding_guide_type": b"regex", "guided_decoding_guide": b"a" * 200_000},
            "131072",
        ),
        ({"parameters": {"logprobs": 5, "top_logprobs": 2}}, "logprobs: 5 contradicts"),
        (
            {"text_input": [[b"a"]] * 9, "parameters": {"suffix": "a" * 10**6}},
            "suffix: brings the text",
        ),
        ({"text_input": [[b"a"]] * 5, "bad_words": [[b"a"] * 1000] * 5}, "5000 in all"),
        (
            {"text_input": [[b"a"]] * 4, "bad_words": [[b"a" * 1024] * 1024] * 4},
            "bad_words: the rows have 4194304 bytes in all; the limit is 262144",
        ),
        (
            {
                "guided_decoding_guide_type": b"regex",
                "guided_decoding_guide": b"a" * 10_000,
                "num_return_sequences": 256,
            },
            "guided_decoding_guide: its bytes times its sequences come to 2560000; the limit is",
        ),
        (
            {"text_input": None, "messages": b"[" + b"[]," * 300_000 + b"0]"},
            "messages: has 300001 arrays and objects; the limit is 262144",
        ),
        ({"parameters": {"max_token": 1}}, "max_token: .* nearest known name is max_tokens"),
        ({"parameters": {"max_new_tokens": "x"}}, "max_new_tokens: must be an integer"),
        ({"parameters": {"do_sample": False}, "temperature": 1}, "do_sample: False contradicts"),
        ({"parameters": {"do_sample": True}, "beam_width": 2}, "do_sample: cannot be True with"),
        ({"parameters": {"sequence_bias": "x"}}, "sequence_bias: is not a known input"),
        ({"min_tokens": 64}, "min_tokens: 1 prompt tokens plus min_tokens 64 exceed"),
        ({"text_input": [[b"a"]] * 2, "beam_width": [[1], [2]]}, "beam_width: must be the same"),
        ({"guided_decoding_guide_type": b"xml"}, "must be one of json, json_schema"),
    ],
)
def test_refusals_name_the_field_the_value_and_the_limit(values, message):
    with pytest.raises(RequestError, match=message):
        decode_native(**values)


def test_names_from_other_apis_are_accepted_and_foreign_parameters_left_alone():
    parameters = {"max_new_tokens": 5, "n": 2, "logprobs": 3, "echo": True, "temperature": 0.5}
    foreign = {
        "traceparent": "00-1",
        "triton_enable_empty_final_response": True,
        "x-request-id": "a",
    }
    given = ("max_tokens", "num_return_sequences", "stop_words")
    assert decode_native(parameters | foreign, stop=[b"x", b""], top_p=0.7) == [
        Request(
            text_input="a",
            max_tokens=5,
            num_return_sequences=2,
            return_log_probs=True,
            num_top_log_probs=3,
            exclude_input_in_output=False,
            temperature=0.5,
            top_p=0.7,
            stop_words=("x",),
            inherits=tuple(name for name in WHOLE_CONFIG if name not in given),
        )
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"guided_decoding": {"regex": 5}}, "guided_decoding: must be a string"),
        ({"use_beam_search": True, "best_of": 99}, "best_of: must be an integer from 1 to 32"),
        ({"stream": True}, "stream: differs between its input and the parameters"),
        (
            {"guided_decoding": {"regex": "a"}, "structured_outputs": {"regex": "b"}},
            "structured_outputs: is another name for guided_decoding",
        ),
    ],
)
def test_vllm_refusals_use_its_names(settings, message):
    tensors = {
        "text_input": np.array([b"a"], object),
        "stream": np.array([False]),
        "sampling_parameters": np.array([json.dumps(settings).encode()], object),
    }
    with pytest.raises(RequestError, match=message):
        CONTRACTS["vllm"].decode(Message(tensors))


def test_tensorrt_llm_refusals_use_its_names():
    tensors = {"text_input": np.array([[b"a"]], object), "request_output_len": np.array([[2**31]])}
    with pytest.raises(RequestError, match="request_output_len: must be an integer"):
        CONTRACTS["tensorrt-llm"].decode(Message(tensors))


def translate(body, chat):
    return ROUTES["/v1/chat/completions" if chat else "/v1/completions"].read(body).ask()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"response_format": {"type": "json_object", "schema": {}}}, "response_format: must be {"),
        ({"response_format": {"type": "text", "json_schema": {}}}, "response_format: must be {"),
        ({"response_format": "json"}, "response_format: must be {"),
        ({"response_format": {"type": "json_object"}, "beam_width": 2}, "response_format: a guide"),
        ({"stream_options": {"x": 1}}, "stream_options.x: is not supported"),
        ({"reasoning_effort": "low"}, "reasoning_effort: is not supported; leave it out or"),
        ({"guided_regex": "a"}, "guided_regex: is not a parameter of this route; the docs"),
        ({"prompt": []}, "prompt: is required"),
    ],
)
def test_the_gateway_ignores_nothing_silently(body, message):
    with pytest.raises(RequestError, match=message):
        translate({"prompt": "a", **body}, chat=False)


@pytest.mark.parametrize(
    "message",
    [
        r'{"role": "\ud800", "content": "a"}',
        r'{"role": "user", "content": "\ud800"}',
        r'{"role": "user", "content": "a", "name": "\udfff"}',
        r'{"role": "user", "content": "a", "\ud800": 1}',
        r'{"role": "user", "content": "a", "tool_calls": [{"id": "\ud800"}]}',
        r'{"role": "user", "content": "a", "weight": 1e999}',
    ],
)
def test_a_message_that_json_cannot_carry_is_refused_by_its_own_field(message):
    refusal = "^messages: (must be valid UTF-8|numbers must be finite)"
    with pytest.raises(RequestError, match=refusal):
        translate(json.loads(f'{{"messages": [{message}]}}'), chat=True)
    with pytest.raises(RequestError, match=refusal):
        decode_native(text_input=None, messages=f"[{message}]".encode())


def test_the_relay_carries_the_deepest_messages_and_names_a_field_that_is_too_large():
    deep = Request(messages='[{"role": "user", "content": "", "x": ' + "[" * 62 + "]" * 62 + "}]")
    assert relay.unpack_call(relay.pack_call(relay.Call([deep]))).requests == [deep]
    with pytest.raises(RequestError, match=r"^text_input: is too large: .* the limit is 25165824"):
        relay.pack_call(relay.Call([Request(text_input="\x01" * 5_000_000, stop_words=("a",))]))


@given(st.recursive(st.text('[{"\\a'), lambda inner: st.lists(inner, max_size=3)))
def test_only_real_arrays_count_against_their_limit(value):
    def arrays(each):
        return 1 + sum(map(arrays, each)) if isinstance(each, list) else 0

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rules, "MAX_JSON_CONTAINERS", arrays(value))
        assert rules.parse_json("x", json.dumps(value)) == value
        with pytest.raises(RequestError, match="arrays and objects"):
            rules.parse_json("x", json.dumps([value]))


@pytest.mark.parametrize(
    "body",
    [
        {"user": 123, "metadata": "a", "parallel_tool_calls": "yes"},
        {"stream_options": '{"include_usage": true}'},
        {"stream_options": {"unknown": False}},
        {"tool_choice": "auto", "function_call": "auto", "verbosity": "low"},
    ],
)
def test_values_that_ask_for_nothing_leave_a_completion_as_it_is(body):
    plain = translate({"prompt": "a"}, chat=False).requests
    assert translate({"prompt": "a", **body}, chat=False).requests == plain


@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        ("/v1/chat/completions", {"\ud800": 1}, "\ud800"),
        ("/v1/chat/completions", {"n_predict": 3, "max_tokens": 4}, "max_tokens"),
        ("/v1/responses", {"metadata": {"a": "\ud800"}}, "metadata"),
        (
            "/v1/responses",
            {"text": {"format": {"type": "text", "schema": {}}}},
            "text.format.schema",
        ),
        ("/v1/responses", {"input": [{"content": "a"}]}, "input[0].role"),
        ("/v1/responses", {"input": [{}] * 4097}, "input"),
    ],
    ids=range(6),
)
def test_a_body_is_refused_by_its_field(route, body, field):
    with pytest.raises(RequestError) as refusal:
        ROUTES[route].read(LEAST_BODIES[route] | body).ask()
    assert refusal.value.field == field


def test_openais_smallest_nucleus_is_greedy():
    (request,) = translate({"prompt": "a", "top_p": 0, "temperature": 1}, chat=False).requests
    assert PROCESSOR.process(request).engine.sampling.temperature == 0


def answer(requests, rng):
    """A grid such as the engine would give."""
    grid = []
    for processed in map(CHAT_PROCESSOR.process, requests):
        grid.append([])
        if processed.request.tokenize_only:
            grid[-1].append(PROCESSOR.tokenize(processed.request))
            continue
        for _ in range(processed.request.num_outputs):
            completion, top = (
                Completion(processed.text, PROCESSOR.vocabulary),
                ((7, -1.0),) * processed.request.num_top_log_probs,
            )
            if processed.engine.scores_prompt:
                completion.score([Token(token, -2.0, top) for token in processed.engine.prompt[1:]])
            for _ in range(min(processed.engine.max_tokens, rng.randrange(4))):
                completion.extend([Token(rng.randrange(VOCAB), -1.0, top)])
            completion.finish("length")
            grid[-1].append(completion.take())
    return grid


NAMES = [
    *vars(Request(text_input="")),
    *("n", "stop", "echo", "logprobs", "best_of", "do_sample", "use_beam_search", "json", "7"),
    *("guided_decoding", "regex", "choice", "prompt", "role", "content", "type", "text"),
    *("stream_options", "response_format", "json_schema", "schema"),
]
SCALARS = [
    None,
    True,
    False,
    0,
    1,
    2,
    -1,
    2**70,
    0.5,
    1e400,
    "",
    "a",
    "1",
    "true",
    "json",
    "\ud800",
    "{}",
]


def random_json(rng, depth=2):
    kind = rng.randrange(5) if depth else 0
    if kind == 3:
        return [random_json(rng, depth - 1) for _ in range(rng.randrange(3))]
    return random_object(rng, depth - 1) if kind == 4 else rng.choice(SCALARS)


def random_object(rng, depth=2):
    return {rng.choice(NAMES): random_json(rng, depth) for _ in range(rng.randrange(3))}


def random_array(rng, tensor, rows, batched):
    shape = [rng.choice([0, 1, 1, 1, 2]) if size < 0 else size for size in tensor.dims]
    if batched:
        shape.insert(0, rows)
    elif len(shape) > 1 and rng.random() < 0.95:
        shape[0] = rows
    pools = {
        "STRING": [
            b"",
            b"a",
            b"a,b",
            b'"',
            b"\xff",
            b"a\nb",
            json.dumps(random_object(rng)).encode(),
        ],
        "FP32": [0, 0, 1, 1, 0.5, -1, np.nan, np.inf, 1e-44, 3e38],
        "BOOL": [False, True],
    }
    pool = pools.get(tensor.dtype, [0, 1, 1, 1, 1, 2, -1, 2**31 - 1])
    values = np.array(
        [rng.choice(pool) for _ in range(int(np.prod(shape)))],
        object if tensor.dtype == "STRING" else None,
    )
    return values.astype(DTYPES[tensor.dtype]).reshape(shape)


@pytest.mark.parametrize("name", GENERATING)
def test_fuzzed_tensors_yield_only_results_or_request_errors(name):
    contract, rng, endings = CONTRACTS[name], random.Random(name), Counter()
    usual = {"text_input", "INPUT_0", "INPUT_1"}
    if not usual & {tensor.name for tensor in contract.inputs}:
        usual = {"input_ids", "input_lengths", "request_output_len"}
    declared = {tensor.name: tensor for tensor in contract.outputs}
    for _ in range(3000):
        rows = rng.choice([1, 1, 2])
        chosen = [
            t
            for t in contract.inputs
            if rng.random() < (0.95 if t.name in usual else 2 / len(contract.inputs))
        ]
        tensors = {t.name: random_array(rng, t, rows, contract.batched) for t in chosen}
        scalars = {
            k: v for k, v in random_object(rng, 0).items() if v is not None and rng.random() < 0.3
        }
        try:
            decoded = contract.decode(Message(tensors, scalars))
            grid = answer(decoded.requests, rng)
        except RequestError:
            endings["error"] += 1
            continue
        endings["result"] += 1
        if grid:
            call = relay.Call(decoded.requests, "session", "ticket")
            assert relay.unpack_call(relay.pack_call(call)) == call
            replies = [relay.Reply("ticket", 1, Update(grid, True))]
            assert relay.unpack_replies(relay.pack_replies(replies)) == replies
        for output, array in contract.arrays(decoded.encode(grid)).items():
            assert array.ndim == len(declared[output].dims) + contract.batched
            assert array.dtype == DTYPES[declared[output].dtype]
    assert min(endings["error"], endings["result"]) > 100


LEAST_BODIES = {
    "relay": {"text_input": "a"},
    "/v1/completions": {"prompt": "a"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}]},
    "/v1/responses": {"input": [{"role": "user", "content": "a"}]},
    "/v1/messages": {"messages": [{"role": "user", "content": "a"}], "max_tokens": 9},
    "/v1/fim/completions": {"prompt": "a"},
    "/infill": {"input_prefix": "a"},
    "/tokenize": {"content": "a"},
    "/detokenize": {"tokens": [7]},
}


@pytest.mark.parametrize("route", LEAST_BODIES)
def test_fuzzed_json_yields_only_results_or_request_errors(route):
    rng, endings = random.Random(route), Counter()
    for _ in range(5000):
        values = LEAST_BODIES[route] | random_object(rng)
        try:
            if route == "relay":
                call = json.dumps({"session": "", "ticket": "", "requests": [values]}).encode()
                answer(relay.unpack_call(call).requests, rng)
            else:
                if rng.random() < 0.5:
                    own = rng.choice([*ROUTES[route].model_fields])
                    values = LEAST_BODIES[route] | {own: random_json(rng)}
                body = ROUTES[route].read(values)
                ask = body.ask()
                update = Update(answer(ask.requests, rng), True)
                json.dumps(body.reply(ask, "m").whole(update), allow_nan=False)
            endings["result"] += 1
        except RequestError:
            endings["error"] += 1
    assert min(endings["error"], endings["result"]) > 100
