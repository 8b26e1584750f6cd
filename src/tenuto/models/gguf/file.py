"""A model in one GGUF file or split among several: checked settings, and tensors on demand."""

import math
import mmap
from pathlib import Path
from typing import Any, TypeVar

import torch
from gguf import GGMLQuantizationType as Type

from tenuto.errors import InvalidInput, NotFound
from tenuto.kernels.quantised import Quantised
from tenuto.models.gguf.header import Entry, damaged, read_header
from tenuto.models.gguf.names import parts_of

Value = TypeVar("Value")

_DTYPES = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
_KINDS = {int: "an integer", float: "a number", str: "text", bool: "true or false"}


class GGUFFile:
    """In a key, `{arch}` stands for the name of the architecture."""

    def __init__(self, path: Path) -> None:
        self.path, *others = (path.with_name(name) for name in parts_of(path.name))
        if others and (missing := [each for each in (self.path, *others) if not each.exists()]):
            raise NotFound(
                f"{path} is one of {len(others) + 1} parts, and {missing[0].name} is not beside "
                "it; download them all into one folder"
            )
        self.metadata, self.tensors = read_header(self.path)
        self._join(others)
        self.arch = self.get("general.architecture", str, "")

    def has(self, key: str) -> bool:
        return self.raw(key) is not None

    def raw(self, key: str) -> Any:
        return self.metadata.get(self._spelled(key))

    def get(self, key: str, kind: type[Value], default: Value | None = None) -> Value:
        value: Any = self.raw(key) if self.has(key) else default
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind:
            raise self.malformed(key, _KINDS[kind])
        return value

    def items(self, key: str, kind: type[Value], count: int | None = None) -> list[Value]:
        items = self.raw(key)
        # The items of a list are all of one type.
        if not isinstance(items, list) or (items and type(items[0]) is not kind):
            raise self.malformed(key, f"a list, each item {_KINDS[kind]}")
        if count not in (None, len(items)):
            raise self.malformed(key, f"a list of {count} items")
        return items

    def size(self, key: str, default: int | None = None, least: int = 1) -> int:
        if (value := self.get(key, int, default)) < least:
            raise self.malformed(key, f"an integer from {least}")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        if not 0 < (value := self.get(key, float, default)) < math.inf:
            raise self.malformed(key, "a positive number")
        return value

    def malformed(self, key: str, expected: str) -> InvalidInput:
        if not self.has(key):
            return InvalidInput(f"{self.path} lacks {self._spelled(key)}; convert the model again")
        return InvalidInput(f"{self._quoted(key)}, but it must be {expected}")

    def unsupported(self, key: str, supported: str) -> InvalidInput:
        return InvalidInput(
            f"{self._quoted(key)}, but for GGUF tenuto needs {supported}; "
            "name the model in safetensors instead"
        )

    def entry(self, name: str) -> Entry:
        if name not in self.tensors:
            raise InvalidInput(f"{self.path} lacks the tensor {name}; download it again")
        return self.tensors[name]

    def read(self, name: str) -> torch.Tensor | Quantised:
        """Each tensor has a mapping of its own, which leaves memory when it is dropped."""
        path, offset, size, kind, shape = self.entry(name)
        lead = offset % mmap.ALLOCATIONGRANULARITY
        try:
            with path.open("rb") as file:
                mapping = mmap.mmap(
                    file.fileno(), lead + size, access=mmap.ACCESS_COPY, offset=offset - lead
                )
        except (OSError, ValueError) as error:
            raise InvalidInput(f"{path} changed while it was read ({error}); try again") from error
        data = torch.frombuffer(mapping, dtype=_DTYPES.get(kind, torch.uint8), offset=lead)
        data = data.view(*shape[:-1], -1)
        return data if kind in _DTYPES else Quantised(data, kind)

    def _join(self, others: list[Path]) -> None:
        if (count := self.metadata.get("split.count") or 1) != len(others) + 1:
            raise InvalidInput(
                f"{self.path} says that the model has {count!r:.20} parts, but its name does not; "
                "the parts must keep their names, such as model-00001-of-00003.gguf"
            )
        for number, path in enumerate(others, 1):
            metadata, tensors = read_header(path)
            if metadata.get("split.no") != number or tensors.keys() & self.tensors.keys():
                raise InvalidInput(f"{path} is not part {number + 1} of {self.path.name}")
            self.tensors |= tensors
        if others and self.metadata.get("split.tensors.count") != len(self.tensors):
            raise damaged(self.path, "its parts do not have the tensors that it counts")

    def _spelled(self, key: str) -> str:
        return key.replace("{arch}", str(self.metadata.get("general.architecture")))

    def _quoted(self, key: str) -> str:
        return f"{self.path} has {self._spelled(key)} = {self.raw(key)!r:.100}"
