"""FasterTransformer's GPT-J models, and FauxPilot's variants of the one over token ids."""

import csv
from itertools import pairwise
from typing import Any

from ..api.errors import RequestError, brief
from ..api.output import Grid
from ..api.request import UNSHAPED
from ..api.rules import text
from .base import Contract, Decoded, Message, TensorSpec, each, padded, read_rows, table, trim_ids
from .translation import build, require_neutral

_ALIASES = {
    "request_output_len": "max_tokens",
    "runtime_top_k": "top_k",
    "runtime_top_p": "top_p",
    "random_seed": "seed",
    "len_penalty": "length_penalty",
    "min_length": "min_tokens",
    "is_return_log_probs": "return_log_probs",
    "stop_words_list": "stop_sequences",
    "bad_words_list": "bad_sequences",
    "INPUT_0": "text_input",
    "INPUT_1": "max_tokens",
    "INPUT_2": "bad_words",
    "INPUT_3": "stop_words",
}
_DEFAULTS = {**UNSHAPED, "length_penalty": 0}
_LOG_PROBS = (
    TensorSpec("output_log_probs", "FP32", (-1, -1)),
    TensorSpec("cum_log_probs", "FP32", (-1,)),
)


def _sampling_inputs(integer: str, seed: str) -> tuple[TensorSpec, ...]:
    return (
        *table(integer, "runtime_top_k beam_width start_id end_id"),
        *table("FP32", "runtime_top_p temperature len_penalty repetition_penalty"),
        *table("FP32", "presence_penalty beam_search_diversity_rate"),
        TensorSpec("min_length", "INT32"),
        TensorSpec("random_seed", seed),
        TensorSpec("is_return_log_probs", "BOOL"),
    )


def _rows(message: Message, inputs: tuple[TensorSpec, ...], required: str) -> list[dict[str, Any]]:
    for name in required.split():
        if name not in message.tensors:
            raise RequestError(name, "is required")
    for name in message.settings():
        raise RequestError(name[:64], "is not an input of this model")
    rows = read_rows(message.tensors, inputs)
    for row in rows:
        require_neutral(row, {"beam_search_diversity_rate": 0})
        if not row.setdefault("runtime_top_k", 0) and not row.get("runtime_top_p"):
            row["runtime_top_k"] = 1  # neither filter means greedy
        if "random_seed" in row:
            row["random_seed"] %= 2**64  # FauxPilot's is signed
    return rows


def _id_words(name: str, ids: list[int], offsets: list[int]) -> list[list[int]]:
    """Row 0 has all the words' ids, and row 1 where each word ends, padded with -1."""
    bounds = [0, *(end for end in offsets if end != -1)]
    if bounds != sorted(bounds) or bounds[-1] > len(ids):
        raise RequestError(name, f"offsets must rise from 0 to {len(ids)}, got {brief(offsets)}")
    return [ids[start:end] for start, end in pairwise(bounds)]


def _csv_words(name: str, value: bytes) -> list[str]:
    line = text(64 << 10)(name, value)
    try:
        return next(csv.reader([line]), [])
    except csv.Error:
        problem = f"must be one CSV row, with line breaks inside quotes, got {brief(line)}"
        raise RequestError(name, problem) from None


def _log_probs(grid: Grid) -> dict[str, Any]:
    return {
        "output_log_probs": padded(each(grid, lambda out: [t.log_prob for t in out.tokens]), 0.0),
        "cum_log_probs": each(grid, lambda out: out.cum_log_prob),
    }


def token_contract(integer: str, seed: str) -> Contract:
    inputs = (
        TensorSpec("input_ids", integer, (-1,)),
        *table(integer, "input_lengths request_output_len"),
        *table("INT32", "stop_words_list bad_words_list", (2, -1)),
        *_sampling_inputs(integer, seed),
    )

    def decode(message: Message) -> Decoded:
        rows = _rows(message, inputs, "input_ids input_lengths request_output_len")
        prompts = []  # as sent: clients subtract these lengths, so a start token must not count
        for row in rows:
            trim_ids(row)
            prompts.append(row["input_ids"])
            if (start := row.pop("start_id", None)) is not None:
                row["input_ids"] = row["input_ids"] or [start]
            for name in row.keys() & {"stop_words_list", "bad_words_list"}:
                row[name] = _id_words(name, *row[name])
        requests, names = build(rows, _ALIASES, _DEFAULTS)

        def encode(grid: Grid) -> dict[str, Any]:
            sequences = [
                [[*prompt, *(token.id for token in out.tokens)] for out in row]
                for prompt, row in zip(prompts, grid, strict=True)
            ]
            lengths = [[len(ids) for ids in row] for row in sequences]
            asked = [len(p) + (r.max_tokens or 0) for p, r in zip(prompts, requests, strict=True)]
            width = max(*asked, *map(max, lengths))  # a token cut at a stop may become several
            filled = [
                [ids + [outputs[0].end_id] * (width - len(ids)) for ids in row]
                for row, outputs in zip(sequences, grid, strict=True)
            ]
            return {"output_ids": filled, "sequence_length": lengths, **_log_probs(grid)}

        return Decoded(requests, encode, names)

    outputs = (
        TensorSpec("output_ids", integer, (-1, -1)),
        TensorSpec("sequence_length", integer, (-1,)),
    )
    return Contract(inputs, (*outputs, *_LOG_PROBS), decode)


_TEXT_INPUTS = (
    *table("STRING", "INPUT_0 INPUT_2 INPUT_3"),
    TensorSpec("INPUT_1", "UINT32"),
    *_sampling_inputs("UINT32", "UINT64"),
)


def _decode_text(message: Message) -> Decoded:
    rows = _rows(message, _TEXT_INPUTS, "INPUT_0 INPUT_1")
    for row in rows:
        if (start := row.pop("start_id", None)) is not None and not row["INPUT_0"]:
            row |= {"INPUT_0": None, "input_ids": [start]}
        for name in row.keys() & {"INPUT_2", "INPUT_3"}:
            row[name] = _csv_words(name, row[name])
    requests, names = build(rows, _ALIASES, {**_DEFAULTS, "exclude_input_in_output": False})

    def encode(grid: Grid) -> dict[str, Any]:
        return {
            "OUTPUT_0": each(grid, lambda out: out.text),
            "sequence_length": each(grid, lambda out: out.num_input_tokens + len(out.tokens)),
            **_log_probs(grid),
        }

    return Decoded(requests, encode, names)


TEXT_CONTRACT = Contract(
    _TEXT_INPUTS,
    (
        TensorSpec("OUTPUT_0", "STRING", (-1,)),
        TensorSpec("sequence_length", "UINT32", (-1,)),
        *_LOG_PROBS,
    ),
    _decode_text,
)
