"""OpenAI's completions and chat completions, with vLLM's additions."""

import json
import secrets
from typing import Any, ClassVar, Literal

from ...api.chat import Effort
from ...api.errors import RequestError, brief
from ...api.request import MAX_ROWS, MAX_TOP
from ...api.rules import check_limit, integer
from ...contracts.translation import (
    GUIDE_FIELDS,
    OPENAI_ALIASES,
    Ask,
    build,
    read_structured_outputs,
    require_neutral,
)
from .base import Body, Json, List, Part, Reply
from .choices import ChatReply, CompletionReply, StreamOptions

Verbosity = Literal["low", "medium", "high"]
Sampler = Literal[
    "penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature",
    "infill",
]  # fmt: skip
_ALIASES = OPENAI_ALIASES | {"n_predict": "max_tokens"}


class Sampled(Part):
    """The fields of every route that generates. Unset ones follow the checkpoint."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    stream: bool = False
    cache_salt: str | None = None
    timeout_seconds: float | None = None
    cache_prompt: bool = True
    """llama.cpp's. If false, the request shares no cached prefix with any other."""

    def same_named(self) -> Json:
        values = super().same_named()
        if not self.cache_prompt:
            values["cache_salt"] = secrets.token_hex(16)
        if self.top_k == -1:
            values["top_k"] = 0
        if self.top_p == 0:  # to OpenAI the smallest nucleus; to us, off
            values["top_k"] = 1
        if self.seed is not None and -(2**63) <= self.seed < 0:
            values["seed"] += 2**64  # OpenAI's seeds are signed
        return values


class CacheOptions(Part):
    lacking: ClassVar[Json] = {"prewarm": False, "comparison_response_id": None}

    mode: str | None = None
    ttl: str | None = None


class Labels(Part):
    """For OpenAI's own bookkeeping and caching. They ask nothing of a model, and have no effect."""

    user: Any = None
    metadata: Any = None
    client_metadata: Any = None
    safety_identifier: Any = None
    service_tier: Any = None
    store: bool | None = None
    prompt_cache_key: Any = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: CacheOptions | None = None


class _Completing(Body, Sampled, Labels):
    lacking: ClassVar[Json] = {
        "functions": [],
        "include_stop_str_in_output": False,
        "modalities": ["text"],
        "priority": 0,
        **dict.fromkeys(["audio", "moderation", "prediction", "web_search_options"]),
    }

    max_tokens: int | None = None
    """-1 is the rest of the context."""
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    stop: str | List[str] | None = None
    stop_token_ids: List[int] | None = None
    n: int = 1
    best_of: int | None = None
    logit_bias: Json | str | None = None
    bad_words: List[str] | None = None
    beam_width: int | None = None
    length_penalty: float | None = None
    early_stopping: bool | str | None = None
    """True, false or `never`."""
    no_repeat_ngram_size: int | None = None
    skip_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    """Keeps only this many of the prompt's last tokens, or with -1 as many as fit."""
    response_format: Any = None
    """Of the type `text`, `json_object` or `json_schema`."""
    structured_outputs: Json | None = None
    """One of `json`, `json_object`, `regex`, `grammar` and `choice`."""
    guided_choice: List[str] | None = None
    stream_options: StreamOptions = StreamOptions()
    include_obfuscation: bool | None = None
    verbosity: Verbosity | None = None
    """Has no effect."""
    function_call: Literal["none", "auto"] | None = None
    """Has no effect: `functions`, which `tools` has replaced, is refused."""
    parallel_tool_calls: Any = None
    """A flag, which counts only beside `tools`."""

    def _ask(self, rows: list[Json], derived: dict[str, str]) -> Ask:
        require_neutral(self.given("best_of"), {"best_of": self.n})
        shared = self.same_named() | self.given("stop") | {"n": self.n}
        if not shared.get("tools"):
            shared.pop("parallel_tool_calls", None)
        source, guide = self._guide()
        rows = [row | shared | guide for row in rows]
        for row in rows:
            for name in [n for n in ("max_tokens", "max_completion_tokens") if row.get(n) == -1]:
                row |= {name: None, "fill_context": True}
        return build(rows, _ALIASES, derived=derived | dict.fromkeys(GUIDE_FIELDS, source))

    def _guide(self) -> tuple[str, dict[str, str]]:
        """The key that asks for a guide, and that guide as the fields of a Request."""
        guides = {"response_format": _response_format(self.response_format)}
        for name, options in (
            ("structured_outputs", self.structured_outputs),
            ("guided_choice", self.guided_choice and {"choice": self.guided_choice}),
        ):
            if options is not None:
                guide = read_structured_outputs(name, options or {})
                guides[name] = dict(zip(GUIDE_FIELDS, guide, strict=True))
        first, *others = [name for name in guides if guides[name]] or ["response_format"]
        if others:
            raise RequestError(others[0], f"contradicts {first}; send one of them")
        return first, guides[first]


