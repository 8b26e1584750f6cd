"""Where savepoints are: publishes them to the store, spills them and wakes them."""

import copy
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

from tenuto.engine.persistence.derived import DerivedState, written
from tenuto.engine.persistence.migration import Migration, is_foreign
from tenuto.engine.persistence.storage import Storage
from tenuto.engine.sessions.history import History, Savepoint, Savepoints, latest_in_memory
from tenuto.engine.stats import Counters
from tenuto.errors import Conflict, CorruptSnapshot, InvalidInput
from tenuto.memory.pinned import PinnedPages
from tenuto.memory.pool import Span
from tenuto.state.base import Value, Values
from tenuto.state.kv import PagedKV
from tenuto.state.snapshot import Loader, Recorder
from tenuto.store import Head, Manifest, SavepointRecord, Store, Unsettled

DAY = 24 * 3600.0


class Residency:
    """Writes first and swaps memory after, so a failure leaves a session as it was.

    Whenever one of a session's savepoints is not in memory, the session has a head in the
    store, which keeps that savepoint's chunks from being collected.
    """

    def __init__(
        self,
        storage: Storage,
        loader: Loader,
        derived: DerivedState,
        migration: Migration,
        counters: Counters,
        pinned: PinnedPages | None,
        *,
        every_turn: bool,
        keep_turns: int,
    ) -> None:
        self.storage = storage
        self.loader = loader
        self.derived, self.migration = derived, migration
        self.before_delete: Callable[[History], None] = lambda history: None
        self._counters = counters
        self._host_copies = pinned
        self.longest_unwritten = DAY
        self.every_turn, self._keep_turns = every_turn, keep_turns
        self._resident: OrderedDict[History, None] = OrderedDict()
        """Sessions with anything in memory, least recently used first."""
        self._with_old_caches: OrderedDict[History, None] = OrderedDict()
        """Those among them whose history holds derived objects."""
        self._order = threading.RLock()

    @property
    def store(self) -> Store:
        return self.storage.open()

    def __len__(self) -> int:
        return len(self._resident)

    def sessions(self) -> list[History]:
        with self._order:
            return list(self._resident)

    def is_durable(self, history: History) -> bool:
        """Whether its next change is written at once."""
        # Other processes expire a session by its last write, however busy it is here.
        is_stale = history.head and time.time() - history.head.updated > self.longest_unwritten
        return bool(self.every_turn or is_stale) and not (
            history.temporary or self.storage.is_private
        )

    def replace(self, history: History, savepoints: Savepoints, parent: Head | None = None) -> None:
        """Make these the session's savepoints. The caller holds its lock.

        For a fork, `parent` is the head of the session that it came from.
        """
        savepoints = self._to_keep(savepoints, history.savepoints)
        is_borrowed = history.head is None or parent is not None
        unprotected = is_borrowed and not all(each.resident for each in savepoints)
        # Nothing would remember a session that is wholly spilled, to write it later.
        if self.is_durable(history) or unprotected or not savepoints[-1].resident:
            self._write(history, savepoints, parent)
        else:
            history.savepoints, history.dirty = savepoints, True
        history.updated = time.time()
        self.touch(history)

    def absorb(self, history: History) -> None:
        """Add the commits that have arrived to its savepoints. `publish` writes them."""
        with history.lock:
            while history.arrived:
                follows, values = history.arrived[0]
                if follows == history.follows:
                    savepoints = self.extended(history.savepoints, values)
                    latest = self._to_keep(savepoints[-2:], history.savepoints)
                    history.savepoints = (*savepoints[:-2], *latest)
                    history.dirty, history.updated = True, time.time()
                    self.touch(history)
                history.arrived.popleft()

    def keep_whole(self, history: History) -> int:
        """Let a spill drop nothing from the present state, and give its size.

        A model looks for derived objects as its turn begins, and this one is in the middle.
        """
        with history.lock:
            self.absorb(history)
            *earlier, present = history.live
            if self.derived.can_drop(present):
                whole = present._replace(record=None, derived={})
                history.savepoints, history.dirty = (*earlier, whole), True
            return history.state_bytes

    def extended(self, savepoints: Savepoints, values: Values) -> Savepoints:
        """With one more turn, and without the oldest if that makes too many."""
        return (*savepoints, Savepoint(savepoints[-1].turn + 1, values))[-self._keep_turns - 1 :]

    def touch(self, history: History) -> None:
        with self._order:
            self._resident.pop(history, None)
            if any(each.resident for each in history.savepoints):
                self._resident[history] = None
            self._with_old_caches.pop(history, None)
            if any(map(self.derived.can_drop, history.savepoints[:-1])):
                self._with_old_caches[history] = None

    def publish(self, history: History) -> None:
        with history.lock:
            self.absorb(history)
            if not (history.dirty and history.savepoints):
                return
            try:
                self._write(history, history.savepoints)
            except Conflict as error:
                raise Conflict(
                    f"another writer changed session {history.id!r} while this copy had turns "
                    "of its own; fork or save the copy to keep them, then delete it to follow "
                    "the store"
                ) from error

    def suspend(self, history: History) -> None:
        with history.lock:
            history.require_live()
            self.publish(history)
            self._counters.spills += history.resident
            self._copy_to_host(history.live[-1])
            history.savepoints = tuple(each.spilled() for each in history.savepoints)
            self.touch(history)

    def spill_one(self) -> bool:
        """Spill the least recently used session that has anything to give: its history first."""
        if self._drop_old_caches():
            return True
        for history in _unlocked_first(self._oldest_first()):
            # A session that lost to another writer has nowhere to go, and stays.
            with history.lock, suppress(Conflict):
                self.absorb(history)
                if any(each.resident for each in history.savepoints[:-1]):
                    self.publish(history)
                    *earlier, present = history.savepoints
                    history.savepoints = (*(each.spilled() for each in earlier), present)
                    del earlier, present  # A delete that gets the lock next must free everything.
                    if not history.resident:
                        self.touch(history)
                    return True
                if history.resident and not history.pinned:
                    self.suspend(history)
                    return True
        return False

    def missing_bytes(self, savepoint: Savepoint) -> int:
        if savepoint.resident or savepoint.record is None:
            return 0
        if is_foreign(savepoint.record):
            inputs = (e for e in savepoint.record.objects.values() if e.kind != PagedKV.kind)
            return sum(ref.size for each in inputs for ref in each.chunks)
        with suppress(CorruptSnapshot):  # The load reports it.
            return self.loader.missing_bytes(savepoint.record)
        return 0

    @contextmanager
    def reading(self, history: History) -> Iterator[None]:
        """Chunks that went because another writer moved the session on are not damage."""
        try:
            yield
        except CorruptSnapshot as error:
            head = history.head
            if head is None or self.store.is_current(*history.key, head):
                raise
            with history.lock:
                if history.dirty:
                    # Its own turns are in memory, and can be rescued without the older ones.
                    history.savepoints = latest_in_memory(history.live)
                    outcome = "go on without this copy's older history"
                else:
                    self.follow_store(history)
                    outcome = "continue from what is stored"
            raise Conflict(
                f"session {history.id!r} was changed or deleted by another writer; try again to "
                f"{outcome}"
            ) from error

    def load(self, history: History, savepoint: Savepoint) -> Values:
        if savepoint.values is not None:
            return savepoint.values
        assert savepoint.record
        if is_foreign(savepoint.record):
            settings, what = history.info.get("settings", {}), f"session {history.id!r}"
            with self.reading(history):
                return self.migration.convert(savepoint.record, settings, self.store.get_all, what)
        # Held until the load is over, which then reads only the rest from the store.
        _recalled = self._host_copies and self.loader.recall(
            savepoint.record, PagedKV.kind, self._host_copies.recall
        )
        with self.reading(history):
            return self.loader.load(written(savepoint.record), self.store.get_all, self.store.fill)

    def load_object(self, history: History, name: str) -> Value | None:
        """For a view, which is the caller's memory: reading a session should not spill another."""
        _, values, record, _ = history.live[-1]
        if values is not None:
            return values.get(name)
        assert record
        with self.reading(history):
            return self.loader.peek(written(record), name, self.store.get_all)

    def view(self, history: History, name: object) -> Any:
        """The committed contents of an object of this model's, or of the model that stored it."""
        _, values, record, _ = history.live[-1]
        stored = written(record) if values is None and record and is_foreign(record) else None
        foreign = stored.objects if stored else {}
        names = [each for each in {**self.loader.objects, **foreign} if not each.startswith("_")]
        if not isinstance(name, str) or name not in names:
            raise InvalidInput(f"this model's state has {', '.join(names)}, but no {name!r}")
        if stored and name in foreign:
            with self.reading(history):
                return self.migration.view(stored, self.store.get_all, name)
        item = copy.copy(self.loader.objects[name])
        item.thaw(self.load_object(history, name))
        return item.view()

    def wake(self, history: History) -> Values:
        """The present state of a session that a turn has claimed, in memory."""
        present = history.live[-1]
        values = self.load(history, present)
        with history.lock:
            if history.savepoints and history.savepoints[-1] is present and not history.resident:
                history.savepoints = (*history.savepoints[:-1], present._replace(values=values))
                self._counters.wakes += 1
            self.touch(history)
        return values

    def follow_store(self, history: History) -> None:
        """Become what the store holds, whichever model stored it."""
        head = self.store.read(*history.key) if self.storage.is_open else None
        history.follow(head, self.records(head.manifest, f"session {history.id!r}") if head else ())
        self.touch(history)

    def records(self, manifest: Manifest, what: str) -> tuple[SavepointRecord, ...]:
        if not isinstance(manifest.info.get("settings", {}), Mapping):
            raise CorruptSnapshot(f"the settings in {what} are malformed; save it again")
        return self.migration.records(manifest)

    def require_usable(self, record: SavepointRecord | None, what: str) -> None:
        """Refuse a savepoint that no turn of this model could go on from."""
        if record and is_foreign(record):
            self.migration.check(record, what)
        elif record:
            self.loader.check_names(record)

    def catch_up(self, history: History) -> None:
        """Follow what another writer has published, unless that would lose turns of our own."""
        with history.lock:
            if history.head is None or history.dirty or history.arrived:
                return
            if not self.store.is_current(*history.key, history.head):
                self.follow_store(history)

    def delete(self, history: History) -> None:
        """If another writer has changed the session, drop only this copy, and say so."""
        with history.lock:
            self._settle(history)
            self.before_delete(history)
            try:
                if history.head:
                    self.store.delete(*history.key, history.head)
            except Conflict:
                self.follow_store(history)
                raise
            self.forget(history)

    def forget(self, history: History) -> None:
        history.follow(None)
        self.touch(history)

    def _to_keep(self, savepoints: Savepoints, before: Savepoints) -> Savepoints:
        """What has been migrated is this model's from now on, and what is new is measured."""
        kept, previous = [], before[-1] if before else None
        for each in savepoints:
            own = each._replace(record=None) if each.resident and is_foreign(each.record) else each
            kept.append(previous := self.derived.measure(own, previous))
        return tuple(kept)

    def _drop_old_caches(self) -> bool:
        """Only a rewind misses them, and nothing is written, so they go before any spill."""
        with self._order:
            if not self._with_old_caches:
                return False
            history, _ = self._with_old_caches.popitem(last=False)
        with history.lock:
            earlier = map(self.derived.dropped, history.savepoints[:-1])
            history.savepoints = (*earlier, *history.savepoints[-1:])
        return True

    def _oldest_first(self) -> Iterator[History]:
        """Most searches end among the first few, and need no list of every idle session."""
        with self._order:
            first = dict.fromkeys(islice(self._resident, 64))
        yield from first
        yield from (history for history in self.sessions() if history not in first)

    def _copy_to_host(self, savepoint: Savepoint) -> None:
        """Pages that leave a GPU can then come back without a read of the store."""
        if self._host_copies and savepoint.values:
            for value in savepoint.values.values():
                for chunk in value.chunks:
                    if isinstance(chunk, Span) and chunk.ref:
                        self._host_copies.keep(chunk.ref.digest, chunk)

    def _settle(self, history: History) -> None:
        """A write of ours that landed unseen is ours to replace, not another writer's."""
        if history.unsettled:
            head = self.store.read(*history.key)
            if head and head.version in history.unsettled:
                history.head = head

    def _write(self, history: History, savepoints: Savepoints, parent: Head | None = None) -> None:
        self._settle(history)
        with self.store.writing(*history.key, history.head, temporary=history.temporary) as writer:
            if parent:
                writer.start_from(parent)
            recorder, records = Recorder(self.loader.objects, writer), []
            # With keep_turns=0, the savepoint that the turn began from is not among the new ones.
            for each in history.savepoints[-1:]:
                _follow(recorder, each)
            for each in savepoints:
                _follow(recorder, each)
                records.append(each.record or self.derived.record(recorder, each))
            manifest = self.migration.manifest(history.info, records)
            try:
                # A record from a parent, or from before a write in doubt, may name lost chunks.
                head = writer.commit(manifest, recorder.recover)
            except Unsettled as error:
                history.unsettled.add(error.version)
                raise
        for chunk, (kind, ref) in recorder.added.items():
            self.loader.register(kind, chunk, writer.placed(ref))
        # The head's records are the true ones: the writer may have moved a chunk.
        pairs = zip(savepoints, self.migration.records(head.manifest), strict=True)
        history.head, history.dirty, history.unsettled = head, False, set()
        history.savepoints = tuple(each._replace(record=record) for each, record in pairs)


def _unlocked_first(sessions: Iterable[History]) -> Iterator[History]:
    """One whose lock is held may be waiting for the store, for as long as that is stuck."""
    locked = []
    for history in sessions:
        if history.lock.acquire(blocking=False):
            history.lock.release()
            yield history
        else:
            locked.append(history)
    yield from locked


def _follow(recorder: Recorder, savepoint: Savepoint) -> None:
    if savepoint.values and savepoint.record and not is_foreign(savepoint.record):
        recorder.follow(savepoint.values, savepoint.record)
