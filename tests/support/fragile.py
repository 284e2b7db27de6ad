"""A tiny checkpoint whose own code fails, or waits, when a prompt tells it to."""

import json
import re
from pathlib import Path

from tests.support.server import post
from tests.support.tiny import save_tiny

DEVICE_ERROR, BUG, STUCK = ([11, 12, 13, 14, token] for token in (499, 498, 497))
SLOW_TEXT = "wait " * 4000  # tokenizing it waits
ENDLESS = {"input_ids": [7], "max_tokens": 100_000, "ignore_eos": True, "temperature": 1.0}
SHORT = {"input_ids": [7], "max_tokens": 3, "ignore_eos": True}

_WAIT = """
import pathlib, time

def wait():
    pathlib.Path(GATE + ".reached").touch()
    while pathlib.Path(GATE).exists():
        time.sleep(0.02)
"""
_TOKENIZER = """
from transformers import PreTrainedTokenizerFast

class Fragile(PreTrainedTokenizerFast):
    def encode(self, text, *others, **options):
        if text.startswith("wait wait"):
            wait()
        if text == "a bug":
            raise KeyError(text)
        return super().encode(text, *others, **options)
"""
_MODEL = """
import sys
from transformers import LlamaForCausalLM

def with_fallbacks(real):
    def start(core, executor, *others):
        executor.info.fallbacks[:] = ["one fast path failed", "and another"]
        real(core, executor, *others)
    return start

for name, module in list(sys.modules.items()):
    if name.endswith(".triton_lm.engine.core"):
        module.EngineCore.__init__ = with_fallbacks(module.EngineCore.__init__)

class Fragile(LlamaForCausalLM):
    def forward(self, input_ids, logits_to_keep=0, **others):
        ids = input_ids[0].tolist()
        orders = {token for i, token in enumerate(ids) if ids[i - 4 : i] == [11, 12, 13, 14]}
        if 499 in orders:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        if 498 in orders:
            raise IndexError("a bug")
        if 497 in orders:
            wait()
        return super().forward(input_ids, logits_to_keep=logits_to_keep, **others)
"""
# Our Triton is too old to call `is_ready`, so this model.py calls it for a request that asks.
_ASKING = """
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel(TritonPythonModel):
    def execute(self, requests):
        if requests[0].parameters() != '{"is_ready":true}':
            return super().execute(requests)
        answer = pb_utils.Tensor("text_output", np.array([[str(self.is_ready())]], object))
        requests[0].get_response_sender().send(pb_utils.InferenceResponse([answer]), flags=1)
"""


class Gate:
    """Inside `with`, the checkpoint's code that waits does not return."""

    def __init__(self, folder):
        self.file = folder / "gate"
        self.reached = self.file.with_suffix(".reached").exists

    def __enter__(self):
        self.file.with_suffix(".reached").unlink(missing_ok=True)
        self.file.touch()

    def __exit__(self, *error):
        self.file.unlink()


def save_fragile(folder, gate):
    auto_map = {"AutoModelForCausalLM": "fragile.Fragile"}
    checkpoint = save_tiny(folder, max_position_embeddings=1 << 17, auto_map=auto_map)
    for name, code in (("fragile.py", _MODEL), ("fragile_tokenizer.py", _TOKENIZER)):
        Path(checkpoint, name).write_text(f"GATE = {str(gate.file)!r}\n{_WAIT}{code}")
    config = Path(checkpoint, "tokenizer_config.json")
    own_class = {"auto_map": {"AutoTokenizer": [None, "fragile_tokenizer.Fragile"]}}
    config.write_text(json.dumps(json.loads(config.read_text()) | own_class))
    return checkpoint


def expose_is_ready(model_dir):
    with (model_dir / "1/model.py").open("a") as file:
        file.write(_ASKING)


def is_ready(server, model):
    return server.generate(model, text_input="", is_ready=True)["text_output"] == "True"


def health(server, model):
    """The error that the model's health check reports, or "" if there is none."""
    body = {"relay": "health", "text_input": ""}
    return post(f"{server.address.url}/v2/models/{model}/generate", body)[1].get("error", "")


def set_instances(model_dir, count):
    config = model_dir / "config.pbtxt"
    text, found = re.subn(r"\bcount: 1\b", f"count: {count}", config.read_text())
    assert found == 1
    config.write_text(text)
