"""LoRAs that requests choose, against PEFT's own forward, which merges nothing."""

import random

import pytest
import torch
from transformers import AutoTokenizer

from tests.engine.test_architectures import ARCHITECTURES, FALLBACK
from tests.support.loras import peft_reference, save_lora
from tests.support.rounded import rounded_reference
from tests.support.tiny import save_tiny
from triton_lm.api.errors import RequestError, SetupError
from triton_lm.api.request import Request
from triton_lm.frontend.engine import complete

PROMPT = tuple(range(30, 70))


@pytest.fixture(scope="module")
def loras(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("loras")
    patterns = {
        "rank_pattern": {"k_proj": 1, "layers.1.mlp.up_proj": 33},
        "alpha_pattern": {"k_proj": 3},
    }
    return (
        save_lora(
            tiny, folder / "few", target_modules=["v_proj", "up_proj"], layers_to_transform=1
        ),
        save_lora(tiny, folder / "rs", r=7, use_rslora=True, size=0.05, dtype=torch.bfloat16),
        save_lora(tiny, folder / "patterns", **patterns),
    )


def ids(output):
    return [token.id for token in output.tokens]


def require_peft(engine, base, loras, **asked):
    """Each LoRA and the base get two prompts, all in one batch."""
    rng, references = random.Random(0), {"": peft_reference(base)}
    references |= {lora.name: peft_reference(base, lora) for lora in loras}
    prompts = [tuple(rng.randrange(6, 500) for _ in range(length)) for length in (9, 37)]
    requests = [
        Request(input_ids=prompt, lora_name=name, max_tokens=10, **asked)
        for prompt in prompts
        for name in references
    ]
    outputs = [output for output, *_ in complete(engine, requests)]
    for request, output in zip(requests, outputs, strict=True):
        reference, beams = references[request.lora_name], request.beam_width
        assert ids(output) == reference.greedy(request.input_ids, 10, num_beams=beams)
        if not reference.two_stacks:
            expected = reference.chosen(request.input_ids, ids(output))
            assert [t.log_prob for t in output.tokens] == pytest.approx(expected, abs=2e-4)
    assert len({output.cum_log_prob for output in outputs}) == len(outputs)


@pytest.mark.parametrize("settings", [{}, {"eager": True}, {"overlap": "on"}], ids=str)
def test_each_row_of_a_mixed_batch_equals_peft(tiny, loras, start_engine, settings):
    engine = start_engine(tiny, lora=loras, max_batch_tokens=32, **settings)
    assert engine.core.executor.info.fallbacks == []
    assert bool(engine.core.executor.runner.graphs) != ("eager" in settings)
    require_peft(engine, tiny, loras)
    require_peft(engine, tiny, loras, beam_width=2, num_return_sequences=1)


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        *(
            (name, "all-linear")
            for name in ("gpt2", "codegen", "phi3", "opt", "t5", "bart", "bloom", "rwkv")
        ),
        ("qwen3_5_text", ["in_proj_qkv", "out_proj", "q_proj", "gate_proj"]),
        ("mamba", ["in_proj", "x_proj"]),
        ("mixtral", ["q_proj", "o_proj"]),
    ],
)
def test_other_architectures_equal_peft(name, targets, tmp_path, start_engine):
    base = save_tiny(tmp_path / "base", name, **ARCHITECTURES[name])
    loras = tuple(
        save_lora(base, tmp_path / n, 0.05, r=r, target_modules=targets)
        for n, r in (("a", 2), ("b", 5))
    )
    engine = start_engine(base, lora=loras, max_batch_tokens=24, max_model_len=128)
    assert len(engine.core.executor.info.fallbacks) == (name in FALLBACK)
    require_peft(engine, base, loras)


def test_an_offloaded_model_equals_peft(tiny, loras, tmp_path, start_engine):
    engine = start_engine(tiny, lora=loras, offload_folder=str(tmp_path), max_memory="cpu=300KB")
    assert "disk" in engine.core.executor.runner.loaded.places
    require_peft(engine, tiny, loras)


