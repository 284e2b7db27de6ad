"""Precisions, offload, hybrids, encoder-decoders and moved bundles, each served by Triton."""

import shutil
from contextlib import ExitStack

import kernels
import pytest
import torch
from transformers import BitsAndBytesConfig

from tests.support.quantized import EVERY_EXPERT, save_quantized
from tests.support.reference import FLAN, reference, stock_model
from tests.support.server import build, serving
from tests.support.tiny import save_tiny
from triton_lm.loading.hub_kernels import forbid_hub_kernels

PROMPT = list(range(30, 50))
QUESTION = "Translate to German: The house is small and very old."
TOKEN = "hf_" + "secret" * 5
STOCK = {
    "fp16": {"dtype": torch.float16},
    "int8": {"quantization_config": BitsAndBytesConfig(load_in_8bit=True)},
    "nf4": {
        "quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    },
}


@pytest.fixture(scope="module")
def served(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("precisions")
    repository, on_cpu = folder / "repository", ("--no-streaming", "--device-map", "cpu")
    for precision in STOCK:
        build(repository, tiny, "--name", precision, "--precision", precision, "--eager", *on_cpu)
    awkward = save_tiny(folder / 'Modèle "à" l\'essai \\ 日本')
    offload = ("--max-memory", "cpu=300KiB", "--offload-folder", folder / "déchargé")
    build(repository, awkward, "--name", "disk", "--no-streaming", *offload)
    layers = ["linear_attention", "full_attention"]
    hybrid = save_tiny(folder / "hybrid", "qwen3_5_moe_text", layer_types=layers)
    build(repository, hybrid, *on_cpu)
    dequantized = save_quantized(folder / "gpt-oss", "gpt_oss", "gpt-oss", **EVERY_EXPERT)
    build(repository, folder / "gpt-oss", *on_cpu)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_TOKEN", TOKEN)
        build(repository, FLAN, "--bundle", "--precision", "fp32")
    moved = shutil.move(repository, folder / "là-bas")
    files = times_of_change(moved)
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("HF_TOKEN", TOKEN)
            patch.setenv("HF_HUB_OFFLINE", "1")
            patch.setenv("HF_HUB_CACHE", str(folder / "empty"))
            client = stack.enter_context(serving(moved, forked=True))
        client.repository, client.files, client.hybrid = moved, files, hybrid
        client.dequantized = dequantized
        yield client
    assert times_of_change(moved) == files  # nor does an unload write


def times_of_change(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.parametrize("precision", STOCK)
def test_an_eager_precision_equals_transformers_at_that_precision(served, tiny, precision):
    stock = stock_model(tiny, **STOCK[precision])
    expected = stock.generate(torch.tensor([PROMPT]), max_new_tokens=8)[0, 20:].tolist()
    assert served.generate(precision, input_ids=PROMPT, max_tokens=8)["output_ids"] == expected
    assert (
        f"{precision}: precision {precision}, placement cpu, runner packed"
        in served.log.read_text()
    )


def test_gpt_oss_is_served_as_it_is_published(served):
    reply = served.generate("gpt-oss", input_ids=PROMPT, max_tokens=8, return_log_probs=True)
    expected = served.dequantized.chosen(PROMPT, reply["output_ids"])
    assert reply["cum_log_probs"] == pytest.approx(sum(expected), abs=0.01)
    assert "gpt-oss: precision mxfp4, placement cpu, runner packed" in served.log.read_text()


def test_bitsandbytes_gets_no_kernel_from_the_hub_and_does_not_say_so(served):
    assert "kernels-community" not in served.log.read_text()
    forbid_hub_kernels()
    with pytest.raises(ImportError, match="fetches no kernel"):
        kernels.get_kernel("kernels-community/quantization-bitsandbytes", version=1)


def test_disk_offload_from_a_path_with_quotes_spaces_and_accents(served, tiny):
    assert served.generate("disk", input_ids=PROMPT, max_tokens=8)["output_ids"] == reference(
        tiny
    ).greedy(PROMPT, 8)
    assert "disk: precision fp32, placement cpu+disk, runner packed" in served.log.read_text()


def test_a_hybrid_mixture_of_experts_equals_generate_with_and_without_a_snapshot(served):
    prompt = list(range(30, 90))
    expected = reference(served.hybrid).greedy(prompt, 8)
    for _ in range(2):
        assert served.generate("hybrid", input_ids=prompt, max_tokens=8)["output_ids"] == expected
    assert "hybrid: precision fp32, placement cpu, runner packed" in served.log.read_text()


def test_flan_t5_equals_generate(served):
    model = reference(FLAN)
    for prompt in (QUESTION, "Is fire hot?"):
        expected = model.greedy(prompt, 30)
        reply = served.generate(
            "flan-t5-small", text_input=prompt, max_tokens=30, return_log_probs=True
        )
        assert (reply["output_ids"], reply["text_output"], reply["finish_reason"]) == (
            expected,
            model.decode(expected),
            "stop",
        )
        loss = model.model(
            torch.tensor([model.encode(prompt)]), labels=torch.tensor([expected])
        ).loss
        assert reply["cum_log_probs"] == pytest.approx(-loss.item() * len(expected), abs=1e-3)
        chunks = served.events("flan-t5-small", text_input=prompt, max_tokens=30, stream=True)
        assert "".join(chunk["text_output"] for chunk in chunks) == reply["text_output"]
    assert "encoder-decoder" in served.refusal(
        "flan-t5-small", text_input="a", return_prompt_log_probs=True
    )


def test_a_moved_bundle_loads_with_no_network_and_is_never_written_to(served):
    reply = served.generate("flan-t5-small-unary", text_input=QUESTION, max_tokens=6)
    assert reply["output_ids"] == reference(FLAN).greedy(QUESTION, 6)
    assert times_of_change(served.repository) == served.files
    assert not any(path.is_symlink() for path in served.files)
    config = served.repository / "flan-t5-small/config.pbtxt"
    assert TOKEN not in served.log.read_text() + config.read_text()
