"""One request, as the routes and the log see it. It travels in the ASGI scope."""

import secrets
import time
from dataclasses import dataclass, field

from starlette.requests import HTTPConnection
from starlette.types import Scope

VISIT_KEY = "tenuto.visit"
HOME_KEY = "tenuto.home"


@dataclass(eq=False)
class Visit:
    tenant: str = ""
    status: int = 0
    notes: dict[str, object] = field(default_factory=dict)
    began: float = field(default_factory=time.perf_counter)
    transfers: int = 0
    """Reads and writes that are waiting for the client."""
    moved: float = field(default_factory=time.perf_counter)
    """When the last of them ended."""
    home: str = ""
    """Among replicas, the key that led it here. The ids that it makes lead here too."""

    def new_id(self, kind: str, nbytes: int) -> str:
        return f"{kind}_{self.home}{secrets.token_hex(nbytes)}"


def visit_in(scope: Scope) -> Visit:
    visit: Visit = scope[VISIT_KEY]
    return visit


def visit_of(connection: HTTPConnection) -> Visit:
    return visit_in(connection.scope)
