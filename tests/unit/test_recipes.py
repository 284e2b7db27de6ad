"""Reading and stamping the checkpoints that embed, rerank or classify."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.hub import LISTING, hub
from tests.support.pooling import LABELS, MAX_LENGTH, PROMPTS, TASKS, save_pooling
from tests.support.server import build
from tests.unit.test_checkpoint import bundle_from
from triton_lm.api.errors import SetupError
from triton_lm.api.stamp import Stamp
from triton_lm.checkpoint.recipe import Dense, Normalize, Recipe, find_task, read_recipe
from triton_lm.cli.config import read_config, read_parameters, read_stamp
from triton_lm.cli.main import main

NAMES = ("dense", "qwen3", "cross-encoder", "classifier", "reward")
OPTIONS = "config_sentence_transformers.json"
TRANSFORMER = "sentence_bert_config.json"
POOLING = "1_Pooling/config.json"
OTHER_OUTPUT = {"method": "forward", "method_output_name": "pooler_output"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pooling")
    for name in NAMES:
        save_pooling(folder / name, name)
    return folder


@pytest.fixture(autouse=True)
def among_copies(saved, tmp_path, monkeypatch):
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def edit(file, **changes):
    file = Path(file)
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def list_modules(folder, *modules):
    entries = [{"type": kind, "path": path} for kind, path in modules]
    Path(folder, "modules.json").write_text(json.dumps(entries))


def old(kind, path=""):
    return f"sentence_transformers.models.{kind}", path


def recipe_of(name):
    return read_recipe(Path(name), find_task(Path(name)))


def refusal(capsys, arguments):
    capsys.readouterr()
    assert main(["build", *arguments.split(), "--output", "out"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    return line


def stamped():
    return sorted(path.name for path in Path("out").iterdir())


def test_todays_files():
    assert recipe_of("qwen3") == Recipe(("lasttoken",), (Normalize(),), MAX_LENGTH, prompts=PROMPTS)
    layers = Dense(Path("dense/2_Dense"), "Tanh"), Dense(Path("dense/3_Dense"), "Identity")
    assert recipe_of("dense").stages == (*layers, Normalize())
    assert recipe_of("classifier") == Recipe(
        (), (), MAX_LENGTH, labels=LABELS, activation="softmax"
    )
    assert recipe_of("cross-encoder").activation == "sigmoid"
    assert recipe_of("reward").activation == "identity"


def test_the_files_of_older_releases():
    modules = old("Transformer"), old("Pooling", "1_Pooling"), old("Dropout", "2_Dropout")
    list_modules("dense", *modules, old("Normalize", "absent"))
    Path("dense", OPTIONS).unlink()
    Path("dense", TRANSFORMER).unlink()
    config = {"max_seq_length": 40, "do_lower_case": True, "model_args": {}}
    Path("dense/sentence_xlm-roberta_config.json").write_text(json.dumps(config))
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    Path("dense", POOLING).write_text(json.dumps({"word_embedding_dimension": 64, **flags}))
    assert recipe_of("dense") == Recipe(("cls", "mean"), (Normalize(),), 40, lowercase=True)


@pytest.mark.parametrize(
    ("config", "task", "activation"),
    [
        ({}, "rerank", "sigmoid"),
        ({"sbert_ce_default_activation_function": "torch.nn.Identity"}, "rerank", "identity"),
        ({"sentence_transformers": {"activation_fn": "torch.nn.Identity"}}, "rerank", "identity"),
        ({"problem_type": "regression"}, "classify", "identity"),
        ({"problem_type": "multi_label_classification"}, "classify", "sigmoid"),
        ({"id2label": None}, "classify", "softmax"),
        ({"architectures": ["BertModel"]}, "embed", "identity"),
    ],
)
def test_a_checkpoint_of_plain_transformers(config, task, activation):
    Path("cross-encoder/modules.json").unlink()
    edit("cross-encoder/config.json", **config)
    assert find_task(Path("cross-encoder")) == task
    assert recipe_of("cross-encoder").activation == activation


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        (OPTIONS, {"model_type": "SparseEncoder"}, "model_type is 'SparseEncoder'"),
        (OPTIONS, {"default_prompt_name": "x"}, "'x', which is none of its prompts"),
        (OPTIONS, {"prompts": ["x"]}, "Expected `object`, got `array` - at `$.prompts`"),
        (TRANSFORMER, {"max_seq_length": "9"}, "got `str` - at `$.max_seq_length`"),
        (TRANSFORMER, {"query_length": 9}, "query_length is 9, which triton-lm cannot apply"),
        (TRANSFORMER, {"modality_config": {"text": OTHER_OUTPUT}}, "modality_config must give"),
        (TRANSFORMER, {"tokenizer_args": {"add_eos_token": True}}, "field `add_eos_token`"),
        (POOLING, {"pooling_mode": "median"}, "'median' - at `$.pooling_mode`"),
        ("2_Dense/config.json", {"use_residual": True}, "use_residual is True"),
        ("2_Dense/config.json", {"activation_function": "my.Tanh"}, "got 'my.Tanh'"),
    ],
)
def test_a_key_that_we_cannot_apply_is_named(capsys, file, changes, message):
    edit(f"dense/{file}", **changes)
    line = refusal(capsys, "dense")
    assert file in line
    assert message in line


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ([old("Router")], "the first module is 'Router'"),
        ([("custom_st.Transformer", "")], "the first module is 'custom_st.Transformer'"),
        ([old("Transformer", "0_BERT")], "in the subfolder '0_BERT'"),
        ([old("Transformer")], "has no Pooling"),
        ([old("Transformer"), old("Dense", "2_Dense")], "has the module 'Dense'"),
        ([old("Transformer"), old("Pooling", "../qwen3/1_Pooling")], "no file of its folder"),
        ([old("Transformer"), old("Pooling", "absent")], "cannot read"),
    ],
)
def test_a_module_that_we_cannot_apply_is_named(capsys, modules, message):
    list_modules("dense", *modules)
    assert message in refusal(capsys, "dense")


def test_a_damaged_file_is_named(capsys):
    weights = Path("dense/2_Dense/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-1])
    assert f"{weights}' is cut short" in refusal(capsys, "dense")
    weights.unlink()
    assert f"{weights}' is missing" in refusal(capsys, "dense")
    modules = Path("dense/modules.json")
    modules.write_text(modules.read_text(), "utf-8-sig")
    assert "modules.json' is not JSON (Unexpected UTF-8 BOM" in refusal(capsys, "dense")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("dense --task rerank", "cannot rerank: it is a SentenceTransformer"),
        ("dense --task generate", "is a BertModel, which does not generate"),
        ("classifier --task rerank", "it has 3 labels"),
        ("dense --clients vllm", "--clients does not apply when the task is embed"),
        ("dense --chat-template t.jinja", "chat_template does not apply to"),
        ("dense reward --kv-cache-memory 1GB", "kv_cache_memory does not apply"),
        ("reward --lora a=b", "lora does not apply when the task is classify"),
    ],
)
def test_a_flag_that_does_not_fit_is_named(capsys, arguments, message):
    assert message in refusal(capsys, arguments)


def test_one_command_stamps_several_kinds(tiny):
    build("out", *NAMES, tiny, "--kv-cache-memory", "1GB")
    assert stamped() == sorted([*NAMES, "tiny", "tiny-unary"])
    assert read_stamp(Path("out/tiny")).source.kv_cache_memory == "1GB"
    for name in NAMES:
        parameters = read_parameters(Path("out", name))
        assert parameters["task"] == parameters["contract"] == TASKS[name]
        assert not read_config(Path("out", name)).model_transaction_policy.decoupled
    with pytest.raises(SetupError, match="task embed does not fit the contract 'classify'"):
        Stamp.from_parameters(parameters | {"task": "embed"})


@pytest.mark.parametrize("flags", [(), ("--version", 1)])
def test_a_new_task_takes_or_brings_the_unary_twin(tiny, flags):
    build("out", tiny)
    build("out", "dense", "--name", "tiny", *flags)
    assert stamped() == ["tiny"]
    build("out", tiny, *flags)
    assert stamped() == ["tiny", "tiny-unary"]


def test_all_versions_have_one_task(capsys):
    build("out", "dense")
    line = refusal(capsys, "reward --name dense --version 2")
    assert "for the task embed and not classify" in line
    build("out", "qwen3", "--name", "dense", "--version", 2)
    assert main(["remove", "out/dense", "--version", "1"]) == 0
    assert read_stamp(Path("out/dense")).source.checkpoint.endswith("qwen3")


def test_a_causal_checkpoint_can_generate_whatever_its_modules(tiny, capsys):
    shutil.copytree(tiny, "causal")
    list_modules("causal", old("Transformer"), old("LogitScore", "../1_LogitScore"))
    Path("causal", OPTIONS).write_text('{"model_type": "CrossEncoder"}')
    assert "--task generate" in refusal(capsys, "causal")
    build("out", "causal", "--task", "generate", "--bundle")
    parameters = read_parameters(Path("out/causal"))
    del parameters["task"]  # as earlier releases stamped it
    assert Stamp.from_parameters(parameters).source.task == "generate"


def test_a_bundle_from_the_hub_has_the_modules_and_no_exports(tmp_path):
    def files(folder):
        return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}

    folder = tmp_path / "dense"
    needed = files(folder)
    (folder / "onnx").mkdir()
    for name in ("onnx/config.json", "2_Dense/pytorch_model.bin"):
        (folder / name).write_text("{}")
    with hub(folder) as server:
        result = bundle_from(server, tmp_path)
    assert result.returncode == 0, result.stderr
    bundle = tmp_path / "model_repository/model/1/checkpoint"
    assert files(bundle) == set(server.sent) - {LISTING, "info"} == needed
