"""A session's inputs and outputs as msgpack, which keeps their types, or as plain JSON data.

What msgpack lacks is a map with a byte-string key that says what it is.
"""

import base64
import dataclasses
import math
import os
import sys
from collections.abc import Callable, Mapping, Sized
from types import SimpleNamespace
from typing import Any, TypeVar

import msgpack
import numpy as np
from numpy.typing import NDArray

from tenuto.errors import InvalidInput, UnsupportedType
from tenuto.media.audio import Audio
from tenuto.media.files import open_file
from tenuto.media.rgb import flatten
from tenuto.models.speech.reply import SpokenReply, Transcript
from tenuto.ops.reply import Piece, Reasoning, Reply, Scored, Scores, Usage
from tenuto.wire import arrays

MSGPACK = "application/vnd.msgpack"
MAX_NESTING = 64
MAX_BYTES = 64 * 2**20
"""The most that any server takes in one message."""

_TENSOR, _TUPLE, _OBJECT, _PIECE = b"__tensor__", b"__tuple__", b"__object__", b"__piece__"
# A message can name only these classes.
_CLASSES: dict[str, type] = {
    each.__name__: each
    for each in (Audio, Reasoning, Reply, Scored, Scores, SpokenReply, Transcript, Usage)
}

AsTensor = Callable[[NDArray[Any], str], Any]
"""Makes a tensor of an array and the name of the dtype that it had."""
Container = TypeVar("Container", bound=Sized)


class Record(tuple[Any, ...]):
    """Stands for a named tuple whose class is in another program."""

    _fields: tuple[str, ...] = ()


def pack(value: object, *, reads_files: bool = False) -> bytes:
    """With `reads_files`, a path stands for its file's bytes."""

    def default(item: Any) -> object:
        if reads_files and isinstance(item, os.PathLike):
            with open_file(item) as file:
                return file.read()
        return _packable(item)

    try:
        return bytes(msgpack.packb(value, default=default, strict_types=True))
    except InvalidInput:
        raise
    except (ValueError, OverflowError) as error:  # It nests without end, or is not Unicode.
        raise InvalidInput(f"the value cannot be sent ({error!s:.200})") from error


