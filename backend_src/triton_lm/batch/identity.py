"""Tells one model from another, so that an output file never mixes their answers."""

import hashlib
from pathlib import Path

from ..api.settings import Settings

DIGEST_LENGTH = 12  # in hex digits

# These may change between two runs, as they must after one that ran out of memory.
_RESOURCES = {
    *("device_map", "max_memory", "offload_folder", "kv_cache_memory", "prefix_cache"),
    *("tensor_parallel", "local_ranks", "rank_address", "join_timeout", "overlap", "eager"),
    *("max_model_len", "max_batch_tokens", "max_sequences", "request_timeout", "step_timeout"),
    *("speculative_tokens", "draft_model", "draft_revision", "draft_precision", "image_hosts"),
    *("lora_slots", "max_lora_rank", "lora_targets"),
}
_MODEL_FILES = ("*.safetensors", "*.bin", "*config.json", "tokenizer.*", "*.jinja")


def model_digest(settings: Settings, name: str) -> str:
    """`settings` are pinned. A folder has no revision, so its files' sizes and times stand in."""
    facts: list[object] = [name]
    for setting, value in sorted(vars(settings).items()):
        if setting not in _RESOURCES and value != getattr(Settings, setting):
            facts.append((setting, value))
    for source in (settings.checkpoint, settings.adapter, *(lora.source for lora in settings.lora)):
        if Path(source).is_absolute():
            files = {file for pattern in _MODEL_FILES for file in Path(source).glob(pattern)}
            facts += [(f.name, f.stat().st_size, int(f.stat().st_mtime)) for f in sorted(files)]
    if settings.chat_template:
        facts.append(Path(settings.chat_template).read_bytes())
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:DIGEST_LENGTH]
