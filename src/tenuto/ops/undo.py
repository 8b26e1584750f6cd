"""Puts back what a failed batch function, or a turn that begins again, has changed in place."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch

from tenuto.ops.model import Model
from tenuto.state.base import StateObject
from tenuto.state.blob import Blob

OBJECT_DEPTH = 2
"""Reaches a cache's layers, but not all that a logger or a lock refers to."""

# Plain values, and what items share without changing it.
_SKIPPED = (int, float, str, bytes, type(None), type, ModuleType, Blob, Model, torch.nn.Parameter)

Undo = Callable[[], object]


@contextmanager
def undone_on_error(items: list[Any]) -> Iterator[None]:
    """The items are restored in place, since their turns may refer to the same containers."""
    undos = list(_save(tuple(items), {}, OBJECT_DEPTH))
    try:
        yield
    except Exception:
        _undo_all(undos)
        raise


def restorer(value: Any) -> Undo | None:
    """What makes `value` as it is now again, or None if it holds an iterator, which is used up."""
    seen: dict[int, Any] = {}
    undos = list(_save(value, seen, OBJECT_DEPTH))
    if any(isinstance(each, Iterator) for each in seen.values()):
        return None
    return partial(_undo_all, undos)


def _undo_all(undos: list[Undo]) -> None:
    for undo in undos:
        undo()


def _save(value: Any, seen: dict[int, Any], depth: int) -> Iterator[Undo]:
    if isinstance(value, _SKIPPED) or id(value) in seen:
        return
    seen[id(value)] = value
    parts: Any = ()
    if isinstance(value, torch.Tensor):
        yield partial(_restore_tensor, value, value.detach().clone())
    elif isinstance(value, np.ndarray):
        if value.flags.writeable:
            yield partial(np.copyto, value, value.copy())
    elif isinstance(value, torch.Generator):
        yield partial(value.set_state, value.get_state())
    elif isinstance(value, np.random.Generator):
        yield partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif isinstance(value, tuple):
        parts = value
    elif isinstance(value, list | deque | dict | set | bytearray):
        yield partial(_refill, value, copy(value))
        parts = value.values() if isinstance(value, dict) else value
    elif isinstance(value, StateObject):  # Its values are immutable, and its rows are rewritten.
        yield partial(_refill, vars(value), vars(value).copy())
    elif depth and not callable(value):
        depth -= 1
        slots = [name for name in getattr(type(value), "__slots__", ()) if hasattr(value, name)]
        for name in slots:
            yield partial(object.__setattr__, value, name, getattr(value, name))
        parts = [getattr(value, "__dict__", None), *(getattr(value, name) for name in slots)]
    for part in parts:
        yield from _save(part, seen, depth)


def _restore_tensor(tensor: torch.Tensor, saved: torch.Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if tensor.shape != saved.shape:
            tensor.data = saved
        elif 0 not in tensor.stride():  # An expanded tensor cannot be written to.
            tensor.copy_(saved)


def _refill(container: Any, saved: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(saved)
