"""Tools and reasoning on a real Triton: through the real SDKs, and as tensors."""

import asyncio
import json

import agents
import openai
import pydantic
import pytest
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.agent import BROKEN_CALL, WEATHER
from tests.support.server import post
from tests.support.templates import tool

AUTHORIZED = {"Authorization": "Bearer open-sesame"}
FLAT_WEATHER = {"type": "function", **WEATHER["function"]}


def asking(text):
    return [{"role": "user", "content": text}]


def chat(client, stream, **asked):
    """The choice, which for a stream is what the SDK joins from its chunks."""
    if not stream:
        return client.chat.completions.create(model="agent", **asked).choices[0]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(model="agent", stream=True, **asked):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0]


def calls_of(message):
    calls = message.tool_calls or ()
    return [(each.function.name, json.loads(each.function.arguments)) for each in calls]


both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@both_ways
def test_a_tool_loop(client, stream):
    messages = asking("Weather in Paris?")
    first = chat(client, stream, messages=messages, tools=[WEATHER])
    assert (first.finish_reason, first.message.reasoning_content) == (
        "tool_calls",
        "Look up Paris.",
    )
    assert calls_of(first.message) == [("get_weather", {"city": "Paris"})]
    assert not first.message.content
    result = {"role": "tool", "tool_call_id": first.message.tool_calls[0].id, "content": "sunny"}
    second = chat(client, stream, messages=[*messages, first.message, result], tools=[WEATHER])
    assert (second.finish_reason, second.message.content) == ("stop", "It is sunny.")


@both_ways
@pytest.mark.parametrize(("parallel", "cities"), [(True, ["Rome", "Oslo"]), (False, ["Rome"])])
def test_parallel_calls(client, stream, parallel, cities):
    asked = {"messages": asking("Weather in two cities?"), "parallel_tool_calls": parallel}
    choice = chat(client, stream, tools=[WEATHER], **asked)
    assert calls_of(choice.message) == [("get_weather", {"city": city}) for city in cities]


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "pick"}}])
def test_a_required_call_follows_the_reasoning_and_fits_its_schema(client, choice):
    schema = {"properties": {"n": {"enum": [3]}}, "required": ["n"], "additionalProperties": False}
    asked = {"tools": [tool("pick", **schema)], "parallel_tool_calls": False}
    message = chat(client, False, messages=asking("Hello"), tool_choice=choice, **asked).message
    assert (message.reasoning_content, calls_of(message)) == ("Greet them.", [("pick", {"n": 3})])


@both_ways
def test_a_call_that_is_malformed_or_cut_short_comes_back_as_text(client, stream):
    broken = chat(client, stream, messages=asking("Break it"), tools=[WEATHER])
    assert (broken.message.content, broken.finish_reason) == (BROKEN_CALL, "stop")
    cut = chat(client, stream, messages=asking("Weather in Paris?"), tools=[WEATHER], max_tokens=16)
    assert (cut.finish_reason, cut.message.tool_calls) == ("length", None)
    assert cut.message.content.startswith('<tool_call>\n{"name')


def test_reasoning_its_effort_a_prefill_and_a_guide(client):
    def message(messages=None, **asked):
        reply = chat(client, False, messages=messages or asking("Hello"), **asked).message
        return getattr(reply, "reasoning_content", None), reply.content

    assert message() == message(tools=[WEATHER], tool_choice="none") == ("Greet them.", "Hi there!")
    assert message(reasoning_effort="none") == (None, "Hi!")
    assert message(extra_body={"chat_template_kwargs": {"enable_thinking": False}}) == (None, "Hi!")
    assert message(extra_body={"guided_choice": ["Bye"]}) == ("Greet them.", "Bye")
    begun = [*asking("Hello"), {"role": "assistant", "content": "Hi"}]
    assert message(begun, extra_body={"continue_final_message": True}) == (None, "!")
    begun[-1] |= {"reasoning_content": "Greet them.", "prefix": True}
    assert message(begun) == (None, " there!")


def test_a_model_whose_template_has_no_tools_calls_them_and_reads_the_result(client):
    def message(messages, **asked):
        asked |= {"tools": [pick], "reasoning_effort": "low", "temperature": 0, "max_tokens": 40}
        reply = client.chat.completions.create(
            model="smollm2-135m-instruct", messages=messages, **asked
        )
        return reply.choices[0].message

    pick = tool("pick", properties={"n": {"enum": [3]}}, required=["n"], additionalProperties=False)
    first = message(asking("Pick."), tool_choice="required", parallel_tool_calls=False)
    assert calls_of(first) == [("pick", {"n": 3})]
    result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "Done."}
    second = message([*asking("Pick."), first, result])
    assert second.content or second.tool_calls
    assert all(each == ("pick", {"n": 3}) for each in calls_of(second))


