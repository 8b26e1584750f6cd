"""Layers of a transformers cache whose keys and values are rows of pool pages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import cache_utils

from tenuto.kernels.batch import Segment
from tenuto.memory.layout import PAGE_TOKENS, BaseArena, CacheGroup
from tenuto.memory.sequence import pages_for
from tenuto.state.pages import Place

# By exact class, since a subclass may keep or return other rows.
_PLAIN = {cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer}
_HYBRID = {
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
}


class Paging(NamedTuple):
    groups: tuple[CacheGroup, ...]
    places: Mapping[int, Place]
    """For each paged layer, by its index in the transformers cache."""

    def attach(self, layers: list[Any], arenas: Sequence[BaseArena], segment: Segment) -> None:
        """Make these layers of a cache read and write the segment's pages."""
        for index, place in self.places.items():
            layer = layers[index]
            if not isinstance(layer, _PagedLayer):
                paged: Any = _paged_class(layer.__class__)
                fields, layer = vars(layer), object.__new__(paged)
                vars(layer).update(fields)
                layers[index] = layer
            table = segment.tables[place.group]
            layer.rows = Rows(arenas[place.group], place.layer, table, segment.absent(table))
            layer.cumulative_length = segment.start


def is_attention_only(layers: Sequence[Any]) -> bool:
    return all(type(layer) in _PLAIN or type(layer).__name__ == "DummyLayer" for layer in layers)


def plan_paging(layers: Sequence[Any], dtype: torch.dtype | None) -> Paging:
    """Cache groups for the layers of a cache that has been used."""
    # Recurrent state goes back to a checkpoint, whose window must still have its rows.
    frees_pages = is_attention_only(layers)
    members: dict[tuple[int, int, torch.dtype, int | None], list[int]] = {}
    for index, layer in enumerate(layers):
        if type(layer) in _PLAIN | _HYBRID and layer.keys is not None:
            _, heads, _, width = map(max, layer.keys.shape, layer.values.shape)
            window = layer.sliding_window if layer.is_sliding and frees_pages else None
            members.setdefault((heads, width, dtype or layer.keys.dtype, window), []).append(index)
    groups = tuple(CacheGroup(len(indices), *shape) for shape, indices in members.items())
    places = {
        index: Place(group, layer)
        for group, indices in enumerate(members.values())
        for layer, index in enumerate(indices)
    }
    return Paging(groups, places)


@dataclass
class Rows:
    """One layer of a sequence's pages. Dense tensors are `[1, heads, tokens, head_dim]`."""

    arena: BaseArena
    layer: int
    table: Sequence[int]
    absent: int
    """How many pages before the table's first were freed."""

    def extend(self, first: int, start: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Write rows from position `start` on, and read back all from position `first` on."""
        end, group = start + keys.shape[2], self.arena.group
        pages = list(self.table[first // PAGE_TOKENS - self.absent : pages_for(end) - self.absent])
        base = first - first % PAGE_TOKENS
        rows = [
            (page, slice(max(start - at, 0), min(end - at, PAGE_TOKENS)))
            for at, page in zip(range(base, end, PAGE_TOKENS), pages, strict=True)
            if at + PAGE_TOKENS > start
        ]

        # Latent attention's keys and values differ in shape, so the smaller is padded.
        def padded(new: Tensor) -> Tensor:
            missing = 0, group.head_dim - new.shape[3], 0, group.heads - new.shape[1]
            return pad(new[0].transpose(0, 1), missing)

        def like(new: Tensor, stored: Tensor) -> Tensor:
            found = stored[first - base : end - base, : new.shape[1], : new.shape[3]]
            return found.transpose(0, 1)[None].contiguous().to(new.dtype)

        self.arena.write(self.layer, rows, padded(keys), padded(values))
        all_keys, all_values = self.arena.read(self.layer, pages)
        return like(keys, all_keys), like(values, all_values)


class _PagedLayer:
    """Replaces only a layer's storage. Masks and any recurrent state stay its own class's."""

    rows: Rows
    cumulative_length: int
    is_sliding: bool
    sliding_window: int

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.cumulative_length
        first = max(start - self.sliding_window + 1, 0) if self.is_sliding else 0
        self.cumulative_length += keys.shape[2]
        return self.rows.extend(first, start, keys, values)

    def get_seq_length(self) -> int:
        return self.cumulative_length


@cache
def _paged_class(base: type) -> type:
    return type(f"Paged{base.__name__}", (_PagedLayer, base), {})
