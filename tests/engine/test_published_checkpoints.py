"""Checkpoints as they are published: with vision towers, YaRN, or a processor's chat template."""

import json

import pytest

from tests.engine.test_loading import PROMPT, greedy
from tests.engine.test_loop import ids
from tests.support.reference import Reference
from tests.support.tiny import CONTEXT, save_tiny
from triton_lm.api.errors import SetupError
from triton_lm.api.request import Request
from triton_lm.frontend.engine import complete

MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
VISION_LANGUAGE = {
    "mistral3": {},
    "gemma3": {},
    "idefics3": {},
    "qwen3_vl": {
        "text_config": {"rope_parameters": MROPE},
        "vision_config": {"depth": 1, "out_hidden_size": 64, "deepstack_visual_indexes": [0]},
    },
}
PARTS_ONLY = (
    "{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
    "{% if part['type'] == 'text' %}{{ part['text'] }}{% endif %}{% endfor %}</s>{% endfor %}"
)


@pytest.mark.parametrize("name", VISION_LANGUAGE)
def test_a_vision_language_model_serves_its_text_without_its_tower(name, tmp_path, start_engine):
    checkpoint = save_tiny(tmp_path, name, **VISION_LANGUAGE[name])
    engine, reference = start_engine(checkpoint), Reference(checkpoint)
    assert engine.core.executor.info.fallbacks == []
    assert greedy(engine) == reference.greedy(PROMPT, 8)
    towers = {"vision_tower", "vision_model", "visual"}
    for model, has_one in (
        (reference.model, True),
        (engine.core.executor.runner.loaded.model, False),
    ):
        assert any(towers & set(key.split(".")) for key in model.state_dict()) == has_one


def test_a_processors_template_is_used(tmp_path, start_engine):
    checkpoint = save_tiny(tmp_path)
    template = json.dumps({"chat_template": PARTS_ONLY})
    (tmp_path / "chat_template.json").write_text(template, "utf-8-sig")
    processor, tokenizer = start_engine(checkpoint).inputs, Reference(checkpoint).tokenizer
    processed = processor.process(
        Request.of({"messages": [{"role": "user", "content": "the work"}]})
    )
    assert processed.engine.prompt == tokenizer.encode("user:the work</s>")


def test_yarn_allows_its_scaled_context(tmp_path, start_engine):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": CONTEXT}
    checkpoint = save_tiny(tmp_path, "qwen3", rope_parameters=yarn | {"rope_theta": 1e4})
    engine, prompt = start_engine(checkpoint, max_model_len=4 * CONTEXT), list(range(6, 500))
    rows = complete(engine, [Request(input_ids=prompt, max_tokens=8)])
    assert ids(rows) == [[Reference(checkpoint).greedy(prompt, 8)]]
    with pytest.raises(SetupError, match=f"limit is {4 * CONTEXT}"):
        start_engine(checkpoint, max_model_len=4 * CONTEXT + 1)
