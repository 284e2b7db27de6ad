"""A pooling model in the caller's process and thread, for `verify`, benchmarks and tests."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ..api.pooling import PoolingRequest, Result
from ..api.settings import Settings
from ..checkpoint.recipe import read_recipe
from ..checkpoint.tokenizer import open_tokenizer
from ..engine.core import EngineCore
from ..engine.startup import open_core
from .pooling_inputs import PoolingInputs, inputs_for
from .pooling_outputs import Gathering, PoolingOutputs


class Pooler:
    def __init__(self, inputs: PoolingInputs, outputs: PoolingOutputs, core: EngineCore) -> None:
        self.inputs = inputs
        self.core = core
        self._outputs = outputs

    def run(self, requests: Sequence[PoolingRequest]) -> list[Result]:
        """As the rows of one call. Raises the first error."""
        self.inputs.context = self.core.context
        gathering = Gathering(requests, self.inputs.process_call(requests), on_end=lambda: None)
        self._outputs.add(gathering)
        try:
            for text in gathering.texts:
                self.core.add(text)
            while self.core.busy and not gathering.error:
                self._outputs.process(self.core.step())
            return self._outputs.results(gathering)
        finally:
            for request_id in self._outputs.remove(gathering):
                self.core.abort(request_id)


@contextmanager
def open_pooler(settings: Settings, model_dir: str = "") -> Iterator[Pooler]:
    with open_tokenizer(settings, model_dir) as tokenizer, open_core(settings, model_dir) as core:
        recipe = read_recipe(tokenizer.folder, settings.task)
        inputs = inputs_for(tokenizer, recipe, core.executor.info, settings)
        yield Pooler(inputs, PoolingOutputs(recipe), core)
