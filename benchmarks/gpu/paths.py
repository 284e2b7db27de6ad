"""A short row for each path beside the main job, with its error against transformers."""

import json
import random
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tempfile import mkdtemp
from typing import Any
from unittest.mock import patch

import torch

from tests.support.heads import PROMPTS, Eagle, Mtp
from tests.support.loras import peft_reference, save_lora
from tests.support.reference import Reference
from tests.support.sparse import FAMILIES, SPARSE
from tests.support.tiny import save_tiny
from tests.support.vision import VisionReference, picture, question, save_vision
from triton_lm.api.request import Request
from triton_lm.api.settings import Settings
from triton_lm.devices.machine import give_back_memory
from triton_lm.engine.drafts.policy import DraftPolicy
from triton_lm.frontend.engine import complete
from triton_lm.quantization.precision import TRAITS

from .fast_paths import in_use, watched_engine
from .machine import ROOT, Machine, Workspace
from .packers import FORMATS, lacking_package, store_as
from .reference import (
    DEVICE,
    ERROR_LIMIT,
    log_probs,
    mean_error,
    of_tokens,
    rounded_as,
    stock_model,
)
from .report import Row

COLUMNS = {"error": "6.4f", "limit": "5.2f", "found": "0"}
_TOKENS = 24
# Small steps need few graphs, which shortens the load.
_SMALL = {"kv_cache_memory": "256MiB", "max_sequences": 16, "max_batch_tokens": 64}
_SPLIT = "the weights are on"


def _random_prompts(*lengths: int) -> list[tuple[int, ...]]:
    rng = random.Random(0)
    return [tuple(rng.choices(range(6, 500), k=length)) for length in lengths]


@dataclass
class Case:
    checkpoint: Path
    references: dict[str, Any]  # the stock model for each LoRA's name; "" is the base
    settings: dict[str, Any] = field(default_factory=dict)
    limit: float = ERROR_LIMIT
    # A regular expression for what this path is known to go without. Any other loss fails it.
    known_losses: str = ""
    prompts: list[tuple[int, ...]] = field(default_factory=lambda: _random_prompts(5, 40, 70))
    needs_drafts: bool = False  # whether it fails unless some are accepted
    vision: VisionReference | None = None  # with it, a chat with two images joins the prompts


def _tiny(workspace: Workspace, model_type: str = "llama", **config: Any) -> Case:
    folder = Path(mkdtemp(dir=workspace.scratch))
    save_tiny(folder, model_type, **config)
    return Case(folder, {"": Reference(folder).model}, {"precision": "fp16"})


def _in_precision(precision: str, workspace: Workspace) -> Case:
    folder = workspace.checkpoint(workspace.small_shape)
    return Case(folder, {"": stock_model(folder)}, {"precision": precision})


def _codegen(workspace: Workspace) -> Case:
    folder = workspace.checkpoint("codegen-tiny" if workspace.tiny else "codegen-350m")
    return Case(folder, {"": stock_model(folder)}, {"precision": "fp16"})


def _loras(workspace: Workspace) -> Case:
    case = _tiny(workspace)
    base = case.checkpoint
    loras = (
        save_lora(base, base.with_name(f"{base.name}-all")),
        save_lora(
            base, base.with_name(f"{base.name}-qv"), r=16, target_modules=["q_proj", "v_proj"]
        ),
    )
    case.settings["lora"] = loras
    case.references |= {lora.name: peft_reference(base, lora).model for lora in loras}
    return case


def _draft_model(workspace: Workspace) -> Case:
    case = _tiny(workspace)
    case.settings["draft_model"] = str(case.checkpoint)
    return replace(case, needs_drafts=True)


def _own_head(workspace: Workspace) -> Case:
    case = _tiny(workspace, "glm4_moe", num_experts_per_tok=4)  # all, so rounding changes none
    Mtp(str(case.checkpoint)).train_on_answers().save()
    return replace(case, prompts=PROMPTS, needs_drafts=True)


def _eagle_head(workspace: Workspace) -> Case:
    case = _tiny(workspace, num_hidden_layers=7)
    head = Eagle(str(case.checkpoint)).train_on_answers()
    case.settings["draft_model"] = head.save(case.checkpoint.with_suffix(".eagle"))
    return replace(case, prompts=PROMPTS, needs_drafts=True)


