"""`triton-lm fit` and the checks that share its sums."""

import re

import pytest
from transformers import LlamaConfig

from tests.support.card import pretend
from tests.support.heads import Mtp
from tests.support.tiny import save_tiny
from triton_lm.api.settings import Settings
from triton_lm.cli import preflight
from triton_lm.cli.fit import open_estimator
from triton_lm.cli.main import main
from triton_lm.executor.startup.build import open_executor

CARD = 16 << 20
LONG = {"max_position_embeddings": 4096}  # so that the card limits the cache
KINDS = {
    "gemma2": LONG,  # windows, GQA and a tied embedding
    "qwen3_5_text": LONG | {"layer_types": ["linear_attention", "full_attention"]},  # and a head
}


@pytest.mark.parametrize("model_type", KINDS)
def test_the_estimate_is_that_of_a_load(model_type, tmp_path, monkeypatch, few_buckets):
    checkpoint = save_tiny(tmp_path / "model", model_type, **KINDS[model_type])
    if model_type == "qwen3_5_text":
        Mtp(checkpoint).save()
    pretend("triton_lm", tmp_path, CARD, monkeypatch.setattr)
    settings = Settings(checkpoint=checkpoint)
    with open_estimator(settings, None) as estimator:
        cache = estimator.estimate(estimator.precision("auto")).cache
    with open_executor(settings) as executor:
        real = executor.info.cache
    assert [(type(s), s.block_bytes, s.state_bytes, s.window) for s in cache.specs] == [
        (type(s), s.block_bytes, s.state_bytes, s.window) for s in real.specs
    ]
    assert cache.num_blocks == pytest.approx(real.num_blocks, rel=0.03)
    assert cache.num_states == pytest.approx(real.num_states, rel=0.03)


@pytest.fixture
def large(tmp_path):
    """Llama 8B's widths in 4 layers, beside a tiny model's weights, which nothing reads."""
    folder = save_tiny(tmp_path / "large")
    sizes = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}
    config = LlamaConfig(**sizes, num_hidden_layers=4, dtype="bfloat16")
    config.save_pretrained(folder)
    return folder


def test_fit_prints_each_precision_and_counts_requests(large, capsys):
    assert main(["fit", large, "--gpu-memory", "8GiB", "--kv-cache-memory", "1GiB"]) == 0
    rows = {
        row[0]: row[1:] for row in map(re.compile("  +").split, capsys.readouterr().out.split("\n"))
    }
    # 1.92 billion weights. A token has 4 layers * 2 * 8 heads * 128 numbers, or 16 KiB.
    assert rows["bf16 (auto)"] == ["3.58 GiB", "1.00 GiB", "32"]
    assert rows["int8"][0] == "2.77 GiB"  # 872 million of them take one byte
    assert rows["fp32"] == ["7.16 GiB", "offloaded, and slow"]


def test_build_stamps_only_what_fits(large, tmp_path, capsys):
    build = ["build", large, "--output", str(tmp_path / "out"), "--gpu-memory"]
    assert main([*build, "4GiB"]) == 1
    assert "does not fit --gpu-memory" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
    assert main([*build, "8GiB"]) == 0


@pytest.mark.parametrize("gpus", ["4GiB", "4GiB,4GiB"])
def test_a_model_that_embeds_must_fit_one_gpu(large, gpus, capsys):
    assert main(["fit", large, "--task=embed", "--precision=bf16", f"--gpu-memory={gpus}"]) == 0
    assert "the weights must be on one device" in capsys.readouterr().out


def test_serve_has_the_loads_reason_to_refuse_a_download(large, tmp_path, monkeypatch):
    pretend("triton_lm", tmp_path, 6 << 30, monkeypatch.setattr)
    assert "the weights need 7.16 GiB in fp32" in preflight._refusal(Settings(checkpoint=large))
    assert not preflight._refusal(Settings(checkpoint=large, precision="bf16"))
