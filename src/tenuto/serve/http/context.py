"""One request, as the routes and the log see it. It travels in the ASGI scope."""

import asyncio
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from starlette.requests import HTTPConnection
from starlette.types import Scope

CONTEXT_KEY = "tenuto.context"
AFFINITY_KEY = "tenuto.affinity_key"
SMALL_BODY_BYTES = 32 * 1024

Result = TypeVar("Result")


@dataclass(eq=False)
class RequestContext:
    tenant: str = ""
    status: int = 0
    body_bytes: int = 0
    notes: dict[str, object] = field(default_factory=dict)
    began: float = field(default_factory=time.perf_counter)
    transfers: int = 0
    """Reads and writes that are waiting for the client."""
    moved: float = field(default_factory=time.perf_counter)
    """When the last of them ended."""
    affinity_key: str = ""
    """Among replicas, the key that led it here. The ids that it makes lead here too."""

    async def off_loop(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Do work that grows with the body: in a thread, unless that would take longer."""
        if self.body_bytes <= SMALL_BODY_BYTES:
            return work(*arguments)
        return await asyncio.to_thread(work, *arguments)

    def new_id(self, kind: str, nbytes: int) -> str:
        return f"{kind}_{self.affinity_key}{secrets.token_hex(nbytes)}"


def context_in(scope: Scope) -> RequestContext:
    context: RequestContext = scope[CONTEXT_KEY]
    return context


def context_of(connection: HTTPConnection) -> RequestContext:
    return context_in(connection.scope)
