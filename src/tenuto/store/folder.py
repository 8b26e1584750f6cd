"""A store's objects as files, with `flock` for conditional writes and for signs of life."""

import fcntl
import os
import secrets
import shutil
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from io import FileIO
from pathlib import Path
from typing import IO, BinaryIO

from tenuto.errors import NotFound, StoreError
from tenuto.store.backend import (
    CHUNKS,
    COLLECTED,
    HEADS,
    NAMES,
    NONCE,
    SERVER,
    TOMBSTONE_BYTES,
    Entry,
    NotSwapped,
    R,
    Slot,
    Space,
    T,
    refuse_to_adopt,
)
from tenuto.store.disk import disk_errors, is_full, sync, sync_folder
from tenuto.store.records import Bytes, ChunkRef, Target, checksum
from tenuto.store.threads import side_by_side

STAGING = "staging"
STAGING_SECONDS = 3600
ABANDONED_SECONDS = 60
# The lock is held for a rename or a listing, so a holder that takes this long has been stopped.
LOCK_SECONDS = 20.0
# Once one wait has run out, the calls that queued behind it do not each wait as long again.
STUCK_LOCK_SECONDS = 0.2
BYTES_WORTH_A_THREAD = 4 * 2**20


def _advise(file: BinaryIO, advice: str) -> None:
    with suppress(AttributeError, OSError):  # Not every system takes advice.
        os.posix_fadvise(file.fileno(), 0, 0, getattr(os, advice))


