"""Loads the tokenizer that a model's settings call for."""

import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import transformers
from transformers.utils.hub import HF_MODULES_CACHE

from ..api.errors import SetupError
from ..api.loras import ChatStyle
from ..api.settings import Settings
from .chat_template import read_chat_style, read_chat_template
from .configs import MODEL_CONFIG, PROCESSOR_TEMPLATE, read_configs
from .eagle import read_eagle
from .errors import explained
from .files import ascii_alias, native_path
from .hub import fetch
from .lora_folder import LoraFolder, open_lora_folder

# A tokenizer's settings belong together, so an adapter that has its own inherits none of them.
_TOKENIZER_SETTINGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates",
)
_VOCABULARY = ("tokenizer.json", "vocab.json", "vocab.txt", "merges.txt", "*.model", "*.tiktoken")


class LoadedTokenizer(NamedTuple):
    tokenizer: Any  # transformers' own class
    is_extended: bool  # whether an adapter has added tokens to the checkpoint's
    lora_styles: dict[str, ChatStyle]  # by name, in the settings' order
    folder: Path  # the checkpoint's
    has_stock_template: bool  # whether no setting or adapter has replaced the checkpoint's
    lora_folder: LoraFolder | None = None

    def require_rows(self, vocab_size: int) -> None:
        """An adapter that adds tokens must bring their weights."""
        if self.is_extended and len(self.tokenizer) > vocab_size:
            raise SetupError(
                f"cannot load the checkpoint's adapter: its tokenizer has {len(self.tokenizer)} "
                f"tokens and its weights have rows for {vocab_size}; save it with "
                "save_embedding_layers=True"
            )


class PortableTokenizer:
    """After a pickle has taken it to another process, it is built only when it is first used."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def __reduce__(self) -> tuple[type["PortableTokenizer"], tuple[bytes]]:
        return PortableTokenizer, (pickle.dumps(self._tokenizer),)

    def get(self) -> Any:
        if isinstance(pickled := self._tokenizer, bytes):
            sys.path.append(HF_MODULES_CACHE)  # where a checkpoint's own code is
            self._tokenizer = pickle.loads(pickled)
        return self._tokenizer


@contextmanager
def open_tokenizer(settings: Settings, model_dir: str) -> Iterator[LoadedTokenizer]:
    """Some tokenizers read their files again later, so any links to them stay until the exit."""
    trust = settings.trust_remote_code
    with ExitStack() as resources:

        def folder_of(source: str, revision: str) -> Path:
            return Path(ascii_alias(fetch(source, revision, model_dir), resources))

        folder = folder_of(settings.checkpoint, settings.revision)
        tokenizer = base = _load(folder, trust)
        stock_template = base.chat_template
        if settings.adapter:
            adapter = folder_of(settings.adapter, settings.adapter_revision)
            tokenizer = _load_adapted(folder, adapter, trust, resources) or base
            tokenizer.chat_template = tokenizer.chat_template or base.chat_template
        if settings.draft_model:
            draft = folder_of(settings.draft_model, settings.draft_revision)
            if not read_eagle(draft):  # a head has no tokenizer
                require_same_vocabulary(tokenizer, _load(draft, trust))
        styles = {
            lora.name: read_chat_style(folder_of(lora.source, lora.revision))
            for lora in settings.lora
        }
        if settings.chat_template:  # it counts for every LoRA too
            file = native_path(os.path.join(model_dir, settings.chat_template))
            tokenizer.chat_template = read_chat_template(file)
            styles = {name: style._replace(templates="") for name, style in styles.items()}
        is_stock = not settings.chat_template and tokenizer.chat_template == stock_template
        is_extended = len(tokenizer) > len(base)
        lora_folder = open_lora_folder(settings, model_dir)
        yield LoadedTokenizer(tokenizer, is_extended, styles, folder, is_stock, lora_folder)


def require_same_vocabulary(tokenizer: Any, draft_tokenizer: Any) -> None:
    """By their tokens. The models' tables may be padded to different sizes, as Qwen2.5's are."""
    unshared = tokenizer.get_vocab().items() ^ draft_tokenizer.get_vocab().items()
    if differing := {token for token, _ in unshared}:
        raise SetupError(
            f"the draft model has another vocabulary: {len(differing)} tokens differ, such as "
            f"{min(differing)!a}; give a smaller model of the same family"
        )


def _load(folder: Path, trust_remote_code: bool) -> Any:
    configs = read_configs(folder)
    try:
        with explained("tokenizer"):
            tokenizer = _from_pretrained(folder, trust_remote_code)
    except SetupError:
        with explained(MODEL_CONFIG):  # the tokenizer reads it too, so it may be at fault
            transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        raise
    # Without its files, transformers makes a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise SetupError("the checkpoint has no tokenizer files; save the tokenizer beside it")
    if not tokenizer.chat_template:
        tokenizer.chat_template = configs.get(PROCESSOR_TEMPLATE, {}).get("chat_template")
    return tokenizer


def _load_adapted(base: Path, adapter: Path, trust_remote_code: bool, resources: ExitStack) -> Any:
    """None if the adapter uses the base's tokenizer as it is."""
    read_configs(adapter)
    files = _adapter_files(base, adapter)
    if not files:
        return None
    folder = resources.enter_context(TemporaryDirectory(prefix="triton-lm-"))
    for name, file in files.items():
        Path(folder, name).symlink_to(file)
    with explained("adapter's tokenizer"):
        return _from_pretrained(Path(folder), trust_remote_code)


def _from_pretrained(folder: Path, trust_remote_code: bool) -> Any:
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)


def _adapter_files(base: Path, adapter: Path) -> dict[str, Path]:
    """The files of the adapter's tokenizer by name, or none if it uses the base's as it is.

    An adapter may bring a whole tokenizer, or only a template or a list of added tokens.
    """

    def matching(folder: Path, patterns: tuple[str, ...]) -> dict[str, Path]:
        return {file.name: file for pattern in patterns for file in folder.glob(pattern)}

    settings = matching(adapter, _TOKENIZER_SETTINGS)
    vocabulary = matching(adapter, _VOCABULARY)
    if not settings and not vocabulary:
        return {}
    files = matching(base, ("config.json", "*.py")) | matching(adapter, ("*.py",))
    if "tokenizer_config.json" not in settings:
        files |= matching(base, _TOKENIZER_SETTINGS)
    return files | (vocabulary or matching(base, _VOCABULARY)) | settings
