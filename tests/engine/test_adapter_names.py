"""A LoRA that was trained on a vision-language model fits its text alone, and the reverse."""

import pytest
from safetensors.torch import load_file, save_file
from transformers import Gemma3ForCausalLM

from tests.engine.test_loading import PROMPT
from tests.support.loras import peft_reference, save_lora
from tests.support.reference import Reference
from tests.support.tiny import save_tiny
from triton_lm.api.errors import SetupError
from triton_lm.api.request import Request
from triton_lm.frontend.engine import complete


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """Two checkpoints with the same text layers."""
    folder = tmp_path_factory.mktemp("bases")
    whole = Reference(save_tiny(folder / "whole", "gemma3"))
    text = Gemma3ForCausalLM(whole.model.config.text_config)
    text.model.load_state_dict(whole.model.model.language_model.state_dict())
    text.save_pretrained(folder / "text")
    whole.tokenizer.save_pretrained(folder / "text")
    return {name: str(folder / name) for name in ("whole", "text")}


def scores(start_engine, base, lora, flag):
    engine = start_engine(base, **{flag: (lora,) if flag == "lora" else lora.source})
    request = Request(input_ids=PROMPT, max_tokens=0, lora_name=lora.name * (flag == "lora"))
    ((output,),) = complete(engine, [request])
    return [token.log_prob for token in output.prompt[1:]]


def expected_scores(base, lora):
    with_lora, without = (
        peft_reference(base, given).chosen(PROMPT[:1], PROMPT[1:]) for given in (lora, None)
    )
    assert with_lora != pytest.approx(without, abs=0.05)
    return pytest.approx(with_lora, abs=1e-3)


@pytest.mark.parametrize(
    ("trained_on", "served_on", "flag", "targets"),
    [
        ("whole", "text", "lora", r".*language_model.*\.(q|v|down)_proj"),
        ("whole", "text", "adapter", ["q_proj", "v_proj"]),  # the tower has these too
        ("text", "whole", "lora", ["q_proj", "v_proj"]),
        ("text", "whole", "adapter", r"model\.layers\.1\..*_proj"),
    ],
)
def test_it_answers_as_on_its_own_base(
    trained_on, served_on, flag, targets, bases, tmp_path, start_engine
):
    root = "model.language_model" if trained_on == "whole" else "model"
    patterns = {
        "rank_pattern": {f"^{root}.layers.1.self_attn.q_proj": 2},
        "alpha_pattern": {f"^{root}.layers.1.self_attn.v_proj": 32},
    }
    lora = save_lora(bases[trained_on], tmp_path / "lora", 0.3, target_modules=targets, **patterns)
    expected = expected_scores(bases[trained_on], lora)
    assert scores(start_engine, bases[served_on], lora, flag) == expected


def test_the_names_of_transformers_4_fit_and_a_missing_layer_does_not(
    bases, tmp_path, start_engine
):
    lora = save_lora(bases["text"], tmp_path / "lora", 0.3, target_modules=["q_proj", "v_proj"])
    expected = expected_scores(bases["text"], lora)
    file = tmp_path / "lora/adapter_model.safetensors"
    weights = {
        key.replace("model.layers", "language_model.model.layers"): weight.clone()
        for key, weight in load_file(file).items()
    }
    save_file(weights, file)
    assert scores(start_engine, bases["whole"], lora, "lora") == expected
    save_file({key: weight for key, weight in weights.items() if ".1." not in key}, file)
    with pytest.raises(SetupError, match="do not fit this checkpoint's layers"):
        start_engine(bases["whole"], lora=(lora,))
