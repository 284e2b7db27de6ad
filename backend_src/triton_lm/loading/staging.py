"""Replaces the hooks that accelerate has put on a split model, so that it can take fast paths."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..api.errors import first_line
from ..devices.offload import Fetcher
from ..layers.edits import Edits
from ..layers.stages import Stages
from .loaded import LoadedModel
from .self_check import Unsupported, relative_error

_TOLERANCE = 0.01  # the arithmetic is the same, but a GPU may add in another order
_NUM_TOKENS = 8


def stage(loaded: LoadedModel) -> None:
    """Sets `loaded.stages`, unless that changes the logits. Then the model stays as it is."""
    model = loaded.model
    try:
        expected = _logits(loaded)
        with Edits() as edits:
            parts = dict(_parts(model, ""))
            _bring_rotary_tables(model, parts, loaded.device, edits)
            stages = Stages(model, parts, loaded.device, model._skip_keys_device_placement or ())
            for module in model.modules():
                _replace_hook(module, edits)
            edits.callback(stages.detach)
            stages.attach()
            if relative_error(_logits(loaded), expected) > _TOLERANCE:
                raise Unsupported("the logits differ from those with accelerate's hooks")
            edits.keep()
        loaded.stages = stages
    except Exception as error:  # a model that we do not fit may fail in any way
        loaded.fall_back(f"serving without stages, fusions or graphs: {first_line(error)}")


def _logits(loaded: LoadedModel) -> Tensor:
    ids = torch.arange(min(_NUM_TOKENS, loaded.context), device=loaded.device)[None] + 4
    decoder = {"decoder_input_ids": ids} if loaded.model.config.is_encoder_decoder else {}
    logits: Tensor = loaded.model(input_ids=ids, **decoder, use_cache=False).logits[0]
    return logits.to(loaded.device)


def _hooks_of(module: nn.Module) -> list[Any]:
    hook = vars(module).get("_hf_hook")
    return [] if hook is None else list(getattr(hook, "hooks", [hook]))


def _runs_on(hook: Any) -> torch.device:
    place = hook.execution_device
    return torch.device("cuda", place) if isinstance(place, int) else torch.device(place)


def _parts(parent: nn.Module, prefix: str) -> Iterator[tuple[str, torch.device]]:
    """The largest modules that each run on one device, by path."""
    for name, module in parent.named_children():
        devices = {_runs_on(hook) for inner in module.modules() for hook in _hooks_of(inner)}
        # Models call what is inside these, and often not the whole.
        is_container = isinstance(module, nn.ModuleList | nn.ModuleDict | PreTrainedModel)
        if len(devices) == 1 and not is_container:
            yield prefix + name, devices.pop()
            continue
        for hook in _hooks_of(module)[-1:]:
            yield prefix + name, _runs_on(hook)
        yield from _parts(module, f"{prefix}{name}.")


def _bring_rotary_tables(
    model: nn.Module, parts: dict[str, torch.device], first_device: torch.device, edits: Edits
) -> None:
    """They are defined last and run first, so a device map would send each step there and back."""
    for path in parts:
        module = model.get_submodule(path)
        if hasattr(module, "rope_type") and not [*module.parameters(), *module.children()]:
            parts[path] = first_device
            for name, buffer in list(module.named_buffers(remove_duplicate=False)):
                edits.set(module, name, buffer.to(first_device))


def _replace_hook(module: nn.Module, edits: Edits) -> None:
    hooks = _hooks_of(module)
    offloading = next((hook for hook in hooks if hook.offload), None)
    if offloading and [*module.parameters(recurse=False)]:
        edits.set(module, "_hf_hook", Fetcher(module, offloading.weights_map, _runs_on(offloading)))
    elif hooks:
        for name in ("_hf_hook", "_old_forward", "forward"):
            edits.callback(setattr, module, name, vars(module).pop(name))
