"""Checks a checkpoint or adapter from its configs alone, and pins it. No torch."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..api.errors import SetupError
from ..api.generation_config import usable_config
from ..api.loras import Lora
from ..api.settings import Settings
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
from .refusals import refuse_gguf, require_known_quantization, require_same_base, require_servable


def resolve(settings: Settings) -> Settings:
    """The settings with folders made absolute and hub revisions pinned to commits."""
    checkpoint, revision, configs = pin(settings.checkpoint, settings.revision, MODEL_CONFIG)
    require_servable(settings.checkpoint, configs[MODEL_CONFIG], settings.trust_remote_code)
    usable_config(generation_settings(configs), settings.drop_generation_settings)
    settings = replace(settings, checkpoint=checkpoint, revision=revision)
    if settings.offload_folder:
        settings = replace(settings, offload_folder=os.path.abspath(settings.offload_folder))
    if settings.chat_template:
        template = os.path.abspath(os.path.expanduser(settings.chat_template))
        read_chat_template(Path(template))
        settings = replace(settings, chat_template=template)
    settings = replace(settings, lora=tuple(_pin_lora(lora, checkpoint) for lora in settings.lora))
    if settings.draft_model:
        draft, revision, configs = pin(settings.draft_model, settings.draft_revision, MODEL_CONFIG)
        config = configs[MODEL_CONFIG]
        if not eagle_of(config):
            require_servable(settings.draft_model, config, settings.trust_remote_code)
        settings = replace(settings, draft_model=draft, draft_revision=revision)
    if not settings.adapter:
        if settings.adapter_revision:
            raise SetupError("--adapter-revision needs --adapter")
        return settings
    adapter, revision, configs = pin(settings.adapter, settings.adapter_revision, ADAPTER_CONFIG)
    if configs[ADAPTER_CONFIG].get("peft_type") != "LORA":
        raise SetupError(f"{settings.adapter!r} is not a LoRA; only those can be merged")
    return replace(settings, adapter=adapter, adapter_revision=revision)


def download_weights(settings: Settings) -> None:
    """Fill the hub's cache with what these settings will load."""
    for source, revision in settings.sources:
        if not is_folder(source):
            fetch(source, revision)


def _pin_lora(lora: Lora, checkpoint: str) -> Lora:
    source, revision, configs = pin(lora.source, lora.revision, ADAPTER_CONFIG)
    trained_on = configs[ADAPTER_CONFIG].get("base_model_name_or_path") or ""
    require_same_base(lora.name, trained_on, checkpoint)
    return Lora(lora.name, source, revision)


def pin(source: str, revision: str, config_name: str) -> tuple[str, str, dict[str, Any]]:
    """The source, its commit, and its configs by file name, of which it must have this one."""
    folder = Path(os.path.expanduser(source))
    refuse_gguf(source, folder)
    if source and folder.is_dir():
        if revision:
            raise SetupError(f"{source!r} is a folder and has no revisions; drop the revision")
        source = os.path.abspath(folder)
        configs = read_configs(folder)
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
    return source, revision, configs
