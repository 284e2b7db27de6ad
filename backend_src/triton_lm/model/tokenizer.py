"""Loads a checkpoint's tokenizer, and the one that an adapter brings."""

from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import AutoTokenizer

from ..api.errors import SetupError
from .load_errors import explained

# A tokenizer's settings belong together, so an adapter that has its own inherits none of them.
_TOKENIZER_SETTINGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates",
)
_VOCABULARY = ("tokenizer.json", "vocab.json", "vocab.txt", "merges.txt", "*.model", "*.tiktoken")


def load_tokenizer(folder: str, trust_remote_code: bool) -> Any:
    with explained("tokenizer"):
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    # Without its files, transformers makes a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise SetupError("the checkpoint has no tokenizer files; save the tokenizer beside it")
    return tokenizer


def load_adapter_tokenizer(
    base: str, adapter: str, trust_remote_code: bool, resources: ExitStack
) -> Any:
    """None if the adapter uses the base's as it is. Its files stay until `resources` closes."""
    if not (files := _adapter_files(Path(base), Path(adapter))):
        return None
    folder = resources.enter_context(TemporaryDirectory(prefix="triton-lm-"))
    for name, file in files.items():
        Path(folder, name).symlink_to(file)
    with explained("adapter's tokenizer"):
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)


def _adapter_files(base: Path, adapter: Path) -> dict[str, Path]:
    """The files of the adapter's tokenizer by name, or none if it uses the base's as it is.

    An adapter may bring a whole tokenizer, or only a template or a list of added tokens.
    """

    def matching(folder: Path, patterns: tuple[str, ...]) -> dict[str, Path]:
        return {file.name: file for pattern in patterns for file in folder.glob(pattern)}

    settings, vocabulary = matching(adapter, _TOKENIZER_SETTINGS), matching(adapter, _VOCABULARY)
    if not settings and not vocabulary:
        return {}
    files = matching(base, ("config.json", "*.py")) | matching(adapter, ("*.py",))
    if "tokenizer_config.json" not in settings:
        files |= matching(base, _TOKENIZER_SETTINGS)
    return files | (vocabulary or matching(base, _VOCABULARY)) | settings
