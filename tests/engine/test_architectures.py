"""Tiny random models of many architectures, against transformers' own generate."""

import random
import re
from functools import partial
from unittest.mock import Mock

import pytest

from tests.support.reference import Reference
from tests.support.sparse import SPARSE
from tests.support.tiny import ROOT, save_tiny
from triton_lm.api.request import Request
from triton_lm.frontend.engine import complete
from triton_lm.fusions import FUSIONS

SLIDING = ["sliding_attention", "full_attention"]
LINEAR = ["linear_attention", "full_attention"]
T5 = {"decoder_start_token_id": 0}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "short_factor": [1.0] * 8,
    "long_factor": [4.0] * 8,
    "original_max_position_embeddings": 24,
}
# It is on the fallback runner, with transformers' usual cache, since it may drop one key of 128.
DOGE = {"keep_window_size": 127, "sliding_window": None}
PACKED = {
    **{name: {} for name in ("llama", "mistral", "mixtral", "qwen3", "qwen3_moe", "gemma", "phi")},
    **{name: {} for name in ("gemma3_text", "phi3", "gpt2", "gpt_neox", "gpt_bigcode", "opt")},
    **{name: {} for name in ("starcoder2", "gpt_oss", "codegen", "gptj", "falcon", "olmo2")},
    **{name: {} for name in ("granite", "cohere", "stablelm")},
    "qwen2": {"use_sliding_window": True, "sliding_window": 6, "layer_types": SLIDING},
    "gemma2": {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 5.0},
    "deepseek_v3": {"num_key_value_heads": 4, "head_dim": 8},
    "llama+dynamic-rope": {
        "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    },
    **{name: {} for name in ("bloom", "mpt", "phimoe", "openai-gpt")},
    "falcon+alibi": {"alibi": True},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "llama4_text": {"no_rope_layers": [1, 0], "floor_scale": 4},
    "xglm": {"attention_heads": 4},
}
HYBRID = {
    **{name: {"layer_types": LINEAR} for name in ("qwen3_5_text", "qwen3_next")},
    "granitemoehybrid": {"layer_types": LINEAR},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "falcon_h1": {"mamba_d_ssm": 128},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba": {},
    "mamba2": {"head_dim": 32, "n_groups": 1},
}
ENCODER_DECODER = {
    "t5": T5,
    "mt5": T5,
    "bart": {"generation": {"forced_eos_token_id": None}},
}
FALLBACK = {
    "rwkv": {},
    "doge+top-k": DOGE,
    "phi3+longrope": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 24},
}
ARCHITECTURES = PACKED | HYBRID | ENCODER_DECODER | FALLBACK
FUSED = {  # the architectures that get each fusion
    "split experts": """mixtral qwen3_moe gpt_oss deepseek_v3 qwen3_next granitemoehybrid jamba
        phimoe""",
    "fused GELUs": """gemma gemma2 gemma3_text phi gpt2 gpt_neox gpt_bigcode starcoder2 codegen gptj
        falcon mt5 bart xglm openai-gpt gpt_neo falcon+alibi""",
    "fused MLPs": """llama mistral qwen2 qwen3 gemma gemma2 gemma3_text olmo2 granite cohere
        stablelm deepseek_v3 llama+dynamic-rope qwen3_5_text qwen3_next falcon_h1 jamba
        doge+top-k""",
    # The others have a norm class of their own that is not called RMSNorm.
    "fused norms": " ".join(ARCHITECTURES.keys() - {"cohere", "t5", "mt5"}),
    "fused residual sums": """llama mistral mixtral qwen2 qwen3 qwen3_moe gemma phi phi3 gpt2
        gpt_bigcode starcoder2 codegen gptj granite stablelm deepseek_v3 llama+dynamic-rope
        qwen3_5_text qwen3_next phi3+longrope phimoe""",
    "merged q, k and v": """llama mistral mixtral qwen2 qwen3 qwen3_moe gemma gemma2 gemma3_text phi
        opt starcoder2 gpt_oss gptj olmo2 granite cohere stablelm llama+dynamic-rope qwen3_5_text
        qwen3_next granitemoehybrid lfm2 falcon_h1 jamba bart llama4_text gpt_neo phimoe""",
    "reordered q, k and v": "codegen",
    "fixed rotary frequencies": "llama+dynamic-rope",
    "the fused rotary embedding": """llama mistral mixtral qwen2 qwen3 qwen3_moe gemma gemma2
        gemma3_text phi phi3 gpt_neox starcoder2 codegen gptj falcon olmo2 granite stablelm
        deepseek_v3 llama+dynamic-rope qwen3_5_text qwen3_next granitemoehybrid lfm2 falcon_h1
        falcon+alibi phi3+longrope phimoe doge+top-k""",
    "fused gated norms": "qwen3_5_text qwen3_next granitemoehybrid mamba2",
    "merged inputs of mixers": "qwen3_5_text qwen3_next",
}


