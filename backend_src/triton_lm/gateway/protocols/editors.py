"""Completion at an editor's cursor: llama.cpp's /infill and Mistral's /v1/fim/completions."""

from typing import ClassVar

from pydantic import Field

from ...api.output import Output, Update
from ...contracts.translation import OPENAI_ALIASES, Ask, build
from .base import Body, Json, List, Part, Reply
from .choices import ChatReply, StreamOptions
from .completions import Labels, Sampled, Sampler


class _AtCursor(Body, Sampled):
    stop: str | List[str] | None = None
    token_healing: bool = True
    """Lets the model rewrite the last tokens before the cursor, which may be part of a word."""

    def _row(self) -> Json:
        own = {"infill": True, "token_healing": self.token_healing, "stop": self.stop}
        return self.same_named() | own


class FimBody(_AtCursor, Labels):
    prompt: str
    suffix: str = ""
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int | None = None
    random_seed: int | None = None
    stream_options: StreamOptions = StreamOptions()

    def ask(self) -> Ask:
        row = self._row() | self.given("prompt", "random_seed", "max_completion_tokens")
        if self.max_tokens == -1:
            row |= {"max_tokens": None, "fill_context": True}
        return build([row], OPENAI_ALIASES | {"prompt": "text_input", "random_seed": "seed"})

    def reply(self, ask: Ask, model: str) -> Reply:
        return ChatReply(ask, model, self.stream_options)  # as Mistral answers


class File(Part):
    text: str
    filename: str = ""
    time: object = None
    """llama.vim's note of when it picked the text. It has no effect."""


class InfillBody(_AtCursor):
    takes_any_model: ClassVar[bool] = True

    input_prefix: str = ""
    input_suffix: str = ""
    prompt: str = ""
    """The cursor's line so far, if it is not in `input_prefix`."""
    input_extra: List[File] = []  # noqa: RUF012 (pydantic copies it)
    n_predict: int = -1
    """-1 is the rest of the context, and 0 only fills the prefix cache."""
    n_indent: int = 0
    """A new line that is indented less ends the text."""
    t_max_predict_ms: float = Field(default=0, le=86_400_000)
    """After this long, any new line ends the text."""
    repeat_penalty: float | None = None
    samplers: List[Sampler] | None = None
    """Their order is fixed. With `infill` among them and no temperature, decoding is greedy."""
    response_fields: List[str] | None = None
    """The keys that the reply keeps, with `/` between nested ones."""
    id_slot: int | None = None
    """Has no effect, like `t_max_prompt_ms`."""
    t_max_prompt_ms: float | None = None

    def ask(self) -> Ask:
        row = self._row() | self.given("input_suffix", "prompt", "n_indent", "repeat_penalty")
        row |= {
            "input_prefix": self.input_prefix,
            "input_extra": [(file.filename, file.text) for file in self.input_extra],
            "n_predict": None if self.n_predict == -1 else self.n_predict or 1,
            "t_max_predict_ms": max(0, self.t_max_predict_ms) / 1000,
            "fill_context": True,
            "truncate_prompt_tokens": -1,
        }
        if self.seed == -1:
            del row["seed"]  # llama.cpp's way to ask for a random one
        if "infill" in (self.samplers or ()):  # which in llama.cpp keeps only very likely tokens
            row.setdefault("temperature", 0)
        return build([row], _INFILL_NAMES)

    def reply(self, ask: Ask, model: str) -> Reply:
        return _InfillReply(self, model)


_INFILL_NAMES = {
    "input_prefix": "text_input",
    "input_suffix": "suffix",
    "prompt": "line",
    "input_extra": "files",
    "n_predict": "max_tokens",
    "n_indent": "min_indent",
    "t_max_predict_ms": "line_stop_seconds",
    "repeat_penalty": "repetition_penalty",
    "stop": "stop_words",
}


class _InfillReply(Reply):
    def __init__(self, body: InfillBody, model: str) -> None:
        self._body = body
        self._model = model
        self._generated = 0
        self._truncated = False

    def whole(self, update: Update) -> Json:
        ((output,),) = update.grid
        if self._body.n_predict == 0:  # one token was asked for, so that the prompt is computed
            output.text = ""
            output.tokens = []
        self._generated += len(output.tokens)
        self._truncated |= output.truncated
        reply: Json = {"content": output.text, "stop": update.final}
        if not update.final:
            return reply
        reply |= self._summary(output)
        if not self._body.response_fields:
            return reply
        reply |= {f"timings/{name}": value for name, value in reply["timings"].items()}
        return {name: reply[name] for name in self._body.response_fields if name in reply}

    def _summary(self, output: Output) -> Json:
        return {
            "model": self._model,
            "stop_type": "limit" if output.finish_reason == "length" else "eos",
            "truncated": self._truncated,
            "tokens_evaluated": output.num_input_tokens,
            "tokens_predicted": self._generated,
            "timings": {"prompt_n": output.num_input_tokens, "predicted_n": self._generated},
        }
