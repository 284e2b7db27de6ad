"""No guide can cost more than the sandbox allows, and one that tries harms no other."""

import json
import os
import re
import signal
from functools import partial

import psutil
import pytest

from tests.support.templates import chat_model, tool
from triton_lm.api.errors import RequestError
from triton_lm.text import sandbox

UNIONS = {
    "type": "object",
    "allOf": [{"anyOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]} for i in range(14)],
}
# Each definition holds two copies of the next, and llguidance's own count does not see copies.
DOUBLING = {
    "$ref": "#/$defs/0",
    "$defs": {
        str(i): {
            "properties": {key: {"type": "object", "$ref": f"#/$defs/{i + 1}"} for key in "ab"}
        }
        for i in range(40)
    }
    | {"40": {}},
}
AT_A_LIMIT = r"the limit of (1\.5 s of CPU time|512 MiB of memory)"


def guide(kind, text):
    return {"guided_decoding_guide_type": kind, "guided_decoding_guide": text}


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        (guide("json_schema", json.dumps(UNIONS)), "guide: .* limit of 50000 subschemas"),
        (guide("json_schema", json.dumps(DOUBLING)), f"guide: compiling .*{AT_A_LIMIT}"),
        (
            {"tools": [tool("f", minProperties=1, **DOUBLING)]},
            f"tools: compiling .*{AT_A_LIMIT}",
        ),
    ],
    ids=["unions", "references", "tools"],
)
def test_a_small_guide_that_is_costly_to_compile_is_refused_by_a_stated_limit(asked, message):
    model = chat_model("qwen2_5")
    with pytest.raises(RequestError, match=message):
        model.process(**asked, parallel_tool_calls=False)
    assert model.process(**guide("regex", "a+")).engine.guide


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (partial(re.match, "(a+)+$", "a" * 80 + "b"), "takes longer than the limit of 1.5 s"),
        (partial(bytearray, 1 << 30), "takes more than the limit of 512 MiB"),
    ],
    ids=["time", "memory"],
)
def test_work_stops_at_the_limit(work, message):
    child = psutil.Process(sandbox.run(os.getpid, "field", "asking"))
    with pytest.raises(RequestError, match=f"^field: working {message}"):
        sandbox.run(work, "field", "working")
    assert child.is_running() == ("MiB" in message)  # Python survives a failed allocation


def test_a_child_is_used_again_and_one_that_died_while_idle_is_replaced():
    first = sandbox.run(os.getpid, "field", "asking")
    assert sandbox.run(os.getpid, "field", "asking") == first != os.getpid()
    os.kill(first, signal.SIGKILL)
    os.waitid(os.P_PID, first, os.WEXITED | os.WNOWAIT)
    assert sandbox.run(os.getpid, "field", "asking") != first


def test_the_child_imports_nothing_heavy():
    chat_model("qwen2_5").process(tools=[tool("unseen")], tool_choice="required")
    modules = sandbox.run(partial(eval, "list(__import__('sys').modules)"), "field", "asking")
    assert "triton_lm.text.replies.grammar" in modules
    assert {"numpy", "torch", "transformers"}.isdisjoint(modules)