@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8", "int8-weights", "int4", "nf4"])
def test_every_precision_keeps_its_graphs_and_its_rows_apart(tiny, loras, start_engine, precision):
    engine = start_engine(tiny, lora=loras, precision=precision, device_map="cpu")
    plain = start_engine(tiny, precision=precision, device_map="cpu").core.executor
    assert engine.core.executor.info.fallbacks == plain.info.fallbacks
    assert engine.core.executor.runner.graphs.keys() == plain.runner.graphs.keys()
    choices = [None, *loras]
    is_4_bits = precision in ("int4", "nf4")
    references = [
        peft_reference(tiny, lora, rounded_reference(tiny, precision).model if is_4_bits else None)
        for lora in choices
    ]
    requests = [
        Request(input_ids=PROMPT, lora_name=it.name if it else "", max_tokens=12, ignore_eos=True)
        for it in choices
    ]
    for own, (output,) in enumerate(complete(engine, requests)):
        got = torch.tensor([token.log_prob for token in output.tokens])
        errors = [
            (got - torch.tensor(it.chosen(PROMPT, ids(output)))).abs().mean() for it in references
        ]
        assert errors.pop(own) < 0.15 * min(errors)


def test_a_cached_prefix_serves_only_its_own_lora(tiny, loras, start_engine):
    engine = start_engine(tiny, lora=loras)

    def reused(name, salt=""):
        before = engine.core.scheduler.reused_tokens
        complete(engine, [Request(input_ids=PROMPT, lora_name=name, cache_salt=salt, max_tokens=1)])
        return engine.core.scheduler.reused_tokens - before

    assert [reused(name) for name in ("rs", "", "few", "rs", "")] == [0, 0, 0, 32, 32]
    assert [reused("", salt) for salt in ("1", "1:", "2:", "rs")] == [0] * 4


def test_each_lora_takes_only_its_own_size(tiny, loras, start_engine):
    model = start_engine(tiny, lora=loras).core.executor.runner.loaded.model
    layers = [it.loras for it in model.modules() if getattr(it, "loras", None)]
    held = sum(it.down.numel() + it.up.numel() for each in layers for it in each.parts.values())
    weights = [peft_reference(tiny, lora).model.named_parameters() for lora in loras]
    assert held == sum(x.numel() for each in weights for name, x in each if ".lora_" in name)


def test_an_unknown_name_is_refused_with_the_known_ones(tiny, loras, start_engine):
    processor = start_engine(tiny, lora=loras).inputs
    for name in ("sql", loras[0].source):
        with pytest.raises(RequestError, match=r"lora_name: .* its LoRAs are few, rs, patterns$"):
            processor.process(Request(input_ids=PROMPT, lora_name=name))
    with pytest.raises(RequestError, match="it has none; stamp it with --lora"):
        start_engine(tiny).inputs.process(Request(input_ids=PROMPT, lora_name="sql"))


def test_the_load_also_refuses_a_variant(tiny, tmp_path, start_engine):
    with pytest.raises(SetupError, match="the LoRA 'dora': it sets use_dora"):
        start_engine(tiny, lora=(save_lora(tiny, tmp_path / "dora", use_dora=True),))


@pytest.mark.parametrize("as_file", [True, False], ids=["jinja", "config"])
def test_a_chat_is_written_as_its_lora_was_taught(tiny, tmp_path, start_engine, as_file):
    taught, plain = save_lora(tiny, tmp_path / "taught"), save_lora(tiny, tmp_path / "plain")
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    tokenizer.chat_template = "{% for m in messages %}Q: {{ m.content }}{% endfor %} A:"
    tokenizer.eos_token = "<fim_middle>"
    tokenizer.save_pretrained(taught.source, save_jinja_files=as_file)
    messages = ({"role": "user", "content": "the Work"},)

    def process(engine, lora):
        return engine.inputs.process(Request(messages=messages, lora_name=lora)).engine

    engine = start_engine(tiny, lora=(taught, plain))
    assert process(engine, "taught").prompt == tokenizer.apply_chat_template(messages)["input_ids"]
    assert tokenizer.eos_token_id in process(engine, "taught").eos_ids
    with pytest.raises(RequestError, match="has no chat template"):
        process(engine, "plain")

    (tmp_path / "all.jinja").write_text("{{ messages[0].content }}")
    engine = start_engine(tiny, lora=(taught, plain), chat_template=str(tmp_path / "all.jinja"))
    assert process(engine, "taught").prompt == process(engine, "plain").prompt
    assert process(engine, "plain").prompt == tokenizer.encode("the Work")
    assert tokenizer.eos_token_id not in process(engine, "plain").eos_ids
