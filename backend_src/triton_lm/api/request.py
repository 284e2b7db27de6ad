"""What a client asks for, whichever contract it speaks. Building a Request validates it."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, TypeVar

from . import rules
from .errors import RequestError, brief, suggest
from .rules import Rule, choice, flag, integer, many, number, text

MAX_ROWS = 128
MAX_SEQUENCES = 256  # rows times sequences or beams, in one call
MAX_PROMPT_BYTES = 8 << 20  # a model lowers this to suit its context
MAX_PROMPT_TOKENS = 1 << 21
MAX_MESSAGES = 4096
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


# The model's own distribution: the defaults of clients that ignore the generation config.
UNSHAPED: dict[str, Any] = {**Sampling(temperature=1)._asdict(), "repetition_penalty": 1}


def _messages(name: str, value: Any) -> tuple[dict[str, Any], ...]:
    if isinstance(value, str | bytes):
        value = rules.parse_json(name, value)
    messages = many(_message, MAX_MESSAGES)(name, value)
    if not messages:
        raise RequestError(name, "must hold at least one message")
    return messages


def _message(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict) or not isinstance(value.get("role"), str):
        raise RequestError(name, f"each needs a role and a content, got {brief(value)}")
    content = value.get("content")
    if isinstance(content, list):
        for part in content:
            if not isinstance(part, dict) or part.get("type") != "text":
                kind = part.get("type", part) if isinstance(part, dict) else part
                raise RequestError(name, f"only text parts are supported, got {brief(kind)}")
        content = "".join(text(MAX_PROMPT_BYTES)(name, part.get("text")) for part in content)
    if not isinstance(content, str):
        raise RequestError(name, f"each needs text as its content, got {brief(value)}")
    try:  # a template may print the role and any other key, and the relay must carry them
        rest = json.dumps({**value, "content": ""}, ensure_ascii=False, allow_nan=False)
    except ValueError:
        raise RequestError(name, f"numbers must be finite, got {brief(value)}") from None
    text(MAX_PROMPT_BYTES)(name, rest)
    return {**value, "content": text(MAX_PROMPT_BYTES)(name, content)}


def _biases(name: str, value: Any) -> dict[int, float]:
    biases = rules.json_object(name, value)
    if len(biases) > MAX_BIASES:
        raise RequestError(name, f"has {len(biases)} entries; the limit is {MAX_BIASES}")
    for key in map(str, biases):
        if not (key.isdecimal() and len(key) < 11):
            raise RequestError(name, f"keys must be token ids from 0 up, got {brief(key)}")
    return {int(key): number(-100, 100)(name, bias) for key, bias in biases.items()}


def _is(rule: Rule[Any], default: T) -> T:
    return field(default=default, metadata={"rule": rule})


@dataclass
class Request:
    """One prompt and its settings. Names are those of the native contract; None is unset."""

    text_input: str | None = _is(text(MAX_PROMPT_BYTES), None)
    messages: tuple[dict[str, Any], ...] | None = _is(_messages, None)
    input_ids: Ids | None = _is(many(_token, MAX_PROMPT_TOKENS), None)
    suffix: str = _is(text(MAX_PROMPT_BYTES), "")

    max_tokens: int | None = _is(integer(0, INT32_MAX), None)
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
    logit_bias: dict[int, float] | None = _is(_biases, None)
    bad_words: tuple[str, ...] = _is(many(_word, MAX_BAD_WORDS), ())
    bad_sequences: tuple[Ids, ...] = _is(many(_phrase, MAX_BAD_WORDS), ())

    num_return_sequences: int | None = _is(integer(1, MAX_SEQUENCES), None)
    beam_width: int = _is(integer(1, MAX_BEAMS), 1)
    length_penalty: float = _is(number(-10, 10), 1.0)
    guided_decoding_guide_type: str = _is(
        choice("", "json", "json_schema", "regex", "ebnf_grammar"), ""
    )
    guided_decoding_guide: str = _is(text(MAX_GUIDE_BYTES), "")

    stream: bool = _is(flag, False)
    exclude_input_in_output: bool = _is(flag, True)
    return_log_probs: bool = _is(flag, False)
    return_prompt_log_probs: bool = _is(flag, False)
    num_top_log_probs: int = _is(integer(0, MAX_TOP), 0)
    describe_tokens: bool = _is(flag, False)  # fill Token.rank and Output.pieces
    cache_salt: str = _is(text(256), "")
    timeout_seconds: float | None = _is(number(0.001, 86400), None)

    def __post_init__(self) -> None:
        for name, rule in _RULES.items():
            if (value := getattr(self, name)) is not None:
                setattr(self, name, rule(name, value))
        self._check_prompt()
        self._check_sampling()
        self._check_beams()
        self._check_guide()

    @classmethod
    def of(cls, values: Mapping[str, Any], also_known: Iterable[str] = ()) -> "Request":
        """Build from untrusted names. None leaves a field at its default."""
        for name in values.keys() - _RULES.keys():
            raise RequestError(
                name[:64], f"is not a known input; {suggest(name, [*_RULES, *also_known])}"
            )
        return cls(**{name: value for name, value in values.items() if value is not None})

    def changed(self) -> dict[str, Any]:
        """The fields that differ from their defaults: what `of` needs to rebuild this request."""
        return {f.name: v for f in fields(self) if (v := getattr(self, f.name)) != f.default}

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

    def _check_prompt(self) -> None:
        given = [name for name in _PROMPTS if getattr(self, name) is not None]
        if len(given) != 1:
            got = " and ".join(given) or "none"
            raise RequestError(
                "text_input", f"send exactly one of {', '.join(_PROMPTS)}, got {got}"
            )
        if self.suffix and self.text_input is None:
            raise RequestError("suffix", "needs a text prompt")

    def _check_sampling(self) -> None:
        if self.temperature is not None and self.do_sample not in (None, self.temperature > 0):
            problem = f"{self.do_sample} contradicts temperature {self.temperature}"
            raise RequestError("do_sample", problem)

    def _check_beams(self) -> None:
        if self.beam_width == 1:
            if self.length_penalty not in (0, 1):
                problem = f"must be 0 or 1 without beam search, got {self.length_penalty}"
                raise RequestError("length_penalty", problem)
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
        }
        if self.guided_decoding_guide_type:
            problem = f"a guide cannot be used with beam_width {self.beam_width}"
            raise RequestError("guided_decoding_guide_type", problem)
        for name in filter(clashes.get, clashes):
            problem = f"cannot be {brief(getattr(self, name))} with beam_width {self.beam_width}"
            raise RequestError(name, problem)

    def _check_guide(self) -> None:
        kind, guide = self.guided_decoding_guide_type, self.guided_decoding_guide
        if guide and kind in ("", "json"):
            problem = f"must be json_schema, regex or ebnf_grammar to use a guide, got {kind!r}"
            raise RequestError("guided_decoding_guide_type", problem)
        if not guide and kind not in ("", "json"):
            raise RequestError("guided_decoding_guide", f"is required for the guide type {kind}")
        for name in ("min_tokens", "ignore_eos"):
            if kind and getattr(self, name):
                raise RequestError(name, "cannot be used with a guide, which decides where to end")


_RULES: dict[str, Rule[Any]] = {f.name: f.metadata["rule"] for f in fields(Request)}
_PROMPTS = ("text_input", "messages", "input_ids")


def check_call(requests: Sequence[Request]) -> None:
    """Check what the rows of one call must share, and their size together."""
    if not 1 <= len(requests) <= MAX_ROWS:
        raise RequestError("text_input", f"must have 1 to {MAX_ROWS} rows, got {len(requests)}")
    if len({request.stream for request in requests}) > 1:
        raise RequestError("stream", "must be the same in every row")
    by_beams = all(request.num_return_sequences is None for request in requests)
    count = "beam_width" if by_beams else "num_return_sequences"
    if len({request.num_outputs for request in requests}) > 1:
        raise RequestError(count, "must be the same in every row")
    if (total := sum(len(request.bad_words) for request in requests)) > 4 * MAX_BAD_WORDS:
        problem = f"the rows have {total} in all; the limit is {4 * MAX_BAD_WORDS}"
        raise RequestError("bad_words", problem)
    if (total := sum(request.num_sequences for request in requests)) > MAX_SEQUENCES:
        problem = f"the rows ask for {total} sequences in all; the limit is {MAX_SEQUENCES}"
        raise RequestError(count, problem)
    _check_costs(requests)


def _check_costs(requests: Sequence[Request]) -> None:
    """Refuse what would take seconds to tokenize, or slow every step for everyone."""
    banned = {
        ("bad_words", "bytes"): sum(len(w.encode()) for r in requests for w in r.bad_words),
        ("bad_sequences", "ids"): sum(len(ids) for r in requests for ids in r.bad_sequences),
    }
    for (name, unit), total in banned.items():
        if total > MAX_BANNED_BYTES:
            problem = f"the rows have {total} {unit} in all; the limit is {MAX_BANNED_BYTES}"
            raise RequestError(name, problem)
    work = sum(len(r.guided_decoding_guide.encode()) * r.num_sequences for r in requests)
    if work > MAX_GUIDE_WORK:
        problem = f"its bytes times its sequences come to {work}; the limit is {MAX_GUIDE_WORK}"
        raise RequestError("guided_decoding_guide", problem)
