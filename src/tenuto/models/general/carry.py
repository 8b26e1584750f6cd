"""What a transformers cache holds outside pages, as plain data that a state object can keep.

It is found by walking the cache's attributes, so no class or version needs code of its own.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from tenuto.models.general.attention import Rows

_NOT_STATE = (torch.dtype, torch.device, type, PreTrainedConfig, Rows)


def capture(value: Any) -> Any:
    """Lists and dictionaries of the cache's own tensors and numbers."""
    if isinstance(value, Tensor | int | float | str | None):
        return value
    if isinstance(value, list | tuple):
        return [capture(item) for item in value]
    if not (isinstance(value, dict) or _is_cache(value)):
        raise TypeError(f"its cache holds a {type(value).__name__}")
    items = (value if isinstance(value, dict) else vars(value)).items()
    return {str(key): capture(item) for key, item in items if not isinstance(item, _NOT_STATE)}


def restore(carry: Any, like: Any, device: torch.device) -> Any:
    """A new cache that holds `carry`. `like` is a used one, which gives the classes."""
    if isinstance(carry, Tensor):
        return carry.to(like.device if isinstance(like, Tensor) else device)
    if isinstance(carry, list):
        likes = dict(enumerate(like or ()))
        items = [restore(item, likes.get(index), device) for index, item in enumerate(carry)]
        return tuple(items) if isinstance(like, tuple) else items
    if not isinstance(carry, dict):
        return carry
    result = {} if like is None else copy.copy(like)
    fields = result if isinstance(result, dict) else vars(result)
    keys = {str(key): key for key in fields}
    for name, item in carry.items():
        key = keys.get(name, name)
        fields[key] = restore(item, fields.get(key), device)
    return result


def map_tensors(carry: Any, function: Callable[[str, Tensor], Any], kind: str = "") -> Any:
    """Replace each tensor. Its kind is its path with no layer number, as in ".layers.conv"."""
    if isinstance(carry, list):
        return [map_tensors(item, function, kind) for item in carry]
    if isinstance(carry, dict):
        return {key: map_tensors(item, function, f"{kind}.{key}") for key, item in carry.items()}
    return function(kind, carry) if isinstance(carry, Tensor) else carry


def tensors(carry: Any) -> list[tuple[str, Tensor]]:
    found: list[tuple[str, Tensor]] = []
    map_tensors(carry, lambda kind, tensor: found.append((kind, tensor)))
    return found


def _is_cache(value: object) -> bool:
    return not isinstance(value, torch.nn.Module) and type(value).__name__.endswith(
        ("Cache", "Layer")
    )
