"""OpenPI's messages: msgpack, with NumPy arrays and scalars as maps that have byte-string keys."""

from typing import Any

import msgpack
import numpy as np

from tenuto.errors import InvalidInput
from tenuto.wire.arrays import from_map, to_map


def pack(message: object) -> bytes:
    return bytes(msgpack.packb(message, default=_array_to_map))


def unpack(frame: bytes | str) -> dict[str, Any]:
    """A request, with the arrays among its fields as read-only views of what was received."""
    remedy = "send a msgpack map in a binary frame, as openpi-client does"
    if isinstance(frame, str):
        raise InvalidInput(f"the message is text; {remedy}")
    try:
        message = msgpack.unpackb(frame)
    except (ValueError, msgpack.UnpackException) as error:
        cause = str(error) or type(error).__name__
        raise InvalidInput(f"the message cannot be decoded ({cause}); {remedy}") from error
    if not isinstance(message, dict):
        raise InvalidInput(f"the message is a {type(message).__name__}; {remedy}")
    return {name: _field(name, value) for name, value in message.items()}


def _array_to_map(array: object) -> dict[bytes, object]:
    if not isinstance(array, np.ndarray):
        raise TypeError(f"OpenPI cannot carry a {type(array).__name__}")
    return to_map(array)


def _field(name: str, value: object) -> object:
    try:
        if isinstance(value, list):  # Such as list(array), or a list of frames.
            return [from_map(item) for item in value]
        return from_map(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidInput(
            f"{name!s:.100} cannot be decoded ({error!s:.200}); pack arrays as openpi-client does"
        ) from error
