"""The OpenPI protocol over a WebSocket: a robot sends observations and gets actions."""

import asyncio
import logging
import os
from contextlib import suppress
from typing import Any

from starlette.status import WS_1008_POLICY_VIOLATION
from starlette.websockets import WebSocket, WebSocketDisconnect

from tenuto.engine.aio import AsyncSession, BaseAsyncEngine
from tenuto.engine.sessions.registry import MAX_NAME
from tenuto.errors import InvalidInput, TenutoError
from tenuto.serve.http.frames import receive_frame
from tenuto.serve.robot.codec import pack, unpack
from tenuto.serve.robot.episodes import Episodes
from tenuto.serve.robot.leases import Lease, Leases

_log = logging.getLogger(__name__)


class OpenPIEndpoint:
    """Serves an engine's robots. With `actions_map`, a reply is {"actions": array}."""

    def __init__(
        self, engine: BaseAsyncEngine, episodes: str | os.PathLike[str] | None, actions_map: bool
    ) -> None:
        self._greeting = getattr(engine.model, "openpi_metadata", None)
        self._leases = Leases(engine, Episodes(None if self._greeting is None else episodes))
        self._actions_map = actions_map

    async def serve(self, websocket: WebSocket, *, tenant: str = "") -> None:
        """Accept the connection and answer it until it closes."""
        await websocket.accept()
        with suppress(WebSocketDisconnect):
            if self._greeting is None:
                await websocket.close(WS_1008_POLICY_VIOLATION, "this model is not a robot policy")
                return
            await websocket.send_bytes(pack(self._greeting))
            await _Connection(websocket, self._leases, tenant, self._actions_map).run()


class _Connection:
    def __init__(
        self, websocket: WebSocket, leases: Leases, tenant: str, actions_map: bool
    ) -> None:
        self._websocket, self._leases, self._actions_map = websocket, leases, actions_map
        self._inbox: asyncio.Queue[bytes | str] = asyncio.Queue(maxsize=2)
        self._lease = Lease(tenant)
        """Of the session that last answered, which a message with no id means."""
        self._answered: set[str | None] = set()
        """The ids that have had actions here, and so have lost no reply."""
        self._reset_is_due = False
        """A reset came before any session was named, so it is for the first that is."""

    async def run(self) -> None:
        # Reading goes on during a call, so that a robot that leaves cancels it.
        tasks = [asyncio.create_task(job) for job in (self._read(), self._answer_in_order())]
        try:
            finished, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._lease.ending = True
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await self._leases.release(self._lease)
        finished.pop().result()

    async def _read(self) -> None:
        with suppress(WebSocketDisconnect):
            while True:
                await self._inbox.put(await receive_frame(self._websocket))

    async def _answer_in_order(self) -> None:
        while True:
            frame = await self._inbox.get()
            try:
                await self._answer(unpack(frame))
            except WebSocketDisconnect:
                raise
            except TenutoError as error:
                await self._websocket.send_text(f"{error.code}: {error}")
            except Exception:
                _log.exception("a robot's call failed")
                await self._websocket.send_text(
                    "internal_error: the call failed and changed nothing; see the server's log"
                )

    async def _answer(self, request: dict[str, Any]) -> None:
        endpoint, id = request.pop("endpoint", "infer"), request.pop("session_id", None)
        if not isinstance(endpoint, str) or endpoint not in ("infer", "reset"):
            raise InvalidInput(f'endpoint must be "infer" or "reset", not {endpoint!r:.80}')
        if id is not None and not (isinstance(id, str) and 0 < len(id) <= MAX_NAME):
            raise InvalidInput(
                f"session_id must be text of 1 to {MAX_NAME} characters, not {id!r:.80}"
            )
        previous = lease = self._lease
        if id is not None and id != previous.id:
            lease = await self._leases.acquire(previous.tenant, id)
        try:
            if endpoint == "reset":
                await self._reset(lease)
            else:
                await self._infer(lease, request)
            # Only now, so that a refused message leaves the robot where it was.
            self._lease = lease
        finally:
            if lease is not previous:
                await self._leases.release(previous if self._lease is lease else lease)

    async def _reset(self, lease: Lease) -> None:
        await self._leases.reset(lease)
        self._reset_is_due = lease.id is None and not self._answered
        await self._websocket.send_text("reset successful")

    async def _infer(self, lease: Lease, observation: dict[str, Any]) -> None:
        if self._reset_is_due:
            await self._leases.reset(lease)
        options = {"seed": observation.pop("seed")} if "seed" in observation else {}
        async with self._leases.using(lease) as session:
            turns = session.turns
            try:
                actions = await self._act(lease, session, observation, options)
                self._leases.record_progress(lease)
                reply = {"actions": actions} if self._actions_map else actions
                await self._websocket.send_bytes(pack(reply))
            except (asyncio.CancelledError, WebSocketDisconnect):
                lease.ending = True
                with suppress(TenutoError):
                    if session.turns == turns + 1:  # It committed just as the robot left.
                        await session.rewind(to=turns)
                        self._leases.record_progress(lease)
                raise
        self._answered.add(lease.id)
        self._reset_is_due = False

    async def _act(
        self,
        lease: Lease,
        session: AsyncSession,
        observation: dict[str, Any],
        options: dict[str, Any],
    ) -> Any:
        # A reply is lost only with its connection, so only a new one can bring a call again.
        if session.turns and lease.id not in self._answered and hasattr(session, "repeat"):
            actions = await session.repeat(observation, **options)
            if actions is not None:
                return actions
        return (await session.send(observation, **options)).actions
