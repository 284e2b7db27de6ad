"""Random LoRAs, and the expected values for them from PEFT's own unmerged forward."""

import warnings

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from tests.support.reference import Reference
from triton_lm.api.loras import Lora
from triton_lm.loading.loras.attach import _stack
from triton_lm.loading.loras.reader import Factors


def save_lora(base, folder, size=0.1, dtype=torch.float32, **options):
    """Every weight has moved, and each folder's name gives other weights."""
    options = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", **options}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = Reference(base).model
        torch.manual_seed(sum(folder.name.encode()))
        adapted = get_peft_model(model, LoraConfig(**options))
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight.add_(torch.randn_like(weight) * size)
        adapted.to(dtype).save_pretrained(folder)
    return Lora(folder.name, str(folder))


def peft_reference(base, lora=None, model=None):
    """`model` replaces the base's fp32 weights, as with quantized ones."""
    reference = Reference(base)
    reference.model = model or reference.model
    if lora:
        with warnings.catch_warnings(action="ignore"):
            reference.model = PeftModel.from_pretrained(
                reference.model, lora.source
            ).get_base_model()
    return reference


class Case:
    """A kernel's arguments: LoRAs of uneven ranks, one of which leaves the matrix alone."""

    def __init__(self, inputs, outputs, tokens, stored=torch.float32, dtype=torch.float32):
        torch.manual_seed(tokens)
        self.factors = {
            number: Factors(
                (torch.randn(rank, inputs) / inputs**0.5).to(stored),
                (torch.randn(outputs, rank) / rank**0.5).to(stored),
                0.5 * number,
            )
            for number, rank in ((1, 1), (2, 19), (4, 8))
        }
        self.updates, self.loras = _stack(self.factors, 5), torch.randint(5, (tokens,))
        self.loras[0] = 2
        self.x, self.y = (torch.randn(tokens, n).to(dtype) for n in (inputs, outputs + 32))

    def run(self, add_lora, device="cpu", tokens=slice(None)):
        """The update goes to some columns of y, as in a merged layer."""
        self.updates.move_to(torch.device(device))
        x, y, loras = (it[tokens].to(device, copy=True) for it in (self.x, self.y, self.loras))
        add_lora(x, y[:, 16:-16], self.updates, loras)
        return y.cpu()

    def expected(self):
        y = self.y.double()
        for x, row, number in zip(self.x.double(), y, self.loras.tolist(), strict=True):
            if number in self.factors:
                down, up, scale = self.factors[number]
                row[16:-16] += scale * up.double() @ (down.double() @ x)
        return y.to(self.y.dtype)
