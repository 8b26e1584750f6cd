"""The shape of a page, and the address space that holds one cache group's pages."""

import heapq
import mmap
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tenuto.errors import InvalidInput

PAGE_TOKENS = 32

Rows = tuple[int, slice]
"""A page, and some rows of it."""

_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if hasattr(mmap, "MADV_HUGEPAGE") else 0)
# macOS takes MADV_DONTNEED as a hint, and frees nothing.
_FREE = "MADV_FREE_REUSABLE" if hasattr(mmap, "MADV_FREE_REUSABLE") else "MADV_DONTNEED"


@dataclass(frozen=True)
class CacheGroup:
    """Attention layers with one shape and window, whose pages are allocated on their own."""

    layers: int
    heads: int
    head_dim: int
    dtype: torch.dtype = torch.float32
    window: int | None = None
    """How many of the latest tokens these layers read; pages behind that are freed."""
    sink: int = 0
    """How many of the first tokens they read as well as the window."""

    def __post_init__(self) -> None:
        for name in ("layers", "heads", "head_dim", "window"):
            size = getattr(self, name)
            if (type(size) is not int or size < 1) and (name, size) != ("window", None):
                raise InvalidInput(f"{name} must be a positive integer, not {size!r}")
        if type(self.sink) is not int or self.sink < 0 or (self.sink and not self.window):
            raise InvalidInput(
                f"sink counts tokens from 0 up and needs a window, not {self.sink!r} with "
                f"window={self.window}"
            )
        if self.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise InvalidInput(f"dtype must be float32, float16 or bfloat16, not {self.dtype!r}")

    @cached_property
    def page_bytes(self) -> int:
        """Rounded up to the system's pages, so that each can be given back on its own."""
        size = 2 * self.layers * self.heads * self.head_dim * PAGE_TOKENS * self.dtype.itemsize
        return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


def saturate(numbers: Tensor) -> Tensor:
    """As float16. An infinite value would turn the zero weight that others give it into NaN."""
    largest = torch.finfo(torch.float16).max
    return numbers.half().clamp(-largest, largest)


class BaseArena(ABC):
    """One cache group's pages, by number. Dense keys and values are [tokens, head, head_dim]."""

    def __init__(self, group: CacheGroup) -> None:
        self.group = group
        self._untouched_from = 0
        self._given_back: list[int] = []

    @property
    def in_use(self) -> int:
        return self._untouched_from - len(self._given_back)

    def take(self) -> int:
        """The lowest page that holds no memory, which keeps huge pages densely used."""
        if self._given_back:
            return heapq.heappop(self._given_back)
        self._untouched_from += 1
        return self._untouched_from - 1

    def give_back(self, page: int) -> None:
        heapq.heappush(self._given_back, page)

    def trim(self) -> None:  # noqa: B027 (optional)
        """Free whatever `give_back` could not."""

    @abstractmethod
    def copy_page(self, source: int, target: int) -> None: ...

    @abstractmethod
    def write(self, layer: int, rows: Sequence[Rows], keys: Tensor, values: Tensor) -> None:
        """Fill these rows of one layer from dense tensors on any device."""

    @abstractmethod
    def clear(self, rows: Sequence[Rows]) -> None:
        """Set these rows to zero in every layer."""

    @abstractmethod
    def read(self, layer: int, pages: list[int]) -> tuple[Tensor, Tensor]:
        """Dense copies of one layer of whole pages."""

    @abstractmethod
    def export(self, page: int, rows: slice) -> tuple[Tensor, Tensor]:
        """Keys and values on the host, as they are stored whatever the device.

        Keys are [layer, head, head_dim, row], and values [layer, head, row, head_dim].
        """

    @abstractmethod
    def restore(self, page: int, rows: slice, keys: np.ndarray, values: np.ndarray) -> None:
        """Fill rows from the bytes of what `export` gave."""


