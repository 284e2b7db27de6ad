"""The product's main job: a checkpoint stamped in int8 or fp16, verified, and served by Triton."""

import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, CodeGenConfig

from tests.server.test_clients import EOS, fauxpilot
from tests.server.test_tensor_parallel import save_trained
from tests.support.reference import GPT2, SMOL, Reference, reference
from tests.support.server import build, serving
from tests.support.tiny import ROOT
from triton_lm.cli.main import main
from triton_lm.quantization.precision import TRAITS

PRECISIONS = ["int8", "fp16"]
# CodeGen-350M has 20 layers. Two keep the test quick, and every other size is the real one.
CODEGEN_LAYERS, CODEGEN_PRECISION = 2, "int8"
SMALL_CACHE = ("--device-map", "cpu", "--kv-cache-memory", "192MiB")


@pytest.fixture(scope="module")
def codegen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("codegen")
    sizes = {"n_embd": 1024, "n_head": 16, "rotary_dim": 32, "vocab_size": 51200}
    config = CodeGenConfig(n_layer=CODEGEN_LAYERS, bos_token_id=1, eos_token_id=EOS, **sizes)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    # Low ids are the common tokens. Without this prior, `verify` would call the model untrained.
    model.lm_head.bias.data = -torch.arange(100, 51300).log()
    model.half().save_pretrained(folder)
    AutoTokenizer.from_pretrained(GPT2).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def repository(tmp_path_factory, codegen):
    repository = tmp_path_factory.mktemp("main-path") / "repository"
    for name in PRECISIONS:
        flags = ["--name", name, "--precision", name, "--no-streaming", "--output", repository]
        subprocess.run([sys.executable, ROOT / "build.py", SMOL, *flags, *SMALL_CACHE], check=True)
    flags = ["--name", "codegen", "--precision", CODEGEN_PRECISION, "--clients", "fauxpilot"]
    build(repository, codegen, *flags, *SMALL_CACHE)
    return repository


@pytest.fixture(scope="module")
def served(repository):
    with serving(repository, forked=True) as client:
        yield client


@pytest.mark.parametrize("name", ["int8", "codegen"])
def test_the_stamp_passes_verify(repository, name, capsys):
    assert main(["verify", str(repository / name)]) == 0
    assert "verified" in capsys.readouterr().out


def test_an_fp16_stamp_passes_verify(tmp_path, capsys):
    checkpoint = save_trained(tmp_path / "llama")
    build(tmp_path / "repository", checkpoint, "--precision=fp16", *SMALL_CACHE)
    assert main(["verify", str(tmp_path / "repository/llama")]) == 0
    assert "verified: within the bounds of fp16" in capsys.readouterr().out


@pytest.mark.parametrize("name", [*PRECISIONS, "codegen"])
def test_no_fast_path_is_lost(served, name):
    log, precision = served.log.read_text(), CODEGEN_PRECISION if name == "codegen" else name
    assert f"{name}: precision {precision}, placement cpu, runner packed" in log
    assert "decode graphs are off" not in log
    assert served.metric("fallbacks", name) == 0


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_real_prompt_with_stops_temperature_top_p_and_log_probs(served, precision):
    prompt, model = "The capital of France is", reference(SMOL)
    assert served.generate(precision, text_input=prompt, stop_words=".")["text_output"] == " Paris"
    request = {"text_input": prompt, "temperature": 0.8, "top_p": 0.9, "seed": 3, "max_tokens": 24}
    reply = served.generate(precision, **request, ignore_eos=True, return_log_probs=True)
    new, text = reply["output_ids"], reply["text_output"]
    assert new != model.greedy(prompt, 24)
    errors = torch.tensor(reply["output_log_probs"]) - torch.tensor(model.chosen(prompt, new))
    assert errors.abs().mean() < TRAITS[precision].bounds[0]
    assert_within_nucleus(model, model.encode(prompt), new)
    stop = text[len(text) // 2 :][:4]
    stopped = served.generate(precision, **request, ignore_eos=True, stop_words=stop)
    assert (stopped["text_output"], stopped["finish_reason"]) == (text.split(stop)[0], "stop")


def test_codegen_through_fauxpilot(served, codegen):
    model = Reference(codegen)
    prompt = model.encode("def fibonacci(n):\n    return")
    sampling = {"runtime_top_k": 0, "runtime_top_p": 0.9, "temperature": 0.8, "seeds": [3]}
    reply = fauxpilot(served, "fastertransformer", prompt, **sampling)
    new = reply["output_ids"][0, 0, len(prompt) :].tolist()
    assert new != model.greedy(prompt, 10)
    errors = reply["output_log_probs"][0, 0] - model.chosen(prompt, new)
    assert abs(errors).mean() < TRAITS[CODEGEN_PRECISION].bounds[0]
    assert_within_nucleus(model, prompt, new)
    stopped = fauxpilot(served, "py-model", prompt, stops=(new[4:6], [2, -1]), **sampling)
    length = stopped["sequence_length"].item()
    assert len(prompt) + 4 <= length <= len(prompt) + 6
    assert stopped["output_ids"][0, 0, :length].tolist() == (prompt + new)[:length]


def assert_within_nucleus(model, prompt, new):
    """Each token is among the likeliest 90% at temperature 0.8, give or take the rounding."""
    chances = (model.log_probs(prompt + new)[len(prompt) - 1 : -1] / 0.8).softmax(-1)
    likelier = chances.where(chances > chances[range(len(new)), new][:, None], 0).sum(-1)
    assert likelier.max() < 0.92
