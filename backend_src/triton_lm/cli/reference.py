"""Loads the model that `verify` compares with: plain transformers, in fp32 on the CPU."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from ..api.errors import SetupError, first_line
from ..checkpoint.configs import GENERATION_CONFIG, generation_settings, read_configs
from ..loading.adapter_names import named_for
from ..loading.architectures import quantization_of, read_config
from ..quantization.prequantized.reader import QuantizedReader, open_quantized


def load_reference(
    folder: Path,
    adapter: Path | None,
    vocab_size: int,
    trust_remote_code: bool,
    class_for: Callable[[Any], Any],
) -> Any:
    """Of our loading code it uses only the class, an adapter's names, and the dequantizing.

    `class_for` chooses one of transformers' auto classes for a config.
    """
    try:
        model = _in_floats(folder, trust_remote_code, class_for)
        if adapter:
            if vocab_size != model.config.get_text_config(decoder=True).vocab_size:
                model.resize_token_embeddings(vocab_size)  # the adapter brings the new rows
            model = with_adapter(model, adapter)
    except Exception as error:
        raise SetupError(
            f"transformers cannot load the fp32 reference: {first_line(error)}"
        ) from None
    return model


def with_adapter(model: Any, folder: Path) -> Any:
    """PEFT's own forward, which merges nothing."""
    from peft import PeftModel

    with named_for(model, str(folder)) as renamed:
        return PeftModel.from_pretrained(model, renamed, torch_device="cpu")


def _in_floats(folder: Path, trust_remote_code: bool, class_for: Callable[[Any], Any]) -> Any:
    config = read_config(str(folder), trust_remote_code)
    auto = class_for(config)
    arguments: dict[str, Any] = {
        "dtype": torch.float32,
        "device_map": "cpu",
        "attn_implementation": "eager",
        "use_kernels": False,
        "output_loading_info": True,
    }
    with ExitStack() as files:
        if stored := open_quantized(quantization_of(config), folder, files):
            with torch.device("meta"):
                skeleton = auto.from_config(config, trust_remote_code=trust_remote_code)
            reader = QuantizedReader(stored, skeleton)
            model, _ = reader.read(size=0, as_floats=True, **arguments)
            model.hf_quantizer.remove_quantization_config(model)
            if (folder / GENERATION_CONFIG).is_file():
                generation = generation_settings(read_configs(folder))
                model.generation_config = GenerationConfig.from_dict(generation)
            return model
    model, _ = auto.from_pretrained(folder, trust_remote_code=trust_remote_code, **arguments)
    return model
