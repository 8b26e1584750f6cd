"""Objects that the model can rebuild. Without `store_cache`, they are never written."""

from collections.abc import Callable, Collection, Mapping

from tenuto.engine.sessions.history import Savepoint
from tenuto.engine.sessions.settings import trimmed
from tenuto.errors import InvalidInput
from tenuto.state.base import Values, total_bytes
from tenuto.state.snapshot import Objects, Recorder
from tenuto.store import ObjectRecord, SavepointRecord

_SIZE = "derived"
"""The `meta` of an object that was left out has only this: the memory that it took."""


class DerivedState:
    """A derived object that is not there has its initial value, which its model takes as a cue."""

    def __init__(
        self, objects: Objects, initial: Values, find: Callable[[Values], Collection[str]] | None
    ) -> None:
        """`find` names a state's derived objects. With None, everything is stored."""
        self._objects, self._initial, self._find = objects, initial, find

    def measure(self, savepoint: Savepoint, previous: Savepoint | None) -> Savepoint:
        """Note which of a new savepoint's objects are derived, and how large they are."""
        values = savepoint.values
        if not self._find or values is None or savepoint.record or savepoint.derived is not None:
            return savepoint
        # A turn need not rebuild what it does not use.
        known, sizes = _sizes(previous) if previous else {}, {}
        for name in self._find(values):
            if name not in self._objects:
                raise InvalidInput(f"the model's `derived` names {name!r}, which its state lacks")
            held = self._holds(savepoint, name)
            sizes[name] = total_bytes([{name: values[name]}]) if held else known.get(name, 0)
        return savepoint._replace(derived=sizes)

    def rebuild_bytes(self, savepoint: Savepoint) -> int:
        """What a turn from this savepoint will take to rebuild the objects that it lacks."""
        sizes = _sizes(savepoint)
        return sum(size for name, size in sizes.items() if not self._holds(savepoint, name))

    def can_drop(self, savepoint: Savepoint) -> bool:
        if not savepoint.derived:
            return False
        return any(self._holds(savepoint, name) for name in savepoint.derived)

    def dropped(self, savepoint: Savepoint) -> Savepoint:
        if savepoint.values is None or not savepoint.derived:
            return savepoint
        empty = {name: self._initial[name] for name in self._initial.keys() & savepoint.derived}
        return savepoint._replace(values={**_without(savepoint.values, savepoint.derived), **empty})

    def record(self, recorder: Recorder, savepoint: Savepoint) -> SavepointRecord:
        sizes = _sizes(savepoint)
        record = recorder.record(savepoint.turn, _without(savepoint.values or {}, sizes))
        marks = {
            name: ObjectRecord(self._objects[name].kind, {_SIZE: size}, ())
            for name, size in sizes.items()
            if name in self._objects
        }
        return trimmed(record._replace(objects={**record.objects, **marks}))

    def _holds(self, savepoint: Savepoint, name: str) -> bool:
        value = (savepoint.values or {}).get(name)
        return value is not None and value != self._initial.get(name)


def written(record: SavepointRecord) -> SavepointRecord:
    """Without the objects that were left out, which therefore load as they begin."""
    left_out = _left_out(record)
    kept = {name: each for name, each in record.objects.items() if name not in left_out}
    return record._replace(objects=kept)


def _sizes(savepoint: Savepoint) -> Mapping[str, int]:
    if savepoint.derived is not None:
        return savepoint.derived
    return _left_out(savepoint.record) if savepoint.record else {}


def _left_out(record: SavepointRecord) -> dict[str, int]:
    sizes = {name: each.meta.get(_SIZE) for name, each in record.objects.items() if not each.chunks}
    return {name: size for name, size in sizes.items() if type(size) is int and size >= 0}


def _without(values: Values, names: Collection[str]) -> Values:
    return {name: value for name, value in values.items() if name not in names}
