"""A merged adapter against PEFT's own forward, which merges nothing."""

import copy
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support.instruction_sets import use_torchs_products
from tests.support.reference import stock_model
from tests.support.rounded import rounded_reference
from tests.support.server import build
from tests.support.tiny import VOCAB, byte_level_tokenizer, save_tiny
from triton_lm.api.errors import SetupError
from triton_lm.api.request import Request
from triton_lm.cli.verify import measure
from triton_lm.frontend.engine import complete
from triton_lm.loading import loader
from triton_lm.loading.adapter import merge_adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
PROMPT = list(range(30, 50))
TEMPLATE = "{% for m in messages %}WHO: {{ m.content }}{% endfor %}"


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    tokenizer = copy.deepcopy(byte_level_tokenizer())
    tokenizer.chat_template = TEMPLATE.replace("WHO", "base")
    return save_tiny(tmp_path_factory.mktemp("tied"), tokenizer=tokenizer, tie_word_embeddings=True)


def adapt(base, folder, vocab=VOCAB, save_embedding_layers="auto", size=0.1, **options):
    """Saves an adapter whose every weight has moved, and returns the model that holds it."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(vocab, mean_resizing=False)
    options = {"target_modules": ["q_proj", "up_proj"], **options}
    adapted = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, **options)).eval()
    with torch.no_grad():
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight.add_(torch.randn_like(weight) * size)
    adapted.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return adapted


@torch.no_grad()
def largest_error(engine, model, prompt=PROMPT):
    ((output,),) = complete(engine, [Request(input_ids=tuple(prompt), max_tokens=0)])
    rows = model(torch.tensor([prompt])).logits[0].log_softmax(-1)
    return max(abs(t.log_prob - row[t.id]) for t, row in zip(output.prompt[1:], rows, strict=False))


def chat_prompt(engine):
    ((output,),) = complete(
        engine,
        [
            Request(
                messages='[{"role": "user", "content": "hi"}]',
                max_tokens=1,
                return_prompt_log_probs=True,
            )
        ],
    )
    return [token.id for token in output.prompt]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
        {"trainable_token_indices": [31, 32]},
    ],
    ids=str,
)
def test_a_merge_equals_peft_on_a_model_with_tied_weights(tied, tmp_path, start_engine, options):
    adapted = adapt(tied, tmp_path, **options)
    engine = start_engine(tied, adapter=str(tmp_path))
    assert engine.core.executor.runner.loaded.fallbacks == []
    assert largest_error(engine, adapted) < 1e-4
    assert largest_error(engine, AutoModelForCausalLM.from_pretrained(tied)) > 0.01


@pytest.mark.parametrize("precision", ["fp16", "int8", "int8-weights"])
def test_a_merge_holds_in_narrow_precisions(tied, tmp_path, start_engine, precision):
    adapted = adapt(tied, tmp_path, target_modules=["q_proj", "up_proj", "lm_head"])
    engine = start_engine(tied, adapter=str(tmp_path), precision=precision)
    assert engine.core.executor.runner.loaded.fallbacks == []
    base = AutoModelForCausalLM.from_pretrained(tied)
    assert largest_error(engine, adapted) < 0.1 * largest_error(engine, base)


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("precision", ["int8", "int4", "nf4"])
def test_a_change_below_one_quantization_step_is_kept(
    tiny, tmp_path, start_engine, precision, use_dora, monkeypatch
):
    use_torchs_products(monkeypatch)  # int16 rounding would be a tenth of so small a change
    adapt(tiny, tmp_path, size=0.001, use_dora=use_dora)
    base = rounded_reference(tiny, precision).model
    engine = start_engine(tiny, adapter=str(tmp_path), precision=precision, device_map="cpu")
    assert engine.core.executor.info.fallbacks == []
    without = largest_error(engine, base)
    assert largest_error(engine, PeftModel.from_pretrained(base, tmp_path)) < 0.05 * without


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("parameters", [None, ["experts.down_proj"]])
def test_experts_wait_as_floats_only_for_an_adapter_that_changes_them(
    parameters, tmp_path, start_engine, monkeypatch
):
    base = save_tiny(tmp_path / "base", "qwen3_moe", num_experts_per_tok=4)
    adapted = adapt(base, tmp_path / "a", target_modules=["q_proj"], target_parameters=parameters)
    floats = []

    def merge(model, folder):
        floats.append(model.model.layers[1].mlp.experts.down_proj.numel())
        return merge_adapter(model, folder)

    monkeypatch.setattr(loader, "merge_adapter", merge)
    engine = start_engine(base, adapter=str(tmp_path / "a"), precision="int8", device_map="cpu")
    assert list(map(bool, floats)) == [bool(parameters)]
    assert engine.core.executor.info.fallbacks == []
    assert largest_error(engine, adapted) < 0.2 * largest_error(engine, stock_model(base))


def test_a_dora_on_layers_with_biases_holds_in_int8(tmp_path, start_engine):
    checkpoint = save_tiny(tmp_path / "base", attention_bias=True, mlp_bias=True)
    adapted = adapt(checkpoint, tmp_path / "dora", use_dora=True)
    engine = start_engine(checkpoint, adapter=str(tmp_path / "dora"), precision="int8")
    assert engine.core.executor.info.fallbacks == []
    base = AutoModelForCausalLM.from_pretrained(checkpoint)
    assert largest_error(engine, adapted) < 0.1 * largest_error(engine, base)


def test_an_adapter_with_a_weight_missing_is_refused(tiny, tmp_path, start_engine):
    adapt(tiny, tmp_path)
    weights = load_file(tmp_path / "adapter_model.safetensors")
    save_file(dict(list(weights.items())[1:]), tmp_path / "adapter_model.safetensors")
    with pytest.raises(SetupError, match="missing adapter keys"):
        start_engine(tiny, adapter=str(tmp_path))


def grown_tokenizer(folder):
    tokenizer = copy.deepcopy(byte_level_tokenizer())
    tokenizer.add_special_tokens({"extra_special_tokens": ["<turn>"], "eos_token": "<done>"})
    tokenizer.chat_template = TEMPLATE.replace("WHO", "<turn>")
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.mark.parametrize(
    ("base", "options"),
    [
        ("tied", {}),
        ("tiny", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("tiny", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("tied", {"trainable_token_indices": [VOCAB, VOCAB + 1]}),
    ],
    ids=str,
)
def test_an_adapters_added_tokens_and_template_are_used(
    base, options, request, tmp_path, start_engine
):
    base, tokenizer = request.getfixturevalue(base), grown_tokenizer(tmp_path)
    adapted = adapt(base, tmp_path, len(tokenizer), **options)
    engine = start_engine(base, adapter=str(tmp_path))
    assert chat_prompt(engine) == tokenizer.encode("<turn>: hi")
    assert largest_error(engine, adapted, [*PROMPT, VOCAB, VOCAB + 1, 9]) < 1e-4


def test_verify_covers_an_adapter_with_added_tokens(tied, tmp_path):
    adapter = tmp_path / "adapter"
    adapt(tied, adapter, len(grown_tokenizer(adapter)))
    build(tmp_path, tied, "--name", "m", "--adapter", adapter, "--precision", "fp32")
    (report,) = measure(tmp_path / "m").by_lora.values()
    assert (report.vocab_size, report.agreement) == (VOCAB + 2, 1)
    assert report.max_error < 1e-4


def test_what_an_adapter_leaves_out_of_its_tokenizer_comes_from_the_base(
    tied, tmp_path, start_engine
):
    tokenizer, own = byte_level_tokenizer(), tmp_path / "own-template"
    adapt(tied, tmp_path / "plain")
    shutil.copytree(tmp_path / "plain", own)
    (own / "chat_template.jinja").write_text(TEMPLATE.replace("WHO", "own"))
    assert chat_prompt(start_engine(tied, adapter=str(own))) == tokenizer.encode("own: hi")
    tokenizer.save_pretrained(tmp_path / "plain")  # it has no template
    engine = start_engine(tied, adapter=str(tmp_path / "plain"))
    assert chat_prompt(engine) == tokenizer.encode("base: hi")


@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["embed_tokens"]}], ids=str)
def test_added_tokens_without_their_rows_are_refused(tiny, tmp_path, start_engine, options):
    adapt(tiny, tmp_path, len(grown_tokenizer(tmp_path)), save_embedding_layers=False, **options)
    with pytest.raises(SetupError, match="save it with save_embedding_layers=True"):
        start_engine(tiny, adapter=str(tmp_path))
