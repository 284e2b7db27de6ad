"""What a client asks for, whichever contract it speaks. Building a Request validates it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, TypeVar, cast, get_args

from . import chat, rules
from .chat import Effort, Json
from .errors import RequestError, brief, suggest
from .images import Image, check_amount, gather, sources
from .rules import Rule, check_limit, choice, flag, integer, many, number, text
from .vectors import MAX_EMBEDDING_BYTES, Vectors, finite_vectors

MAX_ROWS = 128
MAX_SEQUENCES = 256  # rows times sequences or beams, in one call
MAX_PROMPT_BYTES = 8 << 20  # a model lowers this to suit its context
MAX_PROMPT_TOKENS = 1 << 21
MAX_FILES = 1024
MAX_STOPS = 64
MAX_BAD_WORDS = 1024
MAX_WORD_BYTES = 1024
MAX_BIASES = 4096
MAX_GUIDE_BYTES = 128 << 10
MAX_BANNED_BYTES = 256 << 10  # of bad words, or ids of bad sequences, over all rows
# Each sequence works through its own copy of a guide at every step, on the engine's thread.
MAX_GUIDE_WORK = 1 << 20  # a guide's bytes times the sequences that follow it
MAX_TOP = 20
MAX_BEAMS = 32
MAX_NGRAM = 128
INT32_MAX = 2**31 - 1

T = TypeVar("T")
Ids = tuple[int, ...]
_token = integer(0, INT32_MAX)
_word = text(MAX_WORD_BYTES)
_phrase = many(_token, MAX_WORD_BYTES)


class Sampling(NamedTuple):
    """The fields of a Request that shape a random draw. A request's 0 means these defaults."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


# What a request can take from the checkpoint's generation config, beyond what every request does:
# its special tokens, its bad words, and its sampling values for fields that are None. All are
# fields of a Request, except `token_biases` and `forced_tokens`. See frontend/defaults.py.
_WORDING = ("no_repeat_ngram_size", "stop_words", "token_biases")
_SEARCH = ("beam_width", "num_return_sequences", "length_penalty", "early_stopping", "top_k")
WHOLE_CONFIG = (*_WORDING, *_SEARCH, "max_tokens", "min_tokens", "forced_tokens")

# The model's own distribution: the defaults of clients that ignore the generation config.
UNSHAPED: dict[str, Any] = {
    **Sampling(temperature=1)._asdict(),
    "repetition_penalty": 1,
    "inherits": (),
}


def _files(name: str, value: Any) -> tuple[tuple[str, ...], ...]:
    def pair(name: str, file: Any) -> tuple[str, ...]:
        if not isinstance(file, list | tuple) or len(file) != 2:
            raise RequestError(name, f"each must be a name and a text, got {brief(file)}")
        return text(4096)(name, file[0]), text(MAX_PROMPT_BYTES)(name, file[1])

    return many(pair, MAX_FILES)(name, value)


def _biases(name: str, value: Any) -> dict[int, float]:
    biases = rules.json_object(name, value)
    check_limit(name, "has {} entries", len(biases), MAX_BIASES)
    for key in map(str, biases):
        if not (key.isdecimal() and len(key) < 11):
            raise RequestError(name, f"keys must be token ids from 0 up, got {brief(key)}")
    return {int(key): number(-100, 100)(name, bias) for key, bias in biases.items()}


def _early_stopping(name: str, value: Any) -> bool | str:
    if isinstance(value, bool):
        return value
    if value != "never":
        raise RequestError(name, f'must be true, false or "never", got {brief(value)}')
    return "never"


def _is(rule: Rule[Any], default: T) -> T:
    return field(default=default, metadata={"rule": rule})


