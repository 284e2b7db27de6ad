"""A checkpoint's files: its configs, the weights that a bundle takes, and downloads."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto

from tests.support.hub import COMMIT, LISTING, hub
from tests.support.reference import Reference
from tests.support.server import build
from tests.support.tiny import ROOT, byte_level_tokenizer, tiny_model
from triton_lm.api.errors import SetupError
from triton_lm.api.request import Request
from triton_lm.checkpoint.configs import read_configs
from triton_lm.cli.config import read_parameters
from triton_lm.cli.main import main
from triton_lm.cli.refusals import require_known_quantization, require_servable
from triton_lm.frontend.engine import complete


@pytest.fixture
def checkpoint(tiny, tmp_path):
    return Path(shutil.copytree(tiny, tmp_path / "m"))


def edit(file, **values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


def names(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}


def build_error(capsys, checkpoint, *flags):
    assert main(["build", str(checkpoint), *flags, "--output", str(checkpoint.parent / "out")]) == 1
    return capsys.readouterr().err.splitlines()[-1]


def test_a_generation_config_with_a_bom_keeps_its_eos_ids(checkpoint, start_engine):
    text = '{\r\n  "eos_token_id": [2, 77],\r\n  "repetition_penalty": 1.5\r\n}'
    (checkpoint / "generation_config.json").write_text(text, "utf-8-sig")
    build(checkpoint.parent / "out", checkpoint)
    request = start_engine(checkpoint, eager=True).inputs.process(Request(text_input="a")).engine
    assert (request.eos_ids, request.penalties[0]) == ({2, 77}, 1.5)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("generation_config.json", b'{"eos_token_id": [2, 77],}', "is not JSON"),
        ("generation_config.json", b"", "is not JSON"),
        ("generation_config.json", "{}".encode("utf-16"), "save it as UTF-8"),
        ("generation_config.json", b"[2]", "is not a JSON object"),
        ("config.json", "{}".encode("utf-8-sig"), "without a BOM"),
        ("tokenizer_config.json", b"{", "is not JSON"),
    ],
)
def test_an_unreadable_config_is_named(checkpoint, start_engine, capsys, name, content, message):
    (checkpoint / name).write_bytes(content)
    with pytest.raises(SetupError, match=f"/{name}'.*{message}") as at_load:
        start_engine(checkpoint)
    assert build_error(capsys, checkpoint) == f"triton-lm: {at_load.value}"


@pytest.mark.parametrize(
    ("name", "values", "key"),
    [
        ("config.json", {"architectures": 5}, "architectures"),
        ("config.json", {"auto_map": []}, "auto_map"),
        ("config.json", {"max_position_embeddings": "128"}, "max_position_embeddings"),
        ("config.json", {"rope_parameters": {"rope_theta": "1e4"}}, "rope_parameters.rope_theta"),
        ("generation_config.json", {"eos_token_id": "2"}, "eos_token_id"),
        ("generation_config.json", {"temperature": "0.7"}, "temperature"),
        ("generation_config.json", {"do_sample": "false"}, "do_sample"),
        ("generation_config.json", {"top_k": 2.5}, "top_k"),
        ("generation_config.json", {"bad_words_ids": [5, 6]}, "bad_words_ids"),
        ("tokenizer_config.json", {"model_max_length": "big"}, "model_max_length"),
    ],
)
def test_a_value_of_the_wrong_type_is_named(checkpoint, start_engine, capsys, name, values, key):
    edit(checkpoint / name, **values)
    with pytest.raises(SetupError, match=f"/{name}', {key} must be .*, got") as at_load:
        start_engine(checkpoint)
    assert build_error(capsys, checkpoint) == f"triton-lm: {at_load.value}"


def test_a_key_of_one_architecture_is_named_at_load(checkpoint, start_engine):
    edit(checkpoint / "config.json", attention_bias="no")
    with pytest.raises(SetupError, match=r"config\.json: .*attention_bias"):
        start_engine(checkpoint)


def test_no_architectures_own_config_is_refused(tmp_path):
    checked = 0
    for kind in {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    }:
        try:
            config = CONFIG_MAPPING[kind]()
        except Exception:  # a few have no defaults, or need another library
            continue
        config.to_json_file(tmp_path / "config.json", use_diff=False)
        checked += len(read_configs(tmp_path))
    assert checked > 150


def save_as_pickles(checkpoint, shards):
    """Replace the safetensors with the older format."""
    weights = load_file(checkpoint / "model.safetensors")
    (checkpoint / "model.safetensors").unlink()
    files = [f"pytorch_model-{i}.bin" for i in range(shards)] or ["pytorch_model.bin"]
    places = {name: files[i % len(files)] for i, name in enumerate(weights)}
    for file in files:
        torch.save({n: w for n, w in weights.items() if places[n] == file}, checkpoint / file)
    if shards:
        index = {"metadata": {}, "weight_map": places}
        (checkpoint / "pytorch_model.bin.index.json").write_text(json.dumps(index))


@pytest.mark.parametrize("shards", [0, 2])
def test_a_bundle_takes_the_weights_that_transformers_loads(
    checkpoint, tiny, tmp_path, start_engine, shards
):
    save_as_pickles(checkpoint, shards)
    needed = names(checkpoint)
    save_file({"head": torch.zeros(1)}, checkpoint / "value_head.safetensors")
    build(tmp_path / "out", checkpoint, "--bundle")
    bundle = tmp_path / "out/m/1/checkpoint"
    assert names(bundle) == needed
    request = Request(input_ids=(5, 6, 7), max_tokens=5)
    ((output,),) = complete(start_engine(bundle, eager=True), [request])
    assert [token.id for token in output.tokens] == Reference(tiny).greedy([5, 6, 7], 5)


def test_a_shard_that_is_missing_or_elsewhere_is_named(checkpoint, capsys):
    save_as_pickles(checkpoint, 2)
    (checkpoint / "pytorch_model-1.bin").rename(checkpoint.parent / "moved.bin")
    assert "pytorch_model-1.bin' is missing" in build_error(capsys, checkpoint)
    edit(checkpoint / "pytorch_model.bin.index.json", weight_map={"a": "../moved.bin"})
    assert "'../moved.bin', which is no file of its folder" in build_error(capsys, checkpoint)


def test_a_bundled_adapter_keeps_its_tokenizer_and_templates(checkpoint, tmp_path, capsys):
    adapter = tmp_path / "adapter"
    lora = get_peft_model(tiny_model("llama"), LoraConfig(target_modules=["q_proj"]))
    lora.save_pretrained(adapter, safe_serialization=False)
    byte_level_tokenizer().save_pretrained(adapter)
    (adapter / "additional_chat_templates").mkdir()
    for name in ("chat_template.jinja", "additional_chat_templates/tool_use.jinja"):
        (adapter / name).write_text("{{ messages }}")
    needed = names(adapter) - {"README.md"}
    save_file({"head": torch.zeros(1)}, adapter / "value_head.safetensors")
    build(tmp_path / "out", checkpoint, "--adapter", adapter, "--bundle")
    assert names(tmp_path / "out/m/1/adapter") == needed > {"adapter_model.bin", "tokenizer.json"}

    edit(adapter / "adapter_config.json", r="8")
    error = build_error(capsys, checkpoint, "--adapter", str(adapter))
    assert "adapter_config.json', r must be an integer" in error
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA", "lora_dropout": null}')
    error = build_error(capsys, checkpoint, "--adapter", str(adapter))
    assert "lora_dropout must be a number, got None" in error


def run_against(server, folder, script, *arguments):
    """In a process of its own, because the hub's client reads its address once."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
    environment |= {"HF_ENDPOINT": server.url, "HF_HOME": str(folder / "cache")}
    # The client pauses before each of its own retries.
    impatient = "import runpy, time; time.sleep = lambda seconds: None; "
    command = [sys.executable, "-c", impatient + script, *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def bundle_from(server, folder):
    script = f"runpy.run_path({str(ROOT / 'build.py')!r}, run_name='__main__')"
    return run_against(server, folder, script, "some/model", "--bundle")


def test_an_unpinned_model_loads_from_a_mirror_whose_index_is_stale(checkpoint, tmp_path):
    script = "from triton_lm.checkpoint.hub import fetch; print(fetch('some/model').name)"
    with hub(checkpoint) as server:
        server.indexed_commit = "d" * 40
        result = run_against(server, tmp_path, script)
    assert result.stdout.strip() == COMMIT, result.stderr


@pytest.mark.parametrize(
    "cuts", [{LISTING: 1}, {"config.json": 7, "pytorch_model-1.bin": 7}], ids=["listing", "files"]
)
def test_a_cut_download_is_tried_again_and_takes_only_what_loads(checkpoint, tmp_path, cuts):
    save_as_pickles(checkpoint, 2)
    save_file({"mtp.fc.weight": torch.zeros(1)}, checkpoint / "mtp.safetensors")
    needed = names(checkpoint)
    (checkpoint / "onnx").mkdir()
    for name in ("value_head.safetensors", "onnx/config.json"):
        (checkpoint / name).write_text("{}")
    with hub(checkpoint) as server:
        server.cuts.update(cuts)  # 7 is more than the hub's client survives
        result = bundle_from(server, tmp_path)
    assert result.returncode == 0, result.stderr
    assert all(server.sent[name] > count for name, count in cuts.items())
    stamped = tmp_path / "model_repository/model"
    assert names(stamped / "1/checkpoint") == set(server.sent) - {LISTING, "info"} == needed
    assert read_parameters(stamped)["revision"] == COMMIT


@pytest.mark.parametrize("name", [LISTING, "config.json", "model.safetensors"])
def test_a_download_that_is_always_cut_ends_in_one_clear_line(checkpoint, tmp_path, name):
    with hub(checkpoint) as server:
        server.cuts[name] = 1000
        result = bundle_from(server, tmp_path)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    last = result.stderr.splitlines()[-1]
    assert all(part in last for part in ("triton-lm: ", "'some/model'", "the network"))
    assert not (tmp_path / "model_repository").exists()


def test_gguf_is_refused_by_name(checkpoint, tmp_path, capsys):
    (checkpoint / "model.gguf").write_bytes(b"GGUF")
    build(tmp_path / "out", checkpoint)  # beside weights that load, it does no harm
    (checkpoint / "model.safetensors").unlink()
    for source in (checkpoint, checkpoint / "model.gguf", Path("some/model-GGUF:Q4_K_M")):
        assert main(["build", str(source), "--output", str(tmp_path / "other")]) == 1
        assert "is GGUF" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model_type": "llama99"}, "'llama99', which the installed transformers does not know"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "a.B"}}, "use --trust-remote-code"),
        ({"quantization_config": {"quant_method": "exl2"}}, "quantized with 'exl2'"),
        ({"quantization_config": {"quant_algo": "W4A8_AWQ"}}, "ModelOpt's quant_algo 'W4A8_AWQ'"),
        ({"quantization": {"bits": 4, "group_size": 64}}, "quantized with 'MLX'"),
    ],
)
def test_build_refuses_what_cannot_be_served(checkpoint, capsys, values, message):
    edit(checkpoint / "config.json", **values)
    assert message in build_error(capsys, checkpoint)


def test_build_refuses_no_model_type_or_quantization_that_transformers_knows():
    for kind in CONFIG_MAPPING:
        require_servable("m", {"model_type": kind}, trust_remote_code=False)
    for method in ("awq", "gptq", "compressed-tensors", "fp8", "bitsandbytes", "mxfp4"):
        config = {"quantization_config": {"quant_method": method}}
        require_known_quantization("m", {"config.json": config})
    with pytest.raises(SetupError):
        require_servable("m", {"model_type": "llam"}, trust_remote_code=False)
