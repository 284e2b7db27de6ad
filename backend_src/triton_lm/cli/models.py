"""Decides which model directories a build makes, and their names."""

import os
import re
from typing import NamedTuple

from ..api.errors import SetupError, suggest
from ..api.names import NAME, NAME_RULE
from ..api.settings import Settings
from ..api.stamp import Stamp
from ..contracts import FAMILIES


class Model(NamedTuple):
    name: str
    stamp: Stamp
    decoupled: bool


def default_name(checkpoint: str) -> str:
    last = os.path.basename(os.path.abspath(checkpoint)).lower()
    return re.sub(r"[^a-z0-9._-]+", "-", last).strip("-._")


def plan_models(
    engines: list[tuple[str, Settings]], clients: list[str], streaming: bool
) -> list[Model]:
    """The directories for these named checkpoints."""
    if clients and (len(engines) > 1 or not streaming):
        raise SetupError(
            "--clients forwards to one streaming model; give one checkpoint, without --no-streaming"
        )
    planned: list[tuple[str, Model]] = []  # with who wants each
    for name, settings in engines:
        if not NAME.fullmatch(name):
            raise SetupError(f"{name!r} cannot name a model; give --name {NAME_RULE}")
        if any(lora.name == name for lora in settings.lora):
            raise SetupError(f"{name!r} names both the model and one of its LoRAs; rename one")
        owner = repr(settings.checkpoint)
        if settings.task != "generate":
            if clients:
                raise SetupError(f"--clients does not apply when the task is {settings.task}")
            planned.append((owner, Model(name, Stamp(settings.task, settings), False)))
            continue
        planned.append((owner, Model(name, Stamp("native", settings), streaming)))
        if streaming:
            planned.append((owner, Model(f"{name}-unary", Stamp("native", name), False)))
    for family in dict.fromkeys(clients):
        if family not in FAMILIES:
            raise SetupError(f"--clients has no family {family!r}; {suggest(family, FAMILIES)}")
        for name, contract, decoupled in FAMILIES[family]:
            planned.append((family, Model(name, Stamp(contract, engines[0][0]), decoupled)))
    owners: dict[str, str] = {}
    for owner, model in planned:
        if model.name in owners:
            raise SetupError(
                f"{owners[model.name]} and {owner} both need the model name {model.name!r}; "
                "stamp them separately, with --name or another --output"
            )
        owners[model.name] = owner
    return [model for _, model in planned]
