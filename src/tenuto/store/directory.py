"""Lists sessions in order without reading every head each time."""

from collections.abc import Iterator
from contextlib import suppress

from tenuto.errors import CorruptSnapshot
from tenuto.store.backend import HEADS, Backend
from tenuto.store.head import HeadFile, Listing


class Directory:
    """A head's key is a hash of its tenant and id, so what was once read of those stays true."""

    def __init__(self) -> None:
        self._names: dict[str, tuple[str, str]] = {}

    def listings(
        self, backend: Backend, tenant: str | None, after: str | None, batch: int | None
    ) -> Iterator[Listing]:
        """By tenant and id. Reads the heads that are new to it, then `batch` at a time."""
        keys, known = backend.names(HEADS), self._names
        read = _read(backend, [key for key in keys if key not in known])
        names = {key: known[key] for key in keys if key in known}
        self._names = names = names | {key: (each.tenant, each.id) for key, each in read.items()}
        wanted = [
            key
            for key, (owner, id) in names.items()
            if tenant in (None, owner) and (after is None or id > after)
        ]
        wanted.sort(key=names.__getitem__)
        batch = batch or len(wanted) + 1
        for start in range(0, len(wanted), batch):
            page = wanted[start : start + batch]
            read |= _read(backend, [key for key in page if key not in read])
            yield from (read[key] for key in page if key in read)


def _read(backend: Backend, keys: list[str]) -> dict[str, Listing]:
    """Leaves out what is gone, damaged or temporary."""

    def listing(key: str) -> Listing | None:
        with suppress(CorruptSnapshot):
            if data := backend.load(key).data:
                file = HeadFile.parse(key, data)
                return file.listing if file.owner is None else None
        return None

    return {key: each for key, each in zip(keys, backend.map(listing, keys), strict=True) if each}
