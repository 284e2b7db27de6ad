"""Reads an image's file into the pixels that a person sees in it."""

import io
import re
import warnings
from contextlib import suppress
from itertools import chain, islice, product

import numpy as np
from PIL import Image, ImageChops, ImageCms, ImageOps
from PIL.GifImagePlugin import GifImageFile
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from ..api.errors import RequestError
from ..api.images import MAX_IMAGE_BYTES

MAX_PIXELS = 1 << 26  # enough for a phone's 64 megapixels
MAX_SIDE = 1 << 15
MAX_ASPECT_RATIO = 200
# A JPEG's scan takes a pass over all pixels, and a PNG's chunk of metadata may unpack to a MiB,
# though either can be a few bytes in the file. Encoders write about 10.
MAX_COSTLY_PARTS = 100
# Pillow walks a file's parts in Python, and junk byte by byte. A photo's header takes 100 reads.
_MAX_HEADER_READS = 10_000
_MAX_READS = 500_000

# By how a file starts. Of a JPEG that holds several pictures (MPO), this reads the main one.
_FORMATS: dict[bytes, type[ImageFile]] = {
    rb"\x89PNG": PngImageFile,
    rb"\xff\xd8\xff": JpegImageFile,
    rb"RIFF....WEBP": WebPImageFile,
    rb"GIF8[79]a": GifImageFile,
}
_MISTAKES = {
    rb"\Z": "empty",
    rb"....ftypavi[fs]": "AVIF",
    rb"....ftyp(hei|hev|mif1|msf1)": "HEIC",
    rb"....ftyp|\x1aE\xdf\xa3": "a video",
    rb"II[*+]\0|MM\0[*+]": "TIFF or a camera's raw format",
    rb"BM....\0\0\0\0": "BMP",
    rb"\xff\x0a|\0\0\0\x0cJXL ": "JPEG XL",
    rb"%PDF": "PDF",
    rb"(?i).*<(!doctype html|html)": "a web page",
    rb".*<svg": "SVG",
    rb"iVBORw0K|/9j/|UklGR|R0lGOD": "base64 text, so it was encoded once too often",
    rb"data:|https?://": "the text of a URL",
}
_SCAN = re.compile(rb"\xff\xda\0[\x08\x0a\x0c\x0e][\x01-\x04]")  # marker, length, channels

# Pillow warns of damaged metadata, which would let any caller write to the log.
# `catch_warnings` cannot hide that, since it is not safe in threads.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def check_image(field: str, data: bytes) -> None:
    """Refuses what the header alone shows to be unfit. It decodes no pixel."""
    if len(data) > MAX_IMAGE_BYTES:
        raise too_many_bytes(field)
    width, height = _open(field, _File(data, _MAX_HEADER_READS)).size
    size = f"the image is {width} x {height} pixels"
    if width * height > MAX_PIXELS:
        raise RequestError(field, f"{size}, and the limit is {MAX_PIXELS} in all")
    if max(width, height) > MAX_SIDE:
        raise RequestError(field, f"{size}, and the limit is {MAX_SIDE} a side")
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise RequestError(field, f"{size}, and the limit of aspect ratio is {MAX_ASPECT_RATIO}")


def read_image(field: str, data: bytes) -> Image.Image:
    """Upright, in 8-bit sRGB, on white, and with no metadata. Of an animation, the first frame."""
    check_image(field, data)
    file = _open(field, _File(data, _MAX_READS))
    _check_costly_parts(field, file.format, data)
    try:
        _scale_colour_key(file)
        file.load()
        with suppress(Exception):  # viewers show a picture whose EXIF is damaged
            ImageOps.exif_transpose(file, in_place=True)
        return _flattened(file)
    except MemoryError:
        raise
    except Exception:  # pillow raises many kinds
        raise _broken(field, file.format) from None


def too_many_bytes(field: str) -> RequestError:
    return RequestError(field, f"the file is larger than the limit of {MAX_IMAGE_BYTES >> 20} MiB")


