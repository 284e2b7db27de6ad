"""Reads a LoRA of --lora-folder while the engine steps on another thread.

So it builds no PeftModel, which takes a second of the GIL and patches torch for all threads. It
asks PEFT only which layers a config targets. It computes with numpy, since torch would start a
second OpenMP team.
"""

import json
import math
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...api.errors import SetupError, brief, first_line
from ...api.loras import ReadLora
from ...api.settings import Settings
from ...checkpoint.configs import ADAPTER_CONFIG, read_configs
from ...checkpoint.files import ascii_alias
from ...checkpoint.lora_base import require_same_base
from ...checkpoint.lora_folder import WEIGHTS, LoraFolder
from ...concurrency import switching_often
from ...logs import log
from ..adapter_names import translate
from .reader import MERGE, Factors, misfit, require_plain

_FLOATS = ("F32", "F16", "BF16")


class Shape(NamedTuple):
    outputs: int
    inputs: int


class _Target(NamedTuple):
    down_key: str
    up_key: str
    rank: int
    scale: float


class FolderReader:
    def __init__(
        self,
        folder: LoraFolder,
        settings: Settings,
        paths: list[str],
        shapes: dict[str, Shape],
        dtype: torch.dtype,
    ) -> None:
        """`paths` are of all the base's modules, and `shapes` of those that have slots."""
        import peft  # it takes seconds, which no request should wait for

        self.shapes = shapes
        self.dtype = dtype
        self._config_class: Any = peft.LoraConfig
        self._folder = folder
        self._settings = settings
        self._paths = paths
        self._targets = lru_cache(maxsize=64)(self._find_targets)

    def read(self, name: str) -> ReadLora:
        """The version that is there now. Raises RequestError."""
        with self._folder.explained(name):
            subfolder = self._folder.look_when_settled(name)
        with switching_often(), self._folder.explained(name):
            config = read_configs(subfolder.path)[ADAPTER_CONFIG]
            require_plain(config)
            trained_on = config.get("base_model_name_or_path") or ""
            require_same_base(name, trained_on, self._settings.checkpoint, warn=log.debug)
            try:
                factors = self._factors(subfolder.path, config)
            except SafetensorError as error:
                raise SetupError(
                    f"{WEIGHTS} is cut short or damaged: {first_line(error)}"
                ) from None
            return ReadLora(self._folder.describe(name, subfolder), factors)

    def _factors(self, folder: Path, config: dict[str, Any]) -> dict[str, Factors]:
        with ExitStack() as stack:
            # A mapped file that someone cuts short would end the process with SIGBUS.
            file = f"{ascii_alias(folder, stack)}/{WEIGHTS}"
            weights = stack.enter_context(safe_open(file, "pt", backend="pread"))
            factors = {}
            targets = self._targets(json.dumps(config, sort_keys=True), tuple(weights.keys()))
            for path, (down_key, up_key, rank, scale) in targets.items():
                outputs, inputs = self.shapes[path]
                down = self._weight(weights, down_key, [rank, inputs], path)
                up = self._weight(weights, up_key, [outputs, rank], path)
                factors[path] = Factors(down, up, scale)
            return factors

    def _weight(self, weights: Any, key: str, shape: list[int], path: str) -> Tensor:
        """The header is checked first, so no more is read than a slot holds."""
        stored = weights.get_slice(key)
        if stored.get_shape() != shape:
            raise misfit(path)
        if stored.get_dtype() not in _FLOATS:
            raise SetupError(f"its weight {key} is {stored.get_dtype()}; save it as F32 or BF16")
        weight: Tensor = weights.get_tensor(key)
        largest = _largest(weight)
        if not math.isfinite(largest):
            raise SetupError(f"its weight {key} is not finite; train it again")
        if largest > torch.finfo(self.dtype).max:
            raise SetupError("its weights overflow fp16; use --precision bf16 or fp32")
        return weight

    def _find_targets(self, config_json: str, saved_keys: tuple[str, ...]) -> dict[str, _Target]:
        """By layer. LoRAs that were trained alike share the answer."""
        from peft.tuners.tuners_utils import check_target_module_exists

        config = self._config_class.from_peft_type(**json.loads(config_json))
        keys = translate(self._paths, saved_keys, config)
        for key in keys:
            if not key.endswith((".lora_A.weight", ".lora_B.weight")):
                raise SetupError(f"it replaces the weight {brief(key)}; {MERGE}")
        targets = {}
        for path in self._paths:
            if check_target_module_exists(config, path):
                targets[path] = self._target(path, config, keys)
        for key in keys:  # those that no target has taken
            raise misfit(key.split(".lora_")[0][:200])
        if not targets:
            raise SetupError("it targets no layer of this checkpoint")
        return targets

    def _target(self, path: str, config: Any, keys: dict[str, str]) -> _Target:
        """It takes the layer's two weights out of `keys`."""
        from peft.utils.other import get_pattern_key

        if path not in self.shapes:
            remedy = f"add it to lora_targets if it is a linear layer of a block, or {MERGE}"
            raise SetupError(f"it targets {path}, which has no slots; {remedy}")
        ranks = config.rank_pattern or {}
        alphas = config.alpha_pattern or {}
        rank = ranks.get(get_pattern_key(list(ranks), path), config.r)
        alpha = alphas.get(get_pattern_key(list(alphas), path), config.lora_alpha)
        if not 0 < rank <= self._settings.max_lora_rank:
            limit = self._settings.max_lora_rank
            raise SetupError(f"its rank is {rank}, and must be from 1 to max_lora_rank, {limit}")
        if not math.isfinite(alpha):
            raise SetupError(f"its lora_alpha is {alpha}")
        down_key = keys.pop(f"{path}.lora_A.weight", "")
        up_key = keys.pop(f"{path}.lora_B.weight", "")
        if not down_key or not up_key:
            raise misfit(path)
        return _Target(down_key, up_key, rank, alpha / (rank**0.5 if config.use_rslora else rank))


def _largest(weight: Tensor) -> float:
    """The largest magnitude, or NaN if there is one."""
    if weight.dtype == torch.bfloat16:  # which numpy lacks. It is the upper half of an fp32
        bits = weight.view(torch.uint16).numpy().astype(np.uint32)
        return float(np.abs((bits << 16).view(np.float32)).max())
    return float(np.abs(weight.numpy()).max())
