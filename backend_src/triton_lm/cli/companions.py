"""Checks that LoRAs and a draft model fit their checkpoint, without the weights of either model."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from ..api.errors import SetupError, first_line
from ..api.settings import Settings
from ..engine.drafts.model import require_same_vocabulary
from ..model.chat_template import read_chat_template
from ..model.configs import TOKENIZER_CONFIG, read_configs
from ..model.files import ascii_alias, fetch, fetch_small_files
from ..model.loras.reader import read_lora


def check_companions(settings: Settings) -> None:
    """The load makes the same checks, but a running server would be the one to find out."""
    trust = settings.trust_remote_code
    with ExitStack() as stack:

        def read(kind: Any, source: str, revision: str) -> Any:
            try:
                return kind.from_pretrained(
                    alias(fetch_small_files(source, revision)), trust_remote_code=trust
                )
            except (OSError, ValueError, TypeError) as error:
                raise SetupError(f"cannot read {source!r}: {first_line(error)}") from None

        def alias(folder: Path) -> str:
            return stack.enter_context(ascii_alias(folder))

        config = read(AutoConfig, settings.checkpoint, settings.revision)
        tokenizer = read(AutoTokenizer, settings.checkpoint, settings.revision)
        for name, source, revision in settings.lora:
            read_lora(name, alias(folder := fetch(source, revision)), config, trust)
            if _template(folder) not in (None, tokenizer.chat_template):
                print(
                    f"triton-lm: the LoRA {name!r} has a chat template of its own, which is not "
                    "used; --chat-template sets one for the model and all its LoRAs",
                    file=sys.stderr,
                )
        if settings.draft_model:
            draft_tokenizer = read(AutoTokenizer, settings.draft_model, settings.draft_revision)
            require_same_vocabulary(tokenizer, draft_tokenizer)


def _template(folder: Path) -> object:
    if (file := folder / "chat_template.jinja").is_file():
        return read_chat_template(file)
    return read_configs(folder).get(TOKENIZER_CONFIG, {}).get("chat_template")
