"""NumPy arrays and scalars in msgpack, as OpenPI has them: maps that have byte-string keys."""

import math
import re
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

ARRAY, SCALAR = b"__ndarray__", b"__npgeneric__"

# No objects, records or complex numbers. The length is bounded since a scalar allocates it.
_DTYPE = re.compile(r"[<>|=]?[biufSU]\d{1,6}")
_MOST_EMPTY_ROWS = 2**16
"""They take no bytes to send, but a list each to read."""


def can_carry(dtype: np.dtype[Any]) -> bool:
    return bool(_DTYPE.fullmatch(dtype.str))


def to_map(array: NDArray[Any]) -> dict[bytes, object]:
    shape = list(array.shape)
    return {ARRAY: True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": shape}


def from_map(value: object) -> Any:
    """A read-only view of an array's map; anything else as it is. A bad map raises."""
    if not isinstance(value, dict) or not (ARRAY in value or SCALAR in value):
        return value
    data, dtype, shape = value.get(b"data"), value.get(b"dtype"), value.get(b"shape")
    if not isinstance(dtype, str) or not _DTYPE.fullmatch(dtype):
        raise ValueError(f"the dtype {dtype!r} is not a number or a string")
    if SCALAR in value:
        if not isinstance(data, bool | int | float | str | bytes):
            raise ValueError("a scalar's data must be one value")
        return np.array(data, dtype)[()]
    if not isinstance(data, bytes) or not isinstance(shape, list) or len(shape) > 32:
        raise ValueError("an array needs bytes as its data and a list as its shape")
    if not all(type(side) is int and side >= 0 for side in shape):
        raise ValueError(f"{shape} is not a shape")
    if len(data) != math.prod(shape) * np.dtype(dtype).itemsize:
        raise ValueError(f"{len(data)} bytes are not {dtype} of shape {shape}")
    if not data and math.prod(takewhile(bool, shape)) > _MOST_EMPTY_ROWS:
        raise ValueError(f"the shape {shape} has over {_MOST_EMPTY_ROWS:,} empty rows")
    return np.frombuffer(data, dtype).reshape(shape)
