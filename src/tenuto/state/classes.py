"""Instances of a program's own classes as state: taken apart into data, and built again.

A stored name only selects among classes that the program has already loaded, of the kinds below.
Nothing is imported, and a dataclass or named tuple is built without running its code.
"""

import dataclasses
import sys
from collections import OrderedDict, defaultdict, namedtuple
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torch.utils._pytree import SUPPORTED_NODES

from tenuto.errors import CorruptSnapshot, InvalidInput

C = TypeVar("C", bound=type)


class Recipe(NamedTuple):
    name: str
    flatten: Callable[[Any], Any]
    unflatten: Callable[[Any], Any]


_CONTAINERS = (list, tuple, dict, OrderedDict, defaultdict)
_registered: dict[type, Recipe] = {}
_by_name: dict[str, Recipe] = {}


def register_state_type(
    cls: C,
    flatten: Callable[[Any], Any] | None = None,
    unflatten: Callable[[Any], Any] | None = None,
    *,
    name: str | None = None,
) -> C:
    """Let state hold instances of `cls`, as the data that `flatten` gives and `unflatten` takes.

    A dataclass, a named tuple or a PyTorch pytree node needs neither function. Stored state
    knows the class by `name`, which is by default its module and its own name.
    """
    if not isinstance(cls, type):
        raise InvalidInput(f"register_state_type takes a class, not {cls!r:.80}")
    if flatten and unflatten:
        recipe: Recipe | None = Recipe(_name_of(cls), flatten, unflatten)
    else:
        recipe = None if flatten or unflatten else _built_in_recipe(cls)
    if recipe is None:
        raise InvalidInput(f"give both flatten and unflatten for {cls.__name__}")
    recipe = recipe._replace(name=name or recipe.name)
    _registered[cls] = _by_name[recipe.name] = recipe
    return cls


def take_apart(value: object) -> tuple[str, Any] | None:
    """The name of its class and its data, if it is of a kind that can be built again."""
    recipe = _registered.get(type(value)) or _built_in_recipe(type(value))
    if recipe is None:
        return None
    _by_name[recipe.name] = recipe
    return recipe.name, recipe.flatten(value)


def build(name: str, data: Any) -> Any:
    if recipe := _by_name.get(name) or _loaded_recipe(name):
        return recipe.unflatten(data)
    if isinstance(data, dict) and data.keys() == {"_fields"}:
        return _named_tuple(None, data)
    raise CorruptSnapshot(
        f"the stored state holds a {name!r:.200}, which this program has not loaded; import it, "
        "or give that name to its class with tenuto.state.register_state_type(cls, name=...)"
    )


def _name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _loaded_recipe(name: str) -> Recipe | None:
    module, _, path = name.partition(":")
    found: object = sys.modules.get(module)
    for part in path.split("."):
        # Not getattr, with which a lazy module imports.
        found = getattr(found, "__dict__", {}).get(part)
    return _built_in_recipe(found) if isinstance(found, type) else None


def _built_in_recipe(cls: type) -> Recipe | None:
    if cls in _CONTAINERS:
        return None
    name = _name_of(cls)
    if node := SUPPORTED_NODES.get(cls):
        return Recipe(name, node.flatten_fn, lambda data: node.unflatten_fn(*data))
    if issubclass(cls, tuple) and (fields := getattr(cls, "_fields", None)) is not None:
        return Recipe(
            name,
            lambda value: {"_fields": dict(zip(fields, value, strict=True))},
            lambda data: _named_tuple(cls, data),
        )
    if dataclasses.is_dataclass(cls):
        return Recipe(name, _attributes, lambda data: _dataclass(cls, data))
    return None


def _named_tuple(cls: Any, data: dict[str, Any]) -> Any:
    """If its class is gone or has changed, a stand-in with the stored fields serves."""
    fields = data["_fields"]
    if cls is None or cls._fields != tuple(fields):
        return namedtuple("Stored", fields, rename=True)(*fields.values())
    return tuple.__new__(cls, fields.values())


def _attributes(value: Any) -> dict[str, Any]:
    """Its fields, and whatever `__post_init__` or a method has set beside them."""
    names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    return {name: getattr(value, name) for name in names} | getattr(value, "__dict__", {})


def _dataclass(cls: Any, attributes: dict[str, Any]) -> Any:
    value = object.__new__(cls)
    for field in dataclasses.fields(cls):
        if field.name in attributes or not field.init:
            continue
        if field.default_factory is not dataclasses.MISSING:
            attributes[field.name] = field.default_factory()
        elif field.default is not dataclasses.MISSING:
            attributes[field.name] = field.default
        else:
            raise CorruptSnapshot(
                f"the stored {cls.__name__} has no {field.name}; give that field a default"
            )
    for name, attribute in attributes.items():
        object.__setattr__(value, name, attribute)
    return value