class Folder:
    """See `Backend`."""

    batch_bytes = 4 * 2**20

    def __init__(self, root: Path, *, sync: bool, create: bool) -> None:
        self.root = root.expanduser().absolute()
        self._sync = sync
        self._areas = {area: self.root / area for area in (*NAMES, STAGING)}
        self._held: dict[str, BinaryIO] = {}
        self._lock_is_stuck = False
        with disk_errors(self.root):
            if not create and not self._areas[HEADS].is_dir():
                raise NotFound(f"there is no store at {self.root}; give the folder that holds one")
            needed = [path for area, path in self._areas.items() if create or area != SERVER]
            missing = [path for path in needed if not path.is_dir()]
            if self._areas[HEADS] in missing:
                used = [area for area in (*COLLECTED, STAGING) if any(self._areas[area].glob("*"))]
                if not self._areas[HEADS].is_dir():  # Or another process has just made the store.
                    refuse_to_adopt(self.root, used)
            made = [path for path in (self.root, *self.root.parents) if not path.exists()]
            # Sessions are people's conversations.
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            for path in missing:
                path.mkdir(mode=0o700, exist_ok=True)
            if sync:
                for parent in {path.parent for path in missing + made}:
                    sync_folder(parent)

    def space(self) -> Space | None:
        with suppress(OSError):
            usage = shutil.disk_usage(self.root)
            return Space(usage.free, usage.total) if usage.total else None
        return None

    def entries(self, area: str) -> list[Entry]:
        found = []
        with disk_errors(self.root):
            for name in self.names(area):
                with suppress(FileNotFoundError):
                    status = (self._areas[area] / name).stat()
                    found.append(Entry(name, status.st_size, status.st_mtime))
        return found

    def names(self, area: str) -> list[str]:
        # Some file systems leave out of a listing a name that is replaced meanwhile.
        still = self._heads_locked(fcntl.LOCK_SH) if area == HEADS else nullcontext()
        with disk_errors(self.root), still:
            names = os.listdir(self._areas[area])  # noqa: PTH208 (a Path for each is slow)
        return list(filter(NAMES.get(area, NONCE).fullmatch, names))

    def get(self, area: str, name: str, limit: int | None = None) -> bytes | None:
        with disk_errors(self.root), suppress(FileNotFoundError), self._open(area, name) as file:
            if limit is not None and os.fstat(file.fileno()).st_size > limit:
                return file.read(limit)
            return file.readall()
        return None

    def _open(self, area: str, name: str) -> FileIO:
        return FileIO(f"{self._areas[area]}/{name}")  # Joining Paths takes longer than opening.

    def size(self, area: str, name: str) -> int | None:
        with disk_errors(self.root), suppress(FileNotFoundError):
            return (self._areas[area] / name).stat().st_size
        return None

    def put(self, area: str, objects: Mapping[str, Bytes], *, durable: bool = False) -> None:
        durable = durable and self._sync
        made: list[Path] = []
        with disk_errors(self.root):
            try:
                for name, data in objects.items():
                    with (path := self._areas[area] / name).open("xb") as file:
                        made.append(path)
                        file.write(data)
                        file.flush()
                        if durable:  # On dirty pages this starts the writing and does not wait.
                            _advise(file, "POSIX_FADV_DONTNEED")
                if durable:
                    self._make_durable(area, made)
            except OSError:
                for path in made:
                    path.unlink(missing_ok=True)
                raise

    def _make_durable(self, area: str, paths: list[Path]) -> None:
        """After the last write, so that the waits overlap; and with one descriptor at a time."""
        # A staged head needs no entry in its folder, whose sync would also flush the drive.
        sync_file = sync if area == STAGING else os.fsync
        for path in paths:
            with path.open("r+b", 0) as file:
                sync_file(file.fileno())
        if area != STAGING:
            sync_folder(self._areas[area])

    def copy(self, area: str, name: str, to_area: str, to_name: str) -> bool:
        try:
            (self._areas[to_area] / to_name).hardlink_to(self._areas[area] / name)
        except OSError:
            return False
        return True

    def touch(self, area: str, name: str) -> None:
        # The kernel's own clock for files is too coarse to order uses.
        now = time.time_ns()
        with suppress(OSError):
            os.utime(self._areas[area] / name, ns=(now, now))

    def remove(self, area: str, names: Collection[str]) -> None:
        with disk_errors(self.root):
            for name in names:
                (self._areas[area] / name).unlink(missing_ok=True)

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return [function(item) for item in items]

    def stream(self, read: Callable[[ChunkRef], R], refs: Sequence[ChunkRef]) -> Iterator[R]:
        # Threads would lose more to the interpreter's lock than they gain.
        self._read_ahead(refs)
        return map(read, refs)

    def fill(self, targets: Mapping[ChunkRef, Target]) -> list[ChunkRef]:
        def fill_each(refs: list[ChunkRef]) -> list[ChunkRef]:
            return [ref for ref in refs if self._fill_one(ref, targets[ref])]

        refs = [ref for ref in targets if ref.name]
        self._read_ahead(refs)
        if sum(ref.size for ref in refs) < BYTES_WORTH_A_THREAD:
            return fill_each(refs)
        # In halves, so that the threads do not fault in the same huge pages.
        half = len(refs) // 2
        first, second = side_by_side(fill_each, (refs[:half], refs[half:]), threading.Semaphore(1))
        return first + second

    def _fill_one(self, ref: ChunkRef, target: Target) -> bool:
        header, excess = bytearray(len(target.header)), bytearray(1)
        with suppress(OSError), self._open(CHUNKS, ref.name) as file:
            size = os.readv(file.fileno(), [header, target.memory, excess])
            expected = size == ref.size and header == target.header
            return expected and checksum(target.memory, header) == ref.digest
        return False

    def _read_ahead(self, refs: Iterable[ChunkRef]) -> None:
        """Have the system fetch them all at once, unless one shows that they are in memory."""
        names = [ref.name for ref in refs if ref.name]
        with suppress(AttributeError, IndexError, OSError):  # Only Linux can tell.
            with self._open(CHUNKS, names[len(names) // 2]) as file:
                os.preadv(file.fileno(), [bytearray(1)], 0, os.RWF_NOWAIT)
            return
        for name in names:
            with suppress(OSError), self._open(CHUNKS, name) as file:
                _advise(file, "POSIX_FADV_WILLNEED")

    def load(self, key: str) -> Slot:
        data = self.get(HEADS, key)
        return Slot(None, None) if data is None else Slot.of(data, checksum(data).hex())

    def swap(self, key: str, data: bytes | None, tag: str | None) -> bool:
        head = self._areas[HEADS] / key
        staged = self._areas[STAGING] / (key[:16] + secrets.token_hex(8))
        is_touched = False
        try:
            with disk_errors(self.root):
                if data is not None:
                    self.put(STAGING, {staged.name: data}, durable=True)
                with self._heads_locked(fcntl.LOCK_EX):
                    if self.load(key).tag != tag:
                        return False
                    is_touched = True
                    if data is None:
                        head.unlink(missing_ok=True)
                    else:
                        staged.replace(head)
                if self._sync:
                    sync_folder(head.parent)
        except StoreError as error:
            if is_touched and not (is_full(error) and staged.exists()):
                raise
            raise NotSwapped(*error.args) from error
        finally:
            with suppress(OSError):
                staged.unlink()
        return True

    def hold(self, area: str, name: str, data: bytes) -> None:
        with disk_errors(self.root):
            while name not in self._held:
                with ExitStack() as stack:
                    file = stack.enter_context((self._areas[area] / name).open("wb"))
                    fcntl.flock(file, fcntl.LOCK_EX)
                    # Until it was locked, a collector could take it for abandoned.
                    if os.fstat(file.fileno()).st_nlink:
                        file.write(data)
                        file.flush()
                        self._held[name] = file
                        stack.pop_all()

    def release(self, area: str, name: str, *, remove: bool = True) -> None:
        # No write of ours can land late, so there is never a reason to leave the file.
        if file := self._held.pop(name, None):
            with suppress(OSError), file:
                (self._areas[area] / name).unlink()

    def reap(self, area: str, entry: Entry, patience: float, fence: Callable[[], None]) -> None:
        path = self._areas[area] / entry.name
        with disk_errors(self.root), suppress(FileNotFoundError), path.open("r+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return
            # If another collector was first, the name may be its holder's second try.
            if os.fstat(file.fileno()).st_nlink:
                path.unlink()

    def remove_tombstones(self, before: float) -> None:
        """Only a copy of a bucket has any."""
        for key, size, _ in self.entries(HEADS):
            if size == TOMBSTONE_BYTES and (slot := self.load(key)).data is None:
                self.swap(key, None, slot.tag)

    def remove_leftovers(self, key: str, writers: Collection[str]) -> None:
        """Killed writers' new heads, which have small chunks in them. A fork's has its own key."""
        cutoff, entries = time.time() - ABANDONED_SECONDS, self.entries(STAGING)
        left = [e.name for e in entries if e.name.startswith(key[:16]) or e.modified < cutoff]
        self.remove(STAGING, left)

    def tidy(self) -> None:
        if self._sync:
            with disk_errors(self.root):
                sync_folder(self._areas[HEADS])
        # Should a staged head's writer be alive after all, its swap fails cleanly.
        cutoff = time.time() - STAGING_SECONDS
        self.remove(STAGING, [e.name for e in self.entries(STAGING) if e.modified < cutoff])

    @contextmanager
    def _heads_locked(self, kind: int) -> Iterator[None]:
        path = self.root / "lock"
        # A store on a read-only disk can still be listed and verified.
        with path.open("rb" if kind == fcntl.LOCK_SH and path.exists() else "a+b", 0) as file:
            self._lock(file, kind)
            try:
                yield
            finally:
                # Closing would not unlock it if a child process had inherited the descriptor.
                fcntl.flock(file, fcntl.LOCK_UN)

    def _lock(self, file: IO[bytes], kind: int) -> None:
        began, pause = time.monotonic(), 0.0001
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(file, kind | fcntl.LOCK_NB)
                self._lock_is_stuck = False
                return
            patience = STUCK_LOCK_SECONDS if self._lock_is_stuck else LOCK_SECONDS
            if time.monotonic() - began > patience:
                self._lock_is_stuck = True
                raise StoreError(
                    f"another process has held {file.name} for over {LOCK_SECONDS:g} s; "
                    "let it go on or end it, then try again"
                )
            time.sleep(pause := min(2 * pause, 0.005))
