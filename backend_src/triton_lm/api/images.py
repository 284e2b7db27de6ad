"""The rules for a request's images: the forms that they arrive in, and their limits.

A checked image is a file's bytes, or an http(s) URL that the model's stub may fetch.
"""

import base64
import re
import string
from collections.abc import Iterator, Sequence
from typing import Any

from .errors import RequestError, brief
from .rules import MAX_JSON_BYTES, check_limit, choice, many, text

MAX_IMAGES = 512  # in one call. An agent sends all its screenshots again at every turn
MAX_IMAGE_BYTES = 32 << 20
MAX_CALL_IMAGE_BYTES = 48 << 20
# Of JSON with both text and images. Base64 has 4 characters for 3 bytes.
MAX_BODY_BYTES = MAX_JSON_BYTES + MAX_CALL_IMAGE_BYTES * 4 // 3

Json = dict[str, Any]
Image = bytes | str

_url = text(8192)
_WEB_URL = re.compile(r"https?://", re.IGNORECASE)
# The media type is not read: clients often get it wrong, and a file's header tells its format.
_DATA_URL = re.compile(r"data:[^,]{0,256};base64,", re.IGNORECASE)
_BARE_BASE64 = ("iVBORw0KGgo", "/9j/", "UklGR", "R0lGOD")  # how PNG, JPEG, WebP and GIF begin
# JSON writes a line break in base64 with a backslash, and may write a slash with one.
_BASE64_IN_JSON = f"{string.ascii_letters}{string.digits}+/-_=\\".encode()
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_SKIPPED = "\r\n="  # in base64. Some clients break its lines, and some leave out its padding
_SOURCE_KEYS = ("image_url", "url", "image", "base64")  # OpenAI's, and then transformers'
# The checkpoint's processor chooses the size, so `original`, which forbids resizing, is refused.
_detail = choice("auto", "high", "low")


def text_size(source: str | bytes) -> int:
    """About how many bytes of some JSON are not base64, and so count as text.

    It is told without parsing, which for millions of small values would keep the GIL for seconds.
    """
    data = source.encode(errors="replace") if isinstance(source, str) else source
    return sum(len(piece) for piece in _cut(data, 1024) if piece.translate(None, _BASE64_IN_JSON))


def from_tensor(entry: Image) -> Image:
    """A tensor gives everything as bytes, also an entry that is a URL or base64."""
    if isinstance(entry, bytes):
        start = entry[:16].decode("latin-1")
        is_url = start.lower().startswith(("data:", "http://", "https://"))
        if is_url or start.startswith(_BARE_BASE64):
            return entry.decode(errors="replace")
    return entry


def sources(name: str, value: Any) -> tuple[Image, ...]:
    """Files and URLs, of which none is decoded yet. Empty ones pad a tensor's rows."""
    return many(_source, MAX_IMAGES)(name, value)


def _source(name: str, value: Any) -> Image:
    if not isinstance(value, str | bytes):
        raise RequestError(name, f"an image must be a file or a URL, got {brief(value)}")
    return value or ""  # which `many` drops, as it would not drop b""


def image_part(name: str, part: Json) -> Json:
    """An image in a message. It keeps its source, if it has one, as `url` until `gather`."""
    if isinstance(part.get("image_url"), dict):
        part = {**part, **part["image_url"], "image_url": None}
    for key in ("path", "file_id"):
        if part.get(key) is not None:
            raise RequestError(name, f"an image's {key} is not read; send the file as a data: URL")
    if part.get("detail") is not None:
        try:
            _detail(name, part["detail"])
        except RequestError as error:
            raise RequestError(name, f"an image's detail {error.problem}") from None
    match [part[key] for key in _SOURCE_KEYS if part.get(key) is not None]:
        case [] if part["type"] == "image" and "source" not in part:
            return {"type": "image"}
        case [str(url)] if url:
            return {"type": "image", "url": url}
    raise RequestError(name, f"an image part needs one URL, got {brief(part)}")


