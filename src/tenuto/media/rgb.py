"""A decoded picture of any mode, as upright 8-bit sRGB with nothing transparent."""

from __future__ import annotations

import io
import math
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tenuto.cancellation import raise_if_cancelled
from tenuto.errors import InvalidInput
from tenuto.media.colour import Signal

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageCms import ImageCmsTransform

Pixels = NDArray[np.uint8]
"""[height, width, 3]"""

KEPT_PIXELS = 4096 * 4096
"""A larger picture is shrunk by a whole factor, since no vision tower looks closer."""

_STRIP_PIXELS = 1 << 20
_ORIENTATION_TAG = 0x0112
_NEARLY_WHITE = 224


def shrinkage(width: int, height: int) -> int:
    return math.ceil(math.sqrt(width * height / KEPT_PIXELS))


def flatten(image: Image, signal: Signal | None = None) -> Pixels:
    """A strip at a time, so that no second copy is as large as the picture."""
    from PIL import Image

    image.load()
    (width, height), factor = image.size, shrinkage(*image.size)
    mode = "RGBA" if image.has_transparency_data else "RGB"
    profile = _from_profile(image)
    result = Image.new(mode, (math.ceil(width / factor), math.ceil(height / factor)))
    rows = max(_STRIP_PIXELS // width // factor, 1) * factor
    for top in range(0, height, rows):
        raise_if_cancelled()
        strip = image.crop((0, top, width, min(top + rows, height)))
        if strip.mode.startswith(("I", "F")):
            strip = _from_deep_grey(strip, image.format)
        converted = strip.convert(mode)
        if profile:
            colours = profile.apply(strip.convert(profile.input_mode))
            converted = Image.merge(mode, (*colours.split(), *converted.split()[3:]))
        elif signal and not signal.is_plain:
            converted = Image.fromarray(signal.to_srgb(np.asarray(converted)))
        result.paste(converted.reduce(factor), (0, top // factor))
    turn = _orientation(image)
    upright = orient(
        np.asarray(_on_background(result) if mode == "RGBA" else result),
        transpose=turn in (5, 6, 7, 8),
        flip_x=turn in (2, 3, 6, 7),
        flip_y=turn in (3, 4, 7, 8),
    )
    return np.array(upright, order="C")


def orient(pixels: NDArray[Any], *, transpose: bool, flip_x: bool, flip_y: bool) -> NDArray[Any]:
    """A view that is transposed first, then flipped."""
    pixels = pixels.swapaxes(0, 1) if transpose else pixels
    return pixels[:: -1 if flip_y else 1, :: -1 if flip_x else 1]


def eight_bits(array: NDArray[Any]) -> NDArray[np.uint8]:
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


def _from_deep_grey(strip: Image, format: str | None) -> Image:
    """Pillow's own conversion clips these at 255, which turns nearly all of them white."""
    from PIL import Image

    levels = np.asarray(strip)
    # Pillow holds the 16 bits of a PGM file in 32.
    grey = Image.fromarray(eight_bits(levels.astype(np.uint16) if format == "PPM" else levels))
    if isinstance(clear := strip.info.get("transparency"), int):
        grey.putalpha(Image.fromarray(levels != clear))
    return grey


def _from_profile(image: Image) -> ImageCmsTransform | None:
    """A profile that is damaged, or is for other channels, is ignored, as viewers ignore it."""
    from PIL import ImageCms

    if embedded := image.info.get("icc_profile"):
        with suppress(ImageCms.PyCMSError, OSError, KeyError, TypeError):
            source = ImageCms.ImageCmsProfile(io.BytesIO(embedded))
            mode = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}[source.profile.xcolor_space]
            channels = {"1": "L", "L": "L", "I": "L", "F": "L", "C": "CMYK"}
            if mode == channels.get(image.mode[0], "RGB"):
                return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    return None


def _on_background(image: Image) -> Image:
    """White, or grey if a quarter of what is drawn would vanish on white."""
    from PIL import Image

    alpha = image.getchannel("A")
    drawn = image.convert("L").histogram(alpha)
    is_pale = 4 * sum(drawn[_NEARLY_WHITE:]) > sum(drawn)
    background = Image.new("RGB", image.size, "grey" if is_pale else "white")
    background.paste(image, mask=alpha)
    return background


def _orientation(image: Image) -> object:
    try:
        return image.getexif().get(_ORIENTATION_TAG)
    except Exception:  # Damaged metadata does not spoil a picture.
        return None
