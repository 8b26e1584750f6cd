"""Drawn scenes that differ plainly, each with a question that only it can answer."""

import math
import random
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

SIZE = 512
COLOURS = ["red", "green", "blue", "yellow", "purple", "orange", "pink", "black"]
PLACES = ["airport", "harbor", "museum", "library", "station", "hospital", "market", "castle"]
PLACES += ["school", "bridge", "garden", "stadium", "theater", "beach", "hotel", "factory"]


class Scene(NamedTuple):
    frames: list[Image.Image]
    question: str
    answer: str


def _around(radii: list[float]) -> list[tuple[float, float]]:
    turns = [2 * math.pi * i / len(radii) for i in range(len(radii))]
    return [(r * math.sin(t), -r * math.cos(t)) for r, t in zip(radii, turns, strict=True)]


def _mirrored(right: list[tuple[float, float]]) -> list[tuple[float, float]]:
    return right + [(-x, y) for x, y in reversed(right)]


def _heart(t: float) -> tuple[float, float]:
    y = 13 * math.cos(t) - 5 * math.cos(2 * t) - 2 * math.cos(3 * t) - math.cos(4 * t)
    return math.sin(t) ** 3, -y / 16


OUTLINES = {
    "circle": _around([1] * 90),
    "square": _mirrored([(0.8, -0.8), (0.8, 0.8)]),
    "triangle": _around([1] * 3),
    "star": _around([1, 0.4] * 5),
    "heart": [_heart(i * math.pi / 45) for i in range(90)],
    "cross": _mirrored([(0.3, -1), (0.3, -0.3), (1, -0.3), (1, 0.3), (0.3, 0.3), (0.3, 1)]),
    "arrow": _mirrored([(0, -1), (0.7, -0.2), (0.25, -0.2), (0.25, 1)]),
    "hexagon": _around([1] * 6),
}


def scenes(seed: int, frames: int) -> list[Scene]:
    """Eight coloured shapes and eight road signs, shuffled. Each drifts from frame to frame."""
    rng = random.Random(seed)
    centres = [SIZE / 2 + 12 * i for i in range(frames)]
    made = []
    for shape, colour in zip(OUTLINES, rng.sample(COLOURS, len(OUTLINES)), strict=True):
        images = [_shape(OUTLINES[shape], colour, centre) for centre in centres]
        made.append(Scene(images, f"What color is the {shape}?", colour))
    for place, miles in zip(rng.sample(PLACES, 8), rng.sample(range(11, 99), 8), strict=True):
        images = [_sign(f"{place.upper()}\n{miles} miles", centre) for centre in centres]
        made.append(Scene(images, f"How many miles is it to the {place}?", str(miles)))
    rng.shuffle(made)
    return made


def _shape(outline: list[tuple[float, float]], colour: str, centre: float) -> Image.Image:
    image = Image.new("RGB", (SIZE, SIZE), "white")
    points = [(centre + 170 * x, SIZE / 2 + 170 * y) for x, y in outline]
    ImageDraw.Draw(image).polygon(points, fill=colour)
    return image


def _sign(text: str, centre: float) -> Image.Image:
    image = Image.new("RGB", (SIZE, SIZE), "lightblue")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(64)
    draw.rectangle((centre - 10, 300, centre + 10, SIZE), fill="gray")
    draw.rectangle((centre - 200, 90, centre + 200, 320), "darkgreen", "white", 6)
    draw.multiline_text((centre, 205), text, "white", font, anchor="mm", align="center")
    return image
