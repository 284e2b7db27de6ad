"""Writes model directories: all of them or none."""

from collections.abc import Callable
from pathlib import Path

from ..api.errors import SetupError
from ..api.settings import Settings
from .contents import write
from .integrity import require_intact
from .models import Model
from .notes import note
from .pins import download_weights
from .repository import locked, scratch_for, swap_in
from .restamp import inherit, require_replaceable
from .signals import stopping_on_signals


def stamp(
    models: list[Model],
    output: Path,
    bundle: bool = False,
    check: Callable[[Path], None] | None = None,
) -> None:
    """`check` sees each engine's directory before anything in `output` changes."""
    try:
        require_replaceable(models, output, bundle)  # before the slow part
        for model in models:  # first, because unwinding from a download waits for its end
            if (bundle or check) and isinstance(model.stamp.source, Settings):
                download_weights(model.stamp.source)
                require_intact(model.stamp.source)  # now with what was downloaded
        with stopping_on_signals(), scratch_for(output) as scratch:
            for model in models:
                write(model, scratch / model.name, bundle)
                if check and isinstance(model.stamp.source, Settings):
                    check(scratch / model.name)
            with locked(output):
                stale = require_replaceable(models, output, bundle)  # it may have changed since
                losses = [inherit(output / model.name, scratch / model.name) for model in models]
                swap_in([model.name for model in models] + stale, scratch, output)
    except OSError as error:
        raise SetupError(f"cannot write to {str(output)!r} ({error}); check --output") from None
    for lost in filter(None, losses):
        note(lost)
