"""OpenPI's messages: msgpack, with NumPy arrays and scalars as maps that have byte-string keys."""

import math
import re
from typing import Any

import msgpack
import numpy as np

from tenuto.errors import InvalidInput

# No objects, records or complex numbers. The length is bounded since a scalar allocates it.
_DTYPE = re.compile(r"[<>|=]?[biufSU]\d{1,6}")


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
    return {
        b"__ndarray__": True,
        b"data": array.tobytes(),
        b"dtype": array.dtype.str,
        b"shape": array.shape,
    }


def _field(name: str, value: object) -> object:
    try:
        if isinstance(value, list):  # Such as list(array), or a list of frames.
            return [_from_map(item) for item in value]
        return _from_map(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidInput(
            f"{name!s:.100} cannot be decoded ({error!s:.200}); pack arrays as openpi-client does"
        ) from error


def _from_map(value: object) -> object:
    if not isinstance(value, dict) or not (b"__ndarray__" in value or b"__npgeneric__" in value):
        return value
    data, dtype, shape = value.get(b"data"), value.get(b"dtype"), value.get(b"shape")
    if not isinstance(dtype, str) or not _DTYPE.fullmatch(dtype):
        raise ValueError(f"the dtype {dtype!r} is not a number or a string")
    if b"__npgeneric__" in value:
        if not isinstance(data, bool | int | float | str | bytes):
            raise ValueError("a scalar's data must be one value")
        return np.array(data, dtype)[()]
    if not isinstance(data, bytes) or not isinstance(shape, list) or len(shape) > 32:
        raise ValueError("an array needs bytes as its data and a list as its shape")
    if not all(type(side) is int and side >= 0 for side in shape):
        raise ValueError(f"{shape} is not a shape")
    if len(data) != math.prod(shape) * np.dtype(dtype).itemsize:
        raise ValueError(f"{len(data)} bytes are not {dtype} of shape {shape}")
    return np.frombuffer(data, dtype).reshape(shape)