class Arena(BaseArena):
    """Reserved address space for `capacity` pages; only those in use take real memory.

    A page is contiguous: the keys of all its layers, then their values.

        keys    [page, layer, head, head_dim, PAGE_TOKENS]
        values  [page, layer, head, PAGE_TOKENS, head_dim]
    """

    def __init__(self, group: CacheGroup, capacity: int) -> None:
        super().__init__(group)
        # The slack lets a vector load run past the last row of the last page.
        size = capacity * group.page_bytes + mmap.PAGESIZE
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
        self._mapping = mmap.mmap(-1, size, flags=flags)
        self._advise("MADV_HUGEPAGE")

        self.flat = torch.frombuffer(self._mapping, dtype=group.dtype)
        stride = group.page_bytes // group.dtype.itemsize
        half = group.layers * group.heads * group.head_dim * PAGE_TOKENS
        pages = self.flat[: capacity * stride].view(capacity, stride)
        heads = (group.layers, group.heads)
        self.keys = pages[:, :half].unflatten(1, (*heads, group.head_dim, PAGE_TOKENS))
        self.values = pages[:, half : 2 * half].unflatten(1, (*heads, PAGE_TOKENS, group.head_dim))
        self._bytes = pages.view(torch.uint8).numpy()
        # The same memory as NumPy integers, which are much quicker to slice.
        integers = torch.int32 if group.dtype.itemsize == 4 else torch.int16
        self.key_bits = self.keys.view(integers).numpy()
        self.value_bits = self.values.view(integers).numpy()

    def copy_page(self, source: int, target: int) -> None:
        # Through NumPy, since torch would wake its thread pool to compete with the kernels.
        self._bytes[target] = self._bytes[source]

    def write(self, layer: int, rows: Sequence[Rows], keys: Tensor, values: Tensor) -> None:
        if self.group.dtype == torch.float16:
            keys, values = saturate(keys), saturate(values)
        keys, values, done = keys.permute(1, 2, 0), values.transpose(0, 1), 0
        for page, each in rows:
            source = slice(done, done := done + each.stop - each.start)
            self.keys[page, layer, :, :, each] = keys[:, :, source]
            self.values[page, layer, :, each] = values[:, source]

    def clear(self, rows: Sequence[Rows]) -> None:
        for page, each in rows:
            for bits in self._bits(page, each):
                bits[...] = 0

    def read(self, layer: int, pages: list[int]) -> tuple[Tensor, Tensor]:
        index = torch.tensor(pages, dtype=torch.long)
        keys = self.keys[index, layer].permute(0, 3, 1, 2)
        return keys.flatten(0, 1), self.values[index, layer].transpose(1, 2).flatten(0, 1)

    def export(self, page: int, rows: slice) -> tuple[Tensor, Tensor]:
        keys, values = map(torch.from_numpy, self._bits(page, rows))
        return keys.view(self.group.dtype), values.view(self.group.dtype)

    def restore(self, page: int, rows: slice, keys: np.ndarray, values: np.ndarray) -> None:
        for target, source in zip(self._bits(page, rows), (keys, values), strict=True):
            target[...] = source.view(target.dtype).reshape(target.shape)

    def take(self) -> int:
        page = super().take()
        self._advise("MADV_FREE_REUSE", page * self.group.page_bytes, self.group.page_bytes)
        return page

    def give_back(self, page: int) -> None:
        """Return a page's memory to the system."""
        if not self._given_back:
            # The system would fill the hole again to rebuild a huge page.
            self._advise("MADV_NOHUGEPAGE")
        self._advise(_FREE, page * self.group.page_bytes, self.group.page_bytes)
        super().give_back(page)

    def memory(self, page: int) -> memoryview:
        return memoryview(self._bytes[page])

    def _bits(self, page: int, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        return self.key_bits[page, ..., rows], self.value_bits[page, :, :, rows]

    def _advise(self, advice: str, *extent: int) -> None:
        with suppress(AttributeError, OSError):  # Each system knows only some advice.
            self._mapping.madvise(getattr(mmap, advice), *extent)
