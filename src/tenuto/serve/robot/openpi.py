"""The OpenPI protocol over a WebSocket: a robot sends observations and gets actions."""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from starlette.status import WS_1008_POLICY_VIOLATION
from starlette.websockets import WebSocket, WebSocketDisconnect

from tenuto.engine.aio import AsyncSession, BaseAsyncEngine
from tenuto.engine.sessions.registry import MAX_NAME
from tenuto.errors import Conflict, InvalidInput, NotFound, TenutoError
from tenuto.serve.robot.codec import pack, unpack

GRACE_SECONDS = 300.0
HANDOVER_SECONDS = 1.0
"""How long a robot that reconnects waits for the server to notice its old socket closing."""
REMEMBERED_IDS = 10_000

_log = logging.getLogger(__name__)
_Key = tuple[str, str | None]
"""A tenant and a session id."""


@dataclass(eq=False)
class _Claim:
    """A connection's hold on a session, which opens at its first use. With no id, its own."""

    tenant: str
    id: str | None = None
    session: AsyncSession | None = None
    ending: bool = False
    """Whether a rival should wait for it to end instead of being refused."""

    @property
    def key(self) -> _Key:
        return self.tenant, self.id


@dataclass(eq=False)
class _Robot:
    """One connection."""

    claim: _Claim
    """Of the session that last answered it."""
    inbox: asyncio.Queue[bytes | str] = field(default_factory=lambda: asyncio.Queue(maxsize=2))


