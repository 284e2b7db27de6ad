"""Real models' chat templates, from TRL's package, on a small tokenizer."""

import copy
import functools
import importlib.util
import json
import re
from pathlib import Path

from tokenizers import AddedToken

from tests.support.tiny import byte_level_tokenizer
from triton_lm.api.output import Token
from triton_lm.api.request import Request
from triton_lm.engine.request import EngineOutput, SequenceOutput
from triton_lm.frontend.input_processor import InputProcessor
from triton_lm.frontend.output_processor import OutputProcessor

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
# As in the real tokenizers, some markup is special tokens and some is ordinary added tokens.
SPECIAL = r'<\|[\w"]+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]|<｜[\w▁]+｜>|｜DSML｜'
ADDED = r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>"
TURN_ENDS = (
    r"<\|im_end\|>|<\|eot_id\|>|</s>|<\|tool_response>|<turn\|>|<\|return\|>|<\|call\|>"
    r"|<｜end▁of▁sentence｜>|<\|eot\|>\Z|<\|content_model_end_sampling\|>"
)

# Mistral's form before Small 3.2, of which TRL has no template.
MISTRAL_LIST = (
    "{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}"
    "{% for m in messages %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
    "{% elif m.tool_calls %}[TOOL_CALLS][{% for call in m.tool_calls %}"
    "{{ dict(call.function, id=call.id) | tojson }}{{ '' if loop.last else ', ' }}{% endfor %}]</s>"
    "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)


def _plain_template(begin, each_call, end):
    """A minimal template for another family that TRL lacks, with that family's calls."""
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}"
        "{{ m.role }}:{{ m.tool_call_id }} {{ m.content }}{% if m.tool_calls %}"
        + begin
        + "{% for call in m.tool_calls %}{% set f = call.function %}"
        + each_call
        + "{% endfor %}"
        + end
        + "{% endif %}</s>{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
    )


OWN_TEMPLATES = {
    "mistral-list": MISTRAL_LIST,
    "kimi-k2": _plain_template(
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>"
        "{{ f.arguments | tojson }}<|tool_call_end|>",
        "<|tool_calls_section_end|>",
    ),
    "minimax-m1": _plain_template(
        "<tool_calls>\n",
        '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n',
        "</tool_calls>",
    ),
    "minimax-m2": _plain_template(
        "<minimax:tool_call>\n",
        '<invoke name="{{ f.name }}">\n{% for key, value in f.arguments.items() %}'
        '<parameter name="{{ key }}">{{ value if value is string else value | tojson }}'
        "</parameter>\n{% endfor %}</invoke>\n",
        "</minimax:tool_call>",
    ),
}
# Earlier DeepSeek models differ from V4.1 only in the names of their tags.
DSML_BLOCKS = {"deepseek-v3.2": "function_calls", "deepseek-v4": "tool_calls"}


def template(name):
    if block := DSML_BLOCKS.get(name):
        source = template("deepseekv4_1_flash").replace(" calls>", f"{block}>")
        return re.sub(r" (?=(?:invoke|parameter)(?:>| name))", "", source)
    source = OWN_TEMPLATES.get(name) or (FOLDER / f"{name}.jinja").read_text("utf-8")
    # DeepSeek V3 prints calls and lists no tools.
    return "{{ tools | tojson if tools }}" * name.startswith("deepseekv3") + source


def with_template(tokenizer, source, markup_is_tokens=True):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = source
    if markup_is_tokens:
        for pattern, special in ((SPECIAL, True), (ADDED, False)):
            names = sorted(set(re.findall(pattern, source)))
            tokenizer.add_tokens([AddedToken(n, special=special, normalized=False) for n in names])
    return tokenizer


def stream_of(processor, processed, ids, reason=""):
    """The chunks that a client gets if the engine gives these ids, and then ends for `reason`."""
    outputs, request = OutputProcessor(processor.vocabulary, lambda *_: None), processed.engine
    generation = outputs.add([processed], 0, lambda _: None)
    steps = [([Token(id)], request.finish_reason(id, count)) for count, id in enumerate(ids, 1)]
    chunks = []
    for tokens, finish_reason in [*steps, *[([], reason)] * bool(reason)]:
        if generation.num_unfinished:
            outputs.process(EngineOutput([SequenceOutput(request.id, 0, tokens, finish_reason)]), 1)
            chunks += generation.take().grid[0]
    return chunks


class ChatModel:
    """A processor, and a stand-in for the engine that writes given replies."""

    def __init__(self, tokenizer, **options):
        self.tokenizer = tokenizer
        self.processor = InputProcessor(tokenizer, {}, len(tokenizer), 1 << 16, False, **options)
        self._text_tools = self.processor.text_tools()

    def process(self, messages=({"role": "user", "content": "Question?"},), **request):
        defaults = {"return_reasoning": True, "max_tokens": 4000}
        processed = self.processor.process(
            Request.of({"messages": messages, **defaults, **request})
        )
        self._text_tools.prepare(processed.engine)
        return processed

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def read(self, processed, reply, reason="stop"):
        """The output for a reply, given as text or ids, taken token by token as a stream is."""
        ids = self.encode(reply) if isinstance(reply, str) else reply
        output, *rest = stream_of(self.processor, processed, ids, reason)
        for later in rest:
            output.extend(later)
        return output

    def native(self, answer):
        """An assistant's message as this model's own template takes it."""
        source, message = self.tokenizer.chat_template, {"role": "assistant", **answer}
        if "<|channel|>analysis" in source and "reasoning_content" in message:
            message["thinking"] = message.pop("reasoning_content")
        if "tool_calls" in message:
            message["tool_calls"] = calls = copy.deepcopy(message["tool_calls"])
            for number, each in enumerate(calls):
                if "<｜tool▁sep｜>" in source:
                    each["function"]["arguments"] = json.dumps(each["function"]["arguments"])
                if "<|tool_call_argument_begin|>" in source:
                    each["id"] = f"functions.{each['function']['name']}:{number}"
        return message

    def written(self, answer, tools=None, **variables):
        """What the template itself writes for an answer, after the prompt for it."""
        question = [{"role": "user", "content": "Question?"}]
        render = functools.partial(
            self.tokenizer.apply_chat_template, tools=tools, tokenize=False, **variables
        )
        prompt = render(question, add_generation_prompt=True).split("Question?")[-1]
        whole = render([*question, self.native(answer)]).split("Question?")[-1]
        assert whole.startswith(prompt)
        return re.split(TURN_ENDS, whole[len(prompt) :])[0]


@functools.cache
def chat_model(name, markup_is_tokens=True):
    return ChatModel(with_template(byte_level_tokenizer(), template(name), markup_is_tokens))


def tool(name, strict=None, **parameters):
    function = {"name": name, "description": "A tool.", "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def call(name, **arguments):
    return {"id": "a" * 9, "type": "function", "function": {"name": name, "arguments": arguments}}
