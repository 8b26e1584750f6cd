"""Pages on a GPU.

A GPU has no address space to reserve and fill later, so the budget is allocated once, as a slab
of slots. A slot holds one layer of one page. Cache groups that differ only in their number of
layers thus share a slab, and whatever fits the budget fits the slab.
"""

import math
from array import array
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tenuto.memory.devices import free_bytes, upload
from tenuto.memory.layout import PAGE_TOKENS, BaseArena, CacheGroup, Rows


class Slab:
    def __init__(
        self, heads: int, head_dim: int, dtype: torch.dtype, nbytes: int, device: torch.device
    ) -> None:
        self._dtype, self.device = dtype, device
        self._slot_shape = (2, heads, PAGE_TOKENS, head_dim)
        self._capacity = nbytes // (math.prod(self._slot_shape) * dtype.itemsize)
        self._data: Tensor | None = self._allocate()
        self._free = array("i", range(self._capacity))

    @property
    def data(self) -> Tensor:
        """[slot, keys or values, head, PAGE_TOKENS, head_dim]"""
        if self._data is None:
            self._data = self._allocate()
        return self._data

    def take(self, count: int) -> list[int]:
        return [self._free.pop() for _ in range(count)]

    def give_back(self, slots: list[int]) -> None:
        self._free.extend(slots)

    def trim(self) -> None:
        if len(self._free) == self._capacity:
            self._data = None
            torch.cuda.empty_cache()

    def _allocate(self) -> Tensor:
        with torch.inference_mode(False):  # Or it would refuse every write outside that mode.
            shape = (self._capacity, *self._slot_shape)
            return torch.empty(shape, dtype=self._dtype, device=self.device)


class DeviceArena(BaseArena):
    """One cache group's pages in a slab. Its copies are queued, and only `export` waits."""

    def __init__(self, group: CacheGroup, capacity: int, slab: Slab) -> None:
        super().__init__(group)
        self.slab = slab
        self.slots = np.zeros((capacity, group.layers), np.int32)
        """Where each layer of each page is. This stays on the host; a step uploads its rows."""

    def take(self) -> int:
        page = super().take()
        self.slots[page] = self.slab.take(self.group.layers)
        return page

    def give_back(self, page: int) -> None:
        self.slab.give_back(self.slots[page].tolist())
        super().give_back(page)

    def trim(self) -> None:
        self.slab.trim()

    def gather(self, page: int) -> Tensor:
        """A copy of a page: [layer, keys or values, head, PAGE_TOKENS, head_dim]."""
        return self.slab.data[self._index(self.slots[page])]

    def scatter(self, page: int, layers: Tensor) -> None:
        self.slab.data[self._index(self.slots[page])] = layers

    def copy_page(self, source: int, target: int) -> None:
        self.scatter(target, self.gather(source))

    def write(self, layer: int, rows: Sequence[Rows], keys: Tensor, values: Tensor) -> None:
        if not rows:
            return
        counts = [each.stop - each.start for _, each in rows]
        slots = np.repeat(self.slots[[page for page, _ in rows], layer], counts)
        within = np.concatenate([np.arange(each.start, each.stop) for _, each in rows])
        data, index = self.slab.data, self._index(np.stack([slots, within]))
        data[index[0], :, :, index[1]] = torch.stack([keys.to(data), values.to(data)], 1)

    def read(self, layer: int, pages: list[int]) -> tuple[Tensor, Tensor]:
        # One gather of each head's tile, in the order that needs no second copy.
        heads, size = self.group.heads, self.group.head_dim
        tiles = self.slab.data.view(-1, PAGE_TOKENS * size)
        first = self.slots[pages, layer].astype(np.int64) * 2 * heads
        both = tiles.index_select(0, self._index(np.add.outer(np.arange(2 * heads), first).ravel()))
        keys, values = both.view(2, heads, len(pages) * PAGE_TOKENS, size).transpose(1, 2)
        return keys, values

    def clear(self, rows: Sequence[Rows]) -> None:
        if not rows:
            return
        pages, counts = [page for page, _ in rows], [each.stop - each.start for _, each in rows]
        slots = np.repeat(self.slots[pages], counts, axis=0)
        within = np.concatenate([np.arange(each.start, each.stop) for _, each in rows])
        self.slab.data[self._index(slots), :, :, self._index(within[:, None])] = 0

    def export(self, page: int, rows: slice) -> tuple[Tensor, Tensor]:
        keys, values = self.gather(page)[:, :, :, rows].unbind(1)
        return keys.transpose(2, 3).contiguous().cpu(), values.contiguous().cpu()

    def restore(self, page: int, rows: slice, keys: np.ndarray, values: np.ndarray) -> None:
        data, group = self.slab.data, self.group
        flat = upload(np.stack([keys, values]), data.device).view(group.dtype)
        heads, slots = (group.layers, group.heads), self._index(self.slots[page])
        data[slots, 0, :, rows] = flat[0].view(*heads, group.head_dim, -1).transpose(2, 3)
        data[slots, 1, :, rows] = flat[1].view(*heads, -1, group.head_dim)

    def _index(self, values: np.ndarray) -> Tensor:
        return upload(values.astype(np.int64), self.slab.device)


def room_for_pages(groups: Sequence[CacheGroup], gpu: torch.device) -> int:
    """The budget whose slabs would take all that is free."""
    return free_bytes(gpu) // max(len(set(_slot_shapes(groups))), 1)


def _slot_shapes(groups: Sequence[CacheGroup]) -> list[tuple[int, int, torch.dtype]]:
    return [(group.heads, group.head_dim, group.dtype) for group in groups]


def device_arenas(
    groups: Sequence[CacheGroup], nbytes: int, device: torch.device
) -> tuple[DeviceArena, ...]:
    shapes = _slot_shapes(groups)
    slabs = {shape: Slab(*shape, nbytes, device) for shape in set(shapes)}
    return tuple(
        DeviceArena(group, nbytes // group.page_bytes, slabs[shape])
        for group, shape in zip(groups, shapes, strict=True)
    )
