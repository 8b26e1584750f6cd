"""Pictures, however they were saved, within limits that their headers are checked against."""

from __future__ import annotations

import io
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from tenuto.cancellation import raise_if_cancelled
from tenuto.errors import InvalidInput, TenutoError, import_extra
from tenuto.media.colour import Signal
from tenuto.media.files import File, name_of, open_file, size_of
from tenuto.media.rgb import Pixels, eight_bits, flatten, shrinkage
from tenuto.media.text import from_data_url

if TYPE_CHECKING:
    from PIL.Image import Image

__all__ = ["Pixels", "count_pixels", "is_image", "read_image", "read_images"]

MAX_PIXELS = 80_000_000
MAX_JPEG_PIXELS = 256_000_000
"""A JPEG that is not progressive can be decoded straight to a smaller size."""
MAX_SIDE = 65_535
MAX_BYTES = 256 << 20

# Pillow knows many more, some of which it hands to other programs.
_FORMATS = ("PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "PPM", "JPEG2000")
_ANIMATED = ("GIF", "WEBP", "PNG", "AVIF")
_JPEG_START, _JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"
_HEAD_BYTES = 4096
_SVG = re.compile(rb"(\xef\xbb\xbf)?\s*(<[?!].*)?<svg[\s>]", re.DOTALL)
# Pillow reads neither PNG's chunk for these codes, nor the box that AVIF and HEIC have.
_SIGNAL = re.compile(rb"(?:\0\0\0\x04cICP|colrnclx\0)(.)\0?(.)", re.DOTALL)


def read_image(source: object) -> Pixels:
    """A private copy of the picture in a Path, bytes, a data URL, a PIL image or an array.

    Any other string is refused, so that text from a client can never name a file or a host.
    """
    return next(read_images(source))


def read_images(source: object, spend: Callable[[int], None] = lambda _: None) -> Iterator[Pixels]:
    """That picture or, if the file is an animation, the first frame of each second.

    `spend` is told the pixels of each frame before it is decoded.
    """
    with _opened(source) as (image, file):
        spend(image.width * image.height)
        if file is None:
            yield flatten(image)
        elif image.format == "JPEG":
            yield _from_jpeg(file)
        elif image.format in _ANIMATED and getattr(image, "is_animated", False):
            yield from _each_second(image, spend)
        else:
            yield flatten(image, _signal_of(file) if image.format != "TIFF" else None)


def count_pixels(source: object) -> int:
    """From its header. What is past a limit, or is no picture, is refused."""
    with _opened(source) as (image, _):
        return image.width * image.height


def is_image(source: File) -> bool:
    """Whether a file begins as an image does. It may still be damaged or too large."""
    pil = import_extra("PIL.Image", "media")
    with open_file(source) as file:
        try:
            _identify(file)
        except Exception as error:
            return not isinstance(error, pil.UnidentifiedImageError) or _is_svg(file)
    return True


def refuse_svg(file: BinaryIO, name: str) -> None:
    if _is_svg(file):
        raise InvalidInput(f"{name} is an SVG drawing, which has no pixels; export it as PNG")


def check_size(width: int, height: int, name: str, limit: int) -> None:
    if width * height > limit or max(width, height) > MAX_SIDE:
        raise _too_large(f"{name} ({width} x {height})", limit)


def _too_large(name: str, limit: int) -> InvalidInput:
    return InvalidInput(
        f"{name} is past the limit of {limit:,} pixels, or {MAX_SIDE:,} to a side; scale it down"
    )


@contextmanager
def _opened(source: object) -> Iterator[tuple[Image, BinaryIO | None]]:
    pil = import_extra("PIL.Image", "media")
    if isinstance(source, str):
        source = from_data_url(source)
    if not isinstance(source, os.PathLike | bytes | bytearray | memoryview):
        image = source if isinstance(source, pil.Image) else pil.fromarray(_as_array(source))
        with _decoding("the image"):
            check_size(image.width, image.height, "the image", MAX_PIXELS)
            yield image, None
        return
    name = name_of(source, "image")
    with open_file(source) as file, _decoding(name):
        if not file.seekable():
            file = io.BytesIO(file.read(MAX_BYTES + 1))
        if (size := size_of(file) or 0) > MAX_BYTES:
            raise InvalidInput(
                f"{name} is {size >> 20} MiB, and the limit for an image is "
                f"{MAX_BYTES >> 20} MiB; scale it down"
            )
        refuse_svg(file, name)
        image = _identify(file)
        can_shrink = image.format == "JPEG" and not image.info.get("progressive")
        check_size(image.width, image.height, name, MAX_JPEG_PIXELS if can_shrink else MAX_PIXELS)
        yield image, file


def _head(file: BinaryIO) -> bytes:
    if not file.seekable():  # Reading would use up a pipe.
        return b""
    place = file.tell()
    file.seek(0)
    head = file.read(_HEAD_BYTES)
    file.seek(place)
    return head


def _is_svg(file: BinaryIO) -> bool:
    return bool(_SVG.match(_head(file)))


def _signal_of(file: BinaryIO) -> Signal | None:
    found = _SIGNAL.search(_head(file))
    return Signal(*map(ord, found.groups())) if found else None


def _identify(file: BinaryIO) -> Image:
    """Reads only the header."""
    from PIL import Image, JpegImagePlugin

    if _head(file).startswith(_JPEG_START):
        return JpegImagePlugin.JpegImageFile(file)  # `open` would refuse a phone's largest.
    return Image.open(file, formats=_formats())


@cache
def _formats() -> list[str]:
    from PIL import Image

    Image.init()
    import_extra("pillow_heif", "media").register_heif_opener()
    return [name for name in _FORMATS if name in Image.OPEN]


@contextmanager
def _decoding(name: str) -> Iterator[None]:
    from PIL import Image, UnidentifiedImageError

    try:
        yield
    except (TenutoError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise _too_large(name, MAX_PIXELS) from None
    except UnidentifiedImageError:
        raise InvalidInput(
            f"{name} is cut short, or is not JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or HEIC; "
            "save it as one of those"
        ) from None
    except Exception as error:  # Each of Pillow's decoders fails in its own way.
        raise InvalidInput(f"{name} is cut short or damaged ({error}); copy it again") from error


def _from_jpeg(file: BinaryIO) -> Pixels:
    def decode(ending: bytes = b"") -> Pixels:
        image = _identify(io.BytesIO(data + ending))
        factor = 1 << (shrinkage(*image.size) - 1).bit_length()
        image.draft(None, (image.width // factor, image.height // factor))
        return flatten(image)

    file.seek(0)
    data = file.read()
    try:
        return decode()
    except OSError:
        # If only the end marker is missing, what is put before it changes nothing.
        with suppress(OSError):
            if np.array_equal(pixels := decode(_JPEG_END), decode(b"\xa5" * 64 + _JPEG_END)):
                return pixels
        raise


def _each_second(image: Image, spend: Callable[[int], None]) -> Iterator[Pixels]:
    milliseconds = due = 0
    for number in itertools.count(1):
        raise_if_cancelled()
        image.load()
        if milliseconds >= due:
            due = (milliseconds // 1000 + 1) * 1000
            yield flatten(image)
        duration = int(image.info.get("duration") or 0)
        milliseconds += duration if duration > 10 else 100  # As browsers play it.
        try:
            image.seek(number)
        except EOFError:
            return
        check_size(image.width, image.height, "a frame", MAX_PIXELS)
        spend(image.width * image.height)


def _as_array(source: Any) -> NDArray[np.uint8]:
    if (torch := sys.modules.get("torch")) and isinstance(source, torch.Tensor):
        tensor = source.detach().cpu()
        source = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    if not isinstance(source, np.ndarray):
        raise InvalidInput(
            "an image is a pathlib.Path, bytes, a data URL, a PIL image or an array, "
            f"not {type(source).__name__}"
        )
    array, shape = source, source.shape
    if array.ndim == 2:
        array = array[..., None]
    elif array.ndim == 3 and shape[2] > 4 and shape[0] in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.ndim != 3 or array.shape[2] > 4 or not array.size:
        raise InvalidInput(
            "an image's array is [height, width] or [height, width, 1 to 4 channels], "
            f"not {list(shape)}; give several images as a list"
        )
    check_size(array.shape[1], array.shape[0], "the image", MAX_PIXELS)
    return eight_bits(array[..., 0] if array.shape[2] == 1 else array)