def _long(workspace: Workspace, model_type: str, **config: Any) -> Case:
    """One prompt goes so far beyond any window that blocks are freed."""
    case = _tiny(workspace, model_type, max_position_embeddings=512, **config)
    return replace(case, prompts=_random_prompts(5, 40, 300))


def _sparse(workspace: Workspace, model_type: str) -> Case:
    case = _long(workspace, model_type, **SPARSE[model_type])
    case.settings["precision"] = "fp32"  # in 16 bits, rounding changes a tiny budget's choices
    return case


def _with_images(workspace: Workspace, model_type: str) -> Case:
    folder = Path(save_vision(mkdtemp(dir=workspace.scratch), model_type))
    vision = VisionReference(folder)
    return Case(folder, {"": vision.model}, {"precision": "fp16"}, vision=vision)


def _quantized_experts(workspace: Workspace) -> Case:
    case = _tiny(workspace, "mixtral")
    case.settings["precision"] = "int8"
    case.limit = TRAITS["int8"].bounds[0]  # the reference's experts are not rounded
    return case


def _stored(form: str, workspace: Workspace) -> Case:
    # With every expert chosen, rounding cannot send a token to another.
    gpt_oss = {"model_type": "gpt_oss", "num_experts_per_tok": 4}
    case = _tiny(workspace, **gpt_oss if form == "MXFP4" else {})
    store_as(form, case.references[""], case.checkpoint)
    case.settings["precision"] = "auto"
    case.known_losses = "converting the weights takes far longer"  # on a CPU
    return case


def _split(second_place: str, workspace: Workspace) -> Case:
    case = _tiny(workspace)
    parts = ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")
    places = dict.fromkeys(parts, DEVICE) | {"model.layers.1": second_place}
    case.settings["device_map"] = json.dumps(places)
    case.settings["offload_folder"] = mkdtemp(dir=workspace.scratch)
    case.known_losses = _SPLIT
    return case


def _fallback_runner(workspace: Workspace) -> Case:
    case = _tiny(workspace, "doge", keep_window_size=127, sliding_window=None)
    case.known_losses = "using the fallback runner"
    return case


def _tensor_parallel(workspace: Workspace) -> Case:
    case = _tiny(workspace)
    case.settings["tensor_parallel"] = 2
    return case