class OpenPIEndpoint:
    """Serves an engine's robots. A session id belongs to one connection at a time.

    A named session waits `GRACE_SECONDS` for its robot to come back. Then it is suspended, if
    the engine has a store or something other than a robot has changed it, and otherwise deleted.
    """

    def __init__(self, engine: BaseAsyncEngine) -> None:
        self._engine = engine
        self._holders: dict[_Key, _Claim] = {}
        self._waiting: dict[_Key, asyncio.Task[None]] = {}
        self._own: dict[_Key, tuple[AsyncSession, float]] = {}
        """Sessions that only robots have changed, and when. No others may be deleted.

        The handle keeps that time in memory when the session spills.
        """
        self._under_way: OrderedDict[_Key, None] = OrderedDict()
        """Ids in mid-episode, the latest last. To find one with no session is to have lost it."""

    async def serve(self, websocket: WebSocket, *, tenant: str = "") -> None:
        """Accept the connection and answer it until it closes."""
        await websocket.accept()
        greeting = getattr(self._engine.model, "openpi_metadata", None)
        with suppress(WebSocketDisconnect):
            if greeting is None:
                await websocket.close(WS_1008_POLICY_VIOLATION, "this model is not a robot policy")
                return
            await websocket.send_bytes(pack(greeting))
            await self._converse(websocket, _Robot(_Claim(tenant)))

    async def _converse(self, websocket: WebSocket, robot: _Robot) -> None:
        # Reading goes on during a call, so that a robot that leaves cancels it.
        tasks = [
            asyncio.create_task(job(websocket, robot)) for job in (_read, self._answer_in_order)
        ]
        try:
            finished, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            robot.claim.ending = True
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await self._release(robot.claim)
        finished.pop().result()

    async def _answer_in_order(self, websocket: WebSocket, robot: _Robot) -> None:
        while True:
            frame = await robot.inbox.get()
            try:
                await self._answer(websocket, robot, unpack(frame))
            except WebSocketDisconnect:
                raise
            except TenutoError as error:
                await websocket.send_text(f"{error.code}: {error}")
            except Exception:
                _log.exception("a robot's call failed")
                await websocket.send_text(
                    "internal_error: the call failed and changed nothing; see the server's log"
                )

    async def _answer(self, websocket: WebSocket, robot: _Robot, request: dict[str, Any]) -> None:
        endpoint, id = request.pop("endpoint", "infer"), request.pop("session_id", None)
        if not isinstance(endpoint, str) or endpoint not in ("infer", "reset"):
            raise InvalidInput(f'endpoint must be "infer" or "reset", not {endpoint!r:.80}')
        if id is not None and not (isinstance(id, str) and 0 < len(id) <= MAX_NAME):
            raise InvalidInput(
                f"session_id must be text of 1 to {MAX_NAME} characters, not {id!r:.80}"
            )
        claim, spare = robot.claim, None
        if id is not None and id != claim.id:
            claim = spare = await self._claim((claim.tenant, id))
        try:
            if endpoint == "reset":
                await self._reset(websocket, claim)
            else:
                await self._infer(websocket, claim, request)
            if spare:  # Only now, so that a refused message leaves the robot where it was.
                robot.claim, spare = claim, robot.claim
        except NotFound:
            self._forget(claim)  # It is being told, so its next call may start anew.
            raise
        finally:
            if spare:
                await self._release(spare)

    async def _reset(self, websocket: WebSocket, claim: _Claim) -> None:
        try:
            async with self._changing(claim) as session:
                await session.reset()
        except NotFound:  # A lost session is no loss to a robot that wants a new one.
            self._forget(claim)
            await self._open(claim)
        self._under_way.pop(claim.key, None)
        await websocket.send_text("reset successful")

    async def _infer(self, websocket: WebSocket, claim: _Claim, request: dict[str, Any]) -> None:
        async with self._changing(claim) as session:
            turns = session.turns
            try:
                await websocket.send_bytes(pack((await session.send(request)).actions))
            except (asyncio.CancelledError, WebSocketDisconnect):
                claim.ending = True
                # The call may have committed just as the robot left, and it will send it again.
                with suppress(TenutoError):
                    if session.turns == turns + 1:
                        await session.rewind(to=turns)
                raise
        if claim.id is not None:
            self._under_way[claim.key] = None
            self._under_way.move_to_end(claim.key)
            if len(self._under_way) > REMEMBERED_IDS:
                self._under_way.popitem(last=False)

    def _forget(self, claim: _Claim) -> None:
        claim.session = None
        self._under_way.pop(claim.key, None)

    @asynccontextmanager
    async def _changing(self, claim: _Claim) -> AsyncIterator[AsyncSession]:
        session = await self._open(claim)
        is_own = self._take_own(claim.key, session)
        try:
            yield session
        finally:
            if is_own:
                with suppress(NotFound):
                    self._own[claim.key] = (session, session.info.updated)

    def _take_own(self, key: _Key, session: AsyncSession) -> bool:
        _, updated = self._own.pop(key, (None, None))
        return updated == session.info.updated

    async def _open(self, claim: _Claim) -> AsyncSession:
        if claim.session is None and claim.id is not None:
            with suppress(NotFound):
                claim.session = await self._find(claim.key)
        if claim.session is None:
            if claim.key in self._under_way:
                raise NotFound(
                    f"session_id {claim.id!r} has lost its session, which was deleted, expired "
                    f"or, with no store, {GRACE_SECONDS:g} s without a connection; send again to "
                    "start anew"
                )
            claim.session = await self._engine.session(claim.id, tenant=claim.tenant)
            if claim.id is not None:
                self._own[claim.key] = (claim.session, claim.session.info.updated)
        return claim.session

    async def _find(self, key: _Key) -> AsyncSession:
        return await self._engine.session(key[1], tenant=key[0], create=False)

    async def _claim(self, key: _Key) -> _Claim:
        deadline = time.monotonic() + HANDOVER_SECONDS
        while holder := self._holders.get(key):
            if not holder.ending and time.monotonic() > deadline:
                raise Conflict(
                    f"session_id {key[1]!r} is in use by another connection; close that one, or "
                    "give each robot its own id"
                )
            await asyncio.sleep(0.01)
        self._holders[key] = claim = _Claim(*key)
        if waiting := self._waiting.pop(key, None):
            waiting.cancel()
        return claim

    async def _release(self, claim: _Claim) -> None:
        if claim.id is not None:
            del self._holders[claim.key]
            self._waiting[claim.key] = asyncio.create_task(self._end_after_grace(claim.key))
        elif claim.session:
            with suppress(Conflict):  # The engine has closed, and taken the session with it.
                await claim.session.delete()

    async def _end_after_grace(self, key: _Key) -> None:
        await asyncio.sleep(GRACE_SECONDS)
        # From here a returning robot waits for the outcome instead of cancelling it.
        self._holders[key] = _Claim(*key, ending=True)
        try:
            session = await self._find(key)
            is_stored = session.turns and self._engine.store is not None
            if is_stored or not self._take_own(key, session):
                await session.suspend()
            else:
                await session.delete()
        except (NotFound, Conflict):
            pass  # Deleted or in use by other means, or the engine has closed.
        except TenutoError:
            _log.exception("could not put away an idle robot's session")
        finally:
            del self._holders[key], self._waiting[key]
            self._own.pop(key, None)


async def _read(websocket: WebSocket, robot: _Robot) -> None:
    while (message := await websocket.receive())["type"] == "websocket.receive":
        frame = message.get("bytes")
        await robot.inbox.put(message["text"] if frame is None else frame)
