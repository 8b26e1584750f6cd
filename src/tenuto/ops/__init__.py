"""The contract between a model and the engine."""

from tenuto.ops.model import Model, Turn, verb
from tenuto.ops.work import Call

__all__ = ["Call", "Model", "Turn", "verb"]
