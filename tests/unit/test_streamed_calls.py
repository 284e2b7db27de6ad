"""A call's arguments stream as they are written, in every format."""

import json
import random
from functools import cache

import pytest

from tests.support.templates import ChatModel, chat_model, stream_of, tool
from triton_lm.api.errors import RequestError
from triton_lm.api.output import Output, ToolCall, Update
from triton_lm.contracts.translation import Ask
from triton_lm.frontend.answers import Answers
from triton_lm.gateway.protocols.choices import ChatReply, StreamOptions
from triton_lm.text.replies.formats import TOOL_FORMATS
from triton_lm.text.replies.parser import ReplyParser
from triton_lm.text.replies.streamed_calls import CallPiece
from triton_lm.text.replies.transcriber import Transcriber

STRING = {"type": "string"}
PROPERTIES = {
    "path": STRING,
    "text": {"anyOf": [STRING, {"type": "null"}]},
    "mode": {"type": "number"},
    "force": {"type": "boolean"},
    "edits": {"type": "array"},
    "any": {},
}
TOOLS = [tool(name, type="object", properties=PROPERTIES) for name in ("write", "write_file")]
WORDS = [
    "a b",
    "\n",
    '"',
    "'",
    "\\",
    "\\n",
    "\t",
    "é日",
    "😀",
    "{",
    "}]",
    ", ",
    "<",
    "</",
    "7",
    "null",
]
FILE = "".join(f'{{"line": {number}, "it\'s": "a\\b <é>"}}\n' for number in range(30))

every_format = pytest.mark.parametrize("kind", TOOL_FORMATS)


@cache
def model_of(kind):
    return ChatModel(chat_model("qwen2_5", False).tokenizer, tool_format=kind)


@cache
def shape_of(kind):
    return model_of(kind).process(tools=TOOLS).text.reply


def spelled(kind, calls, **style):
    """The calls as the format's description spells them. `style` is for `json.dumps`."""
    spelling = TOOL_FORMATS[kind].spelling
    pairs = spelling.pairs

    def value(given):
        if not isinstance(given, str):
            return json.dumps(given, **style)
        return repr(given) if pairs.has_escapes else pairs.quote + given + pairs.quote

    def after_key(given):
        return (
            pairs.after_key if isinstance(given, str) else pairs.after_json_key or pairs.after_key
        )

    def arguments(given):
        if not pairs:
            return json.dumps(given, **style)
        return pairs.separator.join(
            pairs.before_key + key + after_key(each) + value(each) + pairs.after_value
            for key, each in given.items()
        )

    channels = TOOL_FORMATS[kind].channels
    start = (channels.start if channels else "") + spelling.opener + spelling.before
    written = [spelling.head(name) + arguments(given) for name, given in calls]
    return start + (spelling.between or "").join(written) + spelling.after


def most_calls(kind):
    return 3 if TOOL_FORMATS[kind].spelling.between else 1


def random_reply(kind, rng):
    spelling = TOOL_FORMATS[kind].spelling

    def text():
        return "".join(rng.choices(WORDS, k=rng.randrange(6)))

    def arguments():
        markup = rng.choice(["", spelling.after, spelled(kind, [("write", {"mode": 1})])])
        values = {
            "path": text(),
            "text": rng.choice([None, f"See {markup} {text()}."]),
            "mode": rng.choice([0, -12, 1.5, 1e30]),
            "force": rng.random() < 0.5,
            "edits": [{"old": text(), "new": [None, {}]}, []][: rng.randrange(3)],
            "any": rng.choice([text(), 3, {"a": True}]),
        }
        return dict(rng.sample(list(values.items()), rng.randrange(5)))

    count = rng.randint(1, most_calls(kind))
    calls = [(rng.choice(["write", "write_file"]), arguments()) for _ in range(count)]
    style = {"ensure_ascii": rng.random() < 0.5, "separators": rng.choice([None, (",", ":")])}
    return spelled(kind, calls, **style)


def cuttings(reply, rng):
    cuts = sorted(rng.choices(range(len(reply) + 1), k=rng.randint(1, 20)))
    return (
        [reply],
        list(reply),
        [reply[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)],
    )


def is_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def read(kind, texts, streams=True, by_model=True):
    """The calls, the other text, and the arguments of calls that began and never ended.

    It asserts what holds for any reply.
    """
    parser = ReplyParser(shape_of(kind), streams)
    parts = [part for text in texts for part in parser.push(text)] + parser.finish(by_model)
    calls, answer, begun, order = [], "", {}, []
    for part in parts:
        if isinstance(part, CallPiece):
            begun[part.id, part.name] = begun.get((part.id, part.name), "") + part.arguments
        elif isinstance(part, ToolCall):
            sent = begun.pop((part.id, part.name), "")
            assert part.arguments[:-1].startswith(sent)
            calls.append((part.name, part.arguments))
        else:
            answer += getattr(part, "text", part)
            continue
        order += [part.id] * (part.id not in order[-1:])
    assert len(order) == len(calls) + len(begun)  # one after another, each with an id of its own
    assert not any(map(is_json, begun.values()))
    return calls, answer, list(begun.values())


@every_format
def test_however_a_reply_is_cut_its_pieces_begin_the_calls_of_the_whole(kind):
    rng = random.Random(0)
    for _ in range(12):
        reply = random_reply(kind, rng)
        whole = read(kind, [reply], streams=False)
        assert whole[0]
        for texts in cuttings(reply, rng):
            assert read(kind, texts) == whole


