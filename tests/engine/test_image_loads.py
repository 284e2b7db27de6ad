"""Images with each way to load a model, beside plain transformers and PEFT."""

# ruff: noqa: F811
import gc
import json
import re
import shutil
import warnings
import weakref

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load, load_file, save_file

from tests.engine.test_images import IMAGE, WIDE, ask, chat, checkpoint_of, opened  # noqa: F401
from tests.support import heads
from tests.support.forks import ForkedFollower
from tests.support.platforms import change_platform
from tests.support.quantized import FORMATS, LAYERS
from tests.support.vision import VOCAB, VisionReference, vision_reference
from triton_lm.api.errors import RequestError
from triton_lm.api.loras import Lora
from triton_lm.engine.drafts.policy import DraftPolicy
from triton_lm.executor.parallel import supervisor
from triton_lm.executor.startup import build, image_memory
from triton_lm.frontend.engine import complete
from triton_lm.loading.vision import VisionChoice

QUESTION = chat(IMAGE, "What is this?")


def error_of(engine, reference, messages=QUESTION, images=(WIDE,), **settings):
    """The largest, in the log-probabilities of the answer."""
    ((output,),) = complete(engine, [ask(messages, images, **settings)])
    expected = reference.chosen(messages, images, [token.id for token in output.tokens])
    return max(abs(token.log_prob - x) for token, x in zip(output.tokens, expected, strict=True))


def rewrite(file, change):
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    save_file(change(tensors), file, {"format": "pt"})


def with_lora(checkpoint, folder, targets):
    """A random LoRA, and PEFT's own forward with it."""
    reference = VisionReference(checkpoint)
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        config = LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
        adapted = get_peft_model(reference.model, config)
        adapted.save_pretrained(folder)
    return Lora(folder.name, str(folder)), reference


def as_in_transformers_4(tensors):
    def old(key):
        key = key.replace("model.language_model.", "language_model.model.")
        key = key.replace("model.vision_tower.", "vision_tower.vision_model.")
        return key.replace("model.multi_modal_projector.", "multi_modal_projector.")

    return {old(key): tensor for key, tensor in tensors.items()}


def test_each_lora_changes_the_parts_that_it_was_trained_on(checkpoint_of, tmp_path):
    checkpoint = checkpoint_of("llava")
    everywhere = ["q_proj", "fc1", "linear_1"]
    targets = {"all": everywhere, "old": everywhere, "tower": ["fc2"]}
    loras = {name: with_lora(checkpoint, tmp_path / name, it) for name, it in targets.items()}
    rewrite(tmp_path / "old/adapter_model.safetensors", as_in_transformers_4)
    with opened(checkpoint, lora=tuple(lora for lora, _ in loras.values())) as engine:
        assert error_of(engine, vision_reference(checkpoint)) < 2e-3
        assert error_of(engine, loras["tower"][1]) > 0.01
        for name, (_, reference) in loras.items():
            assert error_of(engine, reference, lora_name=name) < 2e-3
    lora, reference = loras["old"]
    with opened(checkpoint, adapter=lora.source, eager=True) as engine:
        assert error_of(engine, reference) < 2e-3


def test_a_checkpoint_without_its_towers_weights_serves_its_text(checkpoint_of, tmp_path):
    whole = checkpoint_of("qwen3_5")
    shutil.copytree(whole, tmp_path, dirs_exist_ok=True)
    rewrite(
        tmp_path / "model.safetensors",
        lambda tensors: {key: x for key, x in tensors.items() if "visual" not in key},
    )
    with opened(str(tmp_path), eager=True) as engine:
        assert type(engine.core.executor.runner.loaded.model).__name__ == "Qwen3_5ForCausalLM"
        assert error_of(engine, vision_reference(whole), chat("Only words."), ()) < 2e-3
        with pytest.raises(RequestError, match=r"lacks \d+ of the model's weights.*visual"):
            engine.add(ask(QUESTION, [WIDE]))


