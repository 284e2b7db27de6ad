"""An image as the checkpoint's processor has prepared it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class ProcessedImage:
    """A prompt holds it as a *span* of tokens, from the first that the tower fills to the last.

    A span may also have ordinary tokens, such as the markers between an image's tiles.
    """

    digest: bytes  # of its file, and so of all the rest
    # The model's arguments for a prompt of this image alone: `input_ids` [1, tokens], the pixels,
    # and whatever else the processor gives.
    inputs: dict[str, NDArray[Any]]
    span: slice  # of those `input_ids`
    text: str  # what the processor writes in place of the image's placeholder

    @property
    def num_bytes(self) -> int:
        return sum(array.nbytes for array in self.inputs.values())

    @property
    def token_ids(self) -> list[int]:
        """Of its span."""
        ids: list[int] = self.inputs["input_ids"][0, self.span].tolist()
        return ids


class PromptImage(NamedTuple):
    start: int  # of its span in the prompt
    image: ProcessedImage
