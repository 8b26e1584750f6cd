"""The parts of an engine, wired together."""

import os
import threading
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from tenuto.engine.limits import default_host_memory
from tenuto.engine.persistence import closing
from tenuto.engine.persistence.derived import DerivedState
from tenuto.engine.persistence.erasure import Erasure
from tenuto.engine.persistence.migration import Migration
from tenuto.engine.persistence.prefix_tier import StoredPrefixes
from tenuto.engine.persistence.residency import DAY, Residency
from tenuto.engine.persistence.storage import Storage
from tenuto.engine.scheduling.driver import Driver, interrupts_deferred
from tenuto.engine.scheduling.scheduler import Scheduler
from tenuto.engine.scheduling.task import Task, Wake
from tenuto.engine.scheduling.workers import Workers
from tenuto.engine.sessions.calls import OutsideCalls
from tenuto.engine.sessions.history import History, Savepoint
from tenuto.engine.sessions.registry import Registry
from tenuto.engine.sessions.settings import LARGE, pack_large
from tenuto.engine.stats import Counters, Stats
from tenuto.errors import Conflict, CorruptSnapshot
from tenuto.identity import digest
from tenuto.memory.devices import CPU, main_stream
from tenuto.memory.pinned import PinnedPages
from tenuto.memory.pool import PagePool
from tenuto.memory.prefix import PrefixIndex
from tenuto.ops.model import Model, Turn
from tenuto.ops.work import Scope
from tenuto.state.base import Values
from tenuto.state.blob import Blob
from tenuto.state.buffers import FixedState
from tenuto.state.snapshot import Loader
from tenuto.state.state import State, commit_all, freeze, objects_of, thaw
from tenuto.store.deltas import MALFORMED
from tenuto.store.keys import tenant_key

STALLED_SECONDS = 2
LAST_SPILLS = 8
"""Each follows the calls that overlapped the one before. On a busy server there are always more."""


