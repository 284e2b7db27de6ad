"""How each family of models writes its reasoning and its tool calls, as data.

A format is described twice. Its `field` reads calls, and is lenient, because a free model varies
its spacing. It is the `tool_calls` field of a transformers response template. Its `spelling` has
the exact text that the family's chat template writes, which a guide makes the model write too.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

# The white space around markup belongs to it. The bound keeps a search through a long run linear.
SPACE = r"\s{0,16}"


class ReasoningTags(NamedTuple):
    open: str
    close: str


REASONING_TAGS = (
    ReasoningTags("<think>", "</think>"),  # Qwen, DeepSeek, GLM and most others
    ReasoningTags("[THINK]", "[/THINK]"),  # Mistral
    ReasoningTags("<seed:think>", "</seed:think>"),
    ReasoningTags("<|channel>thought", "<channel|>"),  # Gemma 4
)


@dataclass(frozen=True)
class Pairs:
    """Arguments written one by one: before_key KEY after_key VALUE after_value."""

    before_key: str
    after_key: str
    after_value: str = ""
    separator: str = ""
    quote: str = ""  # around a string; any other value is written as JSON
    has_escapes: bool = False  # a string has Python's escapes, and may also be written as JSON
    key: str = r"[^<>\n]{1,256}"  # a pattern for the keys that can be read back
    is_sorted: bool = False  # by key; if not, they are in the schema's order


@dataclass(frozen=True)
class Spelling:
    """Two calls are: opener before NAME middle ARGUMENTS between NAME middle ARGUMENTS after."""

    opener: str  # once the model has written this, it is making a call
    before: str
    middle: str
    between: str | None  # None if a reply can hold only one call
    after: str
    pairs: Pairs | None = None  # None if the arguments are a JSON object
    whole_reply: bool = False  # the opener counts only at the start of a reply
    lookalike: str | None = None  # a pattern for other text that `field` takes for an opener


@dataclass(frozen=True)
class ToolFormat:
    field: dict[str, Any]
    spelling: Spelling | None  # None for a checkpoint's own response template, which only reads
    argument_tags: tuple[str, str] | None = None  # patterns around a value that has no quotes


_NAME = r"(?P<name>[\w.-]{1,128})"
_PYTHON_NAME = r"(?a)[A-Za-z_]\w*(?:[-.]\w+)*"
_NAMED = {"function": {"name": "{name}", "arguments": "{content}"}}
_GLM_FIELD = {
    "open_pattern": rf"{SPACE}<tool_call>{SPACE}{_NAME}",
    "close_pattern": rf"</tool_call>{SPACE}",
    "content": "xml-inline",
    "transform": _NAMED,
}
_GLM_TAGS = (r"<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>", "</arg_value>")
_GLM = Spelling(
    opener="<tool_call>",
    before="",
    middle="",
    between="</tool_call><tool_call>",
    after="</tool_call>",
    pairs=Pairs("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
)

TOOL_FORMATS = {  # by the name that --tool-format gives
    "hermes": ToolFormat(  # also Qwen 2.5 and 3, Granite 4 and SmolLM3
        {
            "open_pattern": rf"{SPACE}<tool_call>",
            # The second ends a call that was never closed, where the next one begins.
            "close_pattern": rf"(?<=\n|\}} ?)</tool_call>{SPACE}|(?=<tool_call>\n)",
            "content": "json",
        },
        Spelling(
            opener="<tool_call>",
            before='\n{"name": "',
            middle='", "arguments": ',
            between='}\n</tool_call>\n<tool_call>\n{"name": "',
            after="}\n</tool_call>",
        ),
    ),
    "qwen-xml": ToolFormat(  # Qwen3-Coder, Qwen 3.5 and later, and Nemotron 3
        {
            "open_pattern": rf"{SPACE}(?:<tool_call>{SPACE})?<function={_NAME}>",
            "close_pattern": rf"</function>{SPACE}(?:</tool_call>{SPACE}|\Z|(?=<function=))"
            r"|(?=<tool_call>\n<function=)",
            "content": "xml-inline",
            "transform": _NAMED,
        },
        Spelling(
            opener="<tool_call>",
            before="\n<function=",
            middle=">\n",
            between="</function>\n</tool_call>\n<tool_call>\n<function=",
            after="</function>\n</tool_call>",
            pairs=Pairs("<parameter=", ">\n", "\n</parameter>\n"),
            lookalike="<function=",
        ),
        (r"<parameter=(?P<key>[^>\n]{1,256})>\n?", r"\n?</parameter>"),
    ),
    "llama3": ToolFormat(  # the reply is bare JSON
        {
            "open_pattern": rf"\A{SPACE}(?:<\|python_tag\|>)?"
            rf'(?=\{{{SPACE}(?:"type": ?"function",{SPACE})?"name": ?"[\w.-]{{1,128}}",{SPACE}'
            r'"(?:parameters|arguments)":)',
            "content": "json",
        },
        Spelling(
            opener='{"name"',
            before=': "',
            middle='", "parameters": ',
            between=None,
            after="}",
            whole_reply=True,
            lookalike=rf'(?:<\|python_tag\|>)?\{{{SPACE}"(?:name|type)"',
        ),
    ),
    "mistral": ToolFormat(  # from Mistral Small 3.2 on
        {
            "open_pattern": rf"{SPACE}\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w{{0,64}})?\[ARGS\]",
            "close_pattern": r"(?=\[TOOL_CALLS\])",
            "content": "json",
            "transform": _NAMED,
        },
        Spelling("[TOOL_CALLS]", "", "[ARGS]", "[TOOL_CALLS]", ""),
    ),
    "mistral-list": ToolFormat(  # Mistral 7B v0.3, Nemo and Small 3.1
        {
            "open_pattern": rf"{SPACE}\[TOOL_CALLS\]",
            "close_pattern": r"(?=\[TOOL_CALLS\])",
            "content": "json",
        },
        Spelling("[TOOL_CALLS]", '[{"name": "', '", "arguments": ', '}, {"name": "', "}]"),
    ),
    "glm": ToolFormat(_GLM_FIELD, _GLM, _GLM_TAGS),  # from GLM 4.7 on
    "glm-lines": ToolFormat(  # GLM 4.5 and 4.6
        _GLM_FIELD,
        replace(
            _GLM,
            middle="\n",
            between="</tool_call>\n<tool_call>",
            pairs=Pairs("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
        ),
        _GLM_TAGS,
    ),
    "lfm": ToolFormat(  # a list of Python calls
        {
            "open_pattern": rf"{SPACE}<\|tool_call_start\|>",
            "close_pattern": rf"<\|tool_call_end\|>{SPACE}",
            "content": "python-call-list",
        },
        Spelling(
            opener="<|tool_call_start|>",
            before="[",
            middle="(",
            between="), ",
            after=")]<|tool_call_end|>",
            pairs=Pairs("", "=", separator=", ", quote="'", has_escapes=True, key=_PYTHON_NAME),
        ),
    ),
    "gemma4": ToolFormat(
        {
            "open_pattern": rf"{SPACE}<\|tool_call>call:{_NAME}",
            "close_pattern": rf"<tool_call\|>{SPACE}",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
            "transform": _NAMED,
        },
        Spelling(
            opener="<|tool_call>",
            before="call:",
            middle="{",
            between="}<tool_call|><|tool_call>call:",
            after="}<tool_call|>",
            pairs=Pairs("", ":", separator=",", quote='<|"|>', key=r"\w+", is_sorted=True),
        ),
    ),
    "hermes-list": ToolFormat(  # SmolLM2, and any model whose template has no place for tools
        {
            "open_pattern": rf"{SPACE}<tool_call>",
            "close_pattern": rf"</tool_call>{SPACE}",
            "content": "json",
        },
        Spelling(
            "<tool_call>", '[{"name": "', '", "arguments": ', '}, {"name": "', "}]</tool_call>"
        ),
    ),
}


def recognize(sample: str, name: str, key: str) -> ToolFormat | None:
    """The format of a rendered chat that calls the function `name` with the argument `key`."""
    spelled = [(known, known.spelling) for known in TOOL_FORMATS.values() if known.spelling]
    for known, spelling in spelled:
        pairs = spelling.pairs or Pairs('{"', '"')
        start = spelling.opener + spelling.before + name + spelling.middle
        if start + pairs.before_key + key + pairs.after_key in sample:
            return known
    compact = "".join(sample.split())  # some templates space a call differently, or add its id
    for known, spelling in spelled:
        if not spelling.whole_reply and (
            "".join((spelling.opener + spelling.before + name).split()) in compact
        ):
            return known
    # Others print no calls, and only name the markup, as when they tell the model how to call.
    for known, spelling in () if name in sample else spelled:
        if not spelling.whole_reply and spelling.opener in sample:
            return known
    return None
