"""Checkpoints of every shape, and damaged ones."""

import json
import logging
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import BitsAndBytesConfig

from tests.support.reference import DISTILGPT2, FLAN, Reference, stock_model
from tests.support.server import build
from tests.support.tiny import byte_level_tokenizer, save_tiny, tiny_model
from triton_lm.api.errors import SetupError
from triton_lm.api.request import Request
from triton_lm.cli.main import main
from triton_lm.cli.verify import PROMPTS
from triton_lm.frontend.engine import complete
from triton_lm.kernels.cpu import library

PROMPT = tuple(range(30, 50))


def greedy(engine):
    ((output,),) = complete(engine, [Request(input_ids=PROMPT, max_tokens=8)])
    return [token.id for token in output.tokens]


def edited(checkpoint, folder, edit):
    """A copy of the checkpoint after `edit` has changed its weights."""
    shutil.copytree(checkpoint, folder)
    weights = load_file(Path(checkpoint, "model.safetensors"))
    edit(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda w: w.pop("model.norm.weight"),
            "lacks 1 of the model's weights, such as model.norm.weight",
        ),
        (lambda w: w.update({"model.norm.weight": torch.ones(3)}), "wrong shape for 1"),
        (lambda w: w["model.norm.weight"].fill_(torch.nan), "not finite in fp32"),
    ],
)
def test_damage_fails_the_load_and_verify(tiny, tmp_path, start_engine, capsys, edit, message):
    checkpoint = edited(tiny, tmp_path / "damaged", edit)
    with pytest.raises(SetupError, match=message):
        start_engine(checkpoint)
    assert (
        main(["build", str(checkpoint), "--verify", "--output", str(tmp_path / "repository")]) == 1
    )
    assert message in capsys.readouterr().err
    assert not (tmp_path / "repository").exists()


def test_int8_weights_names_a_weight_of_the_wrong_shape(tiny, tmp_path, start_engine):
    name = "model.layers.1.mlp.up_proj.weight"
    checkpoint = edited(tiny, tmp_path / "damaged", lambda w: w.update({name: torch.ones(3, 64)}))
    with pytest.raises(
        SetupError, match=f"wrong shape for 1 of the model's weights, such as {name}"
    ):
        start_engine(checkpoint, precision="int8-weights")


def test_overflow_in_half_precision_names_the_precision(tiny, tmp_path, start_engine):
    checkpoint = edited(
        tiny, tmp_path / "loud", lambda w: w["model.layers.0.mlp.down_proj.weight"].mul_(1e5)
    )
    assert greedy(start_engine(checkpoint)) == Reference(checkpoint).greedy(PROMPT, 8)
    with pytest.raises(SetupError, match="not finite in fp16"):
        start_engine(checkpoint, precision="fp16", eager=True)  # 16-bit arithmetic, as on a GPU


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A tiny GPT-2 that predicts verify's prompts better than chance."""
    model = tiny_model("gpt2")
    tokenizer = byte_level_tokenizer()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for prompt in 4 * PROMPTS:
        ids = torch.tensor([tokenizer.encode(prompt)])
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    folder = tmp_path_factory.mktemp("trained")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("checkpoint", "precision"),
    [(None, "auto"), (DISTILGPT2, "int8-weights"), (FLAN, "auto")],
)
def test_verify_passes_a_sound_model(checkpoint, precision, trained, tmp_path, capsys):
    build(tmp_path, checkpoint or trained, "--name", "m", "--precision", precision)
    assert main(["verify", str(tmp_path / "m")]) == 0
    report = capsys.readouterr().out
    assert all(
        line in report for line in ("token agreement", "logprob error", "perplexity", "verified")
    )
    agreement = re.search(r"token agreement +(\S+)", report)[1]
    assert f"against the original in fp32, {agreement} of the tokens agree" in report
    assert "model's own" not in report


def test_verify_fails_when_the_precision_ruins_the_output(trained, tmp_path, capsys):
    def amplify_one_channel(weights):  # the same function in fp32, and noise in four bits
        for name in [name for name in weights if name.endswith("ln_2.weight")]:
            block = name.removesuffix("ln_2.weight")
            weights[f"{block}mlp.c_fc.weight"][::32] *= 1000
            weights[name][::32] /= 1000
            weights[f"{block}ln_2.bias"][::32] /= 1000

    checkpoint = edited(trained, tmp_path / "m", amplify_one_channel)
    build(tmp_path / "repository", checkpoint, "--precision", "int8-weights")
    assert main(["verify", str(tmp_path / "repository/m")]) == 1
    assert "diverges by more than int8-weights explains" in capsys.readouterr().err


def test_an_old_pickled_checkpoint_loads_and_runs_no_code(tmp_path, start_engine):
    checkpoint = Path(save_tiny(tmp_path / "codegen", "codegen"))
    reference = Reference(checkpoint)
    expected, weights = reference.greedy(PROMPT, 8), reference.model.state_dict()
    torch.save(weights, checkpoint / "pytorch_model.bin")
    (checkpoint / "model.safetensors").unlink()
    assert greedy(start_engine(checkpoint)) == expected

    class Marker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"marker": Marker()}, checkpoint / "pytorch_model.bin")
    with pytest.raises(SetupError, match="cannot load the checkpoint's weights"):
        start_engine(checkpoint)
    assert not (tmp_path / "ran").exists()


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """bitsandbytes' CPU kernel misreads a row that is not whole blocks of 64."""
    return save_tiny(tmp_path_factory.mktemp("wide"), intermediate_size=128)


