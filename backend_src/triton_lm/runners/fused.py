"""The modules that rewrites put in a model. Each does the work of several stock operations."""

from torch import Tensor, nn
from torch.nn import functional

from ..cpu import ops
from .linear import StandIn, frozen


class CpuEmbedding(StandIn):
    """Reads its rows from a kernel's matrix, which a tied output layer can share."""

    def __init__(self, matrix: ops.Matrix, scale: Tensor, like: Tensor) -> None:
        """The rows are multiplied by `scale` in its own dtype, as Gemma's are."""
        super().__init__(like)
        self.register_buffer("panels", matrix.tensors[0])  # to count as the model's memory
        self._lookup, self._scale = matrix.lookup(), None if scale == 1 else scale

    def forward(self, ids: Tensor) -> Tensor:
        rows = self._lookup(ids)
        if self._scale is not None:
            rows = rows.to(self._scale.dtype) * self._scale
        return rows.to(self.weight.dtype)


class GatedMlp(nn.Module):
    """down(activation(gate(x)) * up(x)), with gate and up as one product."""

    def __init__(self, gate_up: nn.Module, down: nn.Module, activation: nn.Module | None) -> None:
        """With no `activation`, the CPU kernel applies SiLU."""
        super().__init__()
        self.gate_up, self.down, self.activation = gate_up, down, activation

    def forward(self, x: Tensor) -> Tensor:
        both = self.gate_up(x)
        if self.activation is None:
            inner = ops.silu_gate(both)
        else:
            gate, up = both.chunk(2, -1)
            inner = self.activation(gate) * up
        y: Tensor = self.down(inner)
        return y


class RmsNorm(nn.Module):
    """The arithmetic has the dtype of `weight`, which may be wider than the input's."""

    def __init__(self, weight: Tensor, epsilon: float, on_kernel: bool) -> None:
        super().__init__()
        self.weight, self._epsilon, self._on_kernel = frozen(weight), epsilon, on_kernel

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        if self._on_kernel:
            return ops.rms_norm(x, weight, self._epsilon)
        return functional.rms_norm(x.to(weight.dtype), weight.shape, weight, self._epsilon).to(x)


class SharedProduct(nn.Module):
    """A product whose result `num_readers` modules each ask for, and which is computed once."""

    def __init__(self, product: nn.Module, num_readers: int) -> None:
        super().__init__()
        self.product, self._num_readers = product, num_readers
        self._held: list[tuple[Tensor, Tensor]] = []  # (input, result) for each reader to come

    def forward(self, x: Tensor) -> Tensor:
        if not self._held or self._held[-1][0] is not x:
            self._held[:] = [(x, self.product(x))] * self._num_readers
        return self._held.pop()[1]


class Columns(StandIn):
    """One linear layer's part of a SharedProduct."""

    def __init__(self, shared: SharedProduct, columns: slice, like: Tensor) -> None:
        super().__init__(like)
        self.shared, self._columns = shared, columns

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.shared.forward(x)
        return y[..., self._columns]
