"""Guards against rotations that depend on a sequence's length, since a packed step has many."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...layers.edits import Edits
from ...loading.loaded import LoadedModel
from ...loading.self_check import Unsupported
from .fallback import short_rope_limit


class RotaryTables:
    """Phi-MoE reads its last position on the host, and then computes its frequencies there.

    No graph can hold that. So its rotations are computed once, for the whole context.
    """

    def __init__(self, loaded: LoadedModel) -> None:
        self._modules = [m for m in loaded.model.modules() if hasattr(m, "rope_init_fn")]
        like = torch.empty(0, dtype=loaded.dtype, device=loaded.device)
        positions = torch.arange(loaded.context, device=loaded.device)[None]
        limit = short_rope_limit(loaded.model.config)
        may_change = 0 < limit < loaded.context
        refusal = Unsupported(f"its positions change past {limit} tokens (see --max-model-len)")
        if may_change and not self._modules:
            raise refusal
        for module in self._modules:
            table = torch.stack(module(like, positions))  # [cos and sin, 1, context, size]
            if may_change:
                short = torch.stack(module(like, positions[:, :limit]))
                if not torch.allclose(short, table[:, :, :limit]):
                    raise refusal
            module.register_buffer("rotations", table[:, 0], persistent=False)

    def install(self, edits: Edits) -> None:
        for module in self._modules:
            edits.set(module, "forward", partial(_look_up, module))


def _look_up(module: Any, x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
    table: Tensor = module.rotations
    return table[:, position_ids.to(table.device)].to(x).unbind()
