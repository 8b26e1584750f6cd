"""What one GGUF file says that it holds."""

import struct
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType
from numpy.typing import DTypeLike, NDArray

from tenuto.errors import InvalidInput, NotFound
from tenuto.models.gguf.names import MAGIC

FLOATS = (GGMLQuantizationType.F32, GGMLQuantizationType.F16, GGMLQuantizationType.BF16)

_LENGTH = struct.Struct("<Q")
_MOST_ENTRIES = 2**16
"""Of keys, and of tensors. Real files have up to a few thousand."""
_MOST_ITEMS = 2**22


class Entry(NamedTuple):
    """Where a tensor lies."""

    path: Path
    offset: int
    size: int
    type: GGMLQuantizationType
    shape: tuple[int, ...]
    """In PyTorch's order, which is the reverse of the file's."""


def read_header(path: Path) -> tuple[dict[str, Any], dict[str, Entry]]:
    """Its metadata and its tensors. None of the file stays mapped."""
    try:
        _check_start(path)
        reader = _Reader(path)
        metadata = {key: reader.value(key) for key in reader.fields}
    except InvalidInput:
        raise
    except OSError as error:
        raise NotFound(f"cannot read {path}: {error.strerror}") from error
    except (EOFError, struct.error) as error:
        raise InvalidInput(
            f"{path} is cut short or damaged: it lists more than its {path.stat().st_size:,} "
            "bytes hold; download it again"
        ) from error
    except (ValueError, KeyError, IndexError, OverflowError) as error:
        raise damaged(path, str(error)) from error
    return metadata, {
        each.name: Entry(
            path, each.data_offset, each.n_bytes, each.tensor_type, tuple(each.shape.tolist()[::-1])
        )
        for each in reader.tensors
    }


def damaged(path: Path, cause: str) -> InvalidInput:
    return InvalidInput(f"{path} is damaged ({cause:.200}); download it again")


def _check_start(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(24)
    if start.startswith(b"version https://git-lfs"):
        raise InvalidInput(f"{path} is only Git LFS's pointer to a file; run `git lfs pull`")
    if not start.startswith(MAGIC):
        found = f"begins with {start[:16]!r}" if start else "is empty"
        raise InvalidInput(f"{path} is not a GGUF file: it {found}; download it again")
    version, tensors, keys = struct.unpack("<4xIQQ", start)
    if version in (2 << 24, 3 << 24):
        raise InvalidInput(f"{path} is for big-endian machines; take the ordinary file")
    if version not in (2, 3):
        raise InvalidInput(f"{path} is in version {version} of GGUF, and tenuto reads 2 and 3")
    if max(tensors, keys) > _MOST_ENTRIES:
        raise damaged(path, f"it lists {tensors:,} tensors and {keys:,} keys")


class _Reader(gguf.GGUFReader):
    """gguf's own reads past a file's end, and makes NumPy arrays for each item of a list, which
    takes many seconds and half a gigabyte for a vocabulary."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lists: dict[int, list[Any]] = {}
        """By the id of the part that stands for each in its field."""
        super().__init__(path)

    def value(self, key: str) -> Any:
        field = self.fields[key]
        if field.types[0] == GGUFValueType.ARRAY:
            return self._lists[id(field.parts[-1])]
        if field.types[0] == GGUFValueType.FLOAT32:
            return float(str(field.parts[-1][0]))  # 0.6 as it was typed, and not 0.60000002.
        return field.contents()

    def _get(
        self, offset: int, dtype: DTypeLike, count: int = 1, override_order: Any = None
    ) -> NDArray[Any]:
        if int(offset) + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise EOFError
        return np.frombuffer(self.data, dtype, int(count), int(offset))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count = struct.unpack_from("<IQ", self.data.data, orig_offs)
        if kind == GGUFValueType.STRING:
            items, end = self._strings(orig_offs + 12, count)
        elif (dtype := self.gguf_scalar_to_np.get(kind)) and count <= _MOST_ITEMS:
            numbers = self._get(orig_offs + 12, dtype, count)
            items, end = numbers.tolist(), orig_offs + 12 + numbers.nbytes
        else:
            raise ValueError(f"it has a list of {count:,} items of type {kind}")
        part = self._get(orig_offs, np.uint8, end - orig_offs)
        self._lists[id(part)] = items
        return part.nbytes, [part], [0], [GGUFValueType.ARRAY, GGUFValueType(kind)]

    def _strings(self, at: int, count: int) -> tuple[list[Any], int]:
        if count > _MOST_ITEMS:
            raise ValueError(f"it has a list of {count:,} strings")
        data, items = self.data.data, []
        for _ in range(count):
            start = at + _LENGTH.size
            at = start + _LENGTH.unpack_from(data, at)[0]
            if at > len(data):
                raise EOFError
            items.append(str(data[start:at], "utf-8"))
        return items, at

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        for field in fields:
            *_, sizes, (number,), _ = field.parts
            if not (0 < len(sizes) <= 4 and sizes.all()):
                raise ValueError(f"{field.name} has the shape {sizes[:5].tolist()}")
            if not _can_dequantise(number):
                known = {each.value: each.name for each in GGMLQuantizationType}
                raise InvalidInput(
                    f"{self._path} has {field.name} in type {known.get(number, number)}, which "
                    "the gguf package cannot dequantise; take another quantisation, such as Q4_K_M"
                )
        super()._build_tensors(int(start_offs), fields)


def _can_dequantise(number: int) -> bool:
    return number in FLOATS or number in gguf.quants._type_traits