@pytest.fixture
def few_buckets():
    """Here every bucket is recorded, and so checked by the load."""


@pytest.fixture
def fusions_made(monkeypatch):
    """The names of the fusions that have changed the model."""
    made = set()

    def watched(name, fuse, loaded, edits):
        spy = Mock(wraps=edits)
        fuse(loaded, spy)
        if spy.set.called:
            made.add(name)

    for name, fuse in FUSIONS.items():
        monkeypatch.setitem(FUSIONS, name, partial(watched, name, fuse))
    return made


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_tokens_and_log_probs_equal_transformers(
    name, tmp_path, start_engine, caplog, fusions_made
):
    checkpoint = save_tiny(tmp_path, name.split("+")[0], **ARCHITECTURES[name])
    reference, rng = Reference(checkpoint), random.Random(0)
    engine = start_engine(checkpoint, max_batch_tokens=24, max_model_len=128)
    assert engine.core.executor.runner.name == ("fallback" if name in FALLBACK else "packed")
    assert "serving without" not in caplog.text
    assert fusions_made == {fusion for fusion in FUSIONS if name in FUSED[fusion].split()}
    prompts = [[rng.randrange(6, 500) for _ in range(length)] for length in (9, 41, 19)]
    scored = not reference.two_stacks
    requests = [
        Request(input_ids=p, max_tokens=12, return_prompt_log_probs=scored) for p in prompts
    ]
    for prompt, (output,) in zip(prompts, complete(engine, requests), strict=True):
        new = [token.id for token in output.tokens]
        if name == "phi3+longrope":  # generate's cache goes stale where the positions change
            assert new == reference.greedy(prompt, 12, use_cache=False)
        else:
            assert new == reference.greedy(prompt, 12)
        if scored:
            got = [token.log_prob for token in output.prompt[1:]]
            assert got == pytest.approx(reference.chosen(prompt[:1], prompt[1:]), abs=1e-3)


def test_a_forced_first_token_starts_the_decoder(tmp_path, start_engine):
    checkpoint = save_tiny(
        tmp_path, "bart", generation={"forced_bos_token_id": 1, "forced_eos_token_id": None}
    )
    ((output,),) = complete(start_engine(checkpoint), [Request(input_ids=(9, 8, 7), max_tokens=5)])
    assert [1, *(token.id for token in output.tokens)] == Reference(checkpoint).greedy([9, 8, 7], 6)


def test_longrope_is_packed_within_its_original_length(tmp_path, start_engine):
    checkpoint = save_tiny(tmp_path, "phi3", **FALLBACK["phi3+longrope"])
    assert start_engine(checkpoint, max_model_len=24).core.executor.runner.name == "packed"


def test_the_docs_list_each_architectures_runner():
    page = (ROOT / "docs/models.md").read_text("utf-8")
    rows = {"Packed": PACKED, "Packed, with recurrent layers": HYBRID, "Fallback": FALLBACK}
    rows |= {"Packed, with an encoder": ENCODER_DECODER, "Packed, with sparse attention": SPARSE}
    for runner, names in rows.items():
        (row,) = re.findall(rf"^\| {runner} \|.*$", page, re.M)
        assert set(re.findall(r"`([\w+-]+)`", row)) == set(names)
