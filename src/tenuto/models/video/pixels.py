"""What transformers' PIL image processor does to an image when it does not split it."""

from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tenuto.errors import InvalidInput, import_extra
from tenuto.media.image import Pixels
from tenuto.models.hub import read_json

_LARGEST_EDGE = 4096
_LANCZOS = 1


class Preprocessing(NamedTuple):
    side: int
    """Every image ends as a square of this many pixels."""
    longest_edge: int | None
    """It is first scaled to this, in its own proportions."""
    resample: int
    levels: NDArray[np.float32]
    """[channel, 256]: each 8-bit level, rescaled and normalised."""

    @classmethod
    def read(cls, folder: Path, side: int) -> Self:
        path = folder / "processor_config.json"
        if not (settings := path.exists() and read_json(path).get("image_processor")):
            settings = read_json(path := folder / "preprocessor_config.json")
        try:
            levels = np.tile(np.arange(256.0), (3, 1))
            if settings.get("do_rescale", True):
                levels *= settings.get("rescale_factor", 1 / 255)
            levels = levels.astype(np.float32)
            if settings.get("do_normalize", True):
                levels -= np.array(settings.get("image_mean", 0.5), np.float32).reshape(-1, 1)
                levels /= np.array(settings.get("image_std", 0.5), np.float32).reshape(-1, 1)
            edge = settings["size"]["longest_edge"] if settings.get("do_resize", True) else None
            resample = settings.get("resample", _LANCZOS)
            if settings["max_image_size"]["longest_edge"] != side:
                raise ValueError(f"max_image_size is not the tower's {side} pixels")
            if resample not in range(6) or not (edge is None or (type(edge) is int and edge > 0)):
                raise ValueError("resample or size is impossible")
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InvalidInput(
                f"{path} does not describe this model's images ({error!r}); download it again"
            ) from error
        return cls(side, edge, resample, levels)

    def fit(self, pixels: Pixels) -> Pixels:
        """Each resize rounds to 8 bits, so one resize would give other pixels than these two."""
        image = import_extra("PIL.Image", "media").fromarray(pixels)
        if self.longest_edge:
            size = _scaled(image.width, image.height, self.longest_edge)
            image = image.resize(size, self.resample)
        return np.asarray(image.resize((self.side, self.side), self.resample))


def _scaled(width: int, height: int, edge: int) -> tuple[int, int]:
    def with_edge(edge: int, ratio: float, multiple: int) -> tuple[int, int]:
        short = int(edge / ratio if ratio >= 1 else edge * ratio)
        short = max(short + -short % multiple, 1)
        return (edge, short) if ratio >= 1 else (short, edge)

    width, height = with_edge(edge, width / height, 2)
    return with_edge(_LARGEST_EDGE, width / height, 1) if edge > _LARGEST_EDGE else (width, height)
