"""Rounds a model's linear layers and experts to the formats of its precision.

A weight is rounded as from_pretrained sets it, so the unquantized model never has to fit. What
cannot be rounded that early is rounded by `finish`.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.quantizers.base import get_keys_to_not_convert
from transformers.quantizers.quantizers_utils import should_convert_module

from ..kernels.reference.matrix import Matrix, frozen
from ..layers.edits import after_init, submodules
from ..layers.expert_stacks import expert_weights, matrices_of, stack_names
from ..layers.experts import Experts
from ..layers.linear import Linear, is_stock_linear, matrix_of, with_hook_of
from ..layers.token_table import find_token_table
from ..logs import log
from .formats import Format
from .precision import Precision
from .sizes import QuantizedSizes

_PEFT_FACTORS = r".*\.lora_[AB]"  # a pattern of the layers of an adapter that was not merged
_INT8_TOLERANCE = 0.05  # of the norm of a token table's rows; rounding explains about 0.01


class AdapterUse(Enum):
    NONE = auto()
    SPARES_EXPERTS = auto()
    CHANGES_EXPERTS = auto()


class Quantizer:
    def __init__(
        self, precision: Precision, skeleton: Any, eager: bool, adapter: AdapterUse, is_shard: bool
    ) -> None:
        """`skeleton` is the model on the `meta` device."""
        traits = precision.traits
        self._precision = precision
        self._skeleton = skeleton
        # PEFT merges into floats. It cannot leave a LoRA beside experts.
        self._linears_wait = adapter is not AdapterUse.NONE and traits.merges_adapter
        self._experts_wait = adapter is AdapterUse.CHANGES_EXPERTS or self._linears_wait
        prefers_stock = eager and not is_shard  # --eager means stock transformers
        self._uses_library = precision.prequantized or bool(traits.bitsandbytes and prefers_stock)
        self._linears = None if self._uses_library else traits.linears
        self._experts = None if precision.prequantized else traits.experts
        self._rounded_stacks: defaultdict[nn.Module, dict[str, list[Matrix]]] = defaultdict(dict)
        self._float_paths: list[str] = []

    def keep_in_floats(self, paths: list[str]) -> None:
        """For modules that the skeleton lacks, and that bitsandbytes would still find."""
        self._float_paths = paths

    @property
    def precision_as_read(self) -> Precision:
        """The one in which the weights must fit."""
        return self._precision.unquantized() if self._linears_wait else self._precision

    def weight_bytes(self) -> int:
        """The memory of the weights as they are read."""
        widths = self._widths(with_experts=True)
        if self._uses_library:
            widths |= dict.fromkeys(self._linear_keys(), self._precision.traits.library_bytes)
        plain = self._precision.dtype.itemsize
        weights = self._skeleton.named_parameters()
        return int(sum(weight.numel() * widths.get(key, plain) for key, weight in weights))

    def final_formats(self) -> dict[str, Format]:
        """Of each parameter that is rounded by the end of `finish`, by its name."""
        traits = self._precision.traits
        skeleton = self._skeleton
        table = find_token_table(skeleton)
        tokens = table.weight if table else None
        linears = set(self._linear_keys())
        all_linears = {f"{path}.weight" for path in _stock_linears(skeleton, [])}
        formats = {}
        for key, weight in skeleton.named_parameters():
            path, _, name = key.rpartition(".")
            to = None
            if name in stack_names(skeleton.get_submodule(path)):
                to = traits.experts
            elif weight is tokens:
                to = traits.token_table
            elif key in all_linears:
                to = traits.linears if key in linears else traits.sensitive
            if to:
                formats[key] = to
        return formats

    @contextmanager
    def reading(self, on_one_device: bool) -> Iterator[dict[str, Any]]:
        """Inside, from_pretrained gives rounded weights if it has the arguments that this yields.

        Experts that may be offloaded wait until accelerate has placed them.
        """
        widths = self._widths(with_experts=on_one_device or not self._precision.traits.offloads)
        waiting: dict[tuple[nn.Module, str], tuple[Any, str]] = {}  # each weight's model and path

        def find_weights(model: Any) -> None:
            for key in widths:
                path, _, name = key.rpartition(".")
                waiting[model.get_submodule(path), name] = model, path

        def round_weight(module: nn.Module, name: str, weight: Tensor) -> Tensor | None:
            is_from_checkpoint = getattr(weight, "_is_hf_initialized", False)
            if not is_from_checkpoint or (module, name) not in waiting:
                return None
            model, path = waiting.pop((module, name))
            if is_stock_linear(module):
                assert self._linears
                model.set_submodule(path, self._round_linear(module, weight, self._linears))
            else:
                self._round_stack(module, name, weight)
            empty = frozen(weight.new_empty((0, *weight.shape[1:])))
            vars(empty).update(vars(weight))  # transformers marks the weights that it has loaded
            return empty

        config: Any = None
        if self._uses_library:
            config = self._precision.bitsandbytes_config()
            if config and self._float_paths:
                config.llm_int8_skip_modules = [*self._sensitive_layers(), *self._float_paths]
        elif widths:
            config = QuantizedSizes(widths)
        with (
            after_init(type(self._skeleton), find_weights),
            register_module_parameter_registration_hook(round_weight),  # type: ignore[arg-type]
        ):
            yield {} if config is None else {"quantization_config": config}

    def finish(self, model: nn.Module) -> None:
        """Round what is left, one layer at a time. Offloaded weights stay as they are."""
        traits = self._precision.traits
        if self._linears:
            self._finish_linears(model, self._linears, skipped=self._sensitive_layers())
        if traits.token_table:
            self._finish_token_table(model, traits.token_table)
        if traits.sensitive:
            self._finish_linears(model, traits.sensitive, skipped=[])
        if self._experts:
            self._finish_experts(model)

    def _finish_linears(self, model: nn.Module, to: Format, skipped: list[str]) -> None:
        for path in _stock_linears(model, [*skipped, _PEFT_FACTORS]):
            layer: Any = model.get_submodule(path)
            if not layer.weight.is_meta:
                rounded = self._round_linear(layer, layer.weight, to)
                model.set_submodule(path, with_hook_of(layer, rounded))

    def _finish_token_table(self, model: nn.Module, to: Format) -> None:
        table = find_token_table(model)
        if table is None:
            return
        dtype = self._precision.dtype
        rounded = to.round(table.weight.detach(), dtype)
        for parent, name, layer in table.layers_on(rounded, dtype, _INT8_TOLERANCE):
            setattr(parent, name, with_hook_of(getattr(parent, name), layer))

    def _finish_experts(self, model: nn.Module) -> None:
        for parent, name, module in submodules(model):
            stacks = {stack: getattr(module, stack) for stack in stack_names(module)}
            if stacks and not any(stack.is_meta for stack in stacks.values()):
                for stack in stacks.keys() - self._rounded_stacks[module].keys():
                    self._round_stack(module, stack, stacks[stack])
                experts = Experts(module, self._rounded_stacks.pop(module), self._precision.dtype)
                setattr(parent, name, with_hook_of(module, experts))
        if expert_weights(model):
            log.warning("experts that are offloaded, or of a class of their own, stay unquantized")

    def _round_linear(self, layer: Any, weight: Tensor, to: Format) -> Linear:
        # transformers keeps some layers in fp32, such as those of T5 that overflow fp16.
        dtype = torch.promote_types(weight.dtype, self._precision.dtype)
        matrix = to.round(matrix_of(layer, weight.detach()), dtype)
        return Linear(matrix, layer.bias, dtype)

    def _round_stack(self, module: nn.Module, name: str, stack: Tensor) -> None:
        assert self._experts
        self._rounded_stacks[module][name] = [
            self._experts.round(weight, self._precision.dtype)
            for weight in matrices_of(module, stack.detach())
        ]

    def _widths(self, with_experts: bool) -> dict[str, float]:
        """The parameters that are rounded as they are read, and the bytes for each weight."""
        widths: dict[str, float] = {}
        if self._linears and not self._linears_wait:
            widths |= dict.fromkeys(self._linear_keys(), self._linears.bytes_per_weight)
        if self._experts and not self._experts_wait and with_experts:
            for path, module in self._skeleton.named_modules():
                for name in stack_names(module):
                    widths[f"{path}.{name}"] = self._experts.bytes_per_weight
        return widths

    def _linear_keys(self) -> list[str]:
        paths = _stock_linears(self._skeleton, self._sensitive_layers())
        return [f"{path}.weight" for path in paths]

    def _sensitive_layers(self) -> list[str]:
        """Those that bitsandbytes leaves as floats: the output layer, and tied and fp32 layers."""
        in_fp32 = self._skeleton._keep_in_fp32_modules or ()
        return [*get_keys_to_not_convert(self._skeleton), *in_fp32]


def _stock_linears(model: nn.Module, skipped: list[str]) -> list[str]:
    """Their paths, without those that match one of transformers' patterns in `skipped`."""
    return [
        path
        for path, module in model.named_modules(remove_duplicate=False)
        if is_stock_linear(module) and should_convert_module(path, skipped)
    ]
