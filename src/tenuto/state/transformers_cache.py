"""A `PagedKV` as the cache of a transformers model, for a batch of one sequence."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin

from tenuto.errors import InvalidInput
from tenuto.state import pages

if TYPE_CHECKING:
    from tenuto.state.kv import PagedKV


class PagedCache(Cache):  # type: ignore[misc]
    """It fills the rows that a `Call` has reserved, or else reserves and stages its own."""

    def __init__(self, kv: "PagedKV", order: Sequence[int] | None) -> None:
        places = pages.layer_places(kv.sequence)
        order = range(len(places)) if order is None else order
        if sorted(order) != list(range(len(places))):
            raise InvalidInput(
                f"layers must hold each number below {len(places)}, not {order!r:.80}"
            )
        super().__init__(layers=[_Layer(kv, places[number]) for number in order])
        self._kv, self._has_reserved = kv, False

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        if keys.shape[0] != 1 or layer_idx >= len(self.layers):
            raise InvalidInput(
                f"this cache holds {len(self.layers)} layers of one sequence, but the model gave "
                f"layer {layer_idx} of a batch of {keys.shape[0]}"
            )
        sequence, layer = self._kv.sequence, self.layers[layer_idx]
        if (lacking := layer.get_seq_length() + keys.shape[2] - sequence.end) > 0:
            self._has_reserved |= not sequence.in_flight
            if not self._has_reserved:
                raise InvalidInput(
                    f"the model needs {lacking} more rows than the {sequence.in_flight} that were "
                    "reserved; raise the Call's `rows`"
                )
            sequence.reserve(lacking)
        result: tuple[Tensor, Tensor] = layer.update(keys, values)
        if self._has_reserved and all(each.filled == sequence.in_flight for each in self.layers):
            sequence.advance()
            self._has_reserved = False
        return result


class _Layer(CacheLayerMixin):  # type: ignore[misc]
    supports_early_init = False

    def __init__(self, kv: "PagedKV", place: pages.Place) -> None:
        super().__init__()
        self._kv, self._place = kv, place
        self._written = range(0)
        self.is_initialized = True
        self.is_sliding = kv.pool.groups[place.group].window is not None

    @property
    def filled(self) -> int:
        """How many of the rows in flight it has written."""
        sequence = self._kv.sequence
        is_current = self._written.start == sequence.seen and self._written.stop <= sequence.end
        return len(self._written) if is_current else 0

    def lazy_initialization(self, keys: Tensor, values: Tensor) -> None:
        """The pool has the memory."""

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        sequence, start = self._kv.sequence, self.get_seq_length()
        new = range(start, start + keys.shape[2])
        pages.write(sequence, self._place, keys[0].transpose(0, 1), values[0].transpose(0, 1), new)
        self._written = range(sequence.seen, new.stop)
        held_keys, held_values = pages.read(sequence, self._place, new.stop)
        return held_keys.transpose(0, 1)[None].to(keys), held_values.transpose(0, 1)[None].to(
            values
        )

    def get_seq_length(self) -> int:
        return self._kv.sequence.seen + self.filled

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """To a mask, a sink's rows lie just before the window's."""
        end = self.get_seq_length() + query_length
        length = sum(map(len, self._kv.sequence.visible(self._place.group, end)))
        return length, end - length

    def get_max_length(self) -> int:
        return -1