@dataclass
class Request:
    """One prompt and its settings. Names are those of the native contract; None is unset."""

    text_input: str | None = _is(text(MAX_PROMPT_BYTES), None)
    messages: tuple[Json, ...] | None = _is(chat.messages, None)
    input_ids: Ids | None = _is(many(_token, MAX_PROMPT_TOKENS), None)
    input_embeddings: Vectors | None = _is(finite_vectors, None)
    images: tuple[Image, ...] = _is(sources, ())  # with those of `messages`, in the prompt's order
    lora_name: str = _is(text(256), "")
    suffix: str = _is(text(MAX_PROMPT_BYTES), "")
    add_special_tokens: bool = _is(flag, True)  # to a text prompt, as its tokenizer does
    truncate_prompt_tokens: int | None = _is(integer(-1, INT32_MAX), None)  # -1 is what fits
    token_healing: bool = _is(flag, False)
    tokenize_only: bool = _is(flag, False)  # answer with the prompt's ids, and generate nothing
    inherits: tuple[str, ...] = _is(many(choice(*WHOLE_CONFIG), len(WHOLE_CONFIG)), _WORDING)

    tools: tuple[Json, ...] = _is(chat.tools, ())
    tool_choice: str | Json = _is(chat.tool_choice, "auto")
    parallel_tool_calls: bool = _is(flag, True)
    return_reasoning: bool = _is(flag, False)
    reasoning_effort: str = _is(choice("", *get_args(Effort)), "")
    chat_template_kwargs: Json | None = _is(chat.template_kwargs, None)
    add_generation_prompt: bool | None = _is(flag, None)
    continue_final_message: bool = _is(flag, False)

    # An editor's request. `text_input` and `suffix` are the text before and after its cursor.
    infill: bool = _is(flag, False)
    line: str = _is(text(MAX_PROMPT_BYTES), "")  # the cursor's line so far, if sent apart
    files: tuple[tuple[str, ...], ...] = _is(_files, ())  # other files, each a name and a text
    min_indent: int = _is(integer(0, 1024), 0)  # a new line with less ends the text
    line_stop_seconds: float = _is(number(0, 86400), 0.0)  # after this, so does any new line

    max_tokens: int | None = _is(integer(0, INT32_MAX), None)
    fill_context: bool = _is(flag, False)  # an unset max_tokens is the rest of the context
    clip_max_tokens: bool = _is(flag, False)  # one that exceeds the context is lowered to fit
    min_tokens: int = _is(integer(0, INT32_MAX), 0)
    ignore_eos: bool = _is(flag, False)
    end_id: int | None = _is(integer(-1, INT32_MAX), None)
    stop_words: tuple[str, ...] = _is(many(_word, MAX_STOPS), ())
    stop_token_ids: Ids = _is(many(_token, MAX_STOPS), ())
    stop_sequences: tuple[Ids, ...] = _is(many(_phrase, MAX_STOPS), ())

    do_sample: bool | None = _is(flag, None)
    temperature: float | None = _is(number(0, 100), None)
    top_p: float | None = _is(number(0, 1), None)
    min_p: float | None = _is(number(0, 1), None)
    top_k: int | None = _is(integer(0, INT32_MAX), None)
    seed: int | None = _is(integer(0, 2**64 - 1), None)
    repetition_penalty: float | None = _is(number(0, 100), None)
    presence_penalty: float = _is(number(-2, 2), 0.0)
    frequency_penalty: float = _is(number(-2, 2), 0.0)
    no_repeat_ngram_size: int = _is(integer(0, MAX_NGRAM), 0)
    logit_bias: dict[int, float] | None = _is(_biases, None)
    bad_words: tuple[str, ...] = _is(many(_word, MAX_BAD_WORDS), ())
    bad_sequences: tuple[Ids, ...] = _is(many(_phrase, MAX_BAD_WORDS), ())

    num_return_sequences: int | None = _is(integer(1, MAX_SEQUENCES), None)
    beam_width: int = _is(integer(1, MAX_BEAMS), 1)
    length_penalty: float = _is(number(-10, 10), 1.0)
    early_stopping: bool | str = _is(_early_stopping, False)
    guided_decoding_guide_type: str = _is(
        choice("", "json", "json_schema", "regex", "ebnf_grammar"), ""
    )
    guided_decoding_guide: str = _is(text(MAX_GUIDE_BYTES), "")

    stream: bool = _is(flag, False)
    exclude_input_in_output: bool = _is(flag, True)
    skip_special_tokens: bool = _is(flag, True)
    return_log_probs: bool = _is(flag, False)
    return_prompt_log_probs: bool = _is(flag, False)
    return_hidden_states: bool = _is(flag, False)
    num_top_log_probs: int = _is(integer(0, MAX_TOP), 0)
    describe_tokens: bool = _is(flag, False)  # fill Token.rank and Output.pieces
    stream_calls: bool = _is(flag, False)  # fill Output.call_parts, in a stream
    cache_salt: str = _is(text(256), "")
    timeout_seconds: float | None = _is(number(0.001, 86400), None)

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            if value is not _DEFAULTS[name] and value is not None:
                setattr(self, name, _RULES[name](name, value))
        self._check_prompt()
        self._check_embeddings()
        self._check_chat()
        self._check_healing()
        self._check_sampling()
        self._check_beams()
        self._check_guide()
        self.messages, self.images = gather(self.messages, self.images)

    @classmethod
    def of(cls, values: Mapping[str, Any], also_known: Iterable[str] = ()) -> "Request":
        """Build from untrusted names. None leaves a field at its default, or to `inherits`."""
        for name in values.keys() - _RULES.keys():
            raise RequestError(
                name[:64], f"is not a known input; {suggest(name, [*_RULES, *also_known])}"
            )
        given = {name: value for name, value in values.items() if value is not None}
        request = cls(**given)
        request.inherits = tuple(name for name in request.inherits if name not in given)
        return request

    def changed(self) -> dict[str, Any]:
        """The fields that differ from their defaults: what `of` needs to rebuild this request."""
        values = vars(self)
        return {name: values[name] for name, usual in _DEFAULTS.items() if values[name] != usual}

    def size(self) -> int:
        """About how many bytes it holds, which tells the cost of tokenizing or sending it."""
        without_images = self.changed() | {"images": ()}
        return len(repr(without_images)) + sum(map(len, self.images)) + self.embedding_bytes

    @property
    def embedding_bytes(self) -> int:
        return len(self.input_embeddings.data) if self.input_embeddings else 0

    @property
    def num_outputs(self) -> int:
        return self.num_return_sequences or self.beam_width

    @property
    def num_sequences(self) -> int:
        """How many sequences run at once."""
        return max(self.num_outputs, self.beam_width)

    @property
    def prompt_field(self) -> str:
        return next(name for name in _PROMPTS if getattr(self, name) is not None)

    @property
    def callable_tools(self) -> tuple[Json, ...]:
        """The tools that `tool_choice` lets the model call."""
        if isinstance(self.tool_choice, dict):
            names = chat.chosen_names(self.tool_choice)
            return tuple(tool for tool in self.tools if tool["function"]["name"] in names)
        return () if self.tool_choice == "none" else self.tools

    @property
    def must_call(self) -> bool:
        if isinstance(self.tool_choice, dict) and self.tool_choice["type"] == "allowed_tools":
            return bool(self.tool_choice["allowed_tools"]["mode"] == "required")
        return self.tool_choice not in ("auto", "none")

    @property
    def allows_several_calls(self) -> bool:
        """A named function is called exactly once."""
        is_named = isinstance(self.tool_choice, dict) and self.tool_choice["type"] == "function"
        return self.parallel_tool_calls and not is_named

    @property
    def guided_tools(self) -> tuple[Json, ...]:
        """The callable tools, if a guide has to hold the reply to them."""
        tools = self.callable_tools
        strict = any(tool["function"].get("strict") for tool in tools)
        limited = self.must_call or not self.parallel_tool_calls or len(tools) < len(self.tools)
        return tools if strict or limited or self.guided_decoding_guide_type else ()

    holds_calls = False  # no input: the input processor sets it, as text/held_calls.py explains
    dialect = cast(Any, None)  # no input either: frontend/dialects.py sets it for lora_folder

    @property
    def is_guided(self) -> bool:
        return bool(self.guided_decoding_guide_type or self.guided_tools or self.holds_calls)

    def check_beam_settings(self) -> None:
        """For after the checkpoint's defaults are in, as only they may tell if there are beams."""
        if self.beam_width > 1:
            return
        if self.length_penalty not in (0, 1):
            problem = f"must be 0 or 1 without beam search, got {self.length_penalty}"
            raise RequestError("length_penalty", problem)
        if self.early_stopping:
            problem = f"must be false without beam search, got {brief(self.early_stopping)}"
            raise RequestError("early_stopping", problem)

    def _check_prompt(self) -> None:
        given = [name for name in _PROMPTS if getattr(self, name) is not None]
        if len(given) != 1:
            got = " and ".join(given) or "none"
            raise RequestError(
                "text_input", f"send exactly one of {', '.join(_PROMPTS)}, got {got}"
            )
        for name in ("suffix", "infill", "token_healing"):
            if getattr(self, name) and self.text_input is None:
                raise RequestError(name, "needs a text prompt")
        for name in ("line", "files"):
            if getattr(self, name) and not self.infill:
                raise RequestError(name, "needs infill")
        for name in ("suffix", "infill"):
            if getattr(self, name) and self.images:
                raise RequestError(name, "cannot be used with images")
        if self.truncate_prompt_tokens == 0:
            raise RequestError("truncate_prompt_tokens", "must be -1, or at least 1, got 0")

    def _check_embeddings(self) -> None:
        if self.input_embeddings is None:
            return
        need_ids = {
            "images": self.images,
            "truncate_prompt_tokens": self.truncate_prompt_tokens,
            "tokenize_only": self.tokenize_only,
            "return_prompt_log_probs": self.return_prompt_log_probs,
            "exclude_input_in_output": not self.exclude_input_in_output,
        }
        for name in filter(need_ids.get, need_ids):
            raise RequestError(name, "needs a prompt of text or ids, not input_embeddings")
        if self.max_tokens == 0 and not self.return_hidden_states:
            problem = "with input_embeddings, it can be 0 only for return_hidden_states"
            raise RequestError("max_tokens", problem)

    def _check_chat(self) -> None:
        if self.messages is None:
            for name in _CHAT_ONLY:
                if getattr(self, name):
                    raise RequestError(name, "needs messages")
        elif self.continue_final_message and self.add_generation_prompt:
            raise RequestError("continue_final_message", "contradicts add_generation_prompt")
        if isinstance(self.tool_choice, dict):
            known = {tool["function"]["name"] for tool in self.tools}
            for name in chat.chosen_names(self.tool_choice):
                if name not in known:
                    raise RequestError("tool_choice", f"the function {brief(name)} is not in tools")
        if self.must_call and not self.callable_tools:
            lack = "it allows no tool" if self.tools else "there are no tools"
            problem = f"asks for a call, but {lack}; got {brief(self.tool_choice)}"
            raise RequestError("tool_choice", problem)

    def _check_healing(self) -> None:
        clashes = {
            "beams": self.beam_width > 1,
            "a guide": self.guided_decoding_guide_type,
            "a scored prompt": self.return_prompt_log_probs or self.max_tokens == 0,
        }
        for name in filter(clashes.get, clashes) if self.token_healing else ():
            raise RequestError("token_healing", f"cannot be used with {name}")

    def _check_sampling(self) -> None:
        if self.temperature is not None and self.do_sample not in (None, self.temperature > 0):
            problem = f"{self.do_sample} contradicts temperature {self.temperature}"
            raise RequestError("do_sample", problem)

    def _check_beams(self) -> None:
        if self.beam_width == 1:
            return
        if self.num_outputs > self.beam_width:
            problem = f"must be at most beam_width ({self.beam_width}), got {self.num_outputs}"
            raise RequestError("num_return_sequences", problem)
        clashes = {
            "stream": self.stream,
            "do_sample": self.do_sample,
            **{n: getattr(self, n) not in (None, 0, UNSHAPED[n]) for n in Sampling._fields},
            "top_k": self.top_k not in (None, 0, 1),
            "max_tokens": self.max_tokens == 0,
            "return_hidden_states": self.return_hidden_states,
        }
        if self.is_guided:
            problem = f"a guide cannot be used with beam_width {self.beam_width}"
            raise RequestError(
                "tools" if self.guided_tools else "guided_decoding_guide_type", problem
            )
        for name in filter(clashes.get, clashes):
            problem = f"cannot be {brief(getattr(self, name))} with beam_width {self.beam_width}"
            raise RequestError(name, problem)

    def _check_guide(self) -> None:
        kind = self.guided_decoding_guide_type
        guide = self.guided_decoding_guide
        if guide and kind in ("", "json"):
            problem = f"must be json_schema, regex or ebnf_grammar to use a guide, got {kind!r}"
            raise RequestError("guided_decoding_guide_type", problem)
        if not guide and kind not in ("", "json"):
            raise RequestError("guided_decoding_guide", f"is required for the guide type {kind}")
        for name in ("min_tokens", "ignore_eos"):
            if self.is_guided and getattr(self, name):
                raise RequestError(name, "cannot be used with a guide, which decides where to end")


