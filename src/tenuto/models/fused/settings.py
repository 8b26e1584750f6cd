"""Checked access to the values in a config.json."""

import math
from typing import Any

from tenuto.errors import InvalidInput

Settings = dict[str, Any]


class NotFusable(InvalidInput):
    """The checkpoint may be sound, but has something that the fused decoders do not compute."""


def unsupported(name: str, value: object, supported: str) -> NotFusable:
    return NotFusable(
        f"config.json has {name} = {value!r:.200}, but the fused decoder needs {supported}"
    )


def size(settings: Settings, name: str, default: int | None = None, least: int = 1) -> int:
    value = default if settings.get(name) is None else settings[name]
    if type(value) is not int or value < least:
        raise malformed(name, value, f"an integer from {least}")
    return value


def positive(settings: Settings, name: str, default: float | None = None) -> float:
    value = default if settings.get(name) is None else settings[name]
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise malformed(name, value, "a positive number")
    return float(value)


def section(settings: Settings, name: str) -> Settings:
    value = settings.get(name) or {}
    if not isinstance(value, dict):
        raise malformed(name, value, "an object")
    return value


def malformed(name: str, value: object, expected: str) -> InvalidInput:
    return InvalidInput(f"config.json has {name} = {value!r:.200}, but it must be {expected}")
