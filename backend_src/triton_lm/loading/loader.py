"""Loads a checkpoint as transformers defines it, on its devices and in its precision."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

from ..api.errors import SetupError, first_line
from ..api.loras import Lora
from ..api.settings import Device, Settings
from ..checkpoint.configs import GENERATION_CONFIG, read_configs
from ..checkpoint.errors import explained
from ..checkpoint.files import ascii_alias, native_path
from ..checkpoint.hub import fetch
from ..checkpoint.lora_folder import open_lora_folder
from ..devices.machine import start_cuda
from ..devices.memory.lease import Lease
from ..devices.memory.plan import NoRoomError
from ..kernels.cpu import library
from ..kernels.cuda.toolchain import require_toolchain
from ..layers.expert_stacks import expert_weights
from ..logs import log
from ..quantization.bitsandbytes import keep_nf4_in_fp32, replace_llm_int8
from ..quantization.precision import Precision, choose_precision
from ..quantization.prequantized.reader import WHOLE, QuantizedReader, open_quantized
from ..quantization.prequantized.stored import StoredWeights
from ..quantization.quantizer import AdapterUse, Quantizer
from .adapter import changes_experts, merge_adapter
from .adapter_names import named_for
from .architectures import auto_class, plain_linears, quantization_of, read_config
from .context import choose_context
from .frugal_read import matrices_kept_in, stored_half_dtype, unmapped_files
from .hub_kernels import forbid_hub_kernels
from .load_errors import require_scales_used, require_whole
from .loaded import LoadedModel
from .loras.attach import attach_loras
from .loras.folder_reader import FolderReader
from .loras.reader import Factors, read_lora
from .loras.slots import FolderSlots, lora_dtype, slot_bytes, slot_shapes
from .placement import claims, devices_of, gpus_for, offloading_cost, place
from .staging import stage
from .towers import VISION, Towers, built_without
from .vision import VisionChoice


class CheckpointLoader:
    """Offloaded weights are read from the checkpoint's files until `resources` closes."""

    is_shard = False  # whether it loads one rank's part of the model
    _share = WHOLE

    def __init__(self, settings: Settings, model_dir: str, resources: ExitStack) -> None:
        self._settings = settings
        self._model_dir = model_dir
        self._resources = resources
        self._folder = self._open(settings.checkpoint, settings.revision)
        self._adapter = settings.adapter and self._open(settings.adapter, settings.adapter_revision)
        self._lora_folder = open_lora_folder(settings, model_dir)
        self._trust: dict[str, Any] = {"trust_remote_code": settings.trust_remote_code}
        forbid_hub_kernels()
        transformers.logging.disable_progress_bar()
        # It would warn of a cast in every layer of every step.
        logging.getLogger("bitsandbytes.autograd").setLevel(logging.ERROR)
        self._generation = read_configs(Path(self._folder)).get(GENERATION_CONFIG)
        if self._adapter:
            read_configs(Path(self._adapter))
        with explained("config.json"):
            self._config = read_config(self._folder, settings.trust_remote_code)
        self._vision = VisionChoice(self._config, self._folder, settings)

    def start_devices(self) -> Sequence[Device]:
        """Returns those that the settings allow."""
        gpus = gpus_for(self._settings)
        if gpus:
            start_cuda(gpus[0])
        if not self._settings.eager:
            require_toolchain(gpus)
        return gpus or ["cpu"]

    def load(self, lease: Lease) -> LoadedModel:
        self._lease = lease
        settings = self._settings
        gpus = gpus_for(settings)
        bf16 = all(torch.cuda.get_device_capability(gpu)[0] >= 8 for gpu in gpus)
        precision = choose_precision(settings.precision, self._config, bool(gpus), bf16)
        uses_cpu_kernels = not gpus and not settings.eager and library.load() is not None
        half = self._half_dtype(precision) if uses_cpu_kernels else None
        with (
            plain_linears(self._config),
            unmapped_files() if uses_cpu_kernels else nullcontext(),
            matrices_kept_in(half) if half and half != precision.dtype else nullcontext(),
        ):
            model, quantizer = self._read_what_it_has(precision)
        keep_nf4_in_fp32(model)
        places = devices_of(model)
        if "disk" in places and not settings.offload_folder:
            raise SetupError(
                "the weights only just fit; raise --max-memory or add --offload-folder"
            )
        if "disk" in places or (gpus and "cpu" in places):
            log.warning("%s", offloading_cost(model, places))
        if self._adapter:
            with explained("adapter"), named_for(model, self._adapter) as adapter:
                model = merge_adapter(model, adapter)
            Towers(model, *self._vision.unused_towers)
        model.requires_grad_(False).eval()
        towers = Towers(model, VISION)  # they stay in floats
        quantizer.finish(model)
        first_gpu = next((place for place in places if isinstance(place, int)), None)
        device = torch.device("cpu") if first_gpu is None else torch.device("cuda", first_gpu)
        context = choose_context(model, settings.max_model_len)
        loaded = LoadedModel(model, precision, precision.dtype, context, device, places)
        loaded.half_dtype = None if loaded.is_split else half
        loaded.is_shard = self.is_shard
        loaded.folder = self._folder
        self._vision.apply(loaded, towers)
        if not settings.eager:
            try:
                replace_llm_int8(model, precision.dtype)
            except ValueError as error:
                loaded.fall_back(f"serving on LLM.int8, where rows affect each other: {error}")
            if loaded.is_split:
                stage(loaded)
        if settings.lora or settings.lora_folder:
            with towers.in_place():
                loaded.lora_slots = self._lora_slots(loaded)
                attach_loras(loaded, map(self._read_lora, settings.lora))
        return loaded

    def _auto_class(self) -> Any:
        return auto_class(self._config, self._vision.with_images)

    def _skeleton(self) -> Any:
        with torch.device("meta"):
            return self._auto_class().from_config(self._config, **self._trust)

    def _read_lora(self, lora: Lora) -> dict[str, Factors]:
        folder = self._open(lora.source, lora.revision)
        return read_lora(lora.name, folder, self._skeleton())

    def _lora_slots(self, loaded: LoadedModel) -> FolderSlots | None:
        if not self._lora_folder:
            return None
        skeleton = self._skeleton()
        # The loaded model lacks the towers that it does not use.
        kept = dict(loaded.model.named_modules())
        paths = [path for path, _ in skeleton.named_modules()]
        shapes = slot_shapes(skeleton, self._settings)
        shapes = {path: shape for path, shape in shapes.items() if path in kept}
        dtype = lora_dtype(loaded.precision)
        reader = FolderReader(self._lora_folder, self._settings, paths, shapes, dtype)
        return FolderSlots(reader, self._settings)

    def _half_dtype(self, precision: Precision) -> torch.dtype | None:
        """The 16-bit dtype in which a CPU can keep the large float weights, if there is one."""
        if precision.dtype != torch.float32:
            return precision.dtype
        # PEFT merges into the weights as they are, and an offloaded model is never upcast.
        if self._adapter or self._settings.offload_folder or precision.prequantized:
            return None
        with explained("weights"):
            return stored_half_dtype(Path(self._folder))

    def _read_what_it_has(self, precision: Precision) -> tuple[Any, Quantizer]:
        """Many fine-tunes keep the config and the processor, and save only the text's weights."""
        if self._vision.with_images:
            try:
                return self._read(precision)
            except NoRoomError as error:
                raise NoRoomError(f"{error}; --text-only leaves out the vision tower") from error
            except SetupError as error:
                self._vision.give_up(first_line(error))
        return self._read(precision)

    def _read(self, precision: Precision) -> tuple[Any, Quantizer]:
        """The model, with each weight on its device, and the quantizer that has yet to finish it.

        PEFT needs the model as transformers builds it. So with an adapter, it keeps its towers.
        """
        with explained("model"):
            skeleton = self._skeleton()
        unused = self._vision.unused_towers
        skips_towers = not self._adapter and Towers(skeleton, *unused).modules
        self._towers = Towers(skeleton, VISION)  # so that nothing rounds or splits them
        quantizer = Quantizer(
            precision, skeleton, self._settings.eager, self._adapter_use(skeleton), self.is_shard
        )
        quantizer.keep_in_floats(self._towers.paths)
        with built_without(type(skeleton), *unused) if skips_towers else nullcontext():
            return self._read_weights(skeleton, quantizer), quantizer

    def _adapter_use(self, skeleton: Any) -> AdapterUse:
        if not self._adapter:
            return AdapterUse.NONE
        with explained("adapter"):
            changes = bool(expert_weights(skeleton)) and changes_experts(self._adapter)
        return AdapterUse.CHANGES_EXPERTS if changes else AdapterUse.SPARES_EXPERTS

    def _read_weights(self, skeleton: Any, quantizer: Quantizer) -> Any:
        precision = quantizer.precision_as_read
        with ExitStack() as files:
            with explained("weights"):
                stored = self._open_quantized(files)
                if stored:
                    size = stored.loaded_bytes(precision.dtype)
                else:
                    size = quantizer.weight_bytes() + self._towers.bytes_in(precision.dtype)
            with self._towers.in_place():
                for_loras = slot_bytes(skeleton, self._settings, precision)
            arguments = self._load_arguments(precision, size + for_loras)
            with explained("weights"):
                if stored:
                    reader = QuantizedReader(stored, skeleton, self._share)
                    with self._towers.in_place():  # they may be stored quantized too
                        model, report = reader.read(size, **arguments)
                else:
                    model, report = self._from_pretrained(quantizer, arguments)
        require_whole(report)
        require_scales_used(model, report)
        return model

    def _open_quantized(self, files: ExitStack) -> StoredWeights | None:
        stored = quantization_of(self._config)
        if (
            self._settings.eager
            and not self.is_shard
            and stored.get("quant_method") == "bitsandbytes"
        ):
            return None  # --eager means stock transformers, which can read this format
        return open_quantized(stored, Path(self._folder), files)

    def _from_pretrained(self, quantizer: Quantizer, arguments: dict[str, Any]) -> Any:
        device_map = arguments["device_map"]
        on_one_device = isinstance(device_map, dict) and len(device_map) == 1
        with quantizer.reading(on_one_device) as rounding:
            read = self._auto_class().from_pretrained
            model, report = read(self._folder, **self._trust, **arguments, **rounding)
        if quantization_of(self._config):
            _cast_unquantized(model, arguments["dtype"])
        return model, report

    def _load_arguments(self, precision: Precision, size: int) -> dict[str, Any]:
        """For from_pretrained, where the weights will take `size` bytes."""
        text = self._config.get_text_config(decoder=True)
        arguments = {
            "weights_only": True,
            "output_loading_info": True,
            "ignore_mismatched_sizes": True,  # so that `require_whole` can name them
            "dtype": precision.dtype,
            "use_kernels": False,  # or it downloads kernels from the hub, and runs them
            **self._place(precision, size, text.vocab_size),
        }
        if self._settings.offload_folder:
            arguments["offload_folder"] = self._offload_folder()
        if getattr(text, "attn_logit_softcapping", None):
            arguments["attn_implementation"] = "eager"  # the default one leaves the cap out
        if self._generation is not None:  # transformers would drop a file with a BOM
            with explained(GENERATION_CONFIG):
                generation = transformers.GenerationConfig.from_dict(self._generation)
            arguments["generation_config"] = generation
        return arguments

    def _place(self, precision: Precision, size: int, vocab_size: int) -> dict[str, Any]:
        """Choose the weights' devices, and have other models make room there."""
        placement = place(self._settings, precision, size, vocab_size, self._lease.card)
        self._lease.make_room(claims(placement, self._settings, vocab_size, self._lease.blank))
        first = next(iter(placement.weights), "cpu")
        if isinstance(first, int):
            start_cuda(first)  # the first GPU may have had no room
        return placement.arguments

    def _open(self, source: str, revision: str) -> str:
        return ascii_alias(fetch(source, revision, self._model_dir), self._resources)

    def _offload_folder(self) -> str:
        """A folder of this load's own, since a reload overlaps with the model that it replaces."""
        with explained("offload folder"):
            parent = native_path(self._settings.offload_folder)
            parent.mkdir(parents=True, exist_ok=True)
            alias = ascii_alias(parent, self._resources)
            return self._resources.enter_context(TemporaryDirectory(dir=alias))


def _cast_unquantized(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """In a pre-quantized checkpoint, transformers leaves some 16-bit weights as they are stored."""
    for weight in model.parameters():
        if type(weight) is torch.nn.Parameter and weight.dtype in (torch.float16, torch.bfloat16):
            weight.data = weight.data.to(dtype)
