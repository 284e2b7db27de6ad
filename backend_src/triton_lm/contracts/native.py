"""The native contract: a superset of TensorRT-LLM's text tensors."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..api.errors import RequestError, suggest
from ..api.images import from_tensor
from ..api.output import Grid, Output, Token
from ..api.request import MAX_TOP, WHOLE_CONFIG, Request
from ..api.rules import flag, integer
from .base import Contract, Decoded, Message, TensorSpec, each, padded, read_rows, table, trim_ids
from .translation import OPENAI_ALIASES, build
from .vectors import EMBEDDINGS, add_embeddings, hidden_states

LIST = (-1,)
INPUTS = (
    *table("STRING", "text_input messages suffix lora_name"),
    *table("INT32", "input_ids", LIST),
    *table("STRING", "images", LIST),
    *table("INT32", "input_lengths max_tokens min_tokens min_length top_k end_id pad_id"),
    *table("FP32", "temperature top_p min_p repetition_penalty presence_penalty frequency_penalty"),
    *table("UINT64", "seed random_seed"),
    *table("STRING", "logit_bias"),
    *table("STRING", "stop_words stop bad_words", LIST),
    *table("INT32", "stop_token_ids", LIST),
    *table("BOOL", "ignore_eos stream exclude_input_in_output"),
    *table("BOOL", "return_log_probs return_prompt_log_probs"),
    *table("BOOL", "return_num_input_tokens return_num_output_tokens"),
    *table("INT32", "num_top_log_probs num_return_sequences beam_width"),
    *table("FP32", "length_penalty timeout_seconds"),
    *table("STRING", "guided_decoding_guide_type guided_decoding_guide cache_salt"),
    *table("STRING", "tools tool_choice reasoning_effort chat_template_kwargs"),
    *table("BOOL", "parallel_tool_calls return_reasoning"),
    *table("BOOL", "add_generation_prompt continue_final_message"),
    *table("BOOL", "token_healing skip_special_tokens"),
    *table("INT32", "truncate_prompt_tokens no_repeat_ngram_size"),
    *table("BOOL", "early_stopping return_hidden_states"),
    TensorSpec(EMBEDDINGS, "FP32", (-1, -1)),  # [tokens, hidden]
)
OUTPUTS = (
    TensorSpec("text_output", "STRING", (-1,)),  # [sequences]
    TensorSpec("output_ids", "INT32", (-1, -1)),  # [sequences, tokens]
    TensorSpec("finish_reason", "STRING", (-1,)),
    TensorSpec("num_input_tokens", "INT32"),
    TensorSpec("num_output_tokens", "INT32", (-1,)),
    TensorSpec("output_log_probs", "FP32", (-1, -1)),
    TensorSpec("cum_log_probs", "FP32", (-1,)),
    TensorSpec("top_ids", "INT32", (-1, -1, -1)),  # [sequences, tokens, K]
    TensorSpec("top_log_probs", "FP32", (-1, -1, -1)),
    TensorSpec("prompt_log_probs", "FP32", (-1,)),  # [prompt - 1]
    TensorSpec("prompt_top_ids", "INT32", (-1, -1)),
    TensorSpec("prompt_top_log_probs", "FP32", (-1, -1)),
    TensorSpec("reasoning_content", "STRING", (-1,)),
    TensorSpec("tool_calls", "STRING", (-1,)),  # a JSON list for each sequence
    TensorSpec("hidden_states", "FP32", (-1, -1, -1)),  # [sequences, tokens, hidden]
)
_KNOWN_PARAMETERS = {*(tensor.name for tensor in INPUTS), "do_sample"}
_LISTS = {tensor.name for tensor in INPUTS if tensor.dims == LIST}
ALIASES = {
    "random_seed": "seed",
    "min_length": "min_tokens",
    # These arrive as request parameters, which is what /generate makes of unknown keys.
    **OPENAI_ALIASES,
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "num_beams": "beam_width",
    "logprobs": "return_log_probs",
    "echo": "exclude_input_in_output",
}


def _parameters(message: Message) -> dict[str, Any]:
    """Request parameters as the values of a row."""
    values = message.settings()
    for name in values:
        if name not in _KNOWN_PARAMETERS and name not in ALIASES:
            hint = suggest(name, [*_KNOWN_PARAMETERS, *ALIASES])
            raise RequestError(name[:64], f"is not a known input; {hint}")
        if name in message.tensors:
            raise RequestError(name, "was sent both as an input and as a parameter")
        if name in _LISTS:
            values[name] = [values[name]]
    if type(count := values.get("logprobs", False)) is not bool:  # OpenAI's count of alternatives
        values["logprobs"] = True
        if values.setdefault("top_logprobs", integer(0, MAX_TOP)("logprobs", count)) != count:
            raise RequestError("logprobs", f"{count} contradicts top_logprobs; send one of them")
    if "echo" in values:
        values["echo"] = not flag("echo", values["echo"])
    return values


def decode(
    message: Message,
    defaults: Mapping[str, Any] | None = None,
    derived: Mapping[str, str] | None = None,
) -> Decoded:
    parameters = _parameters(message)
    tensors = dict(message.tensors)
    embeddings = tensors.get(EMBEDDINGS)
    if embeddings is not None:  # only its number of rows is read with the others
        tensors[EMBEDDINGS] = np.empty((len(embeddings), 0))
    rows = [row | parameters for row in read_rows(tensors, INPUTS)]
    if embeddings is not None:
        add_embeddings(rows, embeddings)
    fills = [integer(-(2**31), 2**31 - 1)("pad_id", row.pop("pad_id", -1)) for row in rows]
    for row in rows:
        trim_ids(row)
        if "images" in row:
            row["images"] = [*map(from_tensor, row["images"])]
        for name in ("return_num_input_tokens", "return_num_output_tokens"):
            flag(name, row.pop(name, True))  # the counts are always there
    # Naming an output asks for it, so that an ensemble's next step never gets an empty tensor.
    named = message.named_outputs
    asked = {
        "return_log_probs": bool(named & {"output_log_probs", "cum_log_probs"}),
        "return_prompt_log_probs": "prompt_log_probs" in named,
        "return_hidden_states": "hidden_states" in named,
        "return_reasoning": "reasoning_content" in named and "messages" in rows[0],
    }
    defaults = {**asked, "inherits": WHOLE_CONFIG, **(defaults or {})}
    requests, names = build(rows, ALIASES, defaults, derived)
    return Decoded(requests, lambda grid: encode(grid, requests, fills, named), names)


def encode(
    grid: Grid, requests: list[Request], fills: list[int], named: frozenset[str]
) -> dict[str, Any]:
    """Every output is always there. One that was not asked for is empty."""
    tokens = padded(each(grid, lambda output: output.tokens), Token(-1))
    prompts = [row[0] for row in padded([[row[0].prompt[1:]] for row in grid], Token(-1))]
    no_tokens: list[list[list[float]]] = each(grid, lambda output: [])
    nothing: list[list[float]] = [[] for _ in grid]
    values: dict[str, Any] = {
        "text_output": each(grid, lambda output: output.text),
        "output_ids": [
            [[token.id if token.id >= 0 else fill for token in sequence] for sequence in row]
            for row, fill in zip(tokens, fills, strict=True)
        ],
        "finish_reason": each(grid, lambda output: output.finish_reason),
        "num_input_tokens": [[row[0].num_input_tokens] for row in grid],
        "num_output_tokens": each(grid, lambda output: len(output.tokens)),
        "prompt_log_probs": [[token.log_prob for token in prompt] for prompt in prompts],
        **dict.fromkeys(["output_log_probs", "top_ids", "top_log_probs"], no_tokens),
        **dict.fromkeys(["cum_log_probs", "prompt_top_ids", "prompt_top_log_probs"], nothing),
        **dict.fromkeys(["reasoning_content", "tool_calls"], nothing),
        "hidden_states": no_tokens,
    }
    if any(request.return_hidden_states for request in requests):
        values["hidden_states"] = hidden_states(grid)
    num_top = max(request.num_top_log_probs for request in requests)
    if num_top or any(request.return_log_probs for request in requests):
        values["output_log_probs"] = [
            [[token.log_prob for token in sequence] for sequence in row] for row in tokens
        ]
        values["cum_log_probs"] = each(grid, lambda output: output.cum_log_prob)
    for name, part in (("top_ids", 0), ("top_log_probs", 1)) if num_top else ():
        values[name] = [[_top(sequence, num_top, part) for sequence in row] for row in tokens]
        values[f"prompt_{name}"] = [_top(prompt, num_top, part) for prompt in prompts]
    splits_replies = any(request.tools or request.return_reasoning for request in requests)
    if splits_replies or named & {"reasoning_content", "tool_calls"}:
        values["reasoning_content"] = each(grid, lambda output: output.reasoning)
        values["tool_calls"] = each(grid, _tool_calls)
    return values


def _top(tokens: list[Token], count: int, part: int) -> list[list[float]]:
    """[tokens, count]: the alternatives' ids if `part` is 0, and their log-probabilities if 1."""
    fill = [(-1, 0.0)] * count
    return [[pair[part] for pair in [*token.top, *fill][:count]] for token in tokens]


def _tool_calls(output: Output) -> str:
    return json.dumps([call.as_openai() for call in output.tool_calls], ensure_ascii=False)


CONTRACT = Contract(INPUTS, OUTPUTS, decode)
