"""Changes to a model that can be taken back if its logits turn out wrong."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

from torch import nn


class Edits(ExitStack):
    """Leaving the `with` block undoes every edit, unless `keep` was called."""

    def set(self, owner: object, name: str, value: object) -> None:
        self.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def keep(self) -> None:
        self.pop_all()


@contextmanager
def after_init(model_class: Any, change: Callable[[Any], None]) -> Iterator[None]:
    """Inside, each new model of this class is changed before from_pretrained reads its weights."""
    stock = model_class.__init__

    @wraps(stock)
    def init(model: Any, *args: Any, **kwargs: Any) -> None:
        stock(model, *args, **kwargs)
        change(model)

    with Edits() as edits:
        edits.set(model_class, "__init__", init)
        yield


def submodules(parent: nn.Module) -> Iterator[tuple[nn.Module, str, Any]]:
    """Each (parent, name, module) in the tree. The caller may replace the module as it goes."""
    for name in list(parent._modules):
        if parent._modules[name] is not None:
            yield parent, name, parent.get_submodule(name)
            yield from submodules(parent.get_submodule(name))
