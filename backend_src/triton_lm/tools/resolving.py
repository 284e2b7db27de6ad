"""Checks a checkpoint or adapter from its config alone, and pins it. No torch, no weights."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..checkpoint import files_of, hub_errors
from ..errors import SetupError
from ..settings import Settings

_GENERATIVE = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "MTModel", "Decoder")
_NOT_TEXT = ("num_mel_bins", "input_feat_per_channel")  # speech models generate too


def resolve(settings: Settings) -> Settings:
    """The settings with folders made absolute and hub revisions pinned to commits."""
    given = settings.checkpoint
    checkpoint, revision, config = _pin(given, settings.revision, "config.json")
    classes = [*(config.get("architectures") or []), *config.get("auto_map", {})]
    generative = not config.get("architectures") or any(c.endswith(_GENERATIVE) for c in classes)
    if not generative or any(key in config for key in _NOT_TEXT):
        raise SetupError(
            f"{given!r} is a {', '.join(classes[:1]) or 'model'}, which does not generate text "
            "from text; give a causal or encoder-decoder language model"
        )
    settings = replace(settings, checkpoint=checkpoint, revision=revision)
    if settings.offload_folder:
        settings = replace(settings, offload_folder=os.path.abspath(settings.offload_folder))
    if not settings.adapter:
        if settings.adapter_revision:
            raise SetupError("--adapter-revision needs --adapter")
        return settings
    adapter, revision, config = _pin(
        settings.adapter, settings.adapter_revision, "adapter_config.json"
    )
    if config.get("peft_type") != "LORA":
        raise SetupError(f"{settings.adapter!r} is not a LoRA; only those can be merged")
    return replace(settings, adapter=adapter, adapter_revision=revision)


def _pin(source: str, revision: str, config_name: str) -> tuple[str, str, dict[str, Any]]:
    folder = Path(os.path.expanduser(source))
    if source and folder.is_dir():
        if revision:
            raise SetupError(f"{source!r} is a folder and has no revisions; drop the revision")
        file, source = folder / config_name, os.path.abspath(folder)
        if not file.is_file() or not files_of(folder):
            adapter = (folder / "adapter_config.json").is_file()
            remedy = "give its base model with --adapter" if adapter else "use save_pretrained"
            raise SetupError(f"{source!r} lacks {config_name} or weights; {remedy}")
    elif not source or source.startswith(("/", ".", "~")) or folder.exists():
        raise SetupError(f"{source!r} is not a folder; give a checkpoint's folder or its hub id")
    else:
        from huggingface_hub import hf_hub_download

        with hub_errors(source):
            file = Path(hf_hub_download(source, config_name, revision=revision or None))
        revision = file.parent.name  # the cache keeps each commit in a folder of that name
    try:
        config = json.loads(file.read_text("utf-8"))
    except ValueError as error:
        raise SetupError(f"{str(file)!r} is not JSON ({error}); repair it") from None
    if not isinstance(config, dict):
        raise SetupError(f"{str(file)!r} is not a JSON object; repair it")
    return source, revision, config