_SLIDING = ["sliding_attention", "full_attention"]
_KINDS_OF_LAYER: dict[str, dict[str, Any]] = {
    "a hybrid with the delta rule": {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    "a hybrid with Mamba 2": {"model_type": "falcon_h1", "mamba_d_ssm": 128},
    "a hybrid with convolutions": {"model_type": "lfm2", "layer_types": ["conv", "full_attention"]},
    "sliding windows": {"model_type": "gemma3_text", "layer_types": _SLIDING},
    "ALiBi": {"model_type": "bloom", "n_head": 6, "hidden_size": 96},
    "chunked attention": {
        "model_type": "llama4_text",
        "no_rope_layers": [1, 0],
        "attention_chunk_size": 40,
        "interleave_moe_layer_step": 3,  # no experts, whose choice rounding would change
    },
    "local attention": {"model_type": "gpt_neo", "attention_types": [[["global", "local"], 1]]},
    "heads of 512": {
        "model_type": "gemma4_text",
        "layer_types": _SLIDING,
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 0,
    },
}
_OFFLOADING = "offloading to the CPU"
_SEVERAL_GPUS = "a device map over several GPUs"
_NCCL = "tensor parallelism with NCCL"
_OTHER_CARD = "a GPU other than the H100"
_PINNED = "the pinned torch and triton"
PATHS: dict[str, Callable[[Workspace], Case]] = {
    **{name: partial(_in_precision, name) for name in ("fp16", "int8-weights", "int4", "nf4")},
    "CodeGen": _codegen,
    "LoRAs": _loras,
    "a draft model": _draft_model,
    "a checkpoint's own draft head": _own_head,
    "an EAGLE-3 draft head": _eagle_head,
    **{name: partial(_long, **config) for name, config in _KINDS_OF_LAYER.items()},
    **{f"sparse attention, {name}": partial(_sparse, model_type=name) for name in FAMILIES},
    "a hybrid with n-grams": partial(_sparse, model_type="qwen4_moe_text"),
    "images, with positions on three axes": partial(_with_images, model_type="qwen3_vl"),
    "images, with two-way attention": partial(_with_images, model_type="gemma3"),
    "an encoder-decoder": partial(
        _tiny, model_type="bart", generation={"forced_eos_token_id": None}
    ),
    "quantized experts": _quantized_experts,
    **{form: partial(_stored, form) for form in FORMATS},
    "the fallback runner": _fallback_runner,
    "offloading to disk": partial(_split, "disk"),
    _OFFLOADING: partial(_split, "cpu"),
    _SEVERAL_GPUS: partial(_split, "cuda:1"),
    _NCCL: _tensor_parallel,
    _OTHER_CARD: _tiny,
    _PINNED: _tiny,
}


def lacking(path: str, machine: Machine) -> str:
    """What the path needs and this machine does not have, if anything."""
    if path in (_SEVERAL_GPUS, _NCCL) and machine.gpus < 2:
        return f"it needs two GPUs, and this machine has {machine.gpus}"
    if path in (_OFFLOADING, _OTHER_CARD, _PINNED) and not machine.gpus:
        return "it needs a GPU"
    if path == _OTHER_CARD and "H100" in machine.card:
        return "this is an H100"
    if path == _PINNED:
        pins = (ROOT / "constraints.txt").read_text("utf-8").split()
        installed = [f"{name}=={version(name).partition('+')[0]}" for name in ("torch", "triton")]
        if not set(installed) <= set(pins):
            return f"this Python has {' and '.join(installed)}"
    return lacking_package(path)


def check_path(workspace: Workspace, path: str, name: str) -> Row:
    workspace.prepare_process()
    give_back_memory()
    case = PATHS[path](workspace)
    settings = Settings(checkpoint=str(case.checkpoint), **_SMALL, **case.settings)
    ask = partial(Request, max_tokens=_TOKENS, ignore_eos=True, return_log_probs=True)
    requests = [
        ask(input_ids=prompt, lora_name=lora) for lora in case.references for prompt in case.prompts
    ]
    if case.vision:
        images = picture(0), picture(1, (40, 64))
        requests.append(ask(messages=tuple(question("What differs?", 2)), images=images))
    with watched_engine(settings) as (engine, lost), ExitStack() as patches:
        if case.needs_drafts:
            _always_draft(engine, patches)
        outputs = complete(engine, requests)
        found = in_use(engine)
        drafts_accepted = engine.core.speculation.accepted

    errors = []
    for request, (output,) in zip(requests, outputs, strict=True):
        answer = [token.id for token in output.tokens]
        expected = _expected(case, request, answer)
        errors.append(mean_error([token.log_prob for token in output.tokens], expected))
    error = float(torch.tensor(errors).max())  # unlike Python's, this maximum keeps a NaN

    problems = [loss for loss in lost if not re.search(case.known_losses or "^$", loss)]
    if case.known_losses == _SPLIT and not lost:
        problems.append("the weights were not split")
    if case.needs_drafts and not drafts_accepted:
        problems.append("no draft was accepted")
    if error > case.limit:
        problems.append(f"the error is over {case.limit}")
    return Row(name, {"error": error, "limit": case.limit, "found": found}, problems)


def _expected(case: Case, request: Request, answer: list[int]) -> torch.Tensor:
    if case.vision and request.images:
        return torch.tensor(case.vision.chosen(request.messages, request.images, answer))
    model = case.references[request.lora_name]
    # Where the limit allows for the rounding, the reference goes without it.
    with rounded_as(model, case.settings["precision"] if case.limit == ERROR_LIMIT else "fp16"):
        return of_tokens(log_probs(model, request.input_ids, answer), answer)


def _always_draft(engine: Any, patches: ExitStack) -> None:
    """The policy reads the clock, and would find a draft model of the same size not worth it."""
    del engine.core.speculation.proposers[:-1]  # prompt lookup
    is_worth = patch.object(DraftPolicy, "is_worth", lambda self, _: self._timer.seconds > 0)
    patches.enter_context(is_worth)
    patches.enter_context(patch.object(DraftPolicy, "may_prefill", lambda *_: True))