class CompletionBody(_Completing):
    lacking: ClassVar[Json] = _Completing.lacking | {
        "tools": [],
        "reasoning_effort": "none",
    }

    prompt: str | List[int] | List[str | List[int]]
    """A text or its token ids, or a list of either."""
    suffix: str | None = None
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool | None = None
    token_healing: bool | None = None
    tool_choice: Literal["none", "auto"] | None = None

    def ask(self) -> Ask:
        if self.prompt == []:
            raise RequestError("prompt", "is required")
        several = isinstance(self.prompt, list) and not isinstance(self.prompt[0], int)
        prompts: list[Any] = list(self.prompt) if several else [self.prompt]
        check_limit("prompt", "has {} prompts", len(prompts), MAX_ROWS)
        shared = {"max_tokens": 16, "exclude_input_in_output": not self.echo}
        if self.logprobs is not None:
            shared["num_top_log_probs"] = integer(0, MAX_TOP)("logprobs", self.logprobs)
            shared |= {"describe_tokens": True, "return_prompt_log_probs": self.echo}
        rows = [shared | {"input_ids" if isinstance(p, list) else "text_input": p} for p in prompts]
        names = {"text_input": "prompt", "input_ids": "prompt", "return_prompt_log_probs": "echo"}
        return self._ask(
            rows, names | {"exclude_input_in_output": "echo", "num_top_log_probs": "logprobs"}
        )

    def unasked(self) -> set[str]:
        return {"max_tokens"} - self.model_fields_set

    def reply(self, ask: Ask, model: str) -> Reply:
        return CompletionReply(ask, model, self.stream_options)


class ChatBody(_Completing):
    lacking: ClassVar[Json] = _Completing.lacking | {"echo": False, "add_special_tokens": False}

    messages: List[Json]
    """Each has a `role`, and a `content` of text or of parts. Other keys go to the template."""
    max_completion_tokens: int | None = None
    """Unset or -1 is the rest of the context."""
    logprobs: bool = False
    top_logprobs: int | None = None
    tools: List[Json] | None = None
    """Function tools."""
    tool_choice: Literal["auto", "none", "required"] | Json | None = None
    reasoning_effort: Effort | None = None
    return_reasoning: bool = True
    """False leaves the reasoning in `content`, with its tags, if there are no tools."""
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    # llama.vim's instructions send these.
    n_predict: int | None = None
    id_slot: int | None = None
    samplers: List[Sampler] | None = None
    response_fields: List[Literal[""]] | None = None

    def ask(self) -> Ask:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs", "needs logprobs to be true")
        row = self.given("max_completion_tokens", "top_logprobs", "continue_final_message")
        is_prefilled = self.messages and self.messages[-1].get("prefix") is True  # as at Mistral
        if is_prefilled and not row.setdefault("continue_final_message", True):
            raise RequestError("continue_final_message", "contradicts the last message's prefix")
        if self.n_predict is not None and self.n_predict >= 0:
            row["n_predict"] = max(1, self.n_predict)  # 0 only warms the cache
        row |= {"describe_tokens": self.logprobs, "fill_context": True}
        return self._ask([row | {"return_reasoning": self.return_reasoning}], {})

    def reply(self, ask: Ask, model: str) -> Reply:
        return ChatReply(ask, model, self.stream_options)


def _response_format(form: Any) -> dict[str, str]:
    given = {k: v for k, v in form.items() if v is not None} if isinstance(form, dict) else form
    match given:
        case None:
            return {}
        case {"type": "text", **rest} if not rest:
            return {}
        case {"type": "json_object", **rest} if not rest:
            return {"guided_decoding_guide_type": "json"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}, **rest} if not rest:
            return dict(zip(GUIDE_FIELDS, ("json_schema", json.dumps(schema)), strict=True))
    raise RequestError(
        "response_format",
        'must be {"type": "text"}, {"type": "json_object"} or '
        f'{{"type": "json_schema", "json_schema": {{"schema": ...}}}}, got {brief(form)}',
    )
