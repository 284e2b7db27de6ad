"""The gateway reads the requests of real agents, each the one that returns a tool's result.

They have the fields that the programs in tests/agents send, with words of our own.
"""

import json

import pytest

from triton_lm.gateway.app import ROUTES

SCHEMA = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {"path": {"type": "string"}},
    "required": ["path"],
    "additionalProperties": False,
}
INPUT = {"path": "note.txt"}
CALL = {"name": "read", "arguments": json.dumps(INPUT)}
FUNCTION = {"name": "read", "description": "Read a file.", "parameters": SCHEMA}
QUESTION = {"role": "user", "content": "Weather?"}
CACHED = {"cache_control": {"type": "ephemeral"}}


def text(words, kind="text", **more):
    return {"type": kind, "text": words, **more}


# Chat Completions


def chat(answer, call=None, **function):
    call = {"id": "call_1", "type": "function", "function": CALL} | (call or {})
    return {
        "messages": [
            QUESTION,
            {"role": "assistant", "reasoning_content": "Look.", "tool_calls": [call], **answer},
            {"role": "tool", "tool_call_id": "call_1", "content": "sunny"},
        ],
        "tools": [{"type": "function", "function": FUNCTION | function}],
    }


WITH_USAGE = {"tool_choice": "auto", "stream_options": {"include_usage": True}}
CHATS = {
    "opencode": chat({"content": ""}) | WITH_USAGE | {"max_tokens": 4096},
    "ai": chat({"content": None}) | {"tool_choice": "auto"},
    "pydantic-ai": chat({"content": None}, strict=True) | WITH_USAGE,
    # The SDK sends back what it has added to a message.
    "openai": chat(
        {"content": None, "parsed": None},
        {"index": 0, "function": CALL | {"parsed_arguments": INPUT}},
        strict=True,
    ),
}


# Responses


def item(role, words):
    content = [text(words, "input_text")]
    return {"type": "message", "id": f"msg_{role}", "role": role, "content": content}


FLAT = {"type": "function", **FUNCTION, "strict": False}
REASONING = {
    "type": "reasoning",
    "id": "rs_1",
    "summary": [],
    "content": [text("Look.", "reasoning_text")],
    "encrypted_content": None,
}
CALL_ITEM = {"type": "function_call", "call_id": "call_1", **CALL}
RESULT_ITEM = {"type": "function_call_output", "call_id": "call_1", "output": "sunny"}
RESPONSES = {
    "codex": {
        "input": [
            item("developer", "Help."),
            item("user", "Weather?"),
            REASONING,
            CALL_ITEM | {"id": "fc_1", "status": "completed"},
            RESULT_ITEM | {"id": "fco_1"},
        ],
        "tools": [
            FLAT,
            {"type": "namespace", "name": "more", "description": "Others.", "tools": [FLAT]},
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread-1",
        "client_metadata": {"thread_id": "thread-1", "x-codex-turn-metadata": "{}"},
    },
    "pydantic-ai": {
        "instructions": "Help.",
        "input": [QUESTION, REASONING, CALL_ITEM, RESULT_ITEM],
        "tools": [FLAT | {"strict": True}],
        "tool_choice": "auto",
    },
}


# Messages


def turns(*instructions, **result):
    thinking = {"type": "thinking", "thinking": "Look.", "signature": "signed"}
    use = {"type": "tool_use", "id": "call_1", "name": "read", "input": INPUT}
    result = {"type": "tool_result", "tool_use_id": "call_1", "content": "sunny"} | result
    return [
        {"role": "user", "content": [text("Weather?")]},
        *instructions,
        {"role": "assistant", "content": [thinking, use]},
        {"role": "user", "content": [result]},
    ]


TOOL = {"name": "read", "description": "Read a file.", "input_schema": SCHEMA}
MESSAGES = {
    "claude-code": {
        "system": [text("x-anthropic-billing-header: version=1;"), text("Help.", **CACHED)],
        "messages": turns({"role": "system", "content": [text("On Linux.", **CACHED)]}, **CACHED),
        "tools": [TOOL, TOOL | {"name": "later", "defer_loading": True}],
        "metadata": {"user_id": "{}"},
        "max_tokens": 32000,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
    },
    "ai": {
        "messages": turns(),
        "tools": [TOOL | {"eager_input_streaming": True}],
        "tool_choice": {"type": "auto"},
        "max_tokens": 4096,
    },
    "pydantic-ai": {
        "system": [text("Help.")],
        "messages": turns(content=[text("sunny")], is_error=False),
        "tools": [TOOL],
        "tool_choice": {"type": "auto"},
        "max_tokens": 16384,
    },
}

BODIES = {"/v1/chat/completions": CHATS, "/v1/responses": RESPONSES, "/v1/messages": MESSAGES}


@pytest.mark.parametrize(
    ("route", "program"), [(route, program) for route in BODIES for program in BODIES[route]]
)
def test_the_question_the_call_and_its_result_reach_the_model(route, program):
    body = {"model": "agent", "stream": True} | BODIES[route][program]
    (request,) = ROUTES[route].read(body).ask().requests
    question, answer, result = [
        message for message in request.messages if message["role"] not in ("system", "developer")
    ]
    (call,) = answer["tool_calls"]
    arguments = call["function"]["arguments"]  # a Request takes either form
    assert question == QUESTION
    assert (answer["reasoning_content"], call["function"]["name"]) == ("Look.", "read")
    assert arguments in (INPUT, json.dumps(INPUT))
    assert (result["tool_call_id"], result["content"]) == (call["id"], "sunny")
    assert FUNCTION.items() <= request.tools[0]["function"].items()
