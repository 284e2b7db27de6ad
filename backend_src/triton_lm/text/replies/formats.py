"""How each family of models writes its reasoning and its tool calls, as data.

A format is described twice. Its `field` reads calls, and is lenient, because a free model varies
its spacing. It is the `tool_calls` field of a transformers response template. Its `spelling` has
the exact text that the family's chat template writes, which a guide makes the model write too.
"""

import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from .channels import Channels

# The white space around markup belongs to it. The bound keeps a search through a long run linear.
SPACE = r"\s{0,16}"
# In a spelling's `middle`, these stand for the function's name again, and for the call's number.
SAME_NAME = "{name}"
NUMBER = "{number}"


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
    after_json_key: str | None = None  # in place of `after_key`, if the value is not a string
    if_none: str = ""  # what may stand in place of no arguments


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
    json_space: str = " "  # after a comma or a colon
    variant: "Spelling | None" = None  # another way to begin a call, which the model may prefer

    def head(self, name: str, number: str = "0") -> str:
        """From a function's name to its arguments."""
        return name + self.middle.replace(SAME_NAME, name).replace(NUMBER, number)


@dataclass(frozen=True)
class ToolFormat:
    field: dict[str, Any]
    spelling: Spelling | None  # None for a checkpoint's own response template, which only reads
    argument_tags: tuple[str, str] | None = None  # patterns around a value that has no quotes
    channels: Channels | None = None  # None if a reply is one message


class Section(NamedTuple):
    """The tags around all of a reply's calls, and around each one."""

    begin: str
    call_begin: str
    call_end: str
    end: str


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
_DEEPSEEK = Section(
    "<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>"
)
_KIMI = Section(
    "<|tool_calls_section_begin|>",
    "<|tool_call_begin|>",
    "<|tool_call_end|>",
    "<|tool_calls_section_end|>",
)
_START = r"<\|start\|>\w{0,16}"
_HEADER_WORDS = r"(?:[\w .=-]|<\|channel\|>|<\|constrain\|>){0,200}"
_IN_HEADER = r"(?:(?!<\|start\|>)[^\n])"  # a broken header must not take in the next message
_ANY_HEADER = rf"{_START}(?:(?: to=|<\|){_IN_HEADER}{{0,256}}?(?:<\|message\|>|\Z)|(?: t?o?|<)\Z)?"


def _section(tags: Section, head: str, tail: str = "") -> dict[str, Any]:
    """The field of JSON calls in a section. `head` and `tail` are patterns around the arguments."""
    begin, call_begin, call_end, end = map(re.escape, tags)
    return {
        "open_pattern": rf"{SPACE}(?:{begin}{SPACE})?{call_begin}{SPACE}{head}",
        "close_pattern": rf"{tail}{call_end}{SPACE}(?:{end}{SPACE}|\Z|(?={call_begin}))",
        "content": "json",
        "transform": _NAMED,
    }


def _invoke(block: str, prefix: str = "", marks_strings: bool = False) -> ToolFormat:
    """<BLOCK><invoke name="f"><parameter name="a">1</parameter></invoke></BLOCK>, on several lines.

    `prefix` comes before the names of the inner tags.
    """
    invoke = f'<{prefix}invoke name="'
    invoke_end = f"</{prefix}invoke>"
    parameter = f'<{prefix}parameter name="'
    parameter_end = f"</{prefix}parameter>"
    pairs = Pairs(parameter, '">', f"{parameter_end}\n", key=r'[^"<>\n]{1,256}')
    if marks_strings:
        pairs = replace(
            pairs, after_key='" string="true">', after_json_key='" string="false">', if_none="\n"
        )
    return ToolFormat(
        {
            "open_pattern": rf'{SPACE}(?:<{block}>{SPACE})?{invoke}{_NAME}">',
            "close_pattern": rf"{invoke_end}{SPACE}(?:</{block}>{SPACE}|\Z|(?={invoke}))",
            "content": "xml-inline",
            "transform": _NAMED,
        },
        Spelling(
            opener=f"<{block}>",
            before=f"\n{invoke}",
            middle='">\n',
            between=f"{invoke_end}\n{invoke}",
            after=f"{invoke_end}\n</{block}>",
            pairs=pairs,
            lookalike=f"<{prefix}invoke",
        ),
        (rf'{parameter}(?P<key>{pairs.key})"(?: string="(?:true|false)")?>', parameter_end),
    )


