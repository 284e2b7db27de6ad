"""Which of Triton's models the gateway serves, and which of them a request names."""

import time
from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

from ..api.errors import RequestError, brief
from ..api.loras import lora_names
from ..api.stamp import holds_engine
from ..api.tasks import Task, wrong_task
from .engines import Engines
from .errors import Refusal
from .signature import Signature
from .triton import Triton

_LIST_SECONDS = 5  # how long a list of models is trusted
_MOST_NAMES = 20  # in an error. A folder of LoRAs may have thousands
_SWITCH = "TRITON_LM_GATEWAY"  # a parameter in config.pbtxt. "off" hides the model
_ROUTES: dict[Task, str] = {
    "generate": "/v1/chat/completions or /v1/completions",
    "embed": "/v1/embeddings",
    "rerank": "/v1/rerank",
    "classify": "/classify",
}


class Served(NamedTuple):
    """What OpenAI's clients call a model: one of Triton's, or a LoRA of it."""

    name: str
    engine: str  # Triton's name for the model
    lora: str = ""
    task: Task = "generate"
    is_graph: bool = False  # someone else's model, such as an ensemble, with the native tensors
    signature: Signature = Signature()

    @property
    def full_name(self) -> str:
        return f"{self.engine}:{self.lora}" if self.lora else self.engine


class Catalog:
    def __init__(self, triton: Triton, engines: Engines) -> None:
        self.engine_names: list[str] = []  # hidden ones too, as of the last list
        self._triton = triton
        self._engines = engines
        self._models: list[Served] = []
        self._listed = -float(_LIST_SECONDS)
        self._num_failures = 0  # Triton's, when the list was made

    async def models(self, fresh: bool = False) -> list[Served]:
        """Each is followed by its LoRAs."""
        is_old = time.monotonic() - self._listed > _LIST_SECONDS
        if fresh or is_old or not self._models or self._num_failures != self._triton.num_failures:
            # Other requests use the old list meanwhile. Or each would ask for every model's config.
            self._listed = time.monotonic()
            self._num_failures = self._triton.num_failures
            try:
                await self._list()
            except BaseException:
                self._listed = -float(_LIST_SECONDS)
                raise
        return self._models

    async def _list(self) -> None:
        configs = await self._triton.configs()
        models = [model for name in configs if (model := _served(name, configs[name]))]
        loras = {m.name: await self._loras(m, configs[m.name]) for m in models}
        self._models = _with_loras(models, loras)
        self.engine_names = [name for name in configs if holds_engine(configs[name].parameters)]

    async def check(self) -> None:
        """Raise unless every engine can serve. A graph has no health but that of its steps."""
        configs = await self._triton.configs()
        if not any(_served(name, config) for name, config in configs.items()):
            raise _no_model()
        for name, config in configs.items():
            if holds_engine(config.parameters):  # a hidden one too, which a graph may need
                await self._engines.check(name, Signature.of(config).task == "generate")

    async def _loras(self, model: Served, config: Any) -> list[str]:
        """A version may have others than config.pbtxt names. An engine that fails stays listed."""
        if model.is_graph or model.task != "generate":
            return []
        with suppress(RequestError):
            return await self._engines.loras(model.engine)
        return lora_names(config.parameters)


def _served(name: str, config: Any) -> Served | None:
    parameters = config.parameters
    # Any value but "on" hides, so that a mistyped one exposes nothing.
    is_hidden = _SWITCH in parameters and parameters[_SWITCH].string_value != "on"
    is_forwarding = "format_version" in parameters and "engine" in parameters
    signature = Signature.of(config)
    if is_hidden or is_forwarding or not signature.task:
        return None
    return Served(name, name, "", signature.task, not holds_engine(parameters), signature)


def _with_loras(models: list[Served], loras: dict[str, list[str]]) -> list[Served]:
    """`loras` are by model. One goes by its own name, unless something else has that name too."""
    every = [m._replace(name=n or m.name, lora=n) for m in models for n in ("", *loras[m.name])]
    uses = Counter(one.name for one in every)
    return [one if uses[one.name] == 1 else one._replace(name=one.full_name) for one in every]


def _some_names(models: list[Served]) -> str:
    """Triton's models first, if not all fit."""
    if len(models) <= _MOST_NAMES:
        return ", ".join(model.name for model in models)
    first = sorted(models, key=lambda model: bool(model.lora))[:_MOST_NAMES]
    return f"{_some_names(first)} and {len(models) - _MOST_NAMES} more in /v1/models"


def _no_model() -> Refusal:
    return Refusal(503, "Triton has no triton-lm model loaded")


async def served_models(catalog: Catalog, fresh: bool) -> list[Served]:
    if not (models := await catalog.models(fresh)):
        raise _no_model()
    return models


async def find_model(
    catalog: Catalog, name: str, task: Task | None = None, any_name: bool = False
) -> Served:
    """The model of that name, which must be one for the task.

    No name means the task's one engine, or if it has no engine, its one graph. With `any_name`, so
    does an unknown name, unless it could be a mistake for a LoRA's.
    """
    for fresh in (False, True):
        models = await served_models(catalog, fresh)
        for model in models:
            if name in (model.name, model.full_name):
                if task not in (None, model.task):
                    raise wrong_task("model", model.task, f"ask it at {_ROUTES[model.task]}")
                return model
        able = [model for model in models if task in (None, model.task)]
        usual = [model for model in able if not model.is_graph] or able
        if not name and len({model.engine for model in usual}) == 1:
            return usual[0]
    # The list is fresh here, so a LoRA that a reload has just added is not taken for the base.
    if any_name and len(usual) == 1 and not name.startswith(f"{usual[0].engine}:"):
        return usual[0]
    served = f"the served models are {_some_names(able or models)}"
    if not able:
        served = f"no model here can {task}, and {served}"
    if not name:
        raise Refusal(400, f"model: is required; {served}", "model")
    raise Refusal(404, f"model: {brief(name)} does not exist; {served}", "model", "model_not_found")
