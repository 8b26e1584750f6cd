"""A store's objects in an S3-compatible bucket, with If-Match for conditional writes."""

import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from http import HTTPStatus
from itertools import chain
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError
from obstore.exceptions import AlreadyExistsError, BaseError, GenericError, PreconditionError

from tenuto.errors import InvalidInput, StoreError
from tenuto.store.backend import (
    CHUNKS,
    COLLECTED,
    HEADS,
    NAMES,
    OWNERS,
    PREFIXES,
    TOMBSTONE,
    TOMBSTONE_BYTES,
    Entry,
    R,
    Slot,
    T,
    refuse_to_adopt,
)
from tenuto.store.lease import Lease
from tenuto.store.records import Bytes, ChunkRef, Target, batches, checksum
from tenuto.store.s3_settings import S3Settings
from tenuto.store.threads import side_by_side

REQUESTS_AT_ONCE = 128
READ_AHEAD_BYTES = 128 * 2**20
PIECE_BYTES = 2**20
STALLED_TRIES = 3


class Bucket:
    """See `Backend`."""

    # An upload that outlasts the read timeout is given up, and these share the link.
    batch_bytes = 32 * 2**20

    def __init__(self, url: str) -> None:
        self._url = url
        self.name, _, prefix = url.removeprefix("s3://").partition("/")
        if not self.name:
            raise InvalidInput(f"{url!r} names no bucket; write s3://bucket/prefix")
        self._prefix = prefix.strip("/")
        self._helpers = threading.Semaphore(REQUESTS_AT_ONCE - 1)
        self._checking = threading.Lock()
        self._checked = False
        self._leases: dict[str, Lease] = {}
        with self.errors():
            self._settings = S3Settings()
            self._store = self._settings.store(self.name, self._prefix)
            # To a read, a bucket that does not exist looks like an empty one.
            top = self._store.list_with_delimiter()
        found = {*top["common_prefixes"], *(each["path"] for each in top["objects"])}
        self._has_lock = "lock" in found
        if found.isdisjoint((HEADS, "lock")):
            refuse_to_adopt(url, found.intersection(COLLECTED))

    @cached_property
    def client(self) -> Any:
        """boto3's, for the requests that obstore lacks. Its keys are those of `key_of`."""
        return self._settings.client()

    def key_of(self, path: str) -> str:
        return f"{self._prefix}/{path}".removeprefix("/")

    def space(self) -> None:
        return None

    def entries(self, area: str) -> list[Entry]:
        found = (entry for entry, _ in self._list(area))
        return [entry for entry in found if area != HEADS or entry.size != TOMBSTONE_BYTES]

    def _list(self, area: str) -> list[tuple[Entry, str | None]]:
        """With their tags."""
        with self.errors():
            return [
                (Entry(name, meta["size"], meta["last_modified"].timestamp()), meta["e_tag"])
                for page in self._store.list(area, chunk_size=1000)
                for meta in page
                if NAMES[area].fullmatch(name := meta["path"].removeprefix(f"{area}/"))
            ]

    def names(self, area: str) -> list[str]:
        return [entry.name for entry in self.entries(area)]

    def get(self, area: str, name: str, limit: int | None = None) -> bytes | None:
        with self.errors(), suppress(FileNotFoundError):
            result = self._store.get(f"{area}/{name}")
            if limit is not None and result.meta["size"] > limit:
                return self._store.get_range(f"{area}/{name}", start=0, end=limit).to_bytes()
            return result.bytes().to_bytes()
        return None

    def size(self, area: str, name: str) -> int | None:
        with self.errors(), suppress(FileNotFoundError):
            return self._store.head(f"{area}/{name}")["size"]
        return None

    def put(self, area: str, objects: Mapping[str, Bytes], *, durable: bool = False) -> None:
        def put_one(name: str) -> None:
            # A crash would leave the parts of a multipart upload where no listing finds them.
            self._store.put(f"{area}/{name}", bytes(objects[name]), use_multipart=False)

        if area in COLLECTED:
            self._check_conditions()  # Its `lock` also tells later engines that this is a store.
        with self.errors():
            self.map(put_one, objects)

    def copy(self, area: str, name: str, to_area: str, to_name: str) -> bool:
        with suppress(StoreError), self.errors():
            self._store.copy(f"{area}/{name}", f"{to_area}/{to_name}")
            return True
        return False

    def touch(self, area: str, name: str) -> None:
        """It would take a copy of the object."""

    def remove(self, area: str, names: Collection[str]) -> None:
        if names:
            with self.errors():
                _despite_stalls(partial(self._store.delete, [f"{area}/{name}" for name in names]))

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return side_by_side(function, items, self._helpers)

    def stream(self, read: Callable[[ChunkRef], R], refs: Sequence[ChunkRef]) -> Iterator[R]:
        for batch in batches(refs, READ_AHEAD_BYTES):
            yield from self.map(read, batch)

    def fill(self, targets: Mapping[ChunkRef, Target]) -> list[ChunkRef]:
        refs = [ref for ref in targets if ref.name]
        whole = self.map(lambda ref: self._fill_one(ref, targets[ref]), refs)
        return [ref for ref, is_whole in zip(refs, whole, strict=True) if is_whole]

    def _fill_one(self, ref: ChunkRef, target: Target) -> bool:
        """Piece by piece, so that many large pages under way take little memory."""
        header, filled = bytearray(), 0
        with self.errors(), suppress(FileNotFoundError):
            result = self._store.get(f"{CHUNKS}/{ref.name}")
            if result.meta["size"] != ref.size:
                return False
            for data in result.stream(PIECE_BYTES):
                piece = memoryview(data)
                cut = len(target.header) - len(header)
                header += piece[:cut]
                rows = piece[cut:]
                target.memory[filled : (filled := filled + len(rows))] = rows
            return header == target.header and checksum(target.memory, header) == ref.digest
        return False

    def load(self, key: str) -> Slot:
        with self.errors(), suppress(FileNotFoundError):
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
        if area == OWNERS:
            self._leases[name] = Lease(self._renew_owner, name)

    def _renew_owner(self, name: str) -> None:
        self.put(OWNERS, {name: b""})

    def release(self, area: str, name: str, *, remove: bool = True) -> None:
        if lease := self._leases.pop(name, None):
            lease.end()
        if remove:
            with suppress(StoreError):
                self.remove(area, [name])

    def reap(self, area: str, entry: Entry, patience: float, fence: Callable[[], None]) -> None:
        if time.time() - entry.modified >= patience:
            fence()
            self.remove(area, [entry.name])

    def remove_tombstones(self, before: float) -> None:
        """They stay on a server that would ignore the condition, and so could delete a session."""
        old = {
            f"{HEADS}/{entry.name}": tag
            for entry, tag in self._list(HEADS)
            if entry.size == TOMBSTONE_BYTES and entry.modified < before and tag
        }
        if old and self._deletes_on_condition:
            self.map(lambda path: self._delete_if(path, old[path]), old)

    def remove_leftovers(self, key: str, writers: Collection[str]) -> None:
        """With versioning, a bucket keeps what was replaced or removed."""
        if self.size(HEADS, key) is None and not self._has_lock:
            return  # Nothing was ever written.
        with self.errors():
            # Asking the bucket itself would take a permission of its own.
            if "VersionId" not in self.client.head_object(
                Bucket=self.name, Key=self.key_of("lock")
            ):
                return
            starts = [f"{HEADS}/{key}", f"{PREFIXES}/", *(f"{CHUNKS}/{each}" for each in writers)]
            self.map(self._remove_version, chain.from_iterable(map(self._old_versions, starts)))

    def _old_versions(self, start: str) -> list[dict[str, Any]]:
        listing = self.client.get_paginator("list_object_versions")
        pages = listing.paginate(Bucket=self.name, Prefix=self.key_of(start))
        return [each for page in pages for each in page.get("Versions", ()) if not each["IsLatest"]]

    def _remove_version(self, version: dict[str, Any]) -> None:
        self.client.delete_object(
            Bucket=self.name, Key=version["Key"], VersionId=version["VersionId"]
        )

    def tidy(self) -> None:
        """A bucket's writes are durable before they are seen, and it leaves no litter."""

    def _put_if(self, path: str, data: bytes, tag: str | None) -> bool:
        mode: Any = "create" if tag is None else {"e_tag": tag}
        with self.errors():
            try:
                _despite_stalls(partial(self._store.put, path, data, mode=mode))
            except (AlreadyExistsError, PreconditionError):
                return False
        return True

    def _delete_if(self, path: str, tag: str) -> int:
        """The HTTP status. A refusal is no error: the object has changed, or can wait."""
        with self.errors():
            try:
                answer = self.client.delete_object(
                    Bucket=self.name, Key=self.key_of(path), IfMatch=tag
                )
            except ClientError as error:
                answer = error.response
        return int(answer["ResponseMetadata"]["HTTPStatusCode"])

    @cached_property
    def _deletes_on_condition(self) -> bool:
        name = secrets.token_hex(16)  # An owner's name, which is collected if this stops midway.
        self.put(OWNERS, {name: b""})
        status = self._delete_if(f"{OWNERS}/{name}", '"stale"')
        survived = self.size(OWNERS, name) is not None
        self.remove(OWNERS, [name])
        return survived and status == HTTPStatus.PRECONDITION_FAILED

    def _check_conditions(self) -> None:
        """Some servers ignore conditions, and on those two writers would both seem to win."""
        with self._checking:
            if self._checked:
                return
            if not self._has_lock:
                self._put_if("lock", b"", None)
                self._has_lock = True
            if self._put_if("lock", b"", None) or self._put_if("lock", b"", '"stale"'):
                raise StoreError(
                    f"the server behind {self._url} ignores If-Match or If-None-Match, so it "
                    "could lose turns; use a server that has conditional writes, or a folder"
                )
            self._checked = True

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except (BaseError, BotoCoreError, ClientError, OSError) as error:
            cause = str(error).partition("\n\nDebug source")[0]
            raise StoreError(
                f"cannot use {self._url}: {cause}; check that the bucket exists, and the "
                "endpoint, region and credentials in the AWS_* variables or ~/.aws"
            ) from error


def _despite_stalls(request: Callable[[], object]) -> None:
    """obstore repeats no deletion or conditional write that timed out. Ours are safe to repeat."""
    for _ in range(STALLED_TRIES - 1):
        try:
            request()
            return
        except GenericError as error:
            if "kind: Timeout" not in str(error):
                raise
    request()
