"""Whether the engine is making progress."""

import asyncio
import time

from tenuto.engine.aio import BaseAsyncEngine
from tenuto.serve.http.context import RequestContext


class Health:
    """The engine sees a step, read or write that hangs. Any other hang shows in the requests."""

    def __init__(self, engine: BaseAsyncEngine, stall_after: float) -> None:
        self._engine, self._stall_after = engine, stall_after
        self._steps, self._stepped = -1, 0.0
        self.in_progress: set[RequestContext] = set()
        """The HTTP requests in progress."""

    async def is_good(self) -> bool:
        if not self._engine.is_healthy(self._stall_after):
            return False
        long_ago = time.perf_counter() - self._stall_after
        if not any(
            context.moved < long_ago and not context.transfers for context in self.in_progress
        ):
            return True
        # A request may rightly wait that long, if it is for steps that are being taken.
        try:
            async with asyncio.timeout(self._stall_after):
                steps = (await self._engine.stats()).steps
        except TimeoutError:
            return False
        if steps != self._steps:
            self._steps, self._stepped = steps, time.perf_counter()
        return self._stepped > long_ago
