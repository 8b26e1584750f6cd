"""A store's objects in an S3-compatible bucket, with If-Match for conditional writes."""

import os
import secrets
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta

from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError
from obstore.store import S3Store

from tenuto.errors import InvalidInput, StoreError
from tenuto.store.backend import (
    COLLECTED,
    HEADS,
    NAMES,
    TOMBSTONE,
    Entry,
    R,
    Slot,
    T,
    refuse_to_adopt,
)
from tenuto.store.records import Bytes, ChunkRef, Target

REQUESTS_AT_ONCE = 16
READ_AHEAD_BYTES = 12 * 2**20
TOMBSTONE_BYTES = len(TOMBSTONE) + 32


class Bucket:
    """See `Backend`. Credentials, region and endpoint come from the AWS_* variables."""

    def __init__(self, url: str) -> None:
        self._url = url
        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        if not bucket:
            raise InvalidInput(f"{url!r} names no bucket; write s3://bucket/prefix")
        endpoints = ("AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3")
        plain = any(os.environ.get(name, "").startswith("http://") for name in endpoints)
        self._checked = False
        with self._errors():
            self._store = S3Store(
                bucket,
                prefix=prefix.strip("/") or None,
                client_options={"allow_http": plain},
                # A turn waits on these, so give up sooner than the default three minutes.
                retry_config={"max_retries": 4, "retry_timeout": timedelta(seconds=30)},
            )
            # To a read, a bucket that does not exist looks like an empty one.
            top = self._store.list_with_delimiter()
        found = {*top["common_prefixes"], *(each["path"] for each in top["objects"])}
        if found.isdisjoint((HEADS, "lock")):
            refuse_to_adopt(url, found.intersection(COLLECTED))

    def entries(self, area: str) -> list[Entry]:
        with self._errors():
            found = [
                Entry(name, meta["size"], meta["last_modified"].timestamp())
                for page in self._store.list(area, chunk_size=1000)
                for meta in page
                if NAMES[area].fullmatch(name := meta["path"].removeprefix(f"{area}/"))
            ]
        return [entry for entry in found if area != HEADS or entry.size != TOMBSTONE_BYTES]

    def names(self, area: str) -> list[str]:
        return [entry.name for entry in self.entries(area)]

    def get(self, area: str, name: str, limit: int | None = None) -> bytes | None:
        with self._errors(), suppress(FileNotFoundError):
            result = self._store.get(f"{area}/{name}")
            if limit is not None and result.meta["size"] > limit:
                return self._store.get_range(f"{area}/{name}", start=0, end=limit).to_bytes()
            return result.bytes().to_bytes()
        return None

    def size(self, area: str, name: str) -> int | None:
        with self._errors(), suppress(FileNotFoundError):
            return self._store.head(f"{area}/{name}")["size"]
        return None

    def put(self, area: str, objects: Mapping[str, Bytes], *, durable: bool = False) -> None:
        def put_one(name: str) -> None:
            # A crash would leave the parts of a multipart upload where no listing finds them.
            self._store.put(f"{area}/{name}", bytes(objects[name]), use_multipart=False)

        if area in COLLECTED:
            self._check_conditions()  # Its `lock` also tells later engines that this is a store.
        with self._errors():
            self.map(put_one, objects)

    def copy(self, area: str, name: str, to_area: str, to_name: str) -> bool:
        with suppress(StoreError), self._errors():
            self._store.copy(f"{area}/{name}", f"{to_area}/{to_name}")
            return True
        return False

    def touch(self, area: str, name: str) -> None:
        """It would take a copy of the object."""

    def remove(self, area: str, names: Collection[str]) -> None:
        if names:
            with self._errors():
                self._store.delete([f"{area}/{name}" for name in names])

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        items = list(items)
        if len(items) < 2:
            return [function(item) for item in items]
        with ThreadPoolExecutor(REQUESTS_AT_ONCE, "tenuto-bucket") as pool:
            return list(pool.map(function, items))

    def stream(self, read: Callable[[ChunkRef], R], refs: Sequence[ChunkRef]) -> Iterator[R]:
        largest = max((ref.size for ref in refs), default=0)
        window = min(READ_AHEAD_BYTES // (largest + 1) + 1, 4 * REQUESTS_AT_ONCE)
        for start in range(0, len(refs), window):
            yield from self.map(read, refs[start : start + window])

    def fill(self, targets: Mapping[ChunkRef, Target]) -> list[ChunkRef]:
        return []  # obstore reads only into buffers of its own.

    def load(self, key: str) -> Slot:
        with self._errors(), suppress(FileNotFoundError):
            result = self._store.get(f"{HEADS}/{key}")
            tag, data = result.meta["e_tag"], result.bytes().to_bytes()
            return Slot.of(data, tag)
        return Slot(None, None)

    def swap(self, key: str, data: bytes | None, tag: str | None) -> bool:
        self._check_conditions()
        if data is None:
            data = TOMBSTONE + secrets.token_hex(16).encode()
        return self._put_if(f"{HEADS}/{key}", data, tag)

    def hold(self, area: str, name: str, data: bytes) -> None:
        self.put(area, {name: data})

    def release(self, area: str, name: str, *, remove: bool = True) -> None:
        if remove:
            with suppress(StoreError):
                self.remove(area, [name])

    def reap(self, area: str, entry: Entry, patience: float, fence: Callable[[], None]) -> None:
        if time.time() - entry.modified >= patience:
            fence()
            self.remove(area, [entry.name])

    def tidy(self) -> None:
        """A bucket's writes are durable before they are seen, and it leaves no litter."""

    def _put_if(self, path: str, data: bytes, tag: str | None) -> bool:
        with self._errors():
            try:
                self._store.put(path, data, mode="create" if tag is None else {"e_tag": tag})
            except (AlreadyExistsError, PreconditionError):
                return False
        return True

    def _check_conditions(self) -> None:
        """Some servers ignore conditions, and on those two writers would both seem to win."""
        if self._checked:
            return
        self._put_if("lock", b"", None)
        if self._put_if("lock", b"", None) or self._put_if("lock", b"", '"stale"'):
            raise StoreError(
                f"the server behind {self._url} ignores If-Match or If-None-Match, so it could "
                "lose turns; use a server that has conditional writes, or a folder"
            )
        self._checked = True

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError) as error:
            cause = str(error).partition("\n\nDebug source")[0]
            raise StoreError(
                f"cannot use {self._url}: {cause}; check that the bucket exists, and the "
                "endpoint, region and credentials in the AWS_* variables"
            ) from error