def test_langchain_calls_tools(url):
    model = ChatOpenAI(model="agent", base_url=f"{url}/v1", api_key="open-sesame", max_retries=0)
    model = model.bind_tools([WEATHER])
    first, *rest = model.stream("Weather in two cities?")
    for message in (model.invoke("Weather in two cities?"), sum(rest, first)):
        assert [each["args"]["city"] for each in message.tool_calls] == ["Rome", "Oslo"]
    with pytest.raises(ContextOverflowError):
        model.invoke("x y z " * 3000)


@both_ways
@pytest.mark.parametrize("api", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
def test_the_agents_sdk_runs_a_tool_loop_with_its_default_settings(url, api, stream):
    agents.set_tracing_disabled(True)  # it would send traces to OpenAI
    asked = []

    @agents.function_tool
    def get_weather(city: str) -> str:
        """Tell a city's weather."""
        asked.append(city)
        return "sunny"

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="open-sesame") as client:
            agent = agents.Agent(
                "Forecaster", instructions="Help.", tools=[get_weather], model=api("agent", client)
            )
            if not stream:
                return await agents.Runner.run(agent, "Weather in Paris?")
            result = agents.Runner.run_streamed(agent, "Weather in Paris?")
            assert [event async for event in result.stream_events()]
            return result

    assert (asyncio.run(run()).final_output, asked) == ("It is sunny.", ["Paris"])


def without_ids(response):
    return [item.model_dump(exclude={"id", "call_id"}) for item in response.output]