class Runtime:
    def __init__(
        self,
        model: Model,
        *,
        memory: int | str,
        host_memory: int | None,
        keep_turns: int,
        prefix_cache: bool,
        store: str | os.PathLike[str] | None,
        prefix_disk: int,
        every_turn: bool,
        expire_after: float | None,
        store_cache: bool,
        migrate: bool,
    ) -> None:
        self.model = model
        self.keep_turns = keep_turns
        self.closed = False
        self._one_closer = threading.RLock()
        self._one_spiller = threading.RLock()
        """What is being written is still resident, which another spill would take for the end."""
        self._process = os.getpid()
        self.counters = Counters()
        self.calls = OutsideCalls()
        self.pool = PagePool(*model.cache_groups, memory=memory, device=model.cache_device)
        self._pinned = None
        if self.pool.device != CPU and model.cache_groups and host_memory != 0:
            limit = host_memory or default_host_memory(self.pool.budget.limit)
            self._pinned = PinnedPages(self.pool, limit)
        self.template = model.new_state(self.pool)
        objects_of(self.template)[LARGE] = FixedState()
        for item in objects_of(self.template).values():
            item.budget = self.pool.budget

        self.storage = Storage(store, prefix_disk)
        objects, initial = objects_of(self.template), freeze(self.template)
        self.residency = Residency(
            self.storage,
            Loader(objects, initial, self._check_loaded),
            DerivedState(objects, initial, None if store_cache else self._find_derived),
            Migration(model, objects, self._first_state, asked=migrate),
            self.counters,
            self._pinned,
            every_turn=every_turn,
            keep_turns=keep_turns,
        )
        if expire_after:
            self.residency.longest_unwritten = min(DAY, expire_after / 10)
        self.registry = Registry(self.residency, expire_after)
        self.scheduler = Scheduler(self.pool.budget, model.step_tokens, self.counters)
        device = self.pool.device
        on_device: Any = nullcontext if device == CPU else partial(main_stream, device)
        self.driver = Driver(self.scheduler, on_device)
        self.pool.budget.relieve = self._relieve
        self.scheduler.room.spill = self._spill
        self.scheduler.room.last_spill = self._last_spill
        self.scheduler.room.is_short = self._is_short
        self.store_calls = Workers("call", width=16, limit=64)
        """For an event loop's calls. They may wait for turns, so no turn's job shares these."""

        self._prefixes = PrefixIndex(self.pool) if prefix_cache else None
        self._stored_prefixes = None
        self._spare_bytes = 2 * sum(group.page_bytes for group in model.cache_groups)
        """Kept clear of prefixes, for what a turn allocates beside its planned work."""
        on_disk = store is not None and store_cache
        if self._prefixes and model.cache_groups and (on_disk or self._pinned):
            tier = self.storage.open().prefixes if on_disk else None
            self._stored_prefixes = StoredPrefixes(
                self._prefixes, tier if prefix_disk else None, self._pinned
            )
            self._stored_prefixes.may_write = lambda: not self.driver.is_stepping
        self.erasure = Erasure(
            model, self.pool, self.storage, self._prefixes, self._stored_prefixes, self._pinned
        )
        self.residency.before_delete = self.erasure.disown
        self._results: WeakValueDictionary[Hashable, Blob] = WeakValueDictionary()
        self._namespace = digest((self.residency.migration.identity, model.arithmetic))

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child, which has neither the engine's threads nor its files."""
        return os.getpid() != self._process

    def require_own_process(self) -> None:
        if self.is_inherited:
            raise Conflict("this engine belongs to the parent process; create one after the fork")

    def require_open(self) -> None:
        self.require_own_process()
        self._refuse_if_closed()
        self.registry.sweep()

    def enqueue(self, task: Task) -> None:
        self._refuse_if_closed()
        self.driver.submit(task)
        if self.closed:  # `close` may have looked for turns before this one joined.
            self.cancel(task)

    def cancel(self, task: Task) -> None:
        task.cancelled = True
        if not self.is_inherited:
            self.scheduler.signal(task)

    def erase(self, history: History) -> None:
        """Delete a session unless it is gone already, and then all that it left."""
        if (task := history.task) and task.cancelled:
            self.driver.wait(lambda: task.closed)  # It holds pages until then.
        with interrupts_deferred(), history.lock:
            head = history.head
            self.registry.delete(history)
            history.info = {"created": history.info.get("created"), "settings": {}}
        self.erasure.erase(*history.key, head)

    def keep_house(self) -> None:
        """Start whatever expiry or collection is due."""
        if not self.closed and (job := self.registry.upkeep()):
            jobs = self.scheduler.jobs
            jobs.start(jobs.store, job, lambda result, error: None)

    def _refuse_if_closed(self) -> None:
        if self.closed:
            raise Conflict("this engine is closed; create another")

    def _spill(self, nbytes: int) -> int | None:
        """Make `nbytes` available, or give what was resident when nothing more could go."""
        budget = self.pool.budget
        exhausted_at = None
        with self._one_spiller:
            while exhausted_at is None and nbytes > budget.limit - (resident := budget.resident):
                if not (self.registry.sweep() or self.residency.spill_one()):
                    exhausted_at = resident
            if self._stored_prefixes and self._keeps_prefixes:
                self._stored_prefixes.evict_ahead(nbytes + self._spare_bytes)
        return exhausted_at

    def _last_spill(self, nbytes: int) -> int | None:
        """As `_spill`, before a refusal: what other threads' calls hold can go once they end."""
        for _ in range(LAST_SPILLS):
            ended = self.calls.ended
            if (exhausted_at := self._spill(nbytes)) is None or not self.calls.outwait(ended):
                break
        return exhausted_at

    def _relieve(self, nbytes: int) -> bool:
        """An allocation has outrun the plan and the margin."""
        driver, scheduler = self.driver, self.scheduler
        spill, last_spill = partial(self._spill, nbytes), partial(self._last_spill, nbytes)
        if driver.is_stepping and (task := scheduler.current):
            return (
                driver.outside_step(spill) is None
                or scheduler.room.preempt_for(task)
                or driver.outside_step(last_spill) is None
            )
        if driver.is_stepping:
            return spill() is None
        if scheduler.jobs.has_this_thread:
            return last_spill() is None
        with self.calls.waiting():
            if spill() is None:
                return True
            # A call outside any turn, such as a reset, outwaits the turns that hold the memory.
            moving = [t for t in scheduler.admission.moving.copy() if not (t.closed or t.paused)]
            if moving:
                driver.wait(lambda: any(task.closed or task.paused for task in moving))
                return True
            preempt = partial(scheduler.room.preempt_for, None)
            return driver.between_steps(preempt) or last_spill() is None

    @contextmanager
    def loaded(self, savepoint: Savepoint, load: Callable[[], Values]) -> Iterator[Values]:
        """Its values, for a call outside any turn, which queues for their room as a turn would.

        If it took what is free and waited for the rest, a turn that needs that part would fail.
        """
        if savepoint.values is not None:
            yield savepoint.values
            return
        missing = partial(self.residency.missing_bytes, savepoint)

        def wake(_: Task) -> Turn[Values]:
            values: Values = yield Wake(load, missing)
            return values

        task = Task(wake, self.scope("", streaming=False), None)
        task.state_bytes = missing()
        try:
            with self.calls.waiting():
                with interrupts_deferred():
                    self.enqueue(task)
                self.driver.wait(lambda: task.done)
            values = task.result  # First, as the scheduler clears it if the engine closes.
            if task.error:
                raise task.error
            if task.cancelled:
                raise Conflict("the engine was closed during this call; create another")
            yield values
        finally:
            if task.done:
                task.error = None
                task.close()
            self.cancel(task)

    def scope(self, tenant: str, streaming: bool) -> Scope:
        recall = self._stored_prefixes.recall if self._stored_prefixes else lambda *_: None
        namespace = tenant_key(tenant, self._namespace)
        return Scope(namespace, self.pool, self._prefixes, self._results, recall, streaming)

    def working_copy(self, values: Values) -> State:
        state = self.template.fork()
        thaw(state, values)
        return state

    def _check_loaded(self, values: Values) -> None:
        try:
            self.model.check_state(self.working_copy(values))
        except (*MALFORMED, Conflict) as error:
            raise CorruptSnapshot(
                f"the stored state is not one that this model makes ({error}); save it again"
            ) from error

    def _find_derived(self, values: Values) -> Collection[str]:
        return self.model.derived(self.working_copy(values))

    def first_savepoint(self, settings: Mapping[str, Any]) -> Savepoint:
        return Savepoint(0, freeze(self._first_state(settings)))

    def _first_state(self, settings: Mapping[str, Any]) -> State:
        state = self.template.fork()
        self.model.start(state, **settings)
        objects_of(state)[LARGE].commit(pack_large(settings))
        commit_all(state)
        return state

    def _is_short(self, nbytes: int) -> bool:
        available, cached = self.pool.budget.available, self.pool.cached_bytes
        if nbytes > available:
            return True
        return cached > max(available - nbytes - self._spare_bytes, 0) and self._keeps_prefixes

    @property
    def _keeps_prefixes(self) -> bool:
        """Prefixes are only a cache, so no turn waits to write them to a store that has stalled."""
        if self._stored_prefixes is None:
            return False
        return self.storage.is_private or self.storage.open().waits.longest < STALLED_SECONDS

    def wake(self, history: History) -> Values:
        """Each page that it loads would otherwise push out one prefix, and wait for that write."""
        if self._stored_prefixes and self._keeps_prefixes:
            self._stored_prefixes.evict_ahead(self.residency.missing_bytes(history.live[-1]))
        return self.residency.wake(history)

    def stats(self) -> Stats:
        self.require_own_process()
        self.registry.sweep()
        if not (self.driver.runs_unattended or self.driver.is_stepping):
            # A dropped stream holds its memory until a step, which no one else may be due to run.
            dropped = [task for task in self.scheduler.tasks.copy() if task.cancelled]
            self.driver.wait(lambda: all(task.closed for task in dropped))
        turns = [
            task for task in self.scheduler.tasks.copy() if not (task.closed or task.cancelled)
        ]
        return Stats(
            **asdict(self.counters),
            budget_bytes=self.pool.budget.limit,
            resident_bytes=self.pool.budget.resident,
            cached_bytes=self.pool.cached_bytes + sum(c.nbytes for c in self.pool.other_caches),
            stored_prefix_bytes=self._stored_prefixes.stored_bytes if self._stored_prefixes else 0,
            resident_sessions=len(self.residency),
            running=sum(task.admitted for task in turns),
            queued=sum(not task.admitted for task in turns),
        )

    def close(self) -> None:
        """Roll back running turns and store what should last. If that fails, stay open."""
        if self.is_inherited:
            return
        with self._one_closer:
            if self.closed:
                return
            self.closed = True
            try:
                self._wind_up()
            except BaseException:
                self.closed = False
                raise
            for history in self.residency.sessions():
                with history.lock:
                    self.residency.forget(history)
            if self._pinned:
                self._pinned.close()
            if self._stored_prefixes:
                self._stored_prefixes.evict_ahead(self.pool.budget.limit)
            self.pool.trim()
            self.storage.close()
            for workers in self.workers:
                workers.join(timeout=0.1)  # A model's job may go on for long after its turn.

    @property
    def workers(self) -> list[Workers]:
        jobs = self.scheduler.jobs
        return [self.driver.workers, jobs.model, *jobs.for_store, self.store_calls]

    def _wind_up(self) -> None:
        tasks = self.scheduler.tasks.copy()
        for task in tasks:
            self.cancel(task)
        self.driver.wait(lambda: all(task.closed for task in tasks))
        for workers in self.scheduler.jobs.for_store:
            workers.join()
        with interrupts_deferred() as interrupts:
            closing.write_all(self.residency, is_impatient=lambda: len(interrupts) > 1)

    def let_go(self) -> None:
        """The engine was dropped, or the process is ending, so no `close` will come."""
        if not self.is_inherited:
            self.residency.every_turn = True  # Its sessions' handles may outlive it.
            with interrupts_deferred() as interrupts:
                closing.write_or_rescue(self.residency, is_impatient=lambda: bool(interrupts))
