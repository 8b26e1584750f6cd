"""The contract between a model and the engine."""

from tenuto.ops.migration import StoredState
from tenuto.ops.model import Commit, Model, Receive, Turn, verb
from tenuto.ops.work import BackgroundJob, Call

__all__ = ["BackgroundJob", "Call", "Commit", "Model", "Receive", "StoredState", "Turn", "verb"]
