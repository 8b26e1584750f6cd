"""Pages on a GPU.

A GPU has no address space to reserve and fill later, so the budget is allocated once, as a slab
of slots. A slot holds one layer of one page. Cache groups that differ only in their number of
layers thus share a slab, and whatever fits the budget fits the slab.

Steps run ahead of the host, so a page can be freed and taken again while one still reads it. Every
write to the slab is therefore on the main stream. The slow part of a copy, across the bus, is on
other streams, to and from memory of its own.
"""

import math
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tenuto.memory.devices import download, free_bytes, main_stream, release_cached_memory, upload
from tenuto.memory.layout import PAGE_TOKENS, BaseArena, CacheGroup, Rows, saturate


class Slab:
    def __init__(
        self, heads: int, head_dim: int, dtype: torch.dtype, nbytes: int, copies: torch.cuda.Stream
    ) -> None:
        self._dtype, self.device = dtype, copies.device
        self._slot_shape = (2, heads, PAGE_TOKENS, head_dim)
        self._capacity = nbytes // self.slot_bytes
        self._data: Tensor | None = self._allocate()
        self._free = array("i", range(self._capacity))
        self.copies = copies
        """For copies across the bus that the host does not wait for."""
        self.exports = torch.cuda.Stream(self.device)
        """For those that it does, which must not queue behind steps as the others can."""
        self.users: dict[object, Any] = {}
        """Whatever holds the address of `data`, and must go when that does."""

    @property
    def data(self) -> Tensor:
        """[slot, keys or values, head, PAGE_TOKENS, head_dim]"""
        if self._data is None:
            self._data = self._allocate()
        return self._data

    @property
    def slot_bytes(self) -> int:
        return math.prod(self._slot_shape) * self._dtype.itemsize

    def take(self, count: int) -> list[int]:
        return [self._free.pop() for _ in range(count)]

    def give_back(self, slots: list[int]) -> None:
        self._free.extend(slots)

    def trim(self) -> None:
        if len(self._free) == self._capacity:
            self._data = None
            self.users.clear()
        for stream in torch.cuda.default_stream(self.device), self.copies:
            stream.synchronize()
        release_cached_memory()

    def _allocate(self) -> Tensor:
        # In inference mode, it would refuse every write outside that mode.
        with main_stream(self.device), torch.inference_mode(False):
            shape = (self._capacity, *self._slot_shape)
            return torch.empty(shape, dtype=self._dtype, device=self.device)