@pytest.mark.parametrize(("precision", "flag"), [("int8", "load_in_8bit"), ("nf4", "load_in_4bit")])
def test_a_prequantized_checkpoint_loads_as_it_is(wide, tmp_path, start_engine, precision, flag):
    config = BitsAndBytesConfig(**{flag: True}, bnb_4bit_quant_type="nf4")
    model = stock_model(wide, quantization_config=config)
    model.save_pretrained(tmp_path)
    byte_level_tokenizer().save_pretrained(tmp_path)
    engine = start_engine(tmp_path, precision="auto", device_map="cpu", eager=True)
    assert (
        engine.core.executor.runner.loaded.precision.name,
        engine.core.executor.runner.name,
    ) == (
        precision,
        "packed",
    )
    assert (
        greedy(engine) == model.generate(torch.tensor([PROMPT]), max_new_tokens=8)[0, 20:].tolist()
    )
    tuned = start_engine(tmp_path, precision="auto", device_map="cpu")
    assert greedy(tuned) == greedy(start_engine(wide, precision=precision, device_map="cpu"))
    with pytest.raises(SetupError, match=f"stored as {precision}, not fp16"):
        start_engine(tmp_path, precision="fp16")


@pytest.mark.parametrize("flag", ["load_in_8bit", "load_in_4bit"])
def test_a_checkpoint_that_was_quantized_from_bf16_loads(wide, tmp_path, start_engine, flag):
    config = BitsAndBytesConfig(**{flag: True}, bnb_4bit_quant_type="nf4")
    model = stock_model(wide, quantization_config=config, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path)
    byte_level_tokenizer().save_pretrained(tmp_path)
    engine = start_engine(tmp_path, precision="auto", device_map="cpu")
    ((output,),) = complete(engine, [Request(input_ids=PROMPT, max_tokens=0)])
    rows = model(torch.tensor([PROMPT])).logits[0, :-1].float().log_softmax(-1)
    expected = rows[range(len(rows)), PROMPT[1:]]
    got = torch.tensor([token.log_prob for token in output.prompt[1:]])
    assert (got - expected).abs().mean() < 0.05


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"max_memory": "cpu=100KiB"},
            r"need 0\.5 MiB in fp32 and 0\.1 MiB .* 0\.4 MiB too little; try",
        ),
        (
            {"max_memory": "cpu=100KiB", "precision": "int8", "offload_folder": "/tmp"},
            "unquantized precision",
        ),
        (
            {"device_map": "disk", "precision": "int8", "offload_folder": "/tmp"},
            "int8 cannot be offloaded",
        ),
        ({"device_map": "cuda:99"}, "name GPU 99"),
        ({"device_map": "disk"}, "add --offload-folder"),
        ({"max_model_len": 129}, "max_model_len is 129 and the checkpoint's limit is 128"),
        ({"kv_cache_memory": "1KiB"}, "no room for the KV cache"),
        ({"kv_cache_memory": "900TiB"}, "a smaller --kv-cache-memory"),
    ],
)
def test_settings_that_cannot_be_honoured_say_why(tiny, start_engine, settings, message):
    with pytest.raises(SetupError, match=message):
        start_engine(tiny, **settings)


@pytest.mark.parametrize(("pad", "context"), [(1, 126), (0, 127)])
def test_the_context_ends_where_the_position_table_does(pad, context, tmp_path, start_engine):
    engine = start_engine(save_tiny(tmp_path, "roberta", is_decoder=True, pad_token_id=pad))
    whole = (9,) * engine.inputs.context
    requests = [
        Request(input_ids=whole[:120], ignore_eos=True),
        Request(input_ids=whole, max_tokens=0, return_prompt_log_probs=True),
    ]
    (output,), _ = complete(engine, requests)
    assert (len(whole), 120 + len(output.tokens)) == (context, context)


def test_missing_parts_are_named(tiny, tmp_path, start_engine):
    bare = shutil.copytree(tiny, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(SetupError, match="tokenizer"):
        start_engine(bare)
    config = json.loads((bare / "config.json").read_text())
    config |= {"model_type": "novel", "auto_map": {"AutoConfig": "novel.Config"}}
    (bare / "config.json").write_text(json.dumps(config))
    with pytest.raises(SetupError, match="--trust-remote-code"):
        start_engine(bare)
    with pytest.raises(SetupError, match="not causal"):
        start_engine(save_tiny(tmp_path / "bert", "bert"))


def test_one_line_describes_the_load(tiny, start_engine, caplog):
    caplog.set_level(logging.INFO, "triton_lm")
    start_engine(tiny, device_map="cpu", kv_cache_memory="1MiB", max_model_len=100)
    line = "precision fp32, placement cpu, runner packed, weights 0.5 MiB, cache 2048 tokens"
    assert caplog.messages[-1] == f"{line} (1.0 MiB), context 100"


@pytest.mark.skipif(library.load() is None, reason="needs gcc and AVX2")
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_tied_weights_are_held_once_at_their_stored_width(tmp_path, start_engine, precision):
    # The kernels pad a matrix to a multiple of 64, which only a tiny model would notice.
    model = tiny_model("gemma", tie_word_embeddings=True, intermediate_size=128).bfloat16()
    model.save_pretrained(tmp_path)
    byte_level_tokenizer().save_pretrained(tmp_path)
    engine = start_engine(tmp_path, device_map="cpu", precision=precision)
    ours = engine.core.executor.runner.loaded.model
    # int16 products add a scale to each row of weights, which is 3% of a row as short as these.
    scales = sum(each.nbytes for name, each in ours.named_buffers() if name.endswith(".scales"))
    held = ours.get_memory_footprint() - scales
    assert held == pytest.approx(model.get_memory_footprint(), rel=0.01)
    assert greedy(engine) == Reference(tmp_path).greedy(PROMPT, 8)