@every_format
def test_a_call_that_is_damaged_or_cut_short_never_streams_valid_json(kind):
    rng = random.Random(1)
    num_left_open = 0
    for _ in range(20):
        reply = random_reply(kind, rng)
        at = rng.randrange(len(reply))
        reply = reply[:at] + rng.choice(["", rng.choice(WORDS) + reply[at + rng.randrange(4) :]])
        by_model = rng.random() < 0.5
        expected, text, _ = read(kind, [reply], False, by_model)
        for texts in cuttings(reply, rng):
            calls, answer, left_open = read(kind, texts, True, by_model)
            num_left_open += len(left_open)
            if len(calls) > len(expected):  # the good calls at the head of a broken list
                assert answer in text
            else:
                assert (calls, answer) == (expected, text)
    assert num_left_open


def outputs_of(kind, reply, reason="stop", **asked):
    model = model_of(kind)
    processed = model.process(**{"tools": TOOLS, "stream": True, "stream_calls": True} | asked)
    return stream_of(model.processor, processed, model.encode(reply), reason)


@every_format
def test_a_long_string_streams_and_the_last_piece_comes_with_the_call(kind):
    calls = [("write", {"path": "a", "text": FILE}), ("write_file", {"path": FILE, "mode": 1})]
    calls = calls[: most_calls(kind)]
    joined, whole = {}, []
    for output in outputs_of(kind, spelled(kind, calls)):
        whole += output.tool_calls
        for part in output.call_parts:
            assert len(part.arguments) < 120
            joined[part.id] = joined.get(part.id, "") + part.arguments
            assert is_json(joined[part.id]) == (part.id in {call.id for call in whole})
    assert joined == {call.id: call.arguments for call in whole}
    assert [(call.name, json.loads(call.arguments)) for call in whole] == calls


@every_format
def test_text_is_not_kept_to_be_read_again(kind, monkeypatch):
    """That keeps the cost linear, also where the text can never be decided."""
    kept, push = [], Transcriber.push

    def spy(self, text):
        kept.append(len(self._cursor.text))
        return push(self, text)

    monkeypatch.setattr(Transcriber, "push", spy)
    reply = spelled(kind, [("write", {"text": FILE * 5, "mode": 1234})])
    reply = reply.replace("1234", "1" * 4000)
    read(kind, [reply[start : start + 50] for start in range(0, len(reply), 50)])
    assert max(kept) < 1200


def test_a_reply_that_has_not_asked_for_parts_has_none():
    outputs = outputs_of("hermes", spelled("hermes", [("write", {"mode": 1})]), stream_calls=False)
    assert [len(output.tool_calls) for output in outputs if output.tool_calls] == [1]
    assert not any(output.call_parts for output in outputs)


def test_a_call_that_contradicts_its_pieces_goes_out_anew():
    reply = '[TOOL_CALLS]write[ARGS]{"mode": 1, "mode": 2}'
    assert read("mistral", reply) == ([("write", '{"mode": 2}')], "", ['{"mode": 1, "mode": 2'])


def test_the_good_calls_of_a_broken_list_stay_calls():
    broken = ', {"name": "write", "arguments": {"path": "a'
    reply = '[TOOL_CALLS][{"arguments": {}, "name": "write"}' + broken
    for by_model in (False, True):
        expected = ([("write", "{}")], broken, ['{"path": "a'])
        assert read("mistral-list", reply, by_model=by_model) == expected


def test_a_guided_call_is_checked_before_its_last_piece_is_sent():
    model = model_of("hermes")
    tools = [tool("pick", type="object", **{"not": {"required": ["n"]}})]
    processed = model.process(tools=tools, tool_choice="required", stream=True, stream_calls=True)
    ids = model.encode(spelled("hermes", [("pick", {"n": 3})]))
    answers, sent = Answers([processed]), ""
    with pytest.raises(RequestError, match="breaks the schema's 'not'"):
        for output in stream_of(model.processor, processed, ids, "stop"):
            for check in answers.checks(Update([[output]], final=False)):
                check()
            sent += "".join(part.arguments for part in output.call_parts)
    assert sent == '{"n": 3'


def chat_reply(**asked):
    request = model_of("hermes").process(tools=TOOLS, **asked).request
    return ChatReply(Ask([request], {}), "model", StreamOptions(include_usage=True))


def test_openais_sdk_joins_a_chat_stream_with_a_malformed_call_among_good_ones():
    from openai.lib.streaming.chat import ChatCompletionStreamState
    from openai.types.chat import ChatCompletionChunk

    good = spelled("hermes", [("write", {"path": "a"})])
    broken = good.replace('"a"', '"b" oops')
    reply, state = chat_reply(stream=True), ChatCompletionStreamState()
    for output in outputs_of("hermes", good + broken + good):
        for chunk in reply.chunks(Update([[output]], final=bool(output.finish_reason))):
            state.handle_chunk(ChatCompletionChunk.model_validate(chunk))
    (choice,) = state.current_completion_snapshot.choices
    calls = choice.message.tool_calls
    assert [each.function.arguments for each in calls] == [
        '{"path": "a"}',
        '{"path": "b"',
        '{"path": "a"}',
    ]
    assert {(each.function.name, len(each.id)) for each in calls} == {("write", 9)}
    assert (choice.message.content, choice.finish_reason) == (broken, "tool_calls")


def test_usage_counts_a_prompts_cached_tokens_once_for_all_its_choices():
    reply = chat_reply(stream=True, num_return_sequences=2)
    list(reply.chunks(Update([[Output(40, num_cached_tokens=32)] * 2], final=False)))
    *_, last = reply.chunks(Update([[Output(40, finish_reason="stop")] * 2], final=True))
    assert last["usage"]["prompt_tokens_details"] == {"cached_tokens": 32}
