"""The handle on one session."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Self

from tenuto.engine.persistence import snapshots
from tenuto.engine.persistence.derived import written
from tenuto.engine.runtime import Runtime
from tenuto.engine.scheduling.driver import interrupts_deferred
from tenuto.engine.scheduling.outbox import Outbox
from tenuto.engine.sessions.calls import holds_state
from tenuto.engine.sessions.history import History, Savepoints
from tenuto.engine.sessions.settings import LARGE, restored
from tenuto.engine.sessions.stream import Stream
from tenuto.engine.sessions.transaction import Body, Transaction
from tenuto.engine.stats import ObjectInfo, SessionInfo, Timeline
from tenuto.errors import Conflict, InvalidInput, NotFound, require_bool
from tenuto.state.base import total_bytes
from tenuto.store import Head

VerbTurn = Callable[[tuple[Any, ...], dict[str, Any], bool, int | None], Transaction]
"""From a verb's arguments and options, whether it streams, and how far ahead."""


class Session:
    """Get one from `Engine.session`. Every call happens whole or leaves the session as it was."""

    def __init__(self, runtime: Runtime, history: History) -> None:
        self._runtime = runtime
        self._entry = history
        self._created = history.info.get("created")
        if history.temporary:
            weakref.finalize(self, runtime.registry.abandoned.append, history)

    @property
    def id(self) -> str:
        return self._entry.id

    @property
    def turns(self) -> int:
        return self._history.live[-1].turn

    @property
    def resident(self) -> bool:
        """Whether its present state is in memory."""
        return self._history.resident

    @property
    def nbytes(self) -> int:
        """The memory that it and its history would take if they shared none."""
        return self._history.nbytes

    @property
    def info(self) -> SessionInfo:
        """Its entry in `Engine.sessions()`."""
        return self._history.describe()

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A chat's committed messages, in OpenAI's shape."""
        return list(self.view("messages"))

    @property
    def token_ids(self) -> list[int]:
        """A raw session's committed tokens."""
        return list(self.view("tokens").tolist())

    @holds_state
    def view(self, name: str) -> Any:
        """The committed contents of one of the model's state objects. Loads no other."""
        return self._runtime.residency.view(self._history, name)

    @holds_state
    def timeline(self, name: str | None = None) -> Timeline:
        """The turns that are kept, and which of them wrote each item of the buffer `name`."""
        with (history := self._history).lock:
            items = list(self._runtime.residency.view(history, name)) if name else []
            turns = history.item_turns(name) if name else []
            return Timeline(history.describe(), history.busy, history.live[0].turn, items, turns)

    def describe_state(self) -> list[ObjectInfo]:
        """The objects that `view` takes the names of. Loads none."""
        self._runtime.require_open()
        _, values, record, _ = self._history.live[-1]
        if values is not None:
            sizes = {name: total_bytes([{name: value}]) for name, value in values.items()}
        else:
            assert record
            stored = written(record).objects
            sizes = {name: sum(ref.size for ref in stored[name].chunks) for name in stored}
        return [
            ObjectInfo(name, type(item).__name__, sizes.get(name, 0))
            for name, item in self._runtime.residency.loader.objects.items()
            if not name.startswith("_")
        ]

    def send(self, content: Any = None, **options: Any) -> Any:
        """Take a turn and return its reply."""
        return _run(self._turn(content, options, streaming=False))

    def stream(self, content: Any = None, *, ahead: int | None = None, **options: Any) -> Stream:
        """Begin a turn that advances as its output is read, or up to `ahead` outputs sooner."""
        return Stream(self._turn(content, options, streaming=True, ahead=ahead), self)

    @holds_state
    def fork(self, id: str | None = None, *, at: int | None = None) -> Session:
        """A new session that shares this one's state now, or after turn `at`."""
        runtime, history = self._runtime, self._history
        savepoints = history.live if at is None else history.up_to(None, at)
        info = history.info_for_fork(savepoints[-1].turn)
        with (
            interrupts_deferred(),
            runtime.residency.reading(history),
            runtime.registry.creating(history.tenant, id, info) as twin,
        ):
            runtime.residency.replace(twin, savepoints, history.head)
            return Session(runtime, twin)

    @holds_state
    def adopt(self, fork: Session) -> None:
        """Take the committed state and the history of `fork`, which stays as it is."""
        runtime, history = self._runtime, self._history
        if not isinstance(fork, Session) or fork._runtime is not runtime:
            raise InvalidInput(f"a session adopts another of the same engine, not {fork!r:.80}")
        source = fork._history
        if source.tenant != history.tenant or source.info["settings"] != history.info["settings"]:
            raise Conflict(
                f"session {fork.id!r} has another tenant or other settings than {self.id!r}; "
                "adopt a fork of this session"
            )
        with runtime.residency.reading(source):
            with source.lock:
                savepoints, head = source.live, source.head
            self._replace(savepoints, source.info.get("forked_at") or 0, head)

    @holds_state
    def rewind(
        self, turns: int | None = None, *, to: int | None = None, if_turns: int | None = None
    ) -> None:
        """Undo the last `turns` turns (one by default), or all after turn `to`.

        With `if_turns`, only if it has that many, so that no turn goes which the caller never saw.
        """
        self._history.require_idle()
        updated = self._history.updated
        if if_turns is not None and if_turns != (now := self.turns):
            raise Conflict(
                f"session {self.id!r} is at turn {now}, not {if_turns!r:.80}, so nothing was "
                "undone; look at it again"
            )
        target = self._history.up_to(turns, to)[-1]
        # Loading first proves that the savepoint is whole before later ones are given up.
        load = partial(self._runtime.residency.load, self._history, target)
        with self._runtime.loaded(target, load) as values, self._history.lock:
            target = target._replace(values=values)
            if self._history.updated != updated:
                raise Conflict(f"session {self.id!r} changed during the rewind; try again")
            self._replace((*self._history.up_to(None, target.turn)[:-1], target), target.turn)

    @holds_state
    def reset(self) -> None:
        """Start again as a new session with the same id and settings, and no history."""
        runtime, history = self._runtime, self._history
        settings = restored(history.info["settings"], runtime.residency.load_object(history, LARGE))
        first = runtime.first_savepoint(settings)
        with history.lock:
            history.require_idle()
            runtime.erasure.disown(history)  # A later delete would not know these pages.
            self._replace((first,), 0)

    @holds_state
    def suspend(self) -> None:
        """Move to the store and free the memory. The next turn wakes the session."""
        with interrupts_deferred(), self._history.lock:
            self._history.require_idle()
            self._runtime.residency.suspend(self._history)

    @holds_state
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the committed state and its history to one file, for `Engine.load`."""
        snapshots.save(self._runtime.residency, self._history, path)

    def delete(self, *, erase: bool = False) -> None:
        """Remove the session; with `erase`, also every copy of it that no other session holds."""
        require_bool("erase", erase)
        self._runtime.require_open()
        if erase:
            self._runtime.erase(self._history)
            return
        with interrupts_deferred(), self._runtime.calls.running():
            self._runtime.registry.delete(self._history)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._entry.temporary and not (self._runtime.closed or self._runtime.is_inherited):
            if task := self._history.task:
                self._runtime.cancel(task)
            self.delete()

    def __getattr__(self, name: str) -> Verb:
        return Verb(self, self._verb(name))

    def __repr__(self) -> str:
        return f"<Session {self.id!r}>"

    @property
    def _history(self) -> History:
        """The registry's entry for an id outlives a deletion, but a handle must not."""
        if self._entry.info.get("created") != self._created:
            raise NotFound(f"session {self.id!r} was deleted; its id now names another")
        if self._entry.arrived:
            self._runtime.residency.absorb(self._entry)
        return self._entry

    def _verb(self, name: str) -> VerbTurn:
        method = None if name.startswith("_") else getattr(self._runtime.model, name, None)
        if method is None or not getattr(method, "is_verb", False):
            raise AttributeError(f"a session of this model has no {name!r}")
        prepare = getattr(method, "prepare", None)

        def make_turn(
            arguments: tuple[Any, ...], options: dict[str, Any], streaming: bool, ahead: int | None
        ) -> Transaction:
            outbox = self._outbox(ahead, run_ahead=0) if streaming else None
            if not prepare:
                return self._transaction(lambda s: method(s, *arguments, **options), outbox)
            owner = method.__self__  # A model may lend the verbs of one that it wraps.
            request = prepare(owner, *arguments, **options)
            transaction = self._transaction(lambda state: method(state, request), outbox)
            transaction.expect(owner, request)
            return transaction

        return make_turn

    def _turn(
        self, content: Any, options: dict[str, Any], *, streaming: bool, ahead: int | None = None
    ) -> Transaction:
        model = self._runtime.model
        outbox = self._outbox(ahead, model.run_ahead) if streaming else None
        request = model.prepare(content, **options)
        transaction = self._transaction(lambda state: model.turn(state, request), outbox)
        transaction.expect(model, request)
        return transaction

    def _outbox(self, ahead: int | None, run_ahead: int) -> Outbox:
        ahead = run_ahead if ahead is None else ahead
        if type(ahead) is not int or ahead < 0:
            raise InvalidInput(f"ahead must be a count of outputs from 0 up, not {ahead!r:.80}")
        return Outbox(self._runtime.pool.budget, ahead, cuts_back=not run_ahead)

    def _transaction(self, body: Body, outbox: Outbox | None = None) -> Transaction:
        self._runtime.require_open()
        return Transaction(self._runtime, self._history, body, outbox)

    def _replace(self, savepoints: Savepoints, turn: int, source: Head | None = None) -> None:
        """They agree with its own up to `turn`. `source` is the head that they came from."""
        history, residency = self._history, self._runtime.residency
        with interrupts_deferred(), history.lock:
            history.require_idle()
            history.require_live()
            info = history.info
            if turn < (info.get("forked_at") or 0):
                history.info = {**info, "forked_at": turn}
            try:
                residency.replace(history, savepoints, source)
            except BaseException:
                history.info = info
                raise


class Verb:
    """One of the model's verbs. Calling it is like `send`, and its `stream` like the session's."""

    def __init__(self, session: Session, make_turn: VerbTurn) -> None:
        self._session, self._make_turn = session, make_turn

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        return _run(self._make_turn(arguments, options, False, None))

    def stream(self, /, *arguments: Any, ahead: int | None = None, **options: Any) -> Stream:
        return Stream(self._make_turn(arguments, options, True, ahead), self._session)


def _run(transaction: Transaction) -> Any:
    try:
        transaction.begin()
        transaction.wait(lambda: transaction.task.done)
        return transaction.commit()
    finally:
        transaction.roll_back()