_ATEM = _invoke("atem:function_calls", "atem:")
assert _ATEM.spelling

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
    "deepseek-v3": ToolFormat(  # also R1
        _section(_DEEPSEEK, rf"function<｜tool▁sep｜>{_NAME}{SPACE}```json", f"```{SPACE}"),
        Spelling(
            opener=_DEEPSEEK.begin,
            before=f"{_DEEPSEEK.call_begin}function<｜tool▁sep｜>",
            middle="\n```json\n",
            between=f"\n```{_DEEPSEEK.call_end}\n{_DEEPSEEK.call_begin}function<｜tool▁sep｜>",
            after=f"\n```{_DEEPSEEK.call_end}{_DEEPSEEK.end}",
            lookalike=_DEEPSEEK.call_begin,
        ),
    ),
    "deepseek-v3.1": ToolFormat(
        _section(_DEEPSEEK, f"{_NAME}<｜tool▁sep｜>"),
        Spelling(
            opener=_DEEPSEEK.begin,
            before=_DEEPSEEK.call_begin,
            middle="<｜tool▁sep｜>",
            between=_DEEPSEEK.call_end + _DEEPSEEK.call_begin,
            after=_DEEPSEEK.call_end + _DEEPSEEK.end,
            lookalike=_DEEPSEEK.call_begin,
        ),
    ),
    "deepseek-v3.2": _invoke("｜DSML｜function_calls", "｜DSML｜", marks_strings=True),
    "deepseek-v4": _invoke("｜DSML｜tool_calls", "｜DSML｜", marks_strings=True),
    "deepseek-v4.1": _invoke("｜DSML｜ calls", "｜DSML｜ ", marks_strings=True),
    "kimi-k2": ToolFormat(
        _section(_KIMI, rf"(?:functions\.)?{_NAME}:\d{{1,9}}{SPACE}<\|tool_call_argument_begin\|>"),
        Spelling(
            opener=_KIMI.begin,
            before=f"{_KIMI.call_begin}functions.",
            middle=f":{NUMBER}<|tool_call_argument_begin|>",
            between=f"{_KIMI.call_end}{_KIMI.call_begin}functions.",
            after=_KIMI.call_end + _KIMI.end,
            lookalike=re.escape(_KIMI.call_begin),
        ),
    ),
    "minimax-m1": ToolFormat(
        {
            "open_pattern": rf"{SPACE}<tool_calls>",
            "close_pattern": rf"</tool_calls>{SPACE}",
            "content": "json",
        },
        Spelling(
            opener="<tool_calls>",
            before='\n{"name": "',
            middle='", "arguments": ',
            between='}\n{"name": "',
            after="}\n</tool_calls>",
        ),
    ),
    "minimax-m2": _invoke("minimax:tool_call"),
    "olmo3": ToolFormat(  # a Python call on each line
        {
            "open_pattern": rf"{SPACE}<function_calls>",
            "close_pattern": rf"</function_calls>{SPACE}",
            "content": "python-call-list",
            "content_args": {"on_lines": True},
        },
        Spelling(
            opener="<function_calls>",
            before="",
            middle="(",
            between=")\n",
            after=")</function_calls>",
            pairs=Pairs("", "=", separator=", ", quote='"', has_escapes=True, key=_PYTHON_NAME),
        ),
    ),
    "harmony": ToolFormat(  # gpt-oss
        {
            "open_pattern": rf"{_START}{_HEADER_WORDS} to=functions\.{_NAME}{_HEADER_WORDS}"
            r"<\|message\|>",
            "close_pattern": r"<\|call\|>|<\|end\|>|<\|return\|>",
            "content": "json",
            "transform": _NAMED,
        },
        Spelling(
            opener=" to=functions.",
            before="",
            middle="<|channel|>commentary json<|message|>",
            between=None,
            after="",
            variant=Spelling(
                opener="<|channel|>commentary to=functions.",
                before="",
                middle=" <|constrain|>json<|message|>",
                between=None,
                after="",
            ),
        ),
        channels=Channels(
            start="<|start|>assistant",
            end="<|end|>",
            turn_ends=("<|return|>", "<|call|>"),
            reasoning="<|channel|>analysis<|message|>",
            preamble="<|channel|>commentary<|message|>",
            answer="<|channel|>final<|message|>",
            reasoning_pattern=rf"{_START}{_HEADER_WORDS}<\|channel\|>analysis{_HEADER_WORDS}"
            r"<\|message\|>",
            any_pattern=_ANY_HEADER,
        ),
    ),
    "muse": replace(
        _ATEM,
        spelling=replace(
            _ATEM.spelling,
            opener=" to=",
            before="",
            middle=f'<|message|><atem:function_calls>\n<atem:invoke name="{SAME_NAME}">\n',
            between=f"{_ATEM.spelling.after}<|eom|><|start|>assistant to=",
        ),
        channels=Channels(
            start="<|start|>assistant",
            end="<|eom|>",
            turn_ends=("<|eot|>",),
            reasoning=" to=self<|message|>",
            preamble=" to=commentary<|message|>",
            answer=" to=user<|message|>",
            reasoning_pattern=rf"{_START} to=self<\|message\|>",
            any_pattern=_ANY_HEADER,
        ),
    ),
    "inkling": ToolFormat(
        {
            "open_pattern": r"<\|content_invoke_tool_json\|>"
            rf'\{{"name": ?"{_NAME}", ?"args":',
            "close_pattern": rf"\}}{SPACE}<\|end_message\|>{SPACE}",
            "content": "json",
            "transform": _NAMED,
        },
        Spelling(
            opener="",
            before="",
            middle=f'<|content_invoke_tool_json|>{{"name":"{SAME_NAME}","args":',
            between="}<|end_message|><|message_model|>",
            after="}<|end_message|>",
            json_space="",
        ),
        channels=Channels(
            start="<|message_model|>",
            end="<|end_message|>",
            turn_ends=("<|content_model_end_sampling|>",),
            reasoning="<|content_thinking|>",
            preamble="<|content_text|>",
            answer="<|content_text|>",
            reasoning_pattern=r"<\|message_model\|><\|content_thinking\|>",
            any_pattern=r"<\|message_model\|>"
            r"(?:[\w.-]{0,128}(?:(?=<\|content_invoke_tool_json\|>)|(?:<[|\w]{0,32})?\Z))?",
            closes_answer=True,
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
        start = spelling.opener + spelling.before + spelling.head(name)
        if start + pairs.before_key + key + pairs.after_key in sample:
            return known
    # What follows goes by the opener, which says too little in the other formats.
    spelled = [(known, how) for known, how in spelled if not (how.whole_reply or known.channels)]
    compact = "".join(sample.split())  # some templates space a call differently, or add its id
    for known, spelling in spelled:
        if "".join((spelling.opener + spelling.before + name).split()) in compact:
            return known
    # Others print no calls, and only name the markup, as when they tell the model how to call.
    for known, spelling in () if name in sample else spelled:
        if spelling.opener in sample:
            return known
    return None
