"""For the two features that cannot work on ids alone: grammars, and stop strings among beams.

A tokenizer takes up to hundreds of MB. So the engine's process has none until it needs one.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..text.completion import Completion
from ..text.guides import grammar_tokenizer
from ..text.vocabulary import Vocabulary
from .guides import GuideCompiler
from .request import EngineRequest

_building = threading.Lock()  # so that requests that come together build the guides' table once


@dataclass
class TextTools:
    get_tokenizer: Callable[[], Any]
    vocab_size: int
    eos_ids: list[int]

    def prepare(self, request: EngineRequest) -> None:
        """It can take a second, and may run on any thread."""
        if request.grammar:
            with _building:
                guides = self._guides
            request.guide = guides.compile(request.grammar)
        if request.beams and request.beams.text:
            request.beams.completion = Completion(request.beams.text, self._vocabulary)

    @cached_property
    def _guides(self) -> GuideCompiler:
        table = grammar_tokenizer(self.get_tokenizer(), self.vocab_size, self.eos_ids)
        return GuideCompiler(table, self.vocab_size)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.get_tokenizer())
