"""A request as a graph's tensors, and its responses as outputs."""

import json

import numpy as np
import pytest

from triton_lm.api.errors import RequestError
from triton_lm.api.request import Request
from triton_lm.gateway.graphs.inputs import write_inputs
from triton_lm.gateway.graphs.outputs import Answer
from triton_lm.gateway.signature import Input, Signature

TEXT = Input(np.object_, (-1, 1), optional=False)
CHAT = [{"role": "user", "content": "Hi"}]
TOOL = {"type": "function", "function": {"name": "look"}}


def written(inputs, outputs=(), **fields):
    graph = Signature({"messages": TEXT, **inputs}, frozenset(outputs))
    return write_inputs(graph, Request(messages=CHAT, **fields), named=fields, unasked=())


def test_values_get_the_declared_name_dtype_and_rank():
    inputs = {
        "random_seed": Input(np.int64, (1,), optional=True),
        "max_tokens": Input(np.uint32, (-1, 1), optional=False),
        "top_p": Input(np.float32, (-1, 1), optional=True),
        "images": Input(np.object_, (-1, -1), optional=True),
        "tools": TEXT,
    }
    tensors = written(inputs, ["tool_calls"], seed=7, images=[b"\xff\0"], tools=[TOOL])
    assert json.loads(tensors.pop("tools").item()) == [TOOL]
    assert json.loads(tensors.pop("messages").item())[0]["content"][0] == {"type": "image"}
    assert {name: (array.dtype, array.tolist()) for name, array in tensors.items()} == {
        "random_seed": (np.int64, [7]),
        "max_tokens": (np.uint32, [[256]]),
        "images": (object, [[b"\xff\0"]]),
    }


@pytest.mark.parametrize(
    ("inputs", "fields", "problem"),
    [
        ({"seed": Input(np.int32, (1,), True)}, {"seed": 2**40}, "seed: this model takes int32"),
        ({"top_p": Input(np.float32, (1,), False)}, {}, "top_p: is required"),
        ({"tenant": TEXT}, {}, "model: requires the input tenant"),
        ({"tools": TEXT}, {"tools": [TOOL]}, "tools: .* no output tool_calls"),
        ({"stop": TEXT}, {"stop_words": ["a", "b"]}, "stop: this model takes exactly 1, got 2"),
    ],
)
def test_what_a_graph_cannot_take_is_refused(inputs, fields, problem):
    with pytest.raises(RequestError, match=problem):
        written(inputs, **fields)


def test_calls_are_read_and_malformed_ones_are_the_models_fault():
    answer = Answer(Signature(), Request(messages=CHAT, tools=[TOOL], stream=True))
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    (output,) = answer.read({"tool_calls": np.array([[json.dumps([call]).encode()]], object)})
    assert [part.as_openai() for part in output.call_parts] == [call]
    assert answer.ending()[0].finish_reason == "tool_calls"
    with pytest.raises(RequestError, match="not in the native form"):
        answer.read({"tool_calls": np.array([b"[1]"], object)})
