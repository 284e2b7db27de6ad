"""Image files as cameras, phones and screenshots save them, and files that are refused."""

import base64
import importlib.util
import io
import random
import struct
import warnings
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin
from transformers.image_utils import load_image

from triton_lm.api.errors import RequestError
from triton_lm.images import files
from triton_lm.images.files import check_image, read_image

PIXELS = np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8)
PICTURE = Image.fromarray(PIXELS)
OTHER = Image.fromarray(255 - PIXELS)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
WHITE = [255, 255, 255]


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def read(data):
    image = read_image("images", data)
    assert (image.mode, image.info) == ("RGB", {})
    return np.asarray(image).astype(int)


def refusal(function, data):
    with pytest.raises(RequestError) as caught:
        function("images[2]", data)
    assert (caught.value.field, caught.value.code) == ("images[2]", "INVALID_ARG")
    return caught.value.problem


def png(width, height, depth=8, colour_type=2, row=b"", key=b""):
    """Pillow writes neither 16-bit colour nor a header whose pixels are missing."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(b"\0" + row), b"IEND"]
    if key:
        chunks.insert(1, b"tRNS" + key)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


CLEAN = {
    "png": saved(PICTURE, "PNG"),
    "jpeg": saved(PICTURE, "JPEG"),
    "progressive": saved(PICTURE, "JPEG", progressive=True),
    "mpo": saved(PICTURE, "MPO", save_all=True, append_images=[OTHER], exif=exif(6)),
    "motion photo": saved(PICTURE, "JPEG") + b"\0\0\0\x18ftypmp42" + PIXELS.tobytes(),
    "webp": saved(PICTURE, "WEBP"),
    "gif": saved(PICTURE, "GIF"),
    "palette": saved(PICTURE.quantize(16), "PNG"),
    "grey": saved(PICTURE.convert("L"), "JPEG"),
    "1 bit": saved(PICTURE.convert("1"), "PNG"),
    "opaque": saved(PICTURE.convert("RGBA"), "PNG"),
    "srgb profile": saved(PICTURE, "PNG", icc_profile=SRGB),
    "damaged profile": saved(PICTURE, "PNG", icc_profile=SRGB[:200]),
    "unfit profile": saved(PICTURE.convert("L"), "JPEG", icc_profile=SRGB),
}


@pytest.mark.parametrize("name", CLEAN)
def test_a_clean_file_gives_the_pixels_that_transformers_reads(name):
    expected = load_image(base64.b64encode(CLEAN[name]).decode())
    assert np.array_equal(read(CLEAN[name]), expected)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_exif_turns_the_picture_upright(format):
    stored = read(saved(PICTURE, format))
    mirrored = np.fliplr(stored)
    upright = [stored, mirrored, np.rot90(stored, 2), np.flipud(stored)]
    upright += [np.rot90(mirrored), np.rot90(stored, -1), np.rot90(mirrored, -1), np.rot90(stored)]
    for orientation, expected in enumerate(upright, 1):
        assert np.array_equal(read(saved(PICTURE, format, exif=exif(orientation))), expected)
    assert np.array_equal(read(saved(PICTURE, format, exif=b"Exif\0\0nonsense")), stored)


def test_what_is_transparent_is_white():
    rgba = Image.frombytes("RGBA", (3, 1), bytes([9, 9, 9, 0, 255, 0, 0, 128, 0, 0, 200, 255]))
    palette = Image.frombytes("P", (3, 1), bytes([0, 1, 2]))
    palette.putpalette(rgba.convert("RGB").tobytes())
    for data in (
        saved(rgba, "PNG"),
        saved(rgba, "WEBP", lossless=True),
        saved(palette, "PNG", transparency=bytes([0, 128, 255])),
    ):
        assert read(data).tolist() == [[WHITE, [255, 127, 127], [0, 0, 200]]]
    for data in (
        saved(palette, "GIF", transparency=0),
        saved(palette, "PNG", transparency=0),
        saved(rgba.convert("RGB"), "PNG", transparency=(9, 9, 9)),
    ):
        assert read(data).tolist() == [[WHITE, [255, 0, 0], [0, 0, 200]]]
    for data in (
        png(2, 1, 8, 4, bytes([9, 0, 85, 255])),
        png(2, 1, 8, 0, bytes([9, 85]), key=b"\0\x09"),
        png(2, 1, 16, 0, b"\x55\x00\x55\x55", key=b"\x55\x00"),
        png(2, 1, 16, 2, b"\x09\x55" * 3 + b"\x55" * 6, key=b"\x09\x55" * 3),
        png(2, 1, 4, 0, b"\x25", key=b"\0\2"),
        png(2, 1, 2, 0, b"\x90", key=b"\0\2"),
        png(2, 1, 16, 4, b"\x09\x09\0\0\x55\x55\xff\xff"),
    ):
        assert read(data).tolist() == [[WHITE, [85, 85, 85]]]
    assert read(png(2, 1, 1, 0, b"\x40", key=b"\0\0")).tolist() == [[WHITE, WHITE]]


@pytest.mark.parametrize(("colour_type", "channels"), [(0, 1), (2, 3)])
def test_16_bits_are_scaled(colour_type, channels):
    row = np.repeat([0, 200, 0x8080, 0xFFFF], channels).astype(">u2").tobytes()
    assert read(png(4, 1, 16, colour_type, row))[0].T.tolist() == [[0, 0, 128, 255]] * 3


def test_cmyk_is_read_as_ink():
    data = saved(Image.new("CMYK", (8, 8), (255, 0, 0, 55)), "JPEG")
    assert b"Adobe" in data  # so its samples are stored inverted
    assert np.abs(read(data) - [0, 200, 200]).max() <= 2


def test_a_profile_is_applied_whatever_its_name():
    swapped = SRGB.replace(b"rXYZ", b"swap").replace(b"bXYZ", b"rXYZ").replace(b"swap", b"bXYZ")
    for image in (PICTURE, PICTURE.convert("RGBA"), PICTURE.quantize(16)):
        expected = np.asarray(image.convert("RGB"))[..., ::-1]
        assert np.abs(read(saved(image, "PNG", icc_profile=swapped)) - expected).max() <= 1


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP"])
def test_an_animation_is_its_first_frame(format):
    data = saved(PICTURE, format, save_all=True, append_images=[OTHER], lossless=True)
    assert Image.open(io.BytesIO(data)).n_frames == 2
    assert np.array_equal(read(data), read(saved(PICTURE, format, lossless=True)))


MISTAKES = {
    "empty": b"",
    "HEIC": b"\0\0\0\x18ftypheic\0\0\0\0mif1heic",
    "AVIF": b"\0\0\0\x1cftypavif\0\0\0\0avifmif1",
    "a video": b"\0\0\0\x14ftypqt  ",
    "TIFF": saved(PICTURE, "TIFF"),
    "BMP": saved(PICTURE, "BMP"),
    "PDF": b"%PDF-1.7\n",
    "SVG": b'<?xml version="1.0"?>\n<svg width="1"/>',
    "a web page": b"\n<!DOCTYPE html><svg/>",
    "base64": base64.b64encode(CLEAN["jpeg"]),
    "the text of a URL": b"data:image/png;base64,iVBORw0K",
    "in no known format": b"/home/me/cat.png",
}


@pytest.mark.parametrize("kind", MISTAKES)
def test_another_kind_of_file_is_named(kind):
    problem = refusal(check_image, MISTAKES[kind])
    assert problem.startswith(f"the file is {kind}")
    assert problem.endswith("send a PNG, JPEG, WebP or GIF file")


def test_limits_are_read_from_the_header():
    for size in [(8160, 6120), (9248, 6936), (8192, 8192), (1, 1), (200, 1), (1080, 32768)]:
        check_image("images", png(*size))
    for function in (check_image, read_image):
        assert "8193 x 8192 pixels, and the limit is 67108864" in refusal(function, png(8193, 8192))
        assert "32768 a side" in refusal(function, png(1080, 32769))
        assert "aspect ratio is 200" in refusal(function, png(1, 201))
    huge_frame = b"GIF89a\1\0\1\0\0\0\0," + struct.pack("<4H", 0, 0, 65535, 65535) + b"\0\2"
    assert "67108864 pixels" in refusal(check_image, huge_frame)
    assert "32 MiB" in refusal(check_image, CLEAN["png"].ljust((32 << 20) + 1))


def test_a_file_cannot_buy_much_work_with_few_bytes():
    data = CLEAN["progressive"]
    last_scan = data[data.rindex(b"\xff\xda") : -2]
    assert "100 scans" in refusal(read_image, data[:-2] + last_scan * 100 + data[-2:])
    assert "broken" in refusal(check_image, data[:2] + b"\xff" * 20_000 + data[2:])
    texts = PngImagePlugin.PngInfo()
    for number in range(101):
        texts.add_text(str(number), "text", zip=True)
    assert "100 chunks" in refusal(read_image, saved(PICTURE, "PNG", pnginfo=texts))


@pytest.mark.parametrize("name", ["png", "jpeg", "progressive", "webp", "gif"])
def test_a_cut_file_is_refused(name):
    data = CLEAN[name]
    for length in range(12, len(data) - 30, 29):
        assert "broken or cut short" in refusal(read_image, data[:length])


def test_a_mutated_file_is_read_or_refused_and_warns_of_nothing():
    rng = random.Random(0)
    samples = [*CLEAN.values(), saved(PICTURE, "JPEG", exif=exif(6), icc_profile=SRGB)]
    outcomes = set()
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        # pytest has dropped the filters that the import set.
        files.__spec__.loader.exec_module(importlib.util.module_from_spec(files.__spec__))
        read(saved(PICTURE, "JPEG", exif=exif(6)[:-8]))
        for sample in samples * 40:
            data = bytearray(sample)
            for _ in range(rng.randint(1, 3)):
                data[rng.randrange(rng.choice([64, len(data)]))] = rng.randrange(256)
            try:
                outcomes.add(read_image("images", bytes(data)).mode)
            except RequestError as error:
                outcomes.add(error.field)
    assert outcomes == {"RGB", "images"}
    assert not shown
