"""Gives a packed batch's positions to BART and its kin, which count the tokens themselves."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from ...loading.self_check import Unsupported


class PositionTables:
    def __init__(self, model: Any) -> None:
        counts_itself = "position_ids" not in inspect.signature(model.forward).parameters
        modules = model.named_modules() if counts_itself else ()
        self._tables = [module for name, module in modules if name.endswith("embed_positions")]

    @contextmanager
    def given(self, positions: Tensor) -> Iterator[None]:
        """Inside, each table looks up these positions [T] instead of the model's own."""

        def substitute(table: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            own = kwargs.get("position_ids")
            if own is None:
                raise Unsupported("its table of positions cannot be given any")
            return args, kwargs | {"position_ids": positions.to(own.device).view(own.shape)}

        with ExitStack() as hooks:
            for table in self._tables:
                hooks.enter_context(table.register_forward_pre_hook(substitute, with_kwargs=True))
            yield