@pytest.fixture
def with_peak(monkeypatch):
    """As on a GPU with 1 GiB free, where an encoding takes this many bytes."""

    def pretend(peak):
        change_platform(monkeypatch, "cpu", has_own_memory=True)
        monkeypatch.setattr(build, "spare_in_torch", lambda _: 0)
        monkeypatch.setattr(image_memory, "_SIZES", [(64, 64), (256, 128)])
        monkeypatch.setattr(image_memory, "_free", lambda _: 1 << 30)
        monkeypatch.setattr(image_memory.driver, "spare_in_torch", lambda _: peak)

    return pretend


def test_the_plan_counts_the_largest_image(checkpoint_of, with_peak, monkeypatch):
    with_peak(400 << 20)
    steps = []
    real = build.fit_budget
    monkeypatch.setattr(build, "fit_budget", lambda *args: steps.append(args[2:]) or real(*args))
    with opened(checkpoint_of("gemma3"), eager=True) as engine:
        assert steps == [(12, 35)]  # one token of the budget can bring the image's other 35
        assert 400 << 20 < engine.core.executor.memory._holders["cpu"].working < 410 << 20


def test_a_tower_is_freed_if_its_largest_image_does_not_fit(checkpoint_of, with_peak, monkeypatch):
    with_peak(600 << 20)
    weights = []

    def watch(choice, loaded, towers, real=VisionChoice.apply):
        weights.extend(map(weakref.ref, towers.modules.parameters()))
        real(choice, loaded, towers)

    monkeypatch.setattr(VisionChoice, "apply", watch)
    with opened(checkpoint_of("qwen3_vl"), eager=True) as engine:
        gc.collect()
        assert weights
        assert not [weight for weight in weights if weight() is not None]
        with pytest.raises(RequestError, match="largest image, of 64 tokens, needs over half"):
            engine.add(ask(QUESTION, [WIDE]))


def quantized_copy(checkpoint, folder, form, layers):
    """Returns transformers' model with the weights that the copy stands for."""
    pack, config, _ = FORMATS[form]
    shutil.copytree(checkpoint, folder, dirs_exist_ok=True)
    file = folder / "model.safetensors"
    stored = {}
    floats = {}
    torch.manual_seed(0)
    for key, weight in load(file.read_bytes()).items():
        if re.search(layers, key):
            parts, floats[key] = pack(weight)
            stored |= {key.removesuffix("weight") + name: part for name, part in parts.items()}
        else:
            stored[key] = floats[key] = weight
    save_file({key: x.contiguous() for key, x in floats.items()}, file, {"format": "pt"})
    reference = VisionReference(folder)
    file.unlink()  # the reference may still map it
    save_file({key: x.contiguous() for key, x in stored.items()}, file, {"format": "pt"})
    whole = json.loads((folder / "config.json").read_text()) | {"quantization_config": config}
    (folder / "config.json").write_text(json.dumps(whole))
    return reference


def test_a_tower_that_is_stored_quantized_finds_its_rows(checkpoint_of, tmp_path):
    reference = quantized_copy(checkpoint_of("mistral3"), tmp_path, "w4a16", LAYERS)
    with opened(str(tmp_path), precision="auto", eager=True) as engine:
        assert error_of(engine, reference) < 2e-3


def test_a_head_follows_an_image_that_is_longer_than_the_budget(
    checkpoint_of, tmp_path, monkeypatch
):
    checkpoint = checkpoint_of("gemma3")
    monkeypatch.setattr(DraftPolicy, "is_worth", lambda *_: True)
    monkeypatch.setattr(heads, "VOCAB", VOCAB)
    monkeypatch.setattr(heads, "answers", lambda _: [])
    eagle = heads.Eagle(checkpoint, layers=(1, 2, 3))
    folder = eagle.save(tmp_path / "head", "specforge", vocab_size=VOCAB)
    with opened(checkpoint, draft_model=folder, speculative_tokens=2, eager=True) as engine:
        assert error_of(engine, vision_reference(checkpoint)) < 2e-3
        assert len(engine.core.executor.head._drafted)


def test_ranks_check_an_image_together(checkpoint_of, monkeypatch):
    monkeypatch.setattr(supervisor, "start_follower", ForkedFollower)
    checkpoint = checkpoint_of("gemma3")
    with opened(checkpoint, tensor_parallel=2, eager=True) as engine:
        assert error_of(engine, vision_reference(checkpoint)) < 2e-3