class DeviceArena(BaseArena):
    """One cache group's pages in a slab. Its copies are queued, and only `export` waits."""

    def __init__(self, group: CacheGroup, capacity: int, slab: Slab) -> None:
        super().__init__(group)
        self.slab = slab
        self.slots = np.zeros((capacity, group.layers), np.int32)
        """Where each layer of each page is."""
        self.written = np.full(capacity, None, object)
        """For each page, an event on the main stream after the last write to it."""
        self._device_slots: Tensor | None = None
        self._moved: deque[int] = deque()

    def take(self) -> int:
        page = super().take()
        self.slots[page] = self.slab.take(self.group.layers)
        if self._device_slots is not None:
            self._moved.append(page)
        return page

    def give_back(self, page: int) -> None:
        self.slab.give_back(self.slots[page].tolist())
        super().give_back(page)

    def trim(self) -> None:
        self.slab.trim()

    def device_slots(self) -> Tensor:
        """`slots` on the device, always at one address. Call it on the main stream."""
        if self._device_slots is None:
            device = self.slab.device
            self._device_slots = torch.empty(self.slots.shape, dtype=torch.int32, device=device)
            self._device_slots.copy_(upload(self.slots, device))
        if self._moved:  # Other threads may be adding to it.
            pages = np.unique([self._moved.popleft() for _ in range(len(self._moved))])
            self._device_slots[self._index(pages)] = upload(self.slots[pages], self.slab.device)
        return self._device_slots

    def copy_page(self, source: int, target: int) -> None:
        with main_stream(self.slab.device) as main:
            index = self._index(self.slots[[source, target]])
            self.slab.data[index[1]] = self.slab.data[index[0]]
            self.written[target] = main.record_event()

    def write(self, layer: int, rows: Sequence[Rows], keys: Tensor, values: Tensor) -> None:
        if not rows:
            return
        pages, counts = [page for page, _ in rows], [each.stop - each.start for _, each in rows]
        slots = np.repeat(self.slots[pages, layer], counts)
        within = np.concatenate([np.arange(each.start, each.stop) for _, each in rows])
        with main_stream(self.slab.device) as main:
            data, index = self.slab.data, self._index(np.stack([slots, within]))
            both = torch.stack([keys.to(data), values.to(data)], 1)
            data[index[0], :, :, index[1]] = saturate(both) if both.dtype == torch.float16 else both
            self.written[pages] = main.record_event()

    def read(self, layer: int, pages: list[int]) -> tuple[Tensor, Tensor]:
        # One gather of each head's tile, in the order that needs no second copy.
        heads, size = self.group.heads, self.group.head_dim
        tiles = self.slab.data.view(-1, PAGE_TOKENS * size)
        first = self.slots[pages, layer].astype(np.int64) * 2 * heads
        with main_stream(self.slab.device):
            index = self._index(np.add.outer(np.arange(2 * heads), first).ravel())
            both = tiles.index_select(0, index)
        both.record_stream(torch.cuda.current_stream(self.slab.device))
        keys, values = both.view(2, heads, len(pages) * PAGE_TOKENS, size).transpose(1, 2)
        return keys, values

    def clear(self, rows: Sequence[Rows]) -> None:
        if not rows:
            return
        pages, counts = [page for page, _ in rows], [each.stop - each.start for _, each in rows]
        slots = np.repeat(self.slots[pages], counts, axis=0)
        within = np.concatenate([np.arange(each.start, each.stop) for _, each in rows])
        with main_stream(self.slab.device) as main:
            data = self.slab.data
            # A plain 0 would be copied from the host, which waits.
            data[self._index(slots), :, :, self._index(within[:, None])] = data.new_zeros(())
            self.written[pages] = main.record_event()

    def export(self, page: int, rows: slice) -> tuple[Tensor, Tensor]:
        """It waits for the page's last write, but not for the steps queued since."""
        if written := self.written[page]:
            written.synchronize()
        with torch.cuda.stream(self.slab.exports):
            keys, values = self._gather(page)[:, :, :, rows].unbind(1)
            keys, values = (
                download(keys.transpose(2, 3).contiguous()),
                download(values.contiguous()),
            )
            self.slab.exports.record_event().synchronize()
        # Copies, so that whoever keeps them keeps no pinned memory.
        return _unpinned(keys), _unpinned(values)

    def restore(self, page: int, rows: slice, keys: np.ndarray, values: np.ndarray) -> None:
        data, group = self.slab.data, self.group
        flat = self._bring(lambda: upload(np.stack([keys, values]), data.device)).view(group.dtype)
        with main_stream(self.slab.device) as main:
            heads, slots = (group.layers, group.heads), self._index(self.slots[page])
            data[slots, 0, :, rows] = flat[0].view(*heads, group.head_dim, -1).transpose(2, 3)
            data[slots, 1, :, rows] = flat[1].view(*heads, -1, group.head_dim)
            self.written[page] = main.record_event()

    def copy_out(self, page: int, pinned: Tensor) -> None:
        """Queue a copy of a whole page into as many pinned bytes. The page may be freed at once."""
        with main_stream(self.slab.device) as main:
            layers = self._gather(page)
            self.slab.copies.wait_stream(main)
        with torch.cuda.stream(self.slab.copies):
            pinned.copy_(layers.view(torch.uint8).flatten(), non_blocking=True)
        layers.record_stream(self.slab.copies)

    def copy_in(self, page: int, pinned: Tensor) -> None:
        """Queue the way back."""
        data = self.slab.data
        flat = self._bring(lambda: pinned.to(data.device, non_blocking=True)).view(data.dtype)
        with main_stream(self.slab.device) as main:
            data[self._index(self.slots[page])] = flat.view(-1, *data.shape[1:])
            self.written[page] = main.record_event()

    def _bring(self, copy: Callable[[], Tensor]) -> Tensor:
        """Copy to the GPU while the steps already queued run, for the main stream to use next."""
        main = torch.cuda.default_stream(self.slab.device)
        with torch.cuda.stream(self.slab.copies):
            tensor = copy()
        main.wait_stream(self.slab.copies)
        tensor.record_stream(main)
        return tensor

    def _gather(self, page: int) -> Tensor:
        """A copy of a page: [layer, keys or values, head, PAGE_TOKENS, head_dim]."""
        return self.slab.data[self._index(self.slots[page])]

    def _index(self, values: np.ndarray) -> Tensor:
        return upload(values.astype(np.int64), self.slab.device)


def _unpinned(tensor: Tensor) -> Tensor:
    # Through NumPy, since torch would wake its thread pool for each page.
    return torch.from_numpy(tensor.view(torch.uint8).numpy().copy()).view(tensor.dtype)


def room_for_pages(groups: Sequence[CacheGroup], gpu: torch.device, *, buffers: bool) -> int:
    """The budget at which the slabs, and as much again for `buffers`, take all that is free."""
    return free_bytes(gpu) // max(len(set(_slot_shapes(groups))) + buffers, 1)


def _slot_shapes(groups: Sequence[CacheGroup]) -> list[tuple[int, int, torch.dtype]]:
    return [(group.heads, group.head_dim, group.dtype) for group in groups]


def device_arenas(
    groups: Sequence[CacheGroup], nbytes: int, device: torch.device
) -> tuple[DeviceArena, ...]:
    shapes, copies = _slot_shapes(groups), torch.cuda.Stream(device)
    slabs = {shape: Slab(*shape, nbytes, copies) for shape in set(shapes)}
    return tuple(
        DeviceArena(group, nbytes // group.page_bytes, slabs[shape])
        for group, shape in zip(groups, shapes, strict=True)
    )
