"""Every field in the OpenAI SDK's request types is taken, or is refused as one that we lack."""

import typing

import pytest
from openai.types import responses, shared_params
from openai.types.chat import ChatCompletionStreamOptionsParam, completion_create_params
from openai.types.responses import response_create_params

from triton_lm.api.errors import RequestError
from triton_lm.gateway.protocols.choices import StreamOptions
from triton_lm.gateway.protocols.completions import CacheOptions, ChatBody
from triton_lm.gateway.protocols.responses import body, tools

PARTS = [
    (ChatBody, completion_create_params.CompletionCreateParamsStreaming),
    (CacheOptions, completion_create_params.PromptCacheOptions),
    (StreamOptions, ChatCompletionStreamOptionsParam),
    (body.ResponseBody, response_create_params.ResponseCreateParamsStreaming),
    (CacheOptions, response_create_params.PromptCacheOptions),
    (StreamOptions, response_create_params.StreamOptions),
    (body.Reasoning, shared_params.Reasoning),
    (body.TextOptions, responses.ResponseTextConfigParam),
    (body.Format, responses.ResponseFormatTextJSONSchemaConfigParam),
    (tools.FunctionTool, responses.FunctionToolParam),
    (tools.CustomTool, responses.CustomToolParam),
    (tools.Namespace, responses.NamespaceToolParam),
    (tools.AllowedTools, responses.ToolChoiceAllowedParam),
    (tools.NamedTool, responses.ToolChoiceFunctionParam),
    (tools.NamedTool, responses.ToolChoiceCustomParam),
]


def literals(hint):
    """The words that a type allows, through any unions and lists."""
    if typing.get_origin(hint) is typing.Literal:
        return {word for word in typing.get_args(hint) if isinstance(word, str)}
    return {word for part in typing.get_args(hint) for word in literals(part)}


def hints_of(sdk_type):
    return typing.get_type_hints(sdk_type, include_extras=True)


@pytest.mark.parametrize(("part", "sdk_type"), PARTS, ids=lambda kind: kind.__name__)
def test_each_field_is_taken_or_refused_as_unsupported(part, sdk_type):
    fields = {field.alias or name: field for name, field in part.model_fields.items()}
    for name, hint in hints_of(sdk_type).items():
        if name not in fields:
            with pytest.raises(RequestError, match=f"^{name}: is not supported"):
                part.prepare({name: "on"})
        elif ours := literals(fields[name].annotation):
            assert literals(hint) - ours <= {"message.output_text.logprobs"}, name


@pytest.mark.parametrize(
    ("kind", "sdk_union"),
    [(tools.Tool, responses.ToolParam), (tools.ToolChoice, response_create_params.ToolChoice)],
    ids=["tools", "tool_choice"],
)
def test_each_type_of_tool_is_known(kind, sdk_union):
    def members(hint):
        parts = typing.get_args(hint)
        if not parts:
            return [hint] if isinstance(hint, type) else []
        return [member for part in parts for member in members(part)]

    theirs = {word for each in members(sdk_union) for word in literals(hints_of(each)["type"])}
    ours = {w for each in members(kind) for w in literals(each.model_fields["type"].annotation)}
    assert "function" in theirs
    assert theirs - ours == set()
