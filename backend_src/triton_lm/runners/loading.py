"""Loads a checkpoint as transformers defines it, and refuses one that it would have to guess at."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from ..checkpoint import ascii_alias, fetch, native_path
from ..configs import GENERATION_CONFIG, read_configs
from ..errors import SetupError, first_line
from ..settings import Device, Settings, is_split
from .placement import devices_of, gpus_for, place, weight_bytes
from .precision import Precision, choose_precision

log = logging.getLogger("triton_lm")

_CONTEXT_KEYS = (
    "max_position_embeddings",
    "max_decoder_position_embeddings",
    "n_positions",
    "max_seq_len",
    "context_length",
)
_DEFAULT_CONTEXT = 2048  # for models with no position limit, such as BLOOM and Mamba


@dataclass
class Loaded:
    model: Any
    precision: Precision
    context: int
    device: torch.device  # where inputs go and logits come back
    places: list[Device]  # of the weights

    @property
    def spread(self) -> bool:
        """Whether accelerate moves tensors between places during a forward."""
        return is_split(self.places)


class Checkpoint:
    """A checkpoint's files. Offloaded weights are read from them until `resources` closes."""

    def __init__(self, settings: Settings, model_dir: str, resources: ExitStack) -> None:
        self._settings, self._model_dir, self._resources = settings, model_dir, resources
        self._folder = self._open(settings.checkpoint, settings.revision)
        self._trust: dict[str, Any] = {"trust_remote_code": settings.trust_remote_code}
        transformers.logging.disable_progress_bar()
        # It would warn of a cast in every layer of every step.
        logging.getLogger("bitsandbytes.autograd").setLevel(logging.ERROR)
        self._generation = read_configs(Path(self._folder)).get(GENERATION_CONFIG)
        with _explained("config.json"):
            self._config = AutoConfig.from_pretrained(self._folder, **self._trust)

    def tokenizer(self) -> Any:
        with _explained("tokenizer"):
            tokenizer: Any = AutoTokenizer.from_pretrained(self._folder, **self._trust)
        # Without its files, transformers makes a tokenizer of special tokens alone.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
            raise SetupError("the checkpoint has no tokenizer files; save the tokenizer beside it")
        return tokenizer

    def load(self) -> Loaded:
        settings, config = self._settings, self._config
        gpus = gpus_for(settings)
        bf16 = all(torch.cuda.get_device_capability(gpu)[0] >= 8 for gpu in gpus)
        precision = choose_precision(settings.precision, config, bool(gpus), bf16)
        auto: Any = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
        with _explained("model"), torch.device("meta"):
            size = weight_bytes(auto.from_config(config, **self._trust), precision)
        vocab = config.get_text_config(decoder=True).vocab_size
        arguments = {**precision.load_arguments(), **place(settings, precision, size, vocab)}
        if settings.offload_folder:
            arguments["offload_folder"] = self._offload_folder()
        if getattr(config.get_text_config(decoder=True), "attn_logit_softcapping", None):
            arguments["attn_implementation"] = "eager"  # the default one leaves the cap out
        if self._generation is not None:  # transformers would drop a file with a BOM
            with _explained(GENERATION_CONFIG):
                generation = transformers.GenerationConfig.from_dict(self._generation)
            arguments["generation_config"] = generation
        with _explained("weights"):
            model, report = auto.from_pretrained(
                self._folder,
                weights_only=True,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # to report them below, by name
                **self._trust,
                **arguments,
            )
        _require_whole(report)
        places = devices_of(model)
        if "disk" in places and not settings.offload_folder:
            raise SetupError(
                "the weights only just fit; raise --max-memory or add --offload-folder"
            )
        if precision.traits.convert and is_split(places):
            raise SetupError(
                f"{precision.name} needs one device; change --device-map or --precision"
            )
        if "disk" in places or (gpus and "cpu" in places):
            log.warning("some weights are offloaded, which makes every step much slower")
        if settings.adapter:
            model = self._merge_adapter(model)
        model.requires_grad_(False).eval()
        if precision.traits.convert:
            precision.traits.convert(model)
        first_gpu = next((each for each in places if isinstance(each, int)), None)
        device = torch.device("cpu") if first_gpu is None else torch.device("cuda", first_gpu)
        return Loaded(model, precision, self._context(model), device, places)

    def _open(self, source: str, revision: str) -> str:
        return self._resources.enter_context(ascii_alias(fetch(source, revision, self._model_dir)))

    def _offload_folder(self) -> str:
        """A folder of this load's own, since a reload overlaps with the model that it replaces."""
        with _explained("offload folder"):
            parent = native_path(self._settings.offload_folder)
            parent.mkdir(parents=True, exist_ok=True)
            alias = self._resources.enter_context(ascii_alias(parent))
            return self._resources.enter_context(TemporaryDirectory(dir=alias))

    def _context(self, model: Any) -> int:
        text, asked = self._config.get_text_config(decoder=True), self._settings.max_model_len
        limits = (getattr(text, key, None) for key in _CONTEXT_KEYS)
        limit = next((each for each in limits if isinstance(each, int) and each > 0), 0)
        for name, table in model.named_modules():  # RoBERTa's positions start after a padding row
            if name.endswith("position_embeddings") and getattr(table, "padding_idx", None):
                limit = min(limit, table.num_embeddings - table.padding_idx - 1)
        if limit and asked > limit:
            raise SetupError(
                f"max_model_len is {asked} and the checkpoint's limit is {limit}; lower it"
            )
        return asked or limit or _DEFAULT_CONTEXT

    def _merge_adapter(self, model: Any) -> Any:
        from peft import PeftModel

        folder = self._open(self._settings.adapter, self._settings.adapter_revision)
        with _explained("adapter"), warnings.catch_warnings():
            warnings.filterwarnings("error", ".*missing adapter keys")
            return PeftModel.from_pretrained(model, folder).merge_and_unload(safe_merge=True)


def _require_whole(report: dict[str, Any]) -> None:
    """transformers fills what it cannot load with random numbers, and the model then babbles."""
    for problem, names in (
        ("lacks", sorted(report["missing_keys"])),
        ("has the wrong shape for", sorted(each[0] for each in report["mismatched_keys"])),
    ):
        if names:
            raise SetupError(
                f"the checkpoint {problem} {len(names)} of the model's weights, such as "
                f"{', '.join(names[:3])}; check that config.json and the weights belong together"
            )


@contextmanager
def _explained(part: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if "trust_remote_code" in str(error):
            problem = "it needs code of its own; read that code, then use --trust-remote-code"
        else:
            problem = first_line(error)
        raise SetupError(f"cannot load the checkpoint's {part}: {problem}") from error
