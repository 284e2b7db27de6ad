"""Makes the CPU, or `meta`, pass for several cards: cpu:0, cpu:1 and so on.

torch drops the index of such a device. Here a tensor's storage keeps it, `device` and `to` heed it,
and an operator refuses tensors of two cards, as on GPUs. Memory of no card is the host's.
"""

from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain
from unittest.mock import patch

import torch
from accelerate import dispatch_model
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from triton_lm.kernels.cpu.tape import Workspace, _tensors
from triton_lm.layers.stages import Stages
from triton_lm.loading import loader

aten = torch.ops.aten
_real_device = torch._C.TensorBase.device.__get__
_in_operator = ContextVar("in an operator", default=False)


def card_of(tensor):
    return getattr(tensor.untyped_storage(), "card", None)


def put_on(card, tensor):
    tensor.untyped_storage().card = card
    return tensor


def _device(tensor):
    """torch's own operators for `meta` are Python, and must see no card."""
    return torch.device(_real_device(tensor).type, None if _in_operator.get() else card_of(tensor))


def _to(tensor, *args, copy=False, real=Tensor.to, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = args[0].device, args[0].dtype
    device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
    dtype = dtype or tensor.dtype
    if device is not None and device.index not in (None, card_of(tensor)):
        return aten._to_copy(tensor, device=device, dtype=dtype)
    return real(tensor, device and device.type, dtype, copy=copy)


class Cards(TorchDispatchMode):
    """Gives each result its card. `copies` lists the (source, target) of those between cards."""

    def __init__(self):
        super().__init__()
        self.copies = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = _tensors([*args, *kwargs.values()])
        cards = {card_of(x) for x in given} - {None}
        named = getattr(kwargs.get("device"), "index", None)
        if op is aten.copy_.default and len(cards) == 2:
            self.copies.append((card_of(args[1]), card_of(args[0])))
        elif len(cards) > 1:
            raise RuntimeError(f"{op} got tensors of the cards {sorted(cards)}")
        elif op is aten._to_copy.default and len(cards | {named} - {None}) == 2:
            self.copies.append((*cards, named))
        token = _in_operator.set(op.namespace == "aten")
        try:
            result = op(*args, **kwargs)
        finally:
            _in_operator.reset(token)
        card = next(iter(cards), None) if named is None else named
        for x in _tensors(result):
            if card_of(x) is None and not op.is_view:
                put_on(card, x)
        return result


def _keeping_card(method):
    return lambda workspace, tensor: put_on(card_of(tensor), method(workspace, tensor))


@contextmanager
def several_cards(device_map, offload_folder=None):
    """Inside, accelerate spreads each model that loads by `device_map(model)`."""

    def read(self, precision, real=loader.CheckpointLoader._read):
        model, quantizer = real(self, precision)
        dispatch_model(model, device_map(model), "cpu:0", offload_dir=offload_folder)
        for experts, stacks in quantizer._rounded_stacks.items():  # GPUs round them in place
            for matrix in chain(*stacks.values()):
                for weight in matrix.parameters():
                    put_on(card_of(experts.down_proj), weight)
        return model, quantizer

    def loaded(model, precision, dtype, context, _, places, real=loader.LoadedModel):
        return real(model, precision, dtype, context, torch.device("cpu:0"), places)

    with (
        patch.object(Tensor, "device", property(_device)),
        patch.object(Tensor, "to", _to),
        patch.object(Workspace, "adopt", _keeping_card(Workspace.adopt)),
        patch.object(Workspace, "alias", _keeping_card(Workspace.alias)),
        patch.object(loader.CheckpointLoader, "_read", read),
        patch.object(loader, "LoadedModel", loaded),
        Cards() as cards,
    ):
        yield cards


def move_to_meta(loaded):
    """Each weight goes from cpu:N to meta:N, and so does each stage."""
    loaded.model._apply(lambda x: put_on(card_of(x), torch.empty_like(x, device="meta")))
    loaded.device = torch.device("meta:0")
    parts = {path: torch.device("meta", x.index) for path, x in loaded.stages._parts.items()}
    loaded.stages.detach()
    loaded.stages = Stages(loaded.model, parts, loaded.device)
    loaded.stages.attach()


def layers_on(*places):
    """A map like accelerate's own: modules follow in the order of their definition.

    The layers go to `places`, and what comes after them to the last. A tied head joins its table.
    """

    def device_map(model):
        layers = (m for m in model.modules() if type(m).__name__ in model._no_split_modules)
        wanted = dict(zip(layers, places, strict=True))
        found, homes, place = {}, {}, places[0]
        for path, module in model.named_modules():
            is_inside = any(path.startswith(f"{outer}.") for outer in found)
            if not is_inside and (module in wanted or not wanted.keys() & set(module.modules())):
                place = wanted.get(module, place)
                found[path] = homes.setdefault(next(module.parameters(), module), place)
        return found

    return device_map
