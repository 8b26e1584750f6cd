"""Savepoints that another model stored: each says whose it is, and is converted when it is used."""

import copy
from collections.abc import Callable, Iterable, Mapping
from enum import Enum, auto
from functools import partial
from typing import Any

from tenuto.engine.persistence.derived import written
from tenuto.engine.sessions.settings import LARGE, Settings, restored
from tenuto.errors import CorruptSnapshot, InvalidInput, OverBudget, StoreError, TenutoError
from tenuto.identity import digest
from tenuto.ops.migration import StoredState
from tenuto.ops.model import Model
from tenuto.state import FixedState, LatentBuffer, PagedKV, RetrievalStore, State
from tenuto.state.base import StateObject, Value, Values
from tenuto.state.snapshot import Loader, Objects, Read
from tenuto.state.state import commit_all, freeze
from tenuto.store import Manifest, ObjectRecord, SavepointRecord
from tenuto.store.deltas import MALFORMED

Identity = Mapping[str, str]

_MODEL = "_model"
"""An object whose `meta` is the identity of the savepoint's model. In the store it is there only
if that is not the manifest's model, and in memory only if it is not this engine's."""
_READERS: dict[str, Callable[[], StateObject]] = {
    each.kind: each for each in (FixedState, LatentBuffer, RetrievalStore)
}


class _Standing(Enum):
    OURS = auto()
    MIGRATES = auto()
    REFUSED = auto()


class Migration:
    def __init__(
        self, model: Model, objects: Objects, begin: Callable[[Settings], State], *, asked: bool
    ) -> None:
        """`begin` gives a new session's state. Unless `asked`, only the model's own past moves."""
        self.identity = dict(model.identity)
        self._model, self._objects, self._begin, self._asked = model, objects, begin, asked
        self._standings: dict[bytes, _Standing] = {}

    def records(self, manifest: Manifest) -> tuple[SavepointRecord, ...]:
        """Its savepoints, of which those from other models say so."""
        records = []
        for record in manifest.savepoints:
            identity = made_by(record) if is_foreign(record) else manifest.model
            is_ours = self._standing(identity) is _Standing.OURS
            records.append(_marked(record, None if is_ours else identity))
        return tuple(records)

    def manifest(self, info: Mapping[str, Any], records: Iterable[SavepointRecord]) -> Manifest:
        """The inverse of `records`. The manifest's model is that of the present."""
        pairs = [(each, made_by(each) if is_foreign(each) else self.identity) for each in records]
        model = pairs[-1][1]
        marked = (_marked(each, None if own == model else own) for each, own in pairs)
        return Manifest(model, info, tuple(marked))

    def refuses(self, record: SavepointRecord | None) -> bool:
        if record is None or not is_foreign(record):
            return False
        return self._standing(made_by(record)) is _Standing.REFUSED

    def is_own(self, record: SavepointRecord | None) -> bool:
        """Whether this model stored it, now or with an earlier kind of cache."""
        return (
            record is None or not is_foreign(record) or self._model.migrates_from(made_by(record))
        )

    def check(self, record: SavepointRecord, what: str) -> None:
        if self.refuses(record):
            raise CorruptSnapshot(
                f"{what} was stored by a model with different "
                f"{' and '.join(sorted(self._changed(made_by(record))))}; open it with the model "
                "and options that made it, or move it to this one with migrate=True (--migrate)"
            )

    def convert(self, record: SavepointRecord, summary: Settings, read: Read, what: str) -> Values:
        """This model's state for another's savepoint. `summary` is the settings in its `info`."""
        self.check(record, what)
        identity, inputs = made_by(record), written(record)
        declared = {name: each for name, each in inputs.objects.items() if name[:1] != "_"}
        load = partial(_load, inputs, read)
        view = partial(self.view, inputs, read)
        stored = StoredState(identity, self._changed(identity), declared, load, view)
        try:
            large = load(LARGE, FixedState()) if LARGE in inputs.objects else None
            state = self._begin(restored(summary, large))
            self._model.migrate(state, stored)
            commit_all(state)
            self._model.check_state(state)
        except (CorruptSnapshot, OverBudget, StoreError):
            raise
        except (*MALFORMED, TenutoError) as error:
            raise CorruptSnapshot(
                f"{what} cannot move to this model: {error}; open it with the model that made it"
            ) from error
        return freeze(state)

    def view(self, record: SavepointRecord, read: Read, name: str) -> Any:
        """The contents of any object but attention, which only its own model's pool can hold."""
        if (stored := record.objects.get(name)) is None:
            raise InvalidInput(f"the stored session has no {name!r}")
        own = self._objects.get(name)
        if own is not None and own.kind == stored.kind != PagedKV.kind:
            item = copy.copy(own)
        elif stored.kind in _READERS:
            item = _READERS[stored.kind]()
        else:
            raise InvalidInput(f"only the model that stored this session can read its {name!r}")
        item.budget = None
        item.thaw(_load(record, read, name, item))
        return item.view()

    def _changed(self, identity: Identity) -> frozenset[str]:
        names = {*identity, *self.identity}
        return frozenset(name for name in names if identity.get(name) != self.identity.get(name))

    def _standing(self, identity: Identity) -> _Standing:
        if identity == self.identity:
            return _Standing.OURS
        # The model may hash its files to answer.
        if (key := digest(identity)) not in self._standings:
            if self._model.was_identified_as(identity):
                self._standings[key] = _Standing.OURS
            elif self._asked or self._model.migrates_from(identity):
                self._standings[key] = _Standing.MIGRATES
            else:
                self._standings[key] = _Standing.REFUSED
        return self._standings[key]


def is_foreign(record: SavepointRecord | None) -> bool:
    return record is not None and _MODEL in record.objects


def made_by(record: SavepointRecord) -> Identity:
    return record.objects[_MODEL].meta


def _marked(record: SavepointRecord, identity: Identity | None) -> SavepointRecord:
    if identity is None and not is_foreign(record):
        return record
    objects = {name: each for name, each in record.objects.items() if name != _MODEL}
    if identity is not None:
        objects[_MODEL] = ObjectRecord("identity", identity, ())
    return record._replace(objects=objects)


def _load(record: SavepointRecord, read: Read, name: str, item: StateObject) -> Value | None:
    alone = record._replace(objects={name: record.objects[name]})
    return Loader({name: item}).load(alone, read).get(name)
