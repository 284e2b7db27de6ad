"""The modules that fusions put in a model. Each does the work of several stock operations."""

from collections.abc import Callable

from torch import Tensor, nn

from ..kernels.reference.matrix import frozen
from ..kernels.table import Kernels
from .linear import Linear


class GatedMlp(nn.Module):
    """down(activation(gate(x)) * up(x)), with gate and up as one product."""

    def __init__(self, gate_up: Linear, down: Linear, gating: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.gate_up, self.down, self._gating = gate_up, down, gating

    def forward(self, x: Tensor) -> Tensor:
        return self.down.forward(self._gating(self.gate_up.forward(x)))


class RmsNorm(nn.Module):
    def __init__(self, weight: Tensor, epsilon: float, kernels: Kernels) -> None:
        super().__init__()
        self.weight, self._epsilon, self._kernels = frozen(weight), epsilon, kernels

    def forward(self, x: Tensor) -> Tensor:
        return self._kernels.rms_norm(x, self.weight, self._epsilon)


class SharedLinear(nn.Module):
    """A merged layer that `num_readers` modules call with one input, and that computes once."""

    def __init__(self, linear: Linear, num_readers: int) -> None:
        super().__init__()
        self.linear, self._num_readers = linear, num_readers
        self._held: list[tuple[Tensor, Tensor]] = []  # (input, result) for each reader to come

    def forward(self, x: Tensor) -> Tensor:
        if not self._held or self._held[-1][0] is not x:
            self._held[:] = [(x, self.linear.forward(x))] * self._num_readers
        return self._held.pop()[1]


class Columns(nn.Module):
    """Stands where one of the merged layers stood, and gives its columns of the result."""

    def __init__(self, shared: SharedLinear, columns: slice) -> None:
        super().__init__()
        self.shared, self._columns = shared, columns

    @property
    def weight(self) -> Tensor:
        """Empty, for model code that asks a layer for its dtype."""
        return self.shared.linear.weight[:0]

    def forward(self, x: Tensor) -> Tensor:
        return self.shared.forward(x)[..., self._columns]
