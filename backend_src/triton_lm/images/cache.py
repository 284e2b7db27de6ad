"""Keeps the latest processed images, since a conversation sends its earlier ones at every turn."""

from collections import OrderedDict

from ..api.settings import Settings
from .processed import ProcessedImage

MAX_CACHED_BYTES = 512 << 20


class ImageCache:
    """An image is found only under its own salt, so timing shows nothing across salts."""

    def __init__(self, max_bytes: int) -> None:
        self._images: OrderedDict[tuple[str, bytes], ProcessedImage] = OrderedDict()
        self._free_bytes = max_bytes

    def get(self, salt: str, digest: bytes) -> ProcessedImage | None:
        return self._images.get((salt, digest))

    def put(self, salt: str, image: ProcessedImage) -> None:
        """Makes it the latest, also if it is there already."""
        if known := self._images.pop((salt, image.digest), None):
            self._free_bytes += known.num_bytes
        self._images[salt, image.digest] = image
        self._free_bytes -= image.num_bytes
        while self._free_bytes < 0:
            _, oldest = self._images.popitem(last=False)
            self._free_bytes += oldest.num_bytes


def cache_for(settings: Settings) -> ImageCache:
    """Without the prefix cache, nothing is kept between requests."""
    return ImageCache(MAX_CACHED_BYTES if settings.prefix_cache else 0)
