"""The contract between a model and the engine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tenuto.ops.migration import StoredState
    from tenuto.ops.model import Commit, Model, Receive, Turn, refuse_unknown, verb
    from tenuto.ops.stages import Relay, Stage
    from tenuto.ops.work import BackgroundJob, Call, HasReader

__all__ = [
    "BackgroundJob",
    "Call",
    "Commit",
    "HasReader",
    "Model",
    "Receive",
    "Relay",
    "Stage",
    "StoredState",
    "Turn",
    "refuse_unknown",
    "verb",
]

# These need torch, and a client reads `reply` without it.
_MODULES = ("model", "migration", "work", "stages")


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"tenuto.ops.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'tenuto.ops' has no attribute {name!r}")
    modules = (import_module(f"tenuto.ops.{each}") for each in _MODULES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))
