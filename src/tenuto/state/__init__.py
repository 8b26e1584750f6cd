"""State as a value: objects that stage, commit, fork, rewind and save. Usable without an engine."""

from tenuto.memory.layout import CacheGroup
from tenuto.memory.pool import PagePool
from tenuto.state.buffers import FixedState, LatentBuffer
from tenuto.state.classes import register_state_type
from tenuto.state.generators import register_generators
from tenuto.state.intermediate import IntermediateBuffer, Payload
from tenuto.state.kv import PagedKV
from tenuto.state.retrieval import RetrievalStore
from tenuto.state.state import State

__all__ = [
    "CacheGroup",
    "FixedState",
    "IntermediateBuffer",
    "LatentBuffer",
    "PagePool",
    "PagedKV",
    "Payload",
    "RetrievalStore",
    "State",
    "register_state_type",
]

register_generators()
