"""A robot's attention pages, as the DiT reads and writes them."""

from collections.abc import Sequence

from torch import Tensor

from tenuto.memory.sequence import pages_for
from tenuto.models.dreamzero.layers import KeysValues
from tenuto.state import PagedKV


class BranchCaches:
    """The caches of all guidance branches, which hold equally many rows.

    A pass's rows are written only if the caches have rows in flight for them, as in a prefill.
    A denoising step's noisy rows never take a page.
    """

    def __init__(self, caches: Sequence[PagedKV]) -> None:
        self._caches = caches

    def join(self, layer: int, keys: Tensor, values: Tensor, /) -> KeysValues:
        sequences = [cache.sequence for cache in self._caches]
        (arena,) = sequences[0].pool.arenas
        kept, tokens = sequences[0].seen, keys.shape[1]
        pages: list[int] = []
        for sequence, *rows in zip(sequences, keys, values, strict=True):
            if sequence.in_flight:
                arena.write(layer, list(sequence.rows(0, kept, sequence.end)), *rows)
            # Reading the last page over and over leaves room for the new rows, with no second copy.
            (held,) = sequence.block_ids()
            pages += held + held[-1:] * (pages_for(kept + tokens) - len(held))

        def followed_by(dense: Tensor, new: Tensor) -> Tensor:
            joined = dense.view(len(new), -1, *new.shape[2:])[:, : kept + tokens]
            joined[:, kept:] = new
            return joined

        dense_keys, dense_values = arena.read(layer, pages)
        return followed_by(dense_keys, keys), followed_by(dense_values, values)
