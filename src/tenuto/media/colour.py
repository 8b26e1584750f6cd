"""Wide gamuts and HDR, brought to the sRGB that models were trained on."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

PQ, HLG = 16, 18
BT2020, DISPLAY_P3 = 9, 12
WHITE_NITS = 203
"""A sheet of paper in an HDR picture, by BT.2408."""
KNEE = 0.5
"""Light above this share of white is compressed, to leave room for highlights."""

_TO_BT709 = {
    BT2020: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    DISPLAY_P3: [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]],
}
_BT2020_LUMINANCE = np.array([0.2627, 0.678, 0.0593], np.float32)
_ROWS = 64

Light = NDArray[np.float32]


class Signal(NamedTuple):
    """How a picture's numbers stand for light, in the codes of H.273."""

    primaries: int
    transfer: int

    @property
    def is_plain(self) -> bool:
        return self.primaries not in _TO_BT709 and self.transfer not in (PQ, HLG)

    def to_srgb(self, pixels: NDArray[Any]) -> NDArray[np.uint8]:
        """From [height, width, RGB or RGBA] of 8 or 16 bits."""
        result = np.empty(pixels.shape, np.uint8)
        for top in range(0, len(pixels), _ROWS):
            rows = pixels[top : top + _ROWS] / np.float32(np.iinfo(pixels.dtype).max)
            rows[..., :3] = _srgb_signal(self._light(rows[..., :3]).clip(0, 1))
            result[top : top + _ROWS] = rows * 255 + 0.5
        return result

    def _light(self, signal: Light) -> Light:
        """Linear, in sRGB's primaries, with white at 1."""
        light = {PQ: _pq_light, HLG: _hlg_light}.get(self.transfer, _srgb_light)(signal)
        if matrix := _TO_BT709.get(self.primaries):
            light = light @ np.array(matrix, np.float32).T
        return _tone_map(light) if self.transfer in (PQ, HLG) else light


def _pq_light(signal: Light) -> Light:
    root = signal ** (32 / 2523)
    share = (root - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * root)
    light: Light = share ** (16384 / 2610) * (10_000 / WHITE_NITS)
    return light


def _hlg_light(signal: Light) -> Light:
    """As BT.2100's display of 1,000 nits shows it."""
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene = np.where(signal <= 0.5, signal**2 / 3, bright)
    light: Light = scene * (scene @ _BT2020_LUMINANCE)[..., None] ** 0.2 * (1000 / WHITE_NITS)
    return light


def _tone_map(light: Light) -> Light:
    """The three channels are scaled alike, which keeps the hue."""
    peak = light.max(axis=-1, keepdims=True).clip(KNEE)
    excess = (peak - KNEE) / (1 - KNEE)
    mapped: Light = light * (KNEE + (1 - KNEE) * excess / (1 + excess)) / peak
    return mapped


def _srgb_light(signal: Light) -> Light:
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _srgb_signal(light: Light) -> Light:
    return np.where(light <= 0.0031308, light * 12.92, 1.055 * light ** (1 / 2.4) - 0.055)
