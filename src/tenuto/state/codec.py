"""A chunk's bytes: a safetensors document with one JSON entry in its metadata.

The safetensors package copies every tensor as it reads and does not return the metadata of a
buffer, so this module frames the format itself. The tests read its output with that package.
"""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from tenuto.errors import CorruptSnapshot
from tenuto.identity import tensor_bytes
from tenuto.store.deltas import MALFORMED

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class RawTensor(NamedTuple):
    """A tensor's bytes, still inside the buffer that they were read into."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    data: np.ndarray

    def copy(self) -> torch.Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype)
        tensor_bytes(tensor)[:] = self.data
        return tensor


def pack(meta: Any, tensors: Mapping[str, torch.Tensor]) -> bytes:
    parts = [tensor_bytes(tensor).data for tensor in tensors.values()]
    return b"".join([header_of(meta, tensors), *parts])


def header_of(meta: Any, tensors: Mapping[str, torch.Tensor]) -> bytes:
    """All that comes before the tensors' bytes."""
    header: dict[str, Any] = {"__metadata__": {"tenuto": json.dumps(meta, separators=(",", ":"))}}
    offset = 0
    for name, tensor in tensors.items():
        header[name] = {
            "dtype": DTYPE_NAMES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [offset, offset := offset + tensor.nbytes],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def unpack(document: bytes | memoryview) -> tuple[Any, dict[str, RawTensor]]:
    """Every size is checked against the bytes that are really there."""
    try:
        offset = min(8 + int.from_bytes(document[:8], "little"), len(document))
        header = json.loads(str(document[8:offset], "utf-8"))
        meta, tensors = json.loads(header.pop("__metadata__")["tenuto"]), {}
        for name, entry in header.items():
            dtype, shape = DTYPES[entry["dtype"]], tuple(entry["shape"])
            if not _is_shape(shape):
                raise ValueError(f"the shape {shape!r:.80} is impossible")
            nbytes = math.prod(shape) * dtype.itemsize
            tensors[name] = RawTensor(
                dtype, shape, np.frombuffer(document, np.uint8, nbytes, offset)
            )
            offset += nbytes
    except MALFORMED as error:
        raise CorruptSnapshot(f"a chunk is not a valid tensor document: {error}") from error
    return meta, tensors


def _is_shape(shape: tuple[Any, ...]) -> bool:
    """An empty tensor takes no bytes whatever its other sizes, so those need their own bound."""
    if len(shape) > 64 or not all(type(size) is int and size >= 0 for size in shape):
        return False
    return bool(math.prod(size or 1 for size in shape) < 2**48)
