"""The model that a load would build, on the `meta` device. No weight is downloaded or read."""

import copy
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from ...api.settings import Settings
from ...checkpoint.configs import MODEL_CONFIG, read_json
from ...checkpoint.errors import explained
from ...checkpoint.files import ascii_alias, weight_files
from ...checkpoint.hub import fetch_small_files
from ...loading.architectures import build_skeleton, plain_linears
from ...loading.context import choose_context
from ...loading.heads.loader import stored_tensors
from ...loading.heads.mtp import find_mtp, names_a_head
from ...loading.loader import CheckpointLoader
from ...loading.pooling import PoolingLoader
from ...loading.shards.plan import splits_of
from ...loading.towers import VISION, Towers


class Outline(CheckpointLoader):
    """It is a loader so that it chooses the same class and the same towers."""

    def __init__(self, settings: Settings, resources: ExitStack) -> None:
        super().__init__(settings, "", resources)
        self.config = self._config
        self.with_images = self._vision.with_images
        self.model, self.towers = self.build()
        self.head = self.build_head(self.model)
        self.context = choose_context(self.model, settings.max_model_len)
        ranks = settings.tensor_parallel
        self.splits = splits_of(self.model, ranks) if ranks > 1 else {}

    def build(self) -> tuple[Any, Towers]:
        """A new model of the text, and the vision towers that it would keep."""
        self._config = copy.deepcopy(self.config)  # a runner changes its model's
        with explained("model"), plain_linears(self._config):
            model = self._skeleton()
        # T5's class always ties its output layer, and a load unties it if the files differ.
        is_untied = read_json(Path(self._folder, MODEL_CONFIG)).get("tie_word_embeddings") is False
        if is_untied and self.config.is_encoder_decoder and (last := model.get_output_embeddings()):
            last.weight = copy.deepcopy(last.weight)
        Towers(model, *self._vision.unused_towers)
        return model.eval(), Towers(model, VISION)

    def build_head(self, model: Any) -> Any | None:
        """The checkpoint's own draft head, if it would be loaded."""
        settings = self._settings
        if settings.task != "generate" or settings.draft_model or not settings.speculative_tokens:
            return None
        layout = find_mtp(model, self.config, self._folder, self._tensor_names())
        if layout is None:
            return None
        head = build_skeleton(layout.config, settings.trust_remote_code)
        with torch.device("meta"):
            layout.reshape(head)
        return head.eval()

    def _tensor_names(self) -> list[str]:
        files = weight_files(Path(self._folder))
        if not files:  # one file on the hub, so only the config can tell
            return ["mtp.pre_fc_norm_embedding.weight"] if names_a_head(self.config) else []
        if files[0].name.endswith(".index.json"):
            return list(read_json(files[0])["weight_map"])
        with explained("weights"), ExitStack() as opened:
            return list(stored_tensors(self._folder, opened, with_pickles=False))

    def _open(self, source: str, revision: str) -> str:
        return ascii_alias(fetch_small_files(source, revision), self._resources)


class _PoolingOutline(Outline, PoolingLoader):
    pass


def open_outline(settings: Settings, resources: ExitStack) -> Outline:
    return (Outline if settings.task == "generate" else _PoolingOutline)(settings, resources)
