"""What a model is given of a session that another model stored."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from tenuto.state import PagedKV, State
from tenuto.state.base import StateObject, Value
from tenuto.state.state import declared_in, freeze
from tenuto.store import ObjectRecord


@dataclass(frozen=True)
class StoredState:
    """One savepoint. An object is read only when it is asked for."""

    identity: Mapping[str, str]
    """Of the model that stored it."""
    changed: frozenset[str]
    """The parts of that identity which differ from this model's."""
    records: Mapping[str, ObjectRecord]
    load: Callable[[str, StateObject], Value | None]
    view: Callable[[str], Any]
    """The contents of an object, which this model need not declare. Attention cannot be read."""

    def holds(self, name: str) -> bool:
        """Whether it has an object of this name that is not empty."""
        return name in self.records and bool(self.records[name].chunks)

    def copy_to(self, state: State, *names: str) -> None:
        """Replace these objects of `state` with the stored ones, where there are any."""
        for name in self.records.keys() & names:
            item = declared_in(state)[name]
            item.thaw(self.load(name, item))


def copy_inputs(
    stored: StoredState,
    state: State,
    derived: Callable[[State], Collection[str]],
    *,
    same_weights: bool,
) -> None:
    """Copy all that is not derived, or raise ValueError if that would lose or misuse anything."""
    objects, new = declared_in(state), freeze(state)
    if lost := [name for name in stored.records if name not in objects and stored.holds(name)]:
        raise ValueError(f"it holds {lost[0]!r}, which this model does not declare")
    attention = {name for name, item in objects.items() if isinstance(item, PagedKV)}
    stored.copy_to(state, *(objects.keys() - attention))
    rebuilt = set(derived(state))
    for name in rebuilt:
        objects[name].thaw(new.get(name))
    kept = sorted(filter(stored.holds, attention - rebuilt))
    if same_weights:
        stored.copy_to(state, *kept)
    elif kept:
        raise ValueError(f"its {kept[0]!r} cannot be rebuilt from what else it holds")
    elif not rebuilt:
        raise ValueError("this model names nothing in it as `derived`, and defines no `migrate`")