_RULES: dict[str, Rule[Any]] = {f.name: f.metadata["rule"] for f in fields(Request)}
_DEFAULTS = {f.name: f.default for f in fields(Request)}
_PROMPTS = ("text_input", "messages", "input_ids", "input_embeddings")
_CHAT_ONLY = (
    *("tools", "return_reasoning", "reasoning_effort"),
    *("chat_template_kwargs", "add_generation_prompt", "continue_final_message"),
)


def check_call(requests: Sequence[Request]) -> None:
    """Check what the rows of one call must share, and their size together."""
    if not 1 <= len(requests) <= MAX_ROWS:
        raise RequestError("text_input", f"must have 1 to {MAX_ROWS} rows, got {len(requests)}")
    for name in ("stream", "tokenize_only"):
        if len({getattr(request, name) for request in requests}) > 1:
            raise RequestError(name, "must be the same in every row")
    by_beams = all(request.num_return_sequences is None for request in requests)
    count = "beam_width" if by_beams else "num_return_sequences"
    if len({request.num_outputs for request in requests}) > 1:
        raise RequestError(count, "must be the same in every row")
    num_sequences = sum(request.num_sequences for request in requests)
    bad_words = [word for request in requests for word in request.bad_words]
    check_limit("bad_words", "the rows have {} in all", len(bad_words), 4 * MAX_BAD_WORDS)
    check_limit(count, "the rows ask for {} sequences in all", num_sequences, MAX_SEQUENCES)
    check_amount("images", [image for request in requests for image in request.images])
    num_bytes = sum(request.embedding_bytes for request in requests)
    check_limit("input_embeddings", "the rows have {} bytes in all", num_bytes, MAX_EMBEDDING_BYTES)
    # More of these would take seconds to tokenize, or slow every step for everyone.
    num_bytes = sum(len(word.encode()) for word in bad_words)
    check_limit("bad_words", "the rows have {} bytes in all", num_bytes, MAX_BANNED_BYTES)
    num_ids = sum(len(ids) for request in requests for ids in request.bad_sequences)
    check_limit("bad_sequences", "the rows have {} ids in all", num_ids, MAX_BANNED_BYTES)
    guides = {
        "guided_decoding_guide": [len(r.guided_decoding_guide.encode()) for r in requests],
        "tools": [sum(len(repr(tool)) for tool in r.guided_tools) for r in requests],
    }
    for name, sizes in guides.items():
        work = sum(size * r.num_sequences for size, r in zip(sizes, requests, strict=True))
        check_limit(name, "its bytes times its sequences come to {}", work, MAX_GUIDE_WORK)
