"""Moves keys and values between pages and other forms: dense tensors, and stored chunks."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import torch

from tenuto.errors import CorruptSnapshot, InvalidInput
from tenuto.memory.layout import PAGE_TOKENS, Arena, CacheGroup
from tenuto.memory.pool import PagePool, Span
from tenuto.memory.sequence import SequenceDescriptor
from tenuto.state import codec
from tenuto.store import Target


class Place(NamedTuple):
    group: int
    layer: int


def layer_places(sequence: SequenceDescriptor) -> list[Place]:
    shapes = sequence.pool.groups
    return [
        Place(group, layer) for group in sequence.groups for layer in range(shapes[group].layers)
    ]


def write(
    sequence: SequenceDescriptor,
    place: Place,
    keys: torch.Tensor,
    values: torch.Tensor,
    tokens: range | None = None,
) -> None:
    """Fill one layer of the rows in flight, or of these among them."""
    arena = sequence.pool.arenas[place.group]
    tokens = range(sequence.seen, sequence.end) if tokens is None else tokens
    shape = (len(tokens), arena.group.heads, arena.group.head_dim)
    for tensor in (keys, values):
        if not isinstance(tensor, torch.Tensor) or tensor.shape != shape:
            found = tuple(tensor.shape) if isinstance(tensor, torch.Tensor) else type(tensor)
            raise InvalidInput(f"keys and values must be tensors of shape {shape}, not {found}")
    rows = list(sequence.rows(place.group, tokens.start, tokens.stop))
    arena.write(place.layer, rows, keys.detach(), values.detach())


def read(
    sequence: SequenceDescriptor, place: Place, stop: int | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Dense copies of one layer's visible rows, with those in flight or the ones before `stop`."""
    runs = sequence.visible(place.group, sequence.end if stop is None else stop)
    parts = [_read_run(sequence, place, tokens) for tokens in runs]
    if len(parts) == 1:
        return parts[0]
    keys, values = map(torch.cat, zip(*parts, strict=True))
    return keys, values


def _read_run(
    sequence: SequenceDescriptor, place: Place, tokens: range
) -> tuple[torch.Tensor, torch.Tensor]:
    pages = [page for page, _ in sequence.rows(place.group, tokens.start, tokens.stop)]
    rows = slice(row := tokens.start % PAGE_TOKENS, row + len(tokens))
    keys, values = sequence.pool.arenas[place.group].read(place.layer, pages)
    return keys[rows], values[rows]


class DenseKV:
    """Each layer's `(keys, values)`, gathered when asked for."""

    def __init__(self, sequence: SequenceDescriptor) -> None:
        self._sequence = sequence
        self._places = layer_places(sequence)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, layer: int) -> tuple[torch.Tensor, torch.Tensor]:
        return read(self._sequence, self._places[layer])

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        return (read(self._sequence, place) for place in self._places)


def encode_span(span: Span) -> bytes:
    page = span.page
    keys, values = page.pool.arenas[page.group].export(page.id, slice(span.start, span.stop))
    meta = {"group": page.group, "rows": [span.start, span.stop]}
    return codec.pack(meta, {"keys": keys, "values": values})


def decode_span(document: bytes | memoryview, pool: PagePool) -> Span:
    meta, stored = codec.unpack(document)
    match meta:
        case {"group": int(group), "rows": [int(start), int(stop)]} if (
            0 <= group < len(pool.groups) and 0 <= start < stop <= PAGE_TOKENS
        ):
            span = pool.allocate(group, start, stop)
        case _:
            raise CorruptSnapshot("a chunk of attention state does not describe rows of a page")
    arena = pool.arenas[group]
    for name, shape in _stored_shapes(arena.group, stop - start).items():
        raw = stored.get(name)
        if raw is None or (raw.dtype, raw.shape) != (arena.group.dtype, shape):
            raise CorruptSnapshot(
                f"stored attention {name} are not {arena.group.dtype} of shape {shape}; "
                "load them with the model and kv_dtype that saved them"
            )
    arena.restore(span.page.id, slice(start, stop), stored["keys"].data, stored["values"].data)
    return span


def blank_page(size: int, pool: PagePool) -> tuple[Span, Target] | None:
    """A full page on the host is stored as it lies in memory, after a header that never varies."""
    for index, arena in enumerate(pool.arenas):
        header, nbytes = _full_page(index, arena.group)
        if isinstance(arena, Arena) and size == len(header) + nbytes:
            span = pool.allocate(index, 0, PAGE_TOKENS)
            return span, Target(header, arena.memory(span.page.id)[:nbytes])
    return None


@cache
def _full_page(index: int, group: CacheGroup) -> tuple[bytes, int]:
    shapes = _stored_shapes(group, PAGE_TOKENS).items()
    tensors = {name: torch.empty(shape, dtype=group.dtype, device="meta") for name, shape in shapes}
    header = codec.header_of({"group": index, "rows": [0, PAGE_TOKENS]}, tensors)
    return header, sum(tensor.nbytes for tensor in tensors.values())


def _stored_shapes(group: CacheGroup, rows: int) -> dict[str, tuple[int, ...]]:
    heads = (group.layers, group.heads)
    return {"keys": (*heads, group.head_dim, rows), "values": (*heads, rows, group.head_dim)}