def unpack(data: bytes, *, max_values: int = sys.maxsize, as_tensor: AsTensor | None = None) -> Any:
    """Without `as_tensor`, a tensor comes as an array."""
    left = max_values

    def count(container: Container) -> Container:
        nonlocal left
        if (left := left - len(container)) < 0:
            raise ValueError(f"it holds over {max_values:,} values; put numbers in an array")
        return container

    def as_map(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
        return {_key(key): item for key, item in count(pairs)}

    try:
        tree = msgpack.unpackb(
            data,
            list_hook=count,
            object_pairs_hook=as_map,
            strict_map_key=False,
            max_array_len=min(len(data), max_values),
            max_map_len=min(len(data), max_values),
        )
        return _restored(tree, as_tensor, MAX_NESTING)
    except (TypeError, ValueError, OverflowError, msgpack.UnpackException) as error:
        cause = str(error) or type(error).__name__
        raise InvalidInput(f"the msgpack message cannot be decoded ({cause:.200})") from error


def plain(value: Any) -> Any:
    """For JSON: arrays are nested lists, bytes are base64, and NaN and the infinities are text."""
    match value:
        case float() if not math.isfinite(value):
            return str(value)
        case None | bool() | int() | float() | str():
            return value
        case bytes() | bytearray() | memoryview():
            return base64.b64encode(value).decode()
        case np.generic():
            return plain(np.asarray(value))
        case _ if (array := as_array(value)) is not None:
            is_json = array.dtype.kind in "biuf" and np.isfinite(array).all()
            return array.tolist() if is_json else plain(array.tolist())
        case _ if (fields := fields_of(value)) is not None:
            return plain(fields)
        case list() | tuple():
            return list(map(plain, value))
        case Mapping():
            return {str(key): plain(item) for key, item in value.items()}
    raise _unsupported(type(value).__name__)


def as_array(value: Any) -> NDArray[Any] | None:
    """Of an array, a tensor or a picture."""
    if _is_a(value, "torch", "Tensor"):
        is_narrow = value.is_floating_point() and not hasattr(np, _dtype_name(value))
        value = (value.float() if is_narrow else value).numpy(force=True)
    elif _is_a(value, "PIL.Image", "Image"):
        value = flatten(value)
    if not isinstance(value, np.ndarray):
        return None
    if not arrays.can_carry(value.dtype):
        raise _unsupported(f"array of {value.dtype}")
    return value


def fields_of(value: Any) -> dict[str, Any] | None:
    """Of a named tuple, a dataclass or a namespace."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    return vars(value) if isinstance(value, SimpleNamespace) else None


def _packable(value: Any) -> object:
    if (array := as_array(value)) is not None:
        tensor = {_TENSOR: _dtype_name(value)} if _is_a(value, "torch", "Tensor") else {}
        return arrays.to_map(array) | tensor
    if (fields := fields_of(value)) is not None:
        name = type(value).__name__
        own = name if _CLASSES.get(name) is type(value) else None
        return {_TUPLE if isinstance(value, tuple) else _OBJECT: fields, b"class": own}
    match value:
        case Piece():
            return {_PIECE: str(value), b"tokens": value.tokens}
        case np.generic() if value.dtype.kind in "biufU":
            return value.item()
        case tuple():
            return {_TUPLE: list(value)}
        case list():
            return list(value)
        case Mapping():
            return dict(value)
        case str():  # An enumeration's member.
            return str.__str__(value)
        case int() if value.bit_length() < 64:
            return int(value)
        case int():
            raise _unsupported("integer of over 64 bits")
    raise _unsupported(type(value).__name__)


def _key(key: Any) -> Any:
    """A tuple may hold no other, or keys could be made to share one hash."""
    match key:
        case {b"__tuple__": list(items)} if len(items) <= 4:
            return tuple(items)
        case dict() | list():
            raise ValueError("a key must be text, a number or a tuple of up to four of them")
    return key


def _restored(value: Any, as_tensor: AsTensor | None, levels: int) -> Any:
    def inner(item: Any) -> Any:
        return _restored(item, as_tensor, levels - 1) if isinstance(item, list | dict) else item

    if not levels:
        raise ValueError(f"it nests deeper than {MAX_NESTING} levels")
    if not isinstance(value, dict):
        return list(map(inner, value)) if isinstance(value, list) else value
    if arrays.ARRAY in value:
        array = arrays.from_map(value).copy()
        return as_tensor(array, value[_TENSOR]) if as_tensor and _TENSOR in value else array
    value = {key: inner(item) for key, item in value.items()}
    match value:
        case {b"__tuple__": list(items)}:
            return tuple(items)
        case {b"class": str(name), b"__tuple__": fields} if name in _CLASSES:
            return _CLASSES[name](**fields)
        case {b"class": str(name), b"__object__": fields} if name in _CLASSES:
            return _CLASSES[name](**fields)
        case {b"__tuple__": dict(fields)}:
            record = Record(fields.values())
            vars(record).update(_attributes(fields), _fields=tuple(map(str, fields)))
            return record
        case {b"__object__": fields}:
            return SimpleNamespace(**_attributes(fields))
        case {b"__piece__": str(text), b"tokens": tokens}:
            piece = Piece(text)
            piece.tokens = tokens
            return piece
        case {b"__npgeneric__": _, b"data": bool() | int() | float() | str() as scalar}:
            return scalar
    return value


def _attributes(fields: dict[str, Any]) -> dict[str, Any]:
    """NumPy would take an `__array_interface__` for the address of memory to read."""
    for name in fields:
        if str(name).startswith("__"):
            raise ValueError(f"a field may not be called {name!r:.80}")
    return fields


def _is_a(value: object, module: str, name: str) -> bool:
    """Only a program that has imported the module can hold one."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _unsupported(what: str) -> UnsupportedType:
    return UnsupportedType(
        f"this {what} cannot be sent; use real arrays, tensors, bytes and plain data, in lists, "
        "tuples, dictionaries and dataclasses"
    )
