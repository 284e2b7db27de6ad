"""The whole engine in the caller's process and thread, for `verify`, benchmarks and tests."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from ..api.errors import RequestError
from ..api.output import Grid
from ..api.request import Request
from ..api.settings import Settings
from ..checkpoint.tokenizer import open_tokenizer
from ..engine.core import EngineCore
from ..engine.startup import open_core
from ..images.cache import cache_for
from ..images.checks import FIELD, Tally, checked_files, no_images
from ..images.processed import ProcessedImage
from ..images.processor import ImageProcessor, open_processor
from .input_processor import InputProcessor, processor_for
from .output_processor import Generation, OutputProcessor


class Engine:
    def __init__(
        self, inputs: InputProcessor, core: EngineCore, images: ImageProcessor | None = None
    ) -> None:
        self._images = images
        self._image_cache = cache_for(core.settings)
        self.inputs = inputs
        self.core = core
        self.outputs = OutputProcessor(inputs.vocabulary, core.abort)
        self._updated: list[Generation] = []
        self._text_tools = inputs.text_tools()

    def add(self, *requests: Request) -> Generation:
        """Start the rows of one call. `outputs.remove` stops them."""
        self.inputs.context = self.core.context
        searches = self.inputs.defaults.with_search(requests)
        self.inputs.dialects.find_loras(searches)
        rows = self.inputs.process_call(searches, list(map(self.process_images, searches)))
        for row in rows:
            self._text_tools.prepare(row.engine)
        generation = self.outputs.add(rows, time.monotonic(), notify=self._updated.append)
        for row in rows:
            self.core.add(row.engine)
        return generation

    def process_images(self, request: Request) -> list[ProcessedImage]:
        if not request.images:
            return []
        if not self._images:
            raise no_images(self.core.executor.info.no_images)
        files = [image for image in request.images if isinstance(image, bytes)]
        if len(files) < len(request.images):
            raise RequestError(FIELD, "only a server fetches URLs; give the file")
        tally = Tally(self.inputs.context)
        for name, data, digest in checked_files(files):
            image = self._image_cache.get(request.cache_salt, digest)
            image = image or self._images.process_file(name, data, digest)
            self._image_cache.put(request.cache_salt, image)
            tally.add(request, image)
        return tally.images

    def step(self) -> list[Generation]:
        """Returns those that have got news since they were last taken: an update, or an ending."""
        self.outputs.process(self.core.step(), time.monotonic())
        updated = list(dict.fromkeys(self._updated))
        self._updated.clear()
        return updated


@contextmanager
def open_engine(settings: Settings, model_dir: str = "", served_as: str = "") -> Iterator[Engine]:
    with (
        open_tokenizer(settings, model_dir) as tokenizer,
        open_core(settings, model_dir, served_as) as core,
    ):
        info = core.executor.info
        images = None
        if not info.no_images:
            images = open_processor(tokenizer.folder, None, settings.trust_remote_code)
        markup = images.markup if images else None
        yield Engine(processor_for(tokenizer, info, settings, markup), core, images)


def complete(engine: Engine, requests: list[Request]) -> Grid:
    """Run each request as a call of its own, in one batch. Raises the first error."""
    generations = []
    try:
        for request in requests:
            generations.append(engine.add(request))
        while engine.core.busy:
            engine.step()
        return [row for generation in generations for row in generation.take().grid]
    finally:
        for generation in generations:
            engine.outputs.remove(generation)
