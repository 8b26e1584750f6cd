"""Which connection holds which robot's session, and what becomes of one that none holds."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from tenuto.engine.aio import AsyncSession, BaseAsyncEngine
from tenuto.errors import Conflict, NotFound, TenutoError
from tenuto.serve.robot.episodes import Episodes, Key

GRACE_SECONDS = 300.0
HANDOVER_SECONDS = 1.0
"""How long a robot that reconnects waits for the server to notice its old socket closing."""

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class Lease:
    """A connection's hold on a session, which opens at its first use.

    With no id, the session is the connection's own, and needs no `Leases.acquire`.
    """

    tenant: str
    id: str | None = None
    session: AsyncSession | None = None
    ending: bool = False
    """Whether a rival should wait for it to end instead of being refused."""

    @property
    def key(self) -> Key:
        return self.tenant, self.id


class Leases:
    """A session id is leased to one connection at a time.

    Once released, a named session waits `GRACE_SECONDS` for its robot to come back. Then it is
    deleted, unless it is in a store or something other than a robot has changed it.
    """

    def __init__(self, engine: BaseAsyncEngine, episodes: Episodes) -> None:
        self._engine, self._episodes = engine, episodes
        self._holders: dict[Key, Lease] = {}
        self._grace: dict[Key, asyncio.Task[None]] = {}
        self._disposable: dict[Key, tuple[AsyncSession, float]] = {}
        """Sessions that only robots have changed, and when they last did.

        The handle keeps that time in memory when the session spills.
        """

    async def acquire(self, tenant: str, id: str) -> Lease:
        lease, deadline = Lease(tenant, id), time.monotonic() + HANDOVER_SECONDS
        while holder := self._holders.get(lease.key):
            if not holder.ending and time.monotonic() > deadline:
                raise Conflict(
                    f"session_id {id!r} is in use by another connection; close that one, or "
                    "give each robot its own id"
                )
            await asyncio.sleep(0.01)
        self._holders[lease.key] = lease
        if grace := self._grace.pop(lease.key, None):
            grace.cancel()
        return lease

    async def release(self, lease: Lease) -> None:
        if lease.id is not None:
            del self._holders[lease.key]
            self._grace[lease.key] = asyncio.create_task(self._put_away_later(lease.key))
        elif lease.session:
            with suppress(Conflict):  # The engine has closed, and taken the session with it.
                await lease.session.delete()

    @asynccontextmanager
    async def using(self, lease: Lease) -> AsyncIterator[AsyncSession]:
        """The lease's session. If it has lost turns, this raises NotFound, once."""
        try:
            session = lease.session = lease.session or await self._open(lease)
            was_disposable = self._is_disposable(lease.key, session)
            try:
                yield session
            finally:
                if was_disposable:
                    self._mark_disposable(lease.key, session)
        except NotFound:
            lease.session = None
            self._episodes.forget(lease.key)
            raise

    def record_progress(self, lease: Lease) -> None:
        """Remember how far the robot believes its session to be."""
        if lease.id is not None and lease.session:
            self._episodes.record(lease.key, lease.session.turns)

    async def reset(self, lease: Lease) -> None:
        self._episodes.forget(lease.key)  # Lost turns are no loss to a robot that starts anew.
        with suppress(NotFound):
            async with self.using(lease) as session:
                return await session.reset()
        async with self.using(lease) as session:  # Whichever has taken a deleted one's place.
            return await session.reset()

    async def _open(self, lease: Lease) -> AsyncSession:
        if lease.id is None:
            return await self._engine.session(tenant=lease.tenant)
        session, episode = await self._find(lease.key), self._episodes.find(lease.key)
        if episode and session is None:
            cause = (
                "did not outlast a restart of the server"
                if episode.before_restart
                else f"was deleted, expired or, with no store, {GRACE_SECONDS:g} s without a robot"
            )
            raise NotFound(
                f"session_id {lease.id!r} has lost its session, which {cause}; send again to "
                "start anew"
            )
        if episode and session and episode.before_restart and session.turns < episode.turns:
            raise NotFound(
                f"session_id {lease.id!r} has lost its turns after {session.turns}, which the "
                "server had not stored when it stopped; send again to go on without them, or "
                "start anew with a reset or another id"
            )
        if session is None:
            session = await self._engine.session(lease.id, tenant=lease.tenant)
            self._mark_disposable(lease.key, session)
        return session

    async def _find(self, key: Key) -> AsyncSession | None:
        tenant, id = key
        with suppress(NotFound):
            return await self._engine.session(id, tenant=tenant, create=False)
        return None

    def _mark_disposable(self, key: Key, session: AsyncSession) -> None:
        with suppress(NotFound):
            self._disposable[key] = (session, session.info.updated)

    def _is_disposable(self, key: Key, session: AsyncSession) -> bool:
        return key in self._disposable and self._disposable[key][1] == session.info.updated

    async def _put_away_later(self, key: Key) -> None:
        await asyncio.sleep(GRACE_SECONDS)
        # From here a returning robot waits for the outcome instead of cancelling it.
        self._holders[key] = Lease(*key, ending=True)
        try:
            if session := await self._find(key):
                await self._put_away(key, session)
        except (NotFound, Conflict):
            pass  # Deleted or in use by other means, or the engine has closed.
        except TenutoError:
            _log.exception("could not put away an idle robot's session")
        finally:
            del self._holders[key], self._grace[key]
            self._disposable.pop(key, None)

    async def _put_away(self, key: Key, session: AsyncSession) -> None:
        is_stored = session.turns > 0 and self._engine.store is not None
        if self._is_disposable(key, session) and not is_stored:
            await session.delete()
        else:
            await session.suspend()