def gather(
    messages: tuple[Json, ...] | None, given: tuple[Image, ...]
) -> tuple[tuple[Json, ...] | None, tuple[Image, ...]]:
    """The messages with bare image parts only, and the checked images in the order of those.

    `given` is the request's own list of images, from which each bare part takes the next.
    """
    if messages is None:
        return None, _read_all([("images", source) for source in given])
    if given and not _image_parts(messages):
        messages = _with_parts(messages, len(given))
    parts = _image_parts(messages)
    num_bare = sum("url" not in part for part in parts)
    if num_bare != len(given):
        problem = f"{num_bare} image parts have no URL, and images has {len(given)} files for them"
        raise RequestError("images" if given else "messages", problem)
    unused = iter(given)
    named = [
        ("messages", part.pop("url")) if "url" in part else ("images", next(unused))
        for part in parts
    ]
    return messages, _read_all(named)


def check_amount(name: str, images: Sequence[Image]) -> None:
    """The limits of a whole call. They hold for images in base64 as they do once it is decoded."""
    check_limit(name, "has {} images", len(images), MAX_IMAGES)
    num_bytes = sum(map(_file_size, images))
    check_limit(name, "the images have {} bytes in all", num_bytes, MAX_CALL_IMAGE_BYTES)


def _image_parts(messages: Sequence[Json]) -> list[Json]:
    lists = [message["content"] for message in messages if isinstance(message["content"], list)]
    return [part for parts in lists for part in parts if part["type"] == "image"]


def _with_parts(messages: tuple[Json, ...], count: int) -> tuple[Json, ...]:
    """Puts image parts at the start of the user's last message."""
    asked = [i for i, message in enumerate(messages) if message["role"] == "user"]
    if not asked:
        raise RequestError("images", "need a message of the user's, or image parts, in messages")
    last = asked[-1]
    parts = [{"type": "image"} for _ in range(count)]
    parts.append({"type": "text", "text": messages[last]["content"]})
    return (*messages[:last], messages[last] | {"content": parts}, *messages[last + 1 :])


def _read_all(named: list[tuple[str, Image]]) -> tuple[Image, ...]:
    """Each source comes with the field that it was sent in. No base64 is decoded past a limit."""
    if named:
        check_amount(named[-1][0], [source for _, source in named])
    for name, source in named:
        check_limit(name, "an image has {} bytes", _file_size(source), MAX_IMAGE_BYTES)
    return tuple(_read(name, source) for name, source in named)


def _read(name: str, source: Image) -> Image:
    if isinstance(source, bytes):
        return source
    if _WEB_URL.match(source):
        return _url(name, source)
    start = _base64_start(source)
    if start is None:
        problem = "an image must be a data: URL in base64, or an http(s) URL; no path is read"
        raise RequestError(name, f"{problem}, got {brief(source)}")
    try:
        file = _decoded(source[start:])
    except ValueError:
        raise RequestError(name, f"an image has broken base64, got {brief(source)}") from None
    if not file:
        raise RequestError(name, f"an image is empty, got {brief(source)}")
    return file


def _decoded(encoded: str) -> bytes:
    """In slices, between which the event loop's thread can have the GIL."""
    letters = encoded.encode("ascii").translate(_FROM_URL_SAFE, _SKIPPED.encode())
    slices = _cut(letters, 1 << 20)
    return b"".join(base64.b64decode(s + b"=" * (-len(s) % 4), validate=True) for s in slices)


def _cut(data: bytes, size: int) -> Iterator[bytes]:
    return (data[start : start + size] for start in range(0, len(data), size))


def _file_size(source: Image) -> int:
    """For a URL that is still to be fetched, 0."""
    if isinstance(source, bytes):
        return len(source)
    start = _base64_start(source)
    if start is None:
        return 0
    skipped = sum(source.count(mark, start) for mark in _SKIPPED if mark in source)
    return (len(source) - start - skipped) * 3 // 4


def _base64_start(source: str) -> int | None:
    if header := _DATA_URL.match(source):
        return header.end()
    return 0 if source.startswith(_BARE_BASE64) else None
