"""The engine over a model object."""

import os
import sys
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal, Self

from tenuto.engine.batches import raise_first, unpack_turns
from tenuto.engine.limits import default_budget, use_threads
from tenuto.engine.persistence import snapshots
from tenuto.engine.runtime import Runtime
from tenuto.engine.scheduling.driver import interrupts_deferred
from tenuto.engine.sessions.calls import holds_state
from tenuto.engine.sessions.session import Session
from tenuto.engine.sessions.settings import agrees, as_json, summary
from tenuto.engine.sessions.transaction import Transaction
from tenuto.engine.stats import SessionInfo, Stats
from tenuto.errors import Conflict, InvalidInput, NotFound, require_bool
from tenuto.memory.budget import parse_size
from tenuto.ops.model import Model
from tenuto.state.state import KEEP_TURNS, check_keep_turns
from tenuto.store.store import PREFIX_BYTES


class BaseEngine:
    """Thread-safe: concurrent calls share batches."""

    def __init__(
        self,
        model: Any,
        *,
        memory: int | str | None = None,
        host_memory: int | str | None = None,
        keep_turns: int = KEEP_TURNS,
        prefix_cache: bool = True,
        store: str | os.PathLike[str] | None = None,
        prefix_disk: int | str = PREFIX_BYTES,
        durability: Literal["turn", "suspend"] | None = None,
        expire_after: float | None = None,
        store_cache: bool | None = None,
        migrate: bool = False,
        threads: int | None = None,
        **model_options: Any,
    ) -> None:
        # Checked first, since loading a model takes a while.
        check_keep_turns(keep_turns)
        limit = None if memory is None else parse_size(memory)
        pinned = None if host_memory is None else parse_size(host_memory, "host_memory", least=0)
        prefix_bytes = parse_size(prefix_disk, "prefix_disk", least=0)
        require_bool("prefix_cache", prefix_cache)
        require_bool("migrate", migrate)
        if store_cache is not None:
            require_bool("store_cache", store_cache)
        if durability not in (None, "turn", "suspend"):
            raise InvalidInput(f'durability must be "turn" or "suspend", not {durability!r}')
        if durability and store is None:
            raise InvalidInput("durability needs a store: give store= a folder or an s3:// URL")
        if expire_after is not None and not (
            isinstance(expire_after, int | float) and expire_after > 0
        ):
            raise InvalidInput(f"expire_after must be seconds above 0, not {expire_after!r}")
        use_threads(threads)
        self.model = self._load_model(model, model_options, limit)
        self.store = store
        self._runtime = Runtime(
            self.model,
            memory=limit or default_budget(self.model),
            host_memory=pinned,
            keep_turns=keep_turns,
            prefix_cache=prefix_cache,
            store=store,
            prefix_disk=prefix_bytes,
            every_turn=store is not None and durability != "suspend",
            expire_after=expire_after,
            store_cache=self.model.store_cache if store_cache is None else store_cache,
            migrate=migrate,
        )
        for workers in self._runtime.workers:
            weakref.finalize(self, workers.dismiss).atexit = False
        if store is not None:
            weakref.finalize(self, self._runtime.let_go)

    def _load_model(self, model: Any, options: dict[str, Any], budget: int | None) -> Model:
        raise NotImplementedError

    def session(
        self,
        id: str | None = None,
        *,
        create: bool = True,
        exist_ok: bool = True,
        tenant: str = "",
        **settings: Any,
    ) -> Session:
        """The session with this id, new or resumed; with no id, a temporary one.

        Each `tenant` has its own ids and shares no cached prefix with another. Without `create`,
        another model's session opens too, to be read, saved or deleted. Without `exist_ok`, an id
        that is taken is a `Conflict`.
        """
        runtime, settings = self._runtime, as_json(settings)
        runtime.require_open()
        history = None if id is None else runtime.registry.find(tenant, id)
        if history is None:
            if not create:
                raise NotFound(f"there is no session {id!r}")
            if created := self._create(tenant, id, settings):
                return created
            return self.session(id, create=False, exist_ok=exist_ok, tenant=tenant, **settings)
        if not exist_ok:
            raise Conflict(f"session {id!r} already exists; delete it or choose another id")
        if create and (savepoints := history.savepoints):
            runtime.residency.require_usable(savepoints[-1].record, f"session {id!r}")
        for name, value in settings.items():
            if not agrees(history.info["settings"].get(name), value):
                raise Conflict(
                    f"session {id!r} was created with another {name}; leave {name} out to "
                    "resume it, or choose another id"
                )
        return Session(runtime, history)

    @holds_state
    def _create(self, tenant: str, id: str | None, settings: dict[str, Any]) -> Session | None:
        """None if another caller has just created it."""
        runtime = self._runtime
        first, info = runtime.first_savepoint(settings), {"settings": summary(settings)}
        with (
            suppress(Conflict),
            interrupts_deferred(),
            runtime.registry.creating(tenant, id, info) as history,
        ):
            runtime.residency.replace(history, (first,))
            return Session(runtime, history)
        return None

    def sessions(
        self, *, tenant: str = "", after: str = "", limit: int | None = None
    ) -> list[SessionInfo]:
        """The sessions that have an id, in memory or in the store, in the order of their ids.

        For a page of them, give the last id of the page before as `after`.
        """
        if not isinstance(after, str):
            raise InvalidInput(f"after must be a session's id, not {after!r:.80}")
        if limit is not None and not (type(limit) is int and 0 < limit <= sys.maxsize):
            raise InvalidInput(f"limit must be a whole number above 0, not {limit!r:.80}")
        self._runtime.require_open()
        return self._runtime.registry.describe_all(tenant, after, limit)

    @holds_state
    def load(
        self, path: str | os.PathLike[str], id: str | None = None, *, tenant: str = ""
    ) -> Session:
        """A new session from a file that `Session.save` wrote."""
        runtime = self._runtime
        with runtime.registry.creating(tenant, id, {}) as history:
            snapshots.load(runtime, history, path)
            return Session(runtime, history)

    def erase(self, id: str, *, tenant: str = "") -> None:
        """As `Session.delete(erase=True)`, even if the session is damaged or already deleted."""
        self._runtime.require_open()
        self._runtime.erase(self._runtime.registry.find_to_erase(tenant, id))

    def send_all(
        self, turns: Iterable[Sequence[Any]], *, return_exceptions: bool = False, **options: Any
    ) -> list[Any]:
        """Run `(session, content)` or `(session, content, options)` turns together.

        Replies come in input order. Each turn commits on its own: if one fails the others still
        finish, and then the first error is raised, or with `return_exceptions` returned.
        """
        requests = unpack_turns(turns, Session, options)
        results: list[Any] = [None] * len(requests)
        running: dict[int, Transaction] = {}
        finished: deque[int] = deque()
        try:
            for index, (session, content, merged) in enumerate(requests):
                try:
                    if session._runtime is not self._runtime:
                        raise InvalidInput(f"session {session.id!r} belongs to another engine")
                    running[index] = session._turn(content, merged, streaming=False)
                    running[index].task.notify = partial(finished.append, index)
                    running[index].begin()
                except Exception as error:
                    running.pop(index, None)
                    results[index] = error
            while running:
                self._runtime.driver.wait(lambda: finished)
                if transaction := running.get(index := finished.popleft()):
                    try:
                        results[index] = transaction.commit()
                    except Exception as error:
                        results[index] = error
                    del running[index]
        finally:
            for transaction in running.values():
                transaction.cancel()
            for transaction in running.values():
                transaction.roll_back()
        return results if return_exceptions else raise_first(results)

    def stats(self) -> Stats:
        return self._runtime.stats()

    def close(self) -> None:
        """Roll back running turns, write what the store lacks, and free all state."""
        self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
