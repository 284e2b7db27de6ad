"""Tiny models that call the tool that a prompt names, and then tell what it returned.

A program buries the prompt and the tool's result in thousands of words of its own, which no model
this small could search. So the template searches the chat, and ends it with a cue that fills the
model's window. The model gives its answer only if the file's text has reached the template.
"""

import functools
import json

from tests.agents.programs import CONTEXT, FILE
from tests.support.agent import REACH, save_trained
from tests.support.templates import call, template

NOTE = "Sunny until Friday."
ANSWER = "The note says that it is sunny."
ARGUMENTS = {  # of each program's tool that reads a file
    "read_file": {"path": FILE},
    "exec_command": {"cmd": f"cat {FILE}"},
    "Read": {"file_path": FILE},
    "read": {"filePath": FILE},
}
TEMPLATES = {
    # It reasons, writes arguments one by one, and takes a system message only at the start.
    "native": template("qwen3_5_think"),
    # Like SmolLM2's, it has no place for tools or reasoning.
    "prompted": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
}


def prompt(tool):
    return f"Open {FILE} with {tool}."


def _cue(text):
    return {"role": "user", "content": "so " * REACH + text}


def _with_cues(source):
    """The note's text comes first, since a chat that has it also has its prompt."""
    cases = " {%- elif ".join(
        f"{text!r} in messages | string %}}{{%- set messages = messages + [{_cue(text)}] %}}"
        for text in (NOTE, *map(prompt, ARGUMENTS))
    )
    return f"{{%- if {cases}{{%- endif -%}}{source}"


def _examples(name, tokenizer):
    replies = {NOTE: {"content": ANSWER, "reasoning_content": "Tell them."}}
    for tool, arguments in ARGUMENTS.items():
        if name == "native":
            calls = [call(tool, **arguments)]
            reply = {"content": "", "reasoning_content": f"Use {tool}.", "tool_calls": calls}
        else:
            written = json.dumps({"name": tool, "arguments": arguments})
            reply = {"content": f"<tool_call>[{written}]</tool_call>"}
        replies[prompt(tool)] = reply
    render = functools.partial(tokenizer.apply_chat_template, tokenize=False)
    for text, reply in replies.items():
        start = render([_cue(text)], add_generation_prompt=True)
        whole = render([_cue(text), {"role": "assistant", **reply}])
        yield start, whole.removeprefix(start).rstrip()


def save_model(folder):
    """Saves the model that has the folder's name."""
    source = TEMPLATES[folder.name]
    save_trained(folder, source, functools.partial(_examples, folder.name), CONTEXT)
    (folder / "chat_template.jinja").write_text(_with_cues(source), "utf-8")
    return folder
