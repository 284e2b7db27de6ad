"""Which settings of a generation config are refused, and which routes take the others."""

import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import GenerationConfig, NoRepeatNGramLogitsProcessor

from tests.support.server import build
from tests.support.tiny import ROOT, VOCAB, byte_level_tokenizer
from triton_lm.api.errors import SetupError
from triton_lm.api.generation_config import APPLIED, DEFAULT_TOP_K, REFUSED, usable_config
from triton_lm.api.request import Sampling
from triton_lm.api.settings import Settings
from triton_lm.cli.config import read_parameters
from triton_lm.cli.main import main
from triton_lm.contracts import CONTRACTS, relay
from triton_lm.contracts.base import DTYPES, Message
from triton_lm.engine.token_rules import Ngrams, TokenRules
from triton_lm.frontend.input_processor import InputProcessor
from triton_lm.gateway.protocols.completions import CompletionBody

# These choose how `generate` computes or what else it returns, and not its tokens.
HARMLESS = frozenset(
    (
        *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "low_memory"),
        *("compile_config", "disable_compile", "continuous_batching_config", "prefill_chunk_size"),
        *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
        *("return_dict_in_generate", "pad_token_id", "transformers_version", "_from_model_config"),
        *("use_mtp", "speculation_type", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
        *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_early_exit"),
        *("assistant_confidence_threshold", "assistant_lookbehind", "target_lookbehind"),
        "diversity_penalty",  # it counts only with num_beam_groups
        "remove_invalid_values",  # it counts only for logits that are not finite, an error here
    )
)
SEARCHES = {"num_beams": 4, "max_new_tokens": 9, "min_new_tokens": 5, "no_repeat_ngram_size": 3}


def test_every_field_of_the_installed_transformers_is_sorted_once_and_documented():
    assert sorted([*APPLIED, *HARMLESS, *REFUSED]) == sorted(vars(GenerationConfig()))
    for page, names in (("models.md", REFUSED), ("requests.md", APPLIED)):
        text = (ROOT / "docs" / page).read_text("utf-8")
        undocumented = {name for name in names if f"`{name}`" not in text}
        assert undocumented <= {"bos_token_id", "decoder_start_token_id"}


def test_transformers_own_defaults_pass():
    """Old checkpoints have all of them written out."""
    defaults = GenerationConfig._get_default_generation_params()
    for more in ({}, {"do_sample": True}, {"num_beams": 4}):
        assert usable_config(defaults | more, "")["top_k"] == DEFAULT_TOP_K


@pytest.mark.parametrize(
    ("config", "name", "harmless_with"),
    [
        ({"do_sample": True, "typical_p": 0.9}, "typical_p", {"do_sample": False}),
        ({"do_sample": True, "num_beams": 2}, "num_beams", {"do_sample": False}),
        ({"num_beams": 4, "num_beam_groups": 2}, "num_beam_groups", {"num_beams": 1}),
        ({"penalty_alpha": 0.6}, "penalty_alpha", {"top_k": 1}),
        ({"num_beams": 33}, "num_beams", {"num_beams": 32}),
    ],
)
def test_a_setting_is_refused_only_where_it_would_count(config, name, harmless_with):
    with pytest.raises(SetupError, match=f"sets {name} .* --drop-generation-settings {name}$"):
        usable_config(config, "")
    assert name not in usable_config(config, name)
    assert name in usable_config(config | harmless_with, "")


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_build_names_what_it_cannot_apply_and_stores_the_flag(tiny, tmp_path, capsys, file):
    checkpoint, output = shutil.copytree(tiny, tmp_path / "tiny"), tmp_path / "repository"
    config = json.loads((checkpoint / file).read_text())
    (checkpoint / "generation_config.json").unlink()
    (checkpoint / file).write_text(json.dumps(config | {"guidance_scale": 2, "max_time": 5}))
    assert main(["build", str(checkpoint), "--output", str(output)]) != 0
    assert "--drop-generation-settings guidance_scale,max_time" in capsys.readouterr().err
    assert not (output / "tiny").exists()
    build(output, checkpoint, "--drop-generation-settings", "guidance_scale, max_time")
    assert "max_time" in read_parameters(output / "tiny")["drop_generation_settings"]


