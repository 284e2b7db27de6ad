"""Loads a head beside the model that it drafts for."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers.modeling_utils import load_state_dict

from ...api.settings import Settings, format_size, parse_max_memory
from ...checkpoint.files import weight_files
from ...devices.memory.lease import Lease
from ...devices.memory.plan import NoRoomError
from ...layers.edits import after_init
from ...quantization.precision import Precision
from ...quantization.prequantized.stored import StoredWeights
from ...quantization.quantizer import Quantizer
from ..architectures import build_skeleton
from ..loaded import LoadedModel
from ..loader import CheckpointLoader
from ..placement import weight_budgets
from .parts import HeadLayout


def stored_tensors(folder: str, files: ExitStack, with_pickles: bool = True) -> dict[str, Any]:
    """By name. A tensor is read only when it is used, which must be before `files` closes."""
    tensors: dict[str, Any] = {}
    for path in weight_files(Path(folder)):
        if path.suffix == ".safetensors":
            file = files.enter_context(safe_open(path, "pt", backend="pread"))
            tensors |= {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        elif path.suffix == ".bin" and with_pickles:
            tensors |= load_state_dict(str(path))
    return tensors


class HeadLoader(CheckpointLoader):
    """The head lies on the served model's first device."""

    def __init__(
        self, layout: HeadLayout, served: LoadedModel, settings: Settings, resources: ExitStack
    ) -> None:
        """`settings` are the served model's."""
        self._layout = layout
        self._served = served
        self._device = "cpu" if served.device.type == "cpu" else served.device.index
        self._limits = parse_max_memory(settings.max_memory) if settings.max_memory else {}
        own = Settings(
            checkpoint=served.folder,
            trust_remote_code=settings.trust_remote_code,
            precision=settings.draft_precision if settings.draft_model else settings.precision,
            device_map=str(self._device),
            max_sequences=settings.max_sequences,
            max_batch_tokens=settings.max_batch_tokens,
            kv_cache_memory=settings.kv_cache_memory,
            text_only=True,
            eager=settings.eager,
        )
        super().__init__(own, "", resources)
        self._folder = layout.folder
        self._config = layout.config
        self._model_class = type(build_skeleton(layout.config, settings.trust_remote_code))

    def load(self, lease: Lease) -> LoadedModel:
        with after_init(self._model_class, self._layout.reshape):
            return replace(super().load(lease), context=self._served.context)

    def _open_quantized(self, files: ExitStack) -> StoredWeights | None:
        stored = super()._open_quantized(files)
        if stored:
            stored.others = self._own(stored.others)
            stored.layers = self._own(stored.layers)
            stored.stacks = self._own(stored.stacks)
        return stored

    def _from_pretrained(self, quantizer: Quantizer, arguments: dict[str, Any]) -> Any:
        with ExitStack() as files, quantizer.reading(on_one_device=True) as rounding:
            tensors = self._own(stored_tensors(self._folder, files))
            return self._model_class.from_pretrained(
                None, config=self._config, state_dict=tensors, **arguments, **rounding
            )

    def _place(self, precision: Precision, size: int, vocab_size: int) -> dict[str, Any]:
        """A head may take half of the memory that a cache of no set size would have had."""
        device = self._device
        free = {device: self._lease.card(device).obtainable}
        room = weight_budgets(self._settings, free, vocab_size)[device]
        if not self._settings.kv_cache_memory:
            room //= 2
        if device in self._limits:
            weights = self._served.model.parameters()
            taken = sum(weight.nbytes for weight in weights if weight.device == self._served.device)
            room = max(0, min(room, self._limits[device] - taken))
        if size > room:
            raise NoRoomError(f"it needs {format_size(size)}, and {format_size(room)} is to spare")
        return super()._place(precision, size, vocab_size)

    def _own(self, stored: dict[str, Any]) -> dict[str, Any]:
        renamed = {self._layout.rename(name): value for name, value in stored.items()}
        return {name: value for name, value in renamed.items() if name}
