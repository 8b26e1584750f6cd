"""Model sessions that commit, fork, rewind, spill and resume."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tenuto.errors import (
    Conflict,
    ContextOverflow,
    CorruptSnapshot,
    Disconnected,
    InvalidInput,
    NotFound,
    OverBudget,
    StoreError,
    TenutoError,
    import_extra,
)

if TYPE_CHECKING:
    from tenuto.api import AsyncEngine, Engine
    from tenuto.client.client import Client
    from tenuto.engine.aio import AsyncSession
    from tenuto.engine.sessions.session import Session
    from tenuto.media.audio import Audio
    from tenuto.models.speech.reply import Transcript
    from tenuto.ops.reply import Reasoning, Reply

__all__ = [
    "AsyncEngine",
    "AsyncSession",
    "Audio",
    "Client",
    "Conflict",
    "ContextOverflow",
    "CorruptSnapshot",
    "Disconnected",
    "Engine",
    "InvalidInput",
    "NotFound",
    "OverBudget",
    "Reasoning",
    "Reply",
    "Session",
    "StoreError",
    "TenutoError",
    "Transcript",
]

# These need torch, which takes seconds to import.
_LAZY = {
    "AsyncEngine": "tenuto.api",
    "AsyncSession": "tenuto.engine.aio",
    "Audio": "tenuto.media.audio",
    "Engine": "tenuto.api",
    "Reasoning": "tenuto.ops.reply",
    "Reply": "tenuto.ops.reply",
    "Session": "tenuto.engine.sessions.session",
    "Transcript": "tenuto.models.speech.reply",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    if name == "Client":
        return import_extra("tenuto.client.client", "client").Client
    if name in ("identity", "ops", "serve", "state"):
        return import_module(f"tenuto.{name}")
    raise AttributeError(f"module 'tenuto' has no attribute {name!r}")
