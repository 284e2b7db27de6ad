"""One attention layer's settings and its part of the cache."""

import torch
from torch import Tensor

from ..scheduling.sequence import PAGE_SIZE
from .step import Step


class Layer:
    keys: Tensor  # [pages, kv_heads, PAGE_SIZE, key_size]
    values: Tensor  # [pages, kv_heads, PAGE_SIZE, value_size]

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int = 0, softcap: float = 0.0
    ) -> None:
        """Learn shapes, dtype and device from one call's [1, heads, tokens, size] tensors."""
        self.heads, self.kv_heads = q.shape[1], k.shape[1]
        self.key_size, self.value_size = k.shape[3], v.shape[3]
        self.dtype, self.device = v.dtype, v.device  # of the cache
        self.scale, self.window, self.softcap = scale, window, softcap  # 0 is off
        self.sinks: Tensor | None = None  # [heads] fp32 logits that take weight and add nothing

    @property
    def page_bytes(self) -> int:
        return self.kv_heads * PAGE_SIZE * (self.key_size + self.value_size) * self.dtype.itemsize

    def allocate(self, num_pages: int) -> None:
        """Left unfilled, so the OS backs only pages in use. Unwritten slots may hold NaN."""

        def pool(*shape: int) -> Tensor:
            return torch.empty(
                num_pages, self.kv_heads, *shape, dtype=self.dtype, device=self.device
            )

        self.values = pool(PAGE_SIZE, self.value_size)
        if self.device.type == "cpu":  # the CPU kernel scores a page's 16 keys at once
            self.keys = pool(self.key_size, PAGE_SIZE).transpose(2, 3)
        else:
            self.keys = pool(PAGE_SIZE, self.key_size)

    def write(self, k: Tensor, v: Tensor, step: Step) -> None:
        pages, offsets = step.places
        self.keys[pages, :, offsets] = k[0].transpose(0, 1).to(self.dtype)
        self.values[pages, :, offsets] = v[0].transpose(0, 1).to(self.dtype)

    def copy_pages(self, sources: Tensor, targets: Tensor) -> None:
        sources, targets = sources.to(self.device), targets.to(self.device)
        self.keys[targets], self.values[targets] = self.keys[sources], self.values[sources]