@pytest.mark.parametrize(
    ("question", "limit", "status", "kinds"),
    [
        ("Hello", None, "completed", ["reasoning", "message"]),
        ("Weather in two cities?", None, "completed", ["reasoning", *["function_call"] * 2]),
        ("Hello", 4, "incomplete", ["reasoning"]),
    ],
)
def test_a_responses_events_fit_the_sdks_types_and_build_the_whole(
    client, question, limit, status, kinds
):
    asked = {"model": "agent", "input": question, "max_output_tokens": limit}
    raw = client.responses.with_raw_response.create(**asked, tools=[FLAT_WEATHER])
    whole = Response.model_validate_json(raw.content)
    assert (whole.status, [item.type for item in whole.output]) == (status, kinds)
    assert 0 < whole.usage.output_tokens_details.reasoning_tokens < whole.usage.output_tokens
    adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    events = [
        adapter.validate_python(event.to_dict())
        for event in client.responses.create(**asked, tools=[FLAT_WEATHER], stream=True)
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{status}")
    streamed = events[-1].response
    assert without_ids(streamed) == without_ids(whole)
    counts = {"exclude": {"input_tokens_details"}}  # the second request finds the first's prefix
    assert streamed.usage.model_dump(**counts) == whole.usage.model_dump(**counts)
    for index, item in enumerate(whole.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert [own[0].type, own[-1].type] == [
            f"response.output_item.{s}" for s in ("added", "done")
        ]
        text = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(getattr(event, "delta", "") for event in own) == text


def test_a_response_as_structured_output(client):
    class Greeting(pydantic.BaseModel):
        warm: bool

    with client.responses.stream(model="agent", input="Hello", text_format=Greeting) as stream:
        response = stream.get_final_response()
    assert isinstance(response.output_parsed, Greeting)
    assert response.output[0].content[0].text == "Greet them."


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"conversation": "conv_1"}, "conversation", "is not supported"),
        ({"background": True}, "background", "is not supported"),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type", "must be one of 'message'"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file", "file_url": "a"}]}]},
            "input[0].content[0].type",
            "input_file",
        ),
        (
            {"input": [{"type": "function_call_output", "call_id": "a", "output": ""}]},
            "input",
            "no function_call has the id",
        ),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice", "no hosted tools"),
        ({"tools": [FLAT_WEATHER] * 129}, "tools", "the limit is 128"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "is required"),
        ({"max_output_tokens": 9999}, "max_output_tokens", "exceed the context"),
        ({"instuctions": "a"}, "instuctions", "the nearest known name is instructions"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_response_cannot_do_is_refused_by_name(url, body, param, words):
    status, reply = post(f"{url}/v1/responses", {"model": "agent", "input": "a"} | body, AUTHORIZED)
    assert (status, reply["error"]["param"]) == (400, param)
    assert words in reply["error"]["message"]


def respond(client, stream, **asked):
    if not stream:
        return client.responses.create(model="agent", **asked)
    with client.responses.stream(model="agent", **asked) as events:
        return events.get_final_response()


@both_ways
def test_a_tool_loop_goes_on_from_the_store_until_its_response_is_deleted(client, stream):
    first = respond(client, stream, input="Weather in Paris?", tools=[FLAT_WEATHER])
    assert [item.id for item in client.responses.retrieve(first.id).output] == [
        item.id for item in first.output
    ]
    result = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "sunny"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    sequels = (
        {"input": [result], "previous_response_id": first.id},
        {"input": [*asking("Weather in Paris?"), *references, result]},
    )
    for sequel in sequels:
        assert respond(client, stream, tools=[FLAT_WEATHER], **sequel).output_text == "It is sunny."
    client.responses.delete(first.id)
    for sequel in sequels:
        with pytest.raises(openai.NotFoundError, match="is not in the store"):
            respond(client, stream, **sequel)


def test_only_a_stored_response_can_be_fetched_and_only_whole_and_with_the_key(client):
    unkept = client.responses.create(model="agent", input="Hello", store=False)
    with pytest.raises(openai.NotFoundError, match="is not in the store"):
        client.responses.retrieve(unkept.id)
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").responses.retrieve(unkept.id)
    with pytest.raises(openai.BadRequestError, match="stream: is not supported"):
        client.responses.retrieve(unkept.id, stream=True)
    with pytest.raises(openai.NotFoundError, match="input_items is not supported"):
        client.responses.input_items.list(unkept.id)


@both_ways
def test_a_custom_tool_in_a_namespace_beside_a_hosted_one(client, stream):
    form = {"type": "grammar", "syntax": "regex", "definition": "Oslo"}
    custom = {"type": "custom", "name": "visit", "format": form}
    trips = {"type": "namespace", "name": "trips", "description": "Travel.", "tools": [custom]}
    allowed = [{"type": "custom", "name": "visit"}]
    response = respond(
        client,
        stream,
        input="Hello",
        tools=[FLAT_WEATHER, trips, {"type": "web_search"}],
        tool_choice={"type": "allowed_tools", "mode": "required", "tools": allowed},
        parallel_tool_calls=False,
    )
    assert [each.type for each in response.tools] == ["function", "namespace"]
    item = response.output[-1]
    assert item.type == "custom_tool_call"
    assert (item.namespace, item.name, item.input) == ("trips", "visit", "Oslo")


def cities(written):
    return [json.loads(each["function"]["arguments"])["city"] for each in json.loads(written)]


def test_tools_as_tensors_whole_streamed_and_in_an_ensemble(server):
    asked = {
        "messages": json.dumps(asking("Weather in two cities?")),
        "tools": json.dumps([WEATHER]),
    }
    whole = server.generate("agent", **asked)
    assert (whole["text_output"], whole["finish_reason"]) == ("", "tool_calls")
    assert (whole["reasoning_content"], cities(whole["tool_calls"])) == (
        "Look up two.",
        ["Rome", "Oslo"],
    )
    chunks = list(server.stream("agent", stream=True, **asked))
    assert "".join(chunk["reasoning_content"].item() for chunk in chunks) == "Look up two."
    assert [c for chunk in chunks for c in cities(chunk["tool_calls"].item())] == ["Rome", "Oslo"]
    step = server.infer("agent-ensemble", **asked)
    assert (step["thoughts"].item(), cities(step["calls"].item())) == (
        "Look up two.",
        ["Rome", "Oslo"],
    )
    single = server.infer("agent-unary", **asked, tool_choice="required", parallel_tool_calls=False)
    assert cities(single["tool_calls"].item()) == ["Rome"]


def test_a_native_chat_keeps_its_reasoning_in_the_text_unless_it_asks(server):
    messages = json.dumps(asking("Hello"))
    plain = server.infer("agent-unary", messages=messages)
    assert plain["text_output"].item() == "<think>\nGreet them.\n</think>\n\nHi there!"
    assert plain["reasoning_content"].size == plain["tool_calls"].size == 0
    for apart in (
        server.infer("agent-unary", messages=messages, return_reasoning=True),
        server.infer("agent-unary", ["text_output", "reasoning_content"], messages=messages),
    ):
        assert apart["reasoning_content"].item() == "Greet them."
        assert apart["text_output"].item() == "Hi there!"
