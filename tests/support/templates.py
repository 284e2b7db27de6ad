"""Real models' chat templates, from TRL's package, on a small tokenizer."""

import copy
import functools
import importlib.util
import re
from pathlib import Path

from tokenizers import AddedToken

from tests.support.tiny import byte_level_tokenizer
from triton_lm.api.output import Token
from triton_lm.api.request import Request
from triton_lm.text.completion import Completion
from triton_lm.text.planner import Planner

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
# As in the real tokenizers, some markup is special tokens and some is ordinary added tokens.
SPECIAL = r'<\|[\w"]+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]'
ADDED = r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>"
TURN_ENDS = r"<\|im_end\|>|<\|eot_id\|>|</s>|<\|tool_response>|<turn\|>|<\|return\|>|<\|call\|>"

# Mistral's form before Small 3.2, of which TRL has no template.
MISTRAL_LIST = (
    "{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}"
    "{% for m in messages %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
    "{% elif m.tool_calls %}[TOOL_CALLS][{% for call in m.tool_calls %}"
    "{{ dict(call.function, id=call.id) | tojson }}{{ '' if loop.last else ', ' }}{% endfor %}]</s>"
    "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)


def template(name):
    return MISTRAL_LIST if name == "mistral-list" else (FOLDER / f"{name}.jinja").read_text("utf-8")


def with_template(tokenizer, source, markup_is_tokens=True):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = source
    if markup_is_tokens:
        for pattern, special in ((SPECIAL, True), (ADDED, False)):
            names = sorted(set(re.findall(pattern, source)))
            tokenizer.add_tokens([AddedToken(n, special=special, normalized=False) for n in names])
    return tokenizer


class ChatModel:
    """A planner, and a stand-in for the engine that writes given replies."""

    def __init__(self, tokenizer, **options):
        self.tokenizer = tokenizer
        self.planner = Planner(tokenizer, {}, len(tokenizer), 1 << 16, False, **options)

    def plan(self, messages=({"role": "user", "content": "Question?"},), **request):
        defaults = {"return_reasoning": True, "max_tokens": 4000}
        return self.planner.plan(Request.of({"messages": messages, **defaults, **request}))

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def read(self, plan, reply, reason="stop"):
        """The output for a reply, given as text or ids, taken token by token as a stream is."""
        completion, output = Completion(plan, self.planner.vocabulary), plan.blank()
        for token in self.encode(reply) if isinstance(reply, str) else reply:
            if not completion.finished:
                completion.push(Token(token))
                output.extend(completion.take())
        if not completion.finished:
            completion.finish(reason)
            output.extend(completion.take())
        return output

    def written(self, answer, tools=None, **variables):
        """What the template itself writes for an answer, after the prompt for it."""
        question = [{"role": "user", "content": "Question?"}]
        render = functools.partial(
            self.tokenizer.apply_chat_template, tools=tools, tokenize=False, **variables
        )
        prompt = render(question, add_generation_prompt=True).split("Question?")[-1]
        whole = render([*question, {"role": "assistant", **answer}]).split("Question?")[-1]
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
