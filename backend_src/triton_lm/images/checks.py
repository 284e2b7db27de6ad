"""Refuses a request's images as early as their fault can be known."""

from collections.abc import Sequence
from hashlib import sha256
from typing import NamedTuple

from ..api.errors import RequestError
from ..api.request import Request
from .files import check_image
from .processed import ProcessedImage

MAX_PROCESSED_BYTES = 2 << 30  # of one call
FIELD = "images"  # for errors. A contract renames it to the field that the images came in


class File(NamedTuple):
    field: str  # for errors
    data: bytes
    digest: bytes


def no_images(reason: str) -> RequestError:
    return RequestError(FIELD, f"cannot take an image: {reason}")


def checked_files(files: Sequence[bytes]) -> list[File]:
    """It reads every header, and decodes nothing."""
    for number, data in enumerate(files, 1):
        try:
            check_image(FIELD, data)
        except RequestError as error:
            raise RequestError(FIELD, f"image {number}: {error.problem}") from None
    return [File(FIELD, data, sha256(data).digest()) for data in files]


class Tally:
    """Collects one row's images, and refuses the row once they alone are too many."""

    def __init__(self, context: int, max_bytes: int = MAX_PROCESSED_BYTES) -> None:
        self.images: list[ProcessedImage] = []
        self.free_bytes = max_bytes
        self._context = context
        self._num_tokens = 0

    def add(self, request: Request, image: ProcessedImage) -> None:
        self.images.append(image)
        self._num_tokens += image.span.stop - image.span.start
        self.free_bytes -= image.num_bytes
        so_far = f"{len(self.images)} of the {len(request.images)} images"
        may_exceed_context = request.tokenize_only or request.truncate_prompt_tokens is not None
        if self._num_tokens > self._context and not may_exceed_context:
            limit = f"exceed the context of {self._context} tokens"
            problem = f"{so_far} take {self._num_tokens} tokens, which {limit}"
            raise RequestError(FIELD, problem, "TOO_LONG")
        if self.free_bytes < 0:
            limit = f"a call's limit of {MAX_PROCESSED_BYTES >> 30} GiB of processed pixels"
            raise RequestError(FIELD, f"{so_far} exceed {limit}", "TOO_LONG")
