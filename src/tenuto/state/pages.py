"""Moves keys and values between pages and other forms: dense tensors, and stored chunks."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from tenuto.errors import CorruptSnapshot, InvalidInput
from tenuto.memory.layout import PAGE_TOKENS
from tenuto.memory.pool import PagePool, Span
from tenuto.memory.sequence import SequenceDescriptor
from tenuto.state import codec


class Place(NamedTuple):
    group: int
    layer: int


def layer_places(pool: PagePool) -> list[Place]:
    return [Place(g, layer) for g, group in enumerate(pool.groups) for layer in range(group.layers)]


def write(
    sequence: SequenceDescriptor, place: Place, keys: torch.Tensor, values: torch.Tensor
) -> None:
    """Fill one layer of the rows in flight."""
    arena = sequence.pool.arenas[place.group]
    shape = (sequence.in_flight, arena.group.heads, arena.group.head_dim)
    for tensor in (keys, values):
        if not isinstance(tensor, torch.Tensor) or tensor.shape != shape:
            found = tuple(tensor.shape) if isinstance(tensor, torch.Tensor) else type(tensor)
            raise InvalidInput(f"keys and values must be tensors of shape {shape}, not {found}")
    keys, values, done = keys.detach().permute(1, 2, 0), values.detach().transpose(0, 1), 0
    for page, rows in sequence.rows(place.group, sequence.seen, sequence.end):
        source = slice(done, done := done + rows.stop - rows.start)
        arena.keys[page, place.layer, :, :, rows] = keys[:, :, source]
        arena.values[page, place.layer, :, rows] = values[:, source]


def read(sequence: SequenceDescriptor, place: Place) -> tuple[torch.Tensor, torch.Tensor]:
    """Dense copies of one layer's visible rows, those in flight included."""
    arena = sequence.pool.arenas[place.group]
    first = sequence.first_visible(place.group, sequence.seen)
    pages = [page for page, _ in sequence.rows(place.group, first, sequence.end)]
    index = torch.tensor(pages, dtype=torch.long)
    rows = slice(first % PAGE_TOKENS, first % PAGE_TOKENS + sequence.end - first)
    keys = arena.keys[index, place.layer].permute(0, 3, 1, 2)
    values = arena.values[index, place.layer].transpose(1, 2)
    return keys.flatten(0, 1)[rows], values.flatten(0, 1)[rows]


class DenseKV:
    """Each layer's `(keys, values)`, gathered when asked for."""

    def __init__(self, sequence: SequenceDescriptor) -> None:
        self._sequence = sequence
        self._places = layer_places(sequence.pool)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, layer: int) -> tuple[torch.Tensor, torch.Tensor]:
        return read(self._sequence, self._places[layer])

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        return (read(self._sequence, place) for place in self._places)


def _rows(span: Span) -> dict[str, np.ndarray]:
    page, rows = span.page, slice(span.start, span.stop)
    arena = page.pool.arenas[page.group]
    return {
        "keys": arena.key_bits[page.id, ..., rows],
        "values": arena.value_bits[page.id, :, :, rows],
    }


def encode_span(span: Span) -> bytes:
    dtype = span.page.pool.groups[span.page.group].dtype
    tensors = {name: torch.from_numpy(bits).view(dtype) for name, bits in _rows(span).items()}
    return codec.pack({"group": span.page.group, "rows": [span.start, span.stop]}, tensors)


def decode_span(document: bytes | memoryview, pool: PagePool) -> Span:
    meta, stored = codec.unpack(document)
    match meta:
        case {"group": int(group), "rows": [int(start), int(stop)]} if (
            0 <= group < len(pool.groups) and 0 <= start < stop <= PAGE_TOKENS
        ):
            span = pool.allocate(group, start, stop)
        case _:
            raise CorruptSnapshot("a chunk of attention state does not describe rows of a page")
    dtype = pool.groups[group].dtype
    for name, target in _rows(span).items():
        raw = stored.get(name)
        if raw is None or (raw.dtype, raw.shape) != (dtype, target.shape):
            raise CorruptSnapshot(
                f"stored attention {name} are not {dtype} of shape {target.shape}; "
                "load them with the model and kv_dtype that saved them"
            )
        target[...] = raw.data.view(target.dtype).reshape(target.shape)
    return span
