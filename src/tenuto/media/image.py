"""One picture, however it was saved, as upright 8-bit RGB on a white background."""

from __future__ import annotations

import base64
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, BinaryIO
from urllib.parse import unquote_to_bytes

import numpy as np
from numpy.typing import NDArray

from tenuto.errors import InvalidInput, TenutoError, import_extra
from tenuto.media.files import File, name_of, open_file, size_of

if TYPE_CHECKING:
    from PIL.Image import Image

Pixels = NDArray[np.uint8]
"""[height, width, 3]"""

MAX_PIXELS = 80_000_000
MAX_BYTES = 256 << 20

# Pillow knows many more, some of which it hands to other programs. HEIF needs a plug-in.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "PPM", "JPEG2000")
_ORIENTATION_TAG = 0x0112
_SVG = re.compile(rb"(\xef\xbb\xbf)?\s*(<[?!].*)?<svg[\s>]", re.DOTALL)


def read_image(source: object) -> Pixels:
    """A private copy of the picture in a Path, bytes, a data URL, a PIL image or an array.

    Any other string is refused, so that text from a client can never name a file or a host.
    """
    pil = import_extra("PIL.Image", "media")
    torch = sys.modules.get("torch")
    if isinstance(source, str):
        source = _data_url_bytes(source)
    if isinstance(source, os.PathLike | bytes | bytearray | memoryview):
        name = name_of(source, "image")
        with open_file(source) as file, _decoding(name):
            if (size := size_of(file) or 0) > MAX_BYTES:
                raise InvalidInput(
                    f"{name} is {size >> 20} MiB, and the limit for an image is "
                    f"{MAX_BYTES >> 20} MiB; scale it down"
                )
            refuse_svg(file, name)
            return _from_pil(_identify(file), name)
    if isinstance(source, pil.Image):
        with _decoding("the image"):
            return _from_pil(source, "the image")
    if torch and isinstance(source, torch.Tensor):
        tensor = source.detach().cpu()
        source = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    if isinstance(source, np.ndarray):
        return _from_array(source)
    raise InvalidInput(
        "an image is a pathlib.Path, bytes, a data URL, a PIL image or an array, "
        f"not {type(source).__name__}"
    )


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


def check_size(width: int, height: int, name: str) -> None:
    if width * height > MAX_PIXELS:
        raise _too_large(f"{name} ({width} x {height})")


def orient(pixels: NDArray[Any], *, transpose: bool, flip_x: bool, flip_y: bool) -> NDArray[Any]:
    """A view that is transposed first, then flipped."""
    pixels = pixels.swapaxes(0, 1) if transpose else pixels
    return pixels[:: -1 if flip_y else 1, :: -1 if flip_x else 1]


def _too_large(name: str) -> InvalidInput:
    return InvalidInput(f"{name} has more than {MAX_PIXELS:,} pixels, the limit; scale it down")


def _data_url_bytes(url: str) -> bytes:
    header, comma, payload = url.partition(",")
    if not comma or header[:5].lower() != "data:":
        raise InvalidInput(
            f"{url!r:.60} is not a data URL; give a file as a pathlib.Path, or as "
            '"data:image/jpeg;base64,..."'
        )
    try:
        data = unquote_to_bytes(payload)
        if not header.lower().endswith(";base64"):
            return data
        # Encoders differ in line breaks, padding and the last two letters of the alphabet.
        letters = b"".join(data.split()).rstrip(b"=")
        return base64.b64decode(letters + b"=" * (-len(letters) % 4), b"-_", validate=True)
    except ValueError as error:
        raise InvalidInput(f"the data URL is not valid base64 ({error}); encode it again") from None


def _is_svg(file: BinaryIO) -> bool:
    if not size_of(file):  # Reading would use up a pipe.
        return False
    start = file.read(4096)
    file.seek(0)
    return bool(_SVG.match(start))


def _identify(file: BinaryIO) -> Image:
    """Reads only the header."""
    from PIL import Image

    Image.init()
    return Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])


@contextmanager
def _decoding(name: str) -> Iterator[None]:
    from PIL import Image, UnidentifiedImageError

    try:
        yield
    except (TenutoError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise _too_large(name) from None
    except UnidentifiedImageError:
        raise InvalidInput(
            f"{name} is cut short, or is not JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF; "
            "save it as one of those"
        ) from None
    except Exception as error:  # Each of Pillow's decoders fails in its own way.
        raise InvalidInput(f"{name} is cut short or damaged ({error}); copy it again") from error


def _from_pil(image: Image, name: str) -> Pixels:
    check_size(*image.size, name)
    image.load()
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips these at 255, which turns nearly all of them white.
        pixels = np.asarray(image)
        if isinstance(clear := image.info.get("transparency"), int):
            pixels = np.where(pixels == clear, np.uint16(65535), pixels)
        # Pillow holds the 16 bits of a PGM file in 32.
        pixels = (pixels.astype(np.uint16) if image.format == "PPM" else pixels)[..., None]
    else:
        pixels = np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))
    turn = _orientation(image)
    upright = orient(
        pixels,
        transpose=turn in (5, 6, 7, 8),
        flip_x=turn in (2, 3, 6, 7),
        flip_y=turn in (3, 4, 7, 8),
    )
    return _from_array(upright)


def _orientation(image: Image) -> object:
    try:
        return image.getexif().get(_ORIENTATION_TAG)
    except Exception:  # Damaged metadata does not spoil a picture.
        return None


def _from_array(array: NDArray[Any]) -> Pixels:
    shape = array.shape
    if array.ndim == 2:
        array = array[..., None]
    elif array.ndim == 3 and shape[2] > 4 and shape[0] in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.ndim != 3 or array.shape[2] > 4 or not array.size:
        raise InvalidInput(
            "an image's array is [height, width] or [height, width, 1 to 4 channels], "
            f"not {list(shape)}; give several images as a list"
        )
    check_size(array.shape[1], array.shape[0], "the image")
    array = _eight_bits(array)
    if array.shape[2] in (2, 4):
        ink, alpha = (255 - array[..., :-1]).astype(np.uint16), array[..., -1:]
        array = 255 - (ink * alpha + 127) // 255
    return np.array(np.broadcast_to(array, (*array.shape[:2], 3)), np.uint8, order="C")


def _eight_bits(array: NDArray[Any]) -> NDArray[Any]:
    kind = array.dtype.kind
    if array.dtype == np.uint8:
        return array
    if kind not in "biuf":
        raise InvalidInput(f"an image's array cannot hold {array.dtype}; convert it to uint8")
    white = 1 if kind in "bf" else 65535 if (kind, array.itemsize) == ("u", 2) else 255
    if not 0 <= array.min() <= array.max() <= white:
        raise InvalidInput(
            f"an image of {array.dtype} has values from 0 to {white}, not from {array.min()} to "
            f"{array.max()}; scale it, or convert it to uint8"
        )
    return np.asarray(array * np.float32(255 / white) + 0.5, np.uint8)