def test_a_mistyped_name_to_drop_is_refused():
    with pytest.raises(SetupError, match="nearest known name is typical_p"):
        Settings(drop_generation_settings="typical")


def decoded(contract, **values):
    contract = CONTRACTS[contract]
    dtypes = {tensor.name: DTYPES[tensor.dtype] for tensor in contract.inputs}
    rank = 1 if contract is CONTRACTS["vllm"] else 2
    tensors = {name: np.array(value, dtypes[name], ndmin=rank) for name, value in values.items()}
    return contract.decode(Message(tensors)).requests


def prepared(config, requests):
    """By way of the relay, as from a forwarding model or the gateway."""
    processor = InputProcessor(byte_level_tokenizer(), config, VOCAB, 512, False)
    requests = relay.unpack_call(relay.pack_call(relay.Call(requests))).requests
    return [processor.process(request) for request in processor.defaults.with_search(requests)]


def test_each_route_takes_its_part_of_the_config():
    def taken(requests):
        (processed,) = prepared(SEARCHES, requests)
        rules = processed.engine.rules or TokenRules()
        return (
            processed.request.beam_width,
            processed.engine.max_tokens,
            rules.min_length,
            rules.lookback,
        )

    assert taken(decoded("native", text_input=b"a")) == (4, 9, 6, 3)
    neutral = {"beam_width": 1, "min_length": 0, "no_repeat_ngram_size": 0}
    assert taken(decoded("native", text_input=b"a", **neutral)) == (1, 9, 0, 0)
    assert taken(CompletionBody.read({"prompt": "a"}).ask().requests) == (1, 16, 0, 3)
    assert taken(decoded("tensorrt-llm", text_input=b"a")) == (1, 256, 0, 0)
    assert taken(decoded("vllm", text_input=b"a")) == (1, 16, 0, 0)


def test_the_gateway_takes_the_inputs_for_ngrams_and_early_stopping():
    asked = {"beam_width": 2, "early_stopping": "never", "no_repeat_ngram_size": 5}
    (processed,) = prepared(SEARCHES, CompletionBody.read({"prompt": "a", **asked}).ask().requests)
    assert (processed.request.early_stopping, processed.engine.rules.no_repeat.size) == ("never", 5)


def test_only_the_native_routes_add_transformers_top_k():
    config, native = {"do_sample": True}, decoded("native", text_input=b"a")
    assert prepared(config, native)[0].engine.sampling == Sampling(1, 50)
    assert prepared(usable_config(config, "top_k"), native)[0].engine.sampling == Sampling(1)
    assert prepared(config, decoded("native", text_input=b"a", top_k=0))[
        0
    ].engine.sampling == Sampling(1)
    gateway = CompletionBody.read({"prompt": "a"}).ask().requests
    assert prepared(config, gateway)[0].engine.sampling == Sampling(1)


def test_the_rows_of_a_call_keep_one_number_of_sequences():
    def sizes(config, temperatures):
        requests = decoded("native", text_input=[[b"a"]] * 2, temperature=temperatures)
        return [
            (p.request.num_outputs, p.request.num_sequences) for p in prepared(config, requests)
        ]

    assert sizes({"num_beams": 4}, [[0], [1]]) == [(1, 4), (1, 1)]
    assert sizes({"num_beams": 4, "num_return_sequences": 2}, [[0], [1]]) == [(2, 4), (2, 2)]
    assert sizes({"do_sample": True, "num_return_sequences": 2}, [[0], [1]]) == [(1, 1), (1, 1)]


TOKENS = st.lists(st.integers(0, 2), max_size=12)


@given(TOKENS.filter(bool), TOKENS, st.integers(1, 5))
def test_the_banned_ngrams_are_those_of_transformers(prompt, output, size):
    tokens = prompt + output
    scores = NoRepeatNGramLogitsProcessor(size)(torch.tensor([tokens]), torch.zeros(1, 3))
    rules = TokenRules(no_repeat=Ngrams(size, prompt))
    biases = rules.biases(len(tokens), prompt[-rules.lookback :] + output, False)
    assert sorted(token for token, _ in biases) == scores[0].isinf().nonzero()[:, 0].tolist()
