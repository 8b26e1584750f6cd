"""What makes two values the same: a typed, framed hash that is equal across processes."""

import struct
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from blake3 import blake3

from tenuto.errors import UnsupportedType

__all__ = ["digest"]


def digest(value: object) -> bytes:
    """The 32-byte canonical hash of plain data, arrays and tensors, nested in any way.

    Types differ (`1`, `1.0`, `True`, `"1"`), except that a list equals a tuple, a bytearray
    equals bytes, and a NumPy scalar equals its Python value. Dictionary order, strides and
    device do not matter.
    """
    hasher = blake3()
    try:
        _feed(hasher, value)
    except RecursionError:
        raise UnsupportedType("cannot hash a value that holds itself or nests too deeply") from None
    return hasher.digest()


def _frame(hasher: blake3, tag: bytes, payload: Any = b"") -> None:
    hasher.update(tag + len(payload).to_bytes(8, "little"))
    hasher.update(payload)


def _feed(hasher: blake3, value: object) -> None:
    # No value is a tensor unless torch is loaded, and commands that need none start faster.
    torch = sys.modules.get("torch")
    match value:
        case None:
            _frame(hasher, b"N")
        case bool():
            _frame(hasher, b"?", bytes([value]))
        case int():
            _frame(hasher, b"i", value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True))
        case float():
            _frame(hasher, b"f", struct.pack("<d", value))
        case str():
            _frame(hasher, b"s", value.encode("utf-8", "surrogatepass"))
        case bytes() | bytearray():
            _frame(hasher, b"b", value)
        case list() | tuple():
            _frame(hasher, b"[", len(value).to_bytes(8, "little"))
            for item in value:
                _feed(hasher, item)
        case Mapping():
            if not all(isinstance(key, str) for key in value):
                raise UnsupportedType("cannot hash a dictionary whose keys are not all strings")
            _frame(hasher, b"{")
            _feed(hasher, [(key, value[key]) for key in sorted(value)])
        case np.generic() if value.dtype.kind in "biuf" and value.dtype.char != "g":
            _feed(hasher, value.item())
        case np.ndarray() if not isinstance(value, np.ma.MaskedArray):
            _feed_array(hasher, value)
        case _ if torch and isinstance(value, torch.Tensor):
            _feed_tensor(hasher, value)
        case _:
            raise UnsupportedType(
                f"cannot hash a {type(value).__name__}; convert it to plain data or an array"
            )


def _feed_array(hasher: blake3, array: np.ndarray) -> None:
    # These hold pointers or padding, so equal values need not have equal bytes.
    if array.dtype.hasobject or array.dtype.kind == "V" or array.dtype.char in "gG":
        raise UnsupportedType(f"cannot hash an array of {array.dtype}; use a plain numeric dtype")
    _frame(hasher, b"A", array.dtype.str.encode())
    _feed(hasher, array.shape)
    _frame(hasher, b"b", np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _feed_tensor(hasher: blake3, tensor: Any) -> None:
    _frame(hasher, b"T", str(tensor.dtype).encode())
    data = tensor_bytes(tensor)
    _feed(hasher, tuple(tensor.shape))
    _frame(hasher, b"b", data.data)


def require_dense(tensor: Any) -> None:
    strided = sys.modules["torch"].strided
    if tensor.layout != strided or tensor.is_quantized or tensor.is_nested or tensor.is_meta:
        raise UnsupportedType("sparse, quantised, nested and meta tensors have no canonical bytes")


def tensor_bytes(tensor: Any) -> np.ndarray:
    """A tensor's elements in row-major order as host bytes, without a copy where possible."""
    require_dense(tensor)
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().reshape(-1)
    # One element counts as contiguous at any stride, but a view as bytes needs stride 1.
    flat = flat.as_strided(flat.shape, (1,))
    data: np.ndarray = flat.view(sys.modules["torch"].uint8).numpy()
    return data
