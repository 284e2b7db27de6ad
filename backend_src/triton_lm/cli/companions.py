"""Checks that LoRAs, a draft model and ranks suit a checkpoint, without that one's weights."""

from contextlib import ExitStack
from typing import Any

from transformers import AutoTokenizer

from ..api.errors import SetupError, first_line
from ..api.settings import Settings
from ..checkpoint.chat_template import read_chat_style
from ..checkpoint.eagle import read_eagle
from ..checkpoint.files import ascii_alias
from ..checkpoint.hub import fetch, fetch_small_files
from ..checkpoint.tokenizer import require_same_vocabulary
from ..loading.architectures import (
    build_skeleton,
    has_only_attention,
    plain_linears,
    read_config,
)
from ..loading.hub_kernels import forbid_hub_kernels
from ..loading.loras.reader import read_lora
from ..loading.shards.plan import require_working_shard, splits_of
from ..loading.towers import AUDIO, VISION, Towers
from ..loading.vision import VisionChoice


def check_companions(settings: Settings) -> None:
    """The load makes the same checks, but a running server would be the one to find out."""
    forbid_hub_kernels()
    trust = settings.trust_remote_code
    with ExitStack() as stack:

        def read(reader: Any, source: str, revision: str) -> Any:
            try:
                folder = ascii_alias(fetch_small_files(source, revision), stack)
                return reader(folder, trust_remote_code=trust)
            except (OSError, ValueError, TypeError) as error:
                raise SetupError(f"cannot read {source!r}: {first_line(error)}") from None

        config = read(read_config, settings.checkpoint, settings.revision)
        ranks = settings.tensor_parallel
        if ranks > 1:
            skeleton = _skeleton(config, trust)
            require_working_shard(skeleton, splits_of(skeleton, ranks), ranks)
        tokenizer = read(AutoTokenizer.from_pretrained, settings.checkpoint, settings.revision)
        with_images = False
        if settings.lora:
            small_files = fetch_small_files(settings.checkpoint, settings.revision)
            with_images = VisionChoice(
                config, ascii_alias(small_files, stack), settings
            ).with_images
        for name, source, revision in settings.lora:
            folder = fetch(source, revision)
            read_lora(name, ascii_alias(folder, stack), build_skeleton(config, trust, with_images))
            read_chat_style(folder)
        if settings.draft_model:
            draft = settings.draft_model, settings.draft_revision
            if config.is_encoder_decoder:  # of recurrent layers, only the load can tell
                raise _cannot_take_back(config)
            if eagle := read_eagle(fetch_small_files(*draft)):
                eagle.require_fit(config)
                return
            require_same_vocabulary(tokenizer, read(AutoTokenizer.from_pretrained, *draft))
            draft_config = read(read_config, *draft)
            if not has_only_attention(_skeleton(draft_config, trust)):
                raise _cannot_take_back(draft_config)


def _cannot_take_back(config: Any) -> SetupError:
    return SetupError(
        f"{config.model_type} has an encoder or recurrent layers, and so "
        "cannot take back a wrong draft; drop --draft-model"
    )


def _skeleton(config: Any, trust_remote_code: bool) -> Any:
    with plain_linears(config):
        model = build_skeleton(config, trust_remote_code)
    Towers(model, AUDIO, VISION)
    return model
