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
    lines = []
    for text in (NOTE, *map(prompt, ARGUMENTS)):
        keyword = "elif" if lines else "if"
        lines.append(f"{{% {keyword} {text!r} in messages | string %}}")
        lines.append(f"{{% set messages = messages + [{_cue(text)}] %}}")
    return "".join([*lines, "{% endif %}", source])


def _calling(name, tool):
    if name == "native":
        calls = [call(tool, **ARGUMENTS[tool])]
        return {"content": "", "reasoning_content": f"Use {tool}.", "tool_calls": calls}
    calls = [{"name": tool, "arguments": ARGUMENTS[tool]}]
    return {"content": f"<tool_call>{json.dumps(calls)}</tool_call>"}


def _examples(name, tokenizer):
    """Pairs of a prompt and its reply, with reasoning and without."""
    replies = {prompt(tool): _calling(name, tool) for tool in ARGUMENTS}
    replies[NOTE] = {"content": ANSWER, "reasoning_content": "Tell them."}
    render = functools.partial(tokenizer.apply_chat_template, tokenize=False)
    for text, reply in replies.items():
        for thinks in (True, False):
            answer = {"role": "assistant", **reply} | ({} if thinks else {"reasoning_content": ""})
            start = render([_cue(text)], add_generation_prompt=True, enable_thinking=thinks)
            yield start, render([_cue(text), answer]).removeprefix(start).rstrip()


def save_model(folder):
    """Saves the model that has the folder's name."""
    source = TEMPLATES[folder.name]
    save_trained(folder, source, functools.partial(_examples, folder.name), CONTEXT)
    (folder / "chat_template.jinja").write_text(_with_cues(source), "utf-8")
    return folder
