"""ALiBi, chunks, local layers and odd positions, at lengths that the self-check never sees."""

from dataclasses import replace

import pytest
import torch

from tests.engine.test_loop import ids
from tests.support.greedy import random_ids, require_transformers
from tests.support.reference import Reference
from tests.support.tiny import byte_level_tokenizer, save_tiny, tiny_model
from triton_lm.api.request import Request
from triton_lm.frontend.engine import complete

LONG = {"max_position_embeddings": 512}
LONGROPE = {  # as in Phi-3.5-MoE
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.5] * 8,
    "long_factor": [4.0] * 8,
    "short_mscale": 1.25,
    "long_mscale": 1.25,
    "original_max_position_embeddings": 64,
}
# Each model's config, and its layers' windows. Six heads are no power of two, which ALiBi minds.
MODELS = {
    "bloom": ({"n_head": 6, "hidden_size": 96}, [0, 0]),
    "mpt": ({"n_heads": 6, "d_model": 96, "max_seq_len": 512}, [0, 0]),
    "falcon": (LONG | {"alibi": True, "num_attention_heads": 6, "hidden_size": 96}, [0, 0]),
    "gpt_neo": (LONG | {"attention_types": [[["global", "local"], 1]], "window_size": 40}, [0, 40]),
    "llama4_text": (
        LONG | {"no_rope_layers": [1, 0], "attention_chunk_size": 40, "floor_scale": 50},
        [40, 0],
    ),
    "phimoe": (LONG | {"sliding_window": 40, "rope_parameters": LONGROPE}, [40, 40]),
}
DECODER = {"is_decoder": True, "is_encoder_decoder": False}


@pytest.mark.parametrize("name", MODELS)
def test_long_requests_equal_transformers_with_preemption_reuse_and_beams(
    name, tmp_path, start_engine
):
    config, windows = MODELS[name]
    checkpoint = save_tiny(tmp_path, name, **config)
    reference = Reference(checkpoint)
    sizes = start_engine(checkpoint, eager=True, max_model_len=512).core.executor.info.cache
    assert [spec.window for spec in sizes.specs] == windows  # so their blocks are freed
    room = str(replace(sizes, num_blocks=sizes.blocks_for(512)).size)
    engine = start_engine(
        checkpoint, kv_cache_memory=room, max_model_len=512, max_batch_tokens=70, overlap="on"
    )
    assert engine.core.executor.info.fallbacks == []
    assert engine.core.executor.runner.graphs

    prompts = [random_ids(length, seed=length) for length in (300, 9, 25, 14, 13, 12, 130, 10, 11)]
    require_transformers(engine, reference, prompts, 30)
    assert engine.core.scheduler.preemptions

    document = random_ids(150)
    complete(engine, [Request(input_ids=document, max_tokens=1)])
    reused = engine.core.scheduler.reused_tokens
    prompt = [*document, 7, 8, 9]
    searched = ids(complete(engine, [Request(input_ids=prompt, max_tokens=12, beam_width=2)]))
    assert searched[0][0] == reference.greedy(prompt, 12, num_beams=2)
    assert engine.core.scheduler.reused_tokens - reused >= 144


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("big_bird", DECODER),  # a table of token types
        ("diffllama", {}),  # two attention calls in a layer
        ("gpt_neox_japanese", {}),  # a bias of zeros
        ("moshi", {}),  # a window that only the config has
        ("roberta", DECODER),  # positions that start after the padding id
        ("trocr", {}),  # no `position_ids` and no `logits_to_keep`
    ],
)
def test_a_step_may_have_more_tokens_than_the_context(name, config, tmp_path, start_engine):
    checkpoint = save_tiny(tmp_path, name, **config)
    engine = start_engine(checkpoint, max_batch_tokens=256)
    assert engine.core.executor.info.fallbacks == []
    prompts = [random_ids(length, seed=length) for length in (70, 60, 50)]
    require_transformers(engine, Reference(checkpoint), prompts, 4)


@pytest.mark.parametrize(("context", "runner"), [(64, "packed"), (65, "fallback")])
def test_doge_is_packed_while_it_keeps_every_key(context, runner, tmp_path, start_engine):
    model = tiny_model("doge", keep_window_size=64, sliding_window=None)
    for layer in model.model.layers:  # it starts as zeros, which give all keys the same bias
        layer.self_attn.A.data = torch.tensor([0.5, -1.0])
    model.save_pretrained(tmp_path)
    byte_level_tokenizer().save_pretrained(tmp_path)
    engine = start_engine(tmp_path, max_model_len=context, max_batch_tokens=128)
    assert engine.core.executor.runner.name == runner
    require_transformers(engine, Reference(tmp_path), [random_ids(50), random_ids(40, seed=1)], 4)


def test_rotations_that_change_with_the_length_are_not_packed(tmp_path, start_engine):
    checkpoint = save_tiny(tmp_path, "phimoe", rope_parameters=LONGROPE | {"long_mscale": 1.5})
    (reason,) = start_engine(checkpoint, eager=True).core.executor.info.fallbacks
    assert "its positions change past 64 tokens" in reason


def test_whispers_context_is_its_table_of_positions(tmp_path, start_engine):
    checkpoint = save_tiny(
        tmp_path, "whisper", max_target_positions=48, decoder_start_token_id=1, **DECODER
    )
    assert start_engine(checkpoint, eager=True).core.context == 48
