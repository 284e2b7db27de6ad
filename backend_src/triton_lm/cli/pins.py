"""Checks a checkpoint or adapter from its configs alone, and pins it. No torch."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..api.errors import SetupError
from ..api.generation_config import usable_config
from ..api.loras import Lora
from ..api.settings import Settings, settings_for
from ..api.tasks import Task
from ..checkpoint.chat_template import read_chat_template
from ..checkpoint.configs import (
    ADAPTER_CONFIG,
    MODEL_CONFIG,
    generation_settings,
    read_configs,
)
from ..checkpoint.eagle import eagle_of
from ..checkpoint.files import files_of, is_folder
from ..checkpoint.hub import download_configs, fetch, from_hub
from ..checkpoint.lora_base import require_same_base
from ..checkpoint.lora_folder import LoraFolder
from ..checkpoint.modules import has_modules, require_transformer_at_top
from ..checkpoint.recipe import read_recipe
from ..checkpoint.tasks import find_task
from .notes import note
from .refusals import (
    refuse_gguf,
    require_known_architecture,
    require_known_quantization,
    require_servable,
)


class Pinned(NamedTuple):
    source: str  # an absolute folder, or a hub id
    revision: str  # a hub model's commit
    configs: dict[str, Any]  # by file name
    folder: Path  # where those are


def resolve_all(shared: Settings, checkpoints: list[str], task: Task | None) -> list[Settings]:
    """Each checkpoint's settings. Those that only some tasks use go to the models that use them."""
    pins = [pin(checkpoint, shared.revision, MODEL_CONFIG) for checkpoint in checkpoints]
    tasks = [task or find_task(pinned.folder) for pinned in pins]
    used = {name for each in tasks for name in settings_for(each)}
    resolved = []
    for pinned, each in zip(pins, tasks, strict=True):
        for_others = {name: getattr(Settings, name) for name in used - settings_for(each)}
        resolved.append(_resolve(replace(shared, task=each, **for_others), pinned))
    return resolved


def _resolve(settings: Settings, pinned: Pinned) -> Settings:
    """The settings with folders made absolute and hub revisions pinned to commits."""
    checkpoint = pinned.source
    settings = replace(settings, checkpoint=checkpoint, revision=pinned.revision)
    _require_able(settings, pinned)
    if settings.offload_folder:
        settings = replace(settings, offload_folder=os.path.abspath(settings.offload_folder))
    if settings.lora_folder:  # its LoRAs are checked as they are asked for
        folder = os.path.abspath(os.path.expanduser(settings.lora_folder))
        settings = replace(settings, lora_folder=folder)
        LoraFolder(settings, "")
    if settings.chat_template:
        template = os.path.abspath(os.path.expanduser(settings.chat_template))
        read_chat_template(Path(template))
        settings = replace(settings, chat_template=template)
    settings = replace(settings, lora=tuple(_pin_lora(lora, checkpoint) for lora in settings.lora))
    if settings.draft_model:
        draft, revision, configs, _ = pin(
            settings.draft_model, settings.draft_revision, MODEL_CONFIG
        )
        config = configs[MODEL_CONFIG]
        if not eagle_of(config):
            require_servable(settings.draft_model, config, settings.trust_remote_code)
        settings = replace(settings, draft_model=draft, draft_revision=revision)
    if not settings.adapter:
        if settings.adapter_revision:
            raise SetupError("--adapter-revision needs --adapter")
        return settings
    adapter = pin(settings.adapter, settings.adapter_revision, ADAPTER_CONFIG)
    if adapter.configs[ADAPTER_CONFIG].get("peft_type") != "LORA":
        raise SetupError(f"{settings.adapter!r} is not a LoRA; only those can be merged")
    if settings.task != "generate" and has_modules(adapter.folder):
        raise SetupError(
            f"{settings.adapter!r} has a modules.json of its own, and only the checkpoint's "
            "counts; merge the adapter and save the whole model with sentence-transformers"
        )
    return replace(settings, adapter=adapter.source, adapter_revision=adapter.revision)


def _require_able(settings: Settings, pinned: Pinned) -> None:
    """Raise unless the checkpoint can do its task."""
    source, _, configs, folder = pinned
    if settings.task == "generate":
        require_servable(source, configs[MODEL_CONFIG], settings.trust_remote_code)
        usable_config(generation_settings(configs), settings.drop_generation_settings)
        return
    recipe = read_recipe(folder, settings.task)
    require_known_architecture(source, configs[MODEL_CONFIG], settings.trust_remote_code)
    reads_chats = recipe.chat or settings.task == "classify"
    for name in ("chat_template", "special_tokens_in_messages"):
        if getattr(settings, name) and not reads_chats:
            raise SetupError(f"{name} does not apply to {source!r}, which reads plain text")
    if recipe.pooling and not has_modules(folder):
        note(
            f"{source!r} has no modules.json to say how it pools, so it gets "
            f"{recipe.pooling[0]} pooling and no normalizing, as in sentence-transformers"
        )


def download_weights(settings: Settings) -> None:
    """Fill the hub's cache with what these settings will load."""
    for source, revision in settings.sources:
        if not is_folder(source):
            fetch(source, revision)


def _pin_lora(lora: Lora, checkpoint: str) -> Lora:
    source, revision, configs, _ = pin(lora.source, lora.revision, ADAPTER_CONFIG)
    trained_on = configs[ADAPTER_CONFIG].get("base_model_name_or_path") or ""
    require_same_base(lora.name, trained_on, checkpoint, warn=note)
    return Lora(lora.name, source, revision)


def pin(source: str, revision: str, config_name: str) -> Pinned:
    """The source must have this config."""
    folder = Path(os.path.expanduser(source))
    refuse_gguf(source, folder)
    if source and folder.is_dir():
        if revision:
            raise SetupError(f"{source!r} is a folder and has no revisions; drop the revision")
        source = os.path.abspath(folder)
        configs = read_configs(folder)
        if config_name not in configs and has_modules(folder):
            require_transformer_at_top(folder)
        if config_name not in configs or not files_of(folder):
            adapter = ADAPTER_CONFIG in configs and config_name == MODEL_CONFIG
            remedy = "give its base model with --adapter" if adapter else "use save_pretrained"
            raise SetupError(f"{source!r} lacks {config_name} or weights; {remedy}")
    elif not source or source.startswith(("/", ".", "~")) or folder.exists():
        raise SetupError(f"{source!r} is not a folder; give a checkpoint's folder or its hub id")
    else:
        folder = from_hub(source, partial(download_configs, source, revision, config_name))
        revision = folder.name
        configs = read_configs(folder)
    if config_name == MODEL_CONFIG:
        require_known_quantization(source, configs)
    return Pinned(source, revision, configs, folder)
