"""A tiny model, trained in seconds to reason, call tools and fill in code under Qwen3's template.

It attends through a short window, so it sees only the last turn, and not the system prompt that
each client words differently.
"""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import MistralConfig, MistralForCausalLM, PreTrainedTokenizerFast

from tests.support.templates import FOLDER, call, tool, with_template

TEMPLATE = FOLDER / "qwen3.jinja"
WEATHER = tool(
    "get_weather", type="object", properties={"city": {"type": "string"}}, required=["city"]
)
BROKEN_CALL = '<tool_call>\n{"name": get_weather}\n</tool_call>'
CODE = ("def f():\n", "\nf()\n", "    return one\n    pass\nprint(two)")  # prefix, suffix, middle
ENSEMBLE = """
platform: "ensemble"
max_batch_size: 8
input [{ name: "messages" data_type: TYPE_STRING dims: [1] },
       { name: "tools" data_type: TYPE_STRING dims: [1] }]
output [{ name: "calls" data_type: TYPE_STRING dims: [-1] },
        { name: "thoughts" data_type: TYPE_STRING dims: [-1] }]
ensemble_scheduling { step {
  model_name: "agent-unary" model_version: -1
  input_map [{ key: "messages" value: "messages" }, { key: "tools" value: "tools" }]
  output_map [{ key: "tool_calls" value: "calls" }, { key: "reasoning_content" value: "thoughts" }]
} }
"""
_WINDOW, _LAYERS = 16, 2
REACH = _LAYERS * (_WINDOW - 1) + 1  # the tokens that can affect the next one
_FILL = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>")


def _examples(tokenizer):
    """Pairs of a prompt and its reply."""

    def user(text):
        return {"role": "user", "content": text}

    def answer(reasoning, content="", *cities):
        calls = [call("get_weather", city=city) for city in cities]
        message = {"role": "assistant", "content": content, "reasoning_content": reasoning}
        return message | ({"tool_calls": calls} if calls else {})

    one, two = answer("Look up Paris.", "", "Paris"), answer("Look up two.", "", "Rome", "Oslo")
    sunny = {"role": "tool", "content": "sunny"}
    chats = [
        [user("Weather in Paris?"), one],
        [user("Weather in two cities?"), two],
        [user("Weather in Paris?"), one, sunny, answer("Tell them.", "It is sunny.")],
        [user("Hello"), answer("Greet them.", "Hi there!")],
        [user("Break it"), answer("Very well.", BROKEN_CALL)],
    ]
    for chat in chats:
        for tools in ([WEATHER], None):
            options = {"tools": tools, "tokenize": False}
            prompt = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True, **options)
            yield prompt, tokenizer.apply_chat_template(chat, **options)[len(prompt) :].rstrip()
    options = {"add_generation_prompt": True, "tokenize": False, "enable_thinking": False}
    yield tokenizer.apply_chat_template([user("Hello")], **options), "Hi!<|im_end|>"
    prefix, suffix, middle = CODE
    yield f"{_FILL[0]}{prefix}{_FILL[1]}{suffix}{_FILL[2]}", middle + _FILL[3]


def _tokenizer(texts, template):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<|im_end|>", *_FILL],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    plain = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|im_end|>")
    return with_template(plain, template)


def save_agent(folder):
    return save_trained(folder, TEMPLATE.read_text("utf-8"), _examples, context=2048)


def save_trained(folder, template, examples_for, context):
    """Saves a model, without its template, that knows the pairs of `examples_for(tokenizer)`."""
    examples = list(dict.fromkeys(examples_for(_tokenizer([""], template))))
    tokenizer = _tokenizer(map("".join, examples), template)
    rows = [(tokenizer.encode(p)[-REACH:], tokenizer.encode(reply)) for p, reply in examples]
    width = max(len(prompt + reply) for prompt, reply in rows)
    ids = torch.tensor([(p + reply + [0] * width)[:width] for p, reply in rows])
    labels = torch.tensor([([-100] * len(p) + r + [-100] * width)[1:width] for p, r in rows])
    torch.manual_seed(0)
    model = MistralForCausalLM(
        MistralConfig(
            vocab_size=len(tokenizer),
            hidden_size=64,
            intermediate_size=128,
            num_hidden_layers=_LAYERS,
            num_attention_heads=4,
            num_key_value_heads=4,
            sliding_window=_WINDOW,
            max_position_embeddings=context,
            bos_token_id=None,
            eos_token_id=tokenizer.eos_token_id,
        )
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=4e-3)
    for _ in range(1500):
        logits = model(ids).logits[:, :-1].transpose(1, 2)
        losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
        if losses.max() < 0.2:  # every token wins by so much that rounding cannot change it
            break
        optimizer.zero_grad()
        losses.square().mean().sqrt().backward()
        optimizer.step()
    assert losses.max() < 0.2
    model.save_pretrained(folder)
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    return folder
