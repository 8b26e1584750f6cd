"""The parts of an engine, wired together."""

import os
import threading
from collections.abc import Callable, Hashable, Mapping
from dataclasses import asdict
from typing import Any
from weakref import WeakValueDictionary

from tenuto.engine.limits import default_host_memory
from tenuto.engine.persistence.prefix_tier import StoredPrefixes
from tenuto.engine.persistence.residency import Residency
from tenuto.engine.persistence.storage import Storage
from tenuto.engine.scheduling.driver import Driver
from tenuto.engine.scheduling.scheduler import Scheduler
from tenuto.engine.scheduling.task import Task
from tenuto.engine.sessions.history import History, Savepoint
from tenuto.engine.sessions.registry import Registry
from tenuto.engine.sessions.settings import LARGE, pack_large
from tenuto.engine.stats import Counters, Stats
from tenuto.errors import Conflict, CorruptSnapshot, TenutoError
from tenuto.identity import digest
from tenuto.memory.devices import CPU
from tenuto.memory.pinned import PinnedPages
from tenuto.memory.pool import PagePool
from tenuto.memory.prefix import PrefixIndex
from tenuto.ops.model import Model
from tenuto.ops.work import Scope
from tenuto.state.base import Values
from tenuto.state.blob import Blob
from tenuto.state.buffers import FixedState
from tenuto.state.snapshot import Loader
from tenuto.state.state import State, commit_all, freeze, objects_of, thaw
from tenuto.store.deltas import MALFORMED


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
        every_turn: bool,
        expire_after: float | None,
    ) -> None:
        self.model = model
        self.keep_turns = keep_turns
        self.closed = False
        self.finished = False
        """Closing can no longer fail, so the threads of an `AsyncEngine` may end."""
        self._closing = threading.Lock()
        self._one_closer = threading.RLock()
        self.callers_drive = True
        """False under `AsyncEngine`, whose own threads run the scheduler."""
        self.counters = Counters()
        self.pool = PagePool(*model.cache_groups, memory=memory, device=model.cache_device)
        self._pinned = None
        if self.pool.device != CPU and model.cache_groups and host_memory != 0:
            limit = host_memory or default_host_memory(self.pool.budget.limit)
            self._pinned = PinnedPages(self.pool, limit)
        self.template = model.new_state(self.pool)
        objects_of(self.template)[LARGE] = FixedState()
        for item in objects_of(self.template).values():
            item.budget = self.pool.budget

        self.storage = Storage(store)
        loader = Loader(objects_of(self.template), freeze(self.template), self._check_loaded)
        self.residency = Residency(
            self.storage, loader, model.identity, self.counters, self._pinned, every_turn=every_turn
        )
        self.registry = Registry(self.residency, expire_after)
        self.scheduler = Scheduler(self.pool.budget, model.step_tokens, self.counters)
        self.driver = Driver(self.scheduler)
        self.pool.budget.relieve = self._relieve

        self._prefixes = PrefixIndex(self.pool) if prefix_cache else None
        self._stored_prefixes = None
        if self._prefixes and model.cache_groups and (store is not None or self._pinned):
            tier = None if store is None else self.storage.open().prefixes
            self._stored_prefixes = StoredPrefixes(self._prefixes, tier, self._pinned)
        self._results: WeakValueDictionary[Hashable, Blob] = WeakValueDictionary()
        self._namespace = digest((self.residency.identity, model.arithmetic))

    def require_open(self) -> None:
        self._refuse_if_closed()
        self.registry.sweep()

    def enqueue(self, task: Task) -> None:
        with self._closing:  # Nothing would run a turn that joined after `close` had looked.
            self._refuse_if_closed()
            self.scheduler.queue.append(task)

    def _refuse_if_closed(self) -> None:
        if self.closed:
            raise Conflict("this engine is closed; create another")

    def wait(self, until: Callable[[], object]) -> None:
        self.driver.drive(until, steps=self.callers_drive, chores=self.callers_drive)

    def _relieve(self) -> bool:
        if self.registry.sweep() or self.residency.spill_one():
            return True
        if self.driver.is_driving:
            return self.scheduler.preempt()
        # A call outside any turn, such as a rewind, outwaits the turns that hold the memory.
        moving = [task for task in self.scheduler.active if not (task.closed or task.paused)]
        if not moving:
            return self.driver.between_steps(self.scheduler.preempt_paused)
        self.wait(lambda: any(task.closed or task.paused for task in moving))
        return True

    def scope(self, tenant: str, streaming: bool) -> Scope:
        recall = self._stored_prefixes.recall if self._stored_prefixes else lambda *_: None
        namespace = digest((self._namespace, tenant))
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

    def first_savepoint(self, settings: Mapping[str, Any]) -> Savepoint:
        state = self.template.fork()
        self.model.start(state, **settings)
        objects_of(state)[LARGE].commit(pack_large(settings))
        commit_all(state)
        return Savepoint(0, freeze(state))

    def needs_writing_ahead(self, nbytes: int) -> bool:
        unstored = self.pool.cached_bytes if self._stored_prefixes else 0
        return nbytes > self.pool.budget.available - unstored

    def wake(self, history: History, growth: int) -> Values:
        """Load a session, and do the writing that `growth` more bytes would otherwise wait on."""
        values = self.residency.wake(history)
        self.residency.write_ahead(growth - self.pool.budget.available)
        if self._stored_prefixes:
            self._stored_prefixes.evict_ahead(growth)
        return values

    def stats(self) -> Stats:
        self.registry.sweep()
        if self.callers_drive and not self.driver.is_driving:
            # A dropped stream holds its memory until a step, which no one else may be due to run.
            dropped = [task for task in self.scheduler.active if task.cancelled]
            self.wait(lambda: all(task.closed for task in dropped))
        other = self.pool.other_cache
        return Stats(
            **asdict(self.counters),
            budget_bytes=self.pool.budget.limit,
            resident_bytes=self.pool.budget.resident,
            cached_bytes=self.pool.cached_bytes + (other.nbytes if other else 0),
            stored_prefix_bytes=self._stored_prefixes.stored_bytes if self._stored_prefixes else 0,
            resident_sessions=len(self.residency),
            running=sum(not (task.closed or task.cancelled) for task in self.scheduler.active),
            queued=sum(not task.cancelled for task in self.scheduler.queue.copy()),
        )

    def close(self) -> None:
        """Roll back running turns and store what should last. If that fails, stay open."""
        with self._one_closer:
            with self._closing:
                if self.closed:
                    return
                self.closed = True
            try:
                self._wind_up()
            except BaseException:
                self.closed = False
                raise
            self.finished = True
            self.driver.poke()
            for history in self.residency.sessions():
                with history.lock:
                    self.residency.forget(history)
            if self._pinned:
                self._pinned.close()
            self.pool.trim()
            self.storage.close()

    def _wind_up(self) -> None:
        tasks = [*self.scheduler.queue.copy(), *self.scheduler.active]
        for task in tasks:
            task.cancelled = True
        self.driver.poke()
        self.driver.drive(lambda: all(task.closed for task in tasks))
        failures = []
        for history in () if self.storage.is_private else self.residency.sessions():
            try:
                if not history.temporary:
                    self.residency.publish(history)
            except TenutoError as error:
                failures.append(error)
        if failures:
            raise failures[0]