def _broken(field: str, format: str | None) -> RequestError:
    return RequestError(field, f"the {format} file is broken or cut short")


class _File(io.BytesIO):
    """A file that ends early for a reader that takes too many steps."""

    def __init__(self, data: bytes, max_reads: int) -> None:
        super().__init__(data)
        self._reads_left = max_reads

    def read(self, size: int | None = -1) -> bytes:
        self._reads_left -= 1
        return super().read(size) if self._reads_left >= 0 else b""


def _open(field: str, file: io.BytesIO) -> ImageFile:
    start = file.getvalue()[:1024]
    for pattern, reader in _FORMATS.items():
        if re.match(pattern, start, re.DOTALL):
            try:
                return reader(file)
            except Image.DecompressionBombError:
                problem = f"the image has more than the limit of {MAX_PIXELS} pixels"
                raise RequestError(field, problem) from None
            except Exception:
                raise _broken(field, reader.format) from None
    kinds = (kind for pattern, kind in _MISTAKES.items() if re.match(pattern, start, re.DOTALL))
    kind = next(kinds, "in no known format")
    raise RequestError(field, f"the file is {kind}; send a PNG, JPEG, WebP or GIF file")


def _check_costly_parts(field: str, format: str | None, data: bytes) -> None:
    problem = f"the {format} file has more than the limit of {MAX_COSTLY_PARTS}"
    if format == "JPEG" and any(islice(_SCAN.finditer(data), MAX_COSTLY_PARTS, None)):
        raise RequestError(field, f"{problem} scans")
    if format == "PNG" and sum(map(data.count, (b"iCCP", b"iTXt", b"zTXt"))) > MAX_COSTLY_PARTS:
        raise RequestError(field, f"{problem} chunks of metadata")


def _scale_colour_key(file: ImageFile) -> None:
    """Pillow scales a PNG's samples to 8 bits, but not the value that stands for transparent."""
    if file.format != "PNG" or (key := file.info.get("transparency")) is None:
        return
    match file.tile[0].args:
        case "L;2":
            file.info["transparency"] = key * 255 // 3
        case "L;4":
            file.info["transparency"] = key * 255 // 15
        case "RGB;16B":
            file.info["transparency"] = tuple(sample >> 8 for sample in key)


def _flattened(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode == "I;16":
        image = _in_8_bits(image)
    alpha = None
    if image.has_transparency_data:
        is_grey = Image.getmodebase(image.mode) == "L"
        image = image.convert("LA" if is_grey else "RGBA")
        alpha = image.getchannel("A")
        image = image.convert("L" if is_grey else "RGB")
    elif image.mode == "P":
        image = image.convert("RGB")
    image = _in_srgb(image, profile)
    if alpha:
        image.paste("white", mask=ImageChops.invert(alpha))
    image.info = {}
    return image


def _in_8_bits(grey: Image.Image) -> Image.Image:
    """Pillow scales 16-bit colour as it decodes, but would clip 16-bit grey."""
    levels = np.asarray(grey)
    image = Image.fromarray((levels >> 8).astype(np.uint8))
    if "transparency" in grey.info:
        image.putalpha(Image.fromarray(levels != grey.info["transparency"]))
    return image


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """A new RGB image. Like viewers, this passes over an ICC profile that is damaged or unfit."""
    if profile:
        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, image.mode, "RGB")
            if _changes_colours(transform, image.mode):
                return transform.apply(image)
    return image.convert("RGB")


def _changes_colours(transform: ImageCms.ImageCmsTransform, mode: str) -> bool:
    """sRGB comes in many profiles, under many names. They would only add errors of rounding."""
    colours = list(product(range(0, 256, 51), repeat=Image.getmodebands(mode)))
    sample = Image.frombytes(mode, (len(colours), 1), bytes(chain(*colours)))
    difference = ImageChops.difference(transform.apply(sample), sample.convert("RGB"))
    return max(difference.tobytes()) > 4
