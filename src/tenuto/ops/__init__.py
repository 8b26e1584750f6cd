"""The contract between a model and the engine."""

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
