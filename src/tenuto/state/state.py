"""A named set of state objects that commit, fork, rewind and save together."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from tenuto.errors import Conflict, InvalidInput
from tenuto.state.base import StateObject, Values, count_bytes
from tenuto.state.snapshot import Loader, Recorder
from tenuto.store import Manifest, open_snapshot, writing_snapshot

KEEP_TURNS = 16


def check_keep_turns(keep_turns: object) -> None:
    if type(keep_turns) is not int or keep_turns < 0:
        raise InvalidInput(f"keep_turns must be an integer from 0 up, not {keep_turns!r}")


def rewind_target(now: int, oldest: int, turns: int | None, to: int | None) -> int:
    """The turn that `rewind(turns)` or `rewind(to=to)` means, if it is still kept."""
    if turns is not None and to is not None:
        raise InvalidInput("give a number of turns or `to`, not both")
    given = to if to is not None else turns if turns is not None else 1
    if type(given) is not int or given < 0:
        raise InvalidInput(f"a turn is counted by an integer from 0 up, not {given!r}")
    target = now - given if to is None else given
    if not 0 <= target <= now:
        wish = f"cannot rewind by {given}" if to is None else f"there is no turn {to}"
        raise InvalidInput(f"{wish}: the present is turn {now}")
    if target < oldest:
        raise InvalidInput(
            f"turn {target} is no longer kept, only {oldest} to {now}; use a larger keep_turns"
        )
    return target


class State:
    """Its objects are attributes. Subclass it with annotations to give them types.

    A `State` among them is a part of this one, and its objects are known here as "part.name".
    """

    def __init__(self, *, keep_turns: int = KEEP_TURNS, **members: "StateObject | State") -> None:
        check_keep_turns(keep_turns)
        objects: dict[str, StateObject] = {}
        parts: dict[str, State] = {}
        for name, item in members.items():
            if name.startswith("_") or hasattr(State, name):
                raise InvalidInput(f"State uses the name {name!r} itself; choose another")
            if isinstance(item, State):
                parts[name] = item
                named = {f"{name}.{inner}": each for inner, each in item._objects.items()}
            elif isinstance(item, StateObject):
                named = {name: item}
            else:
                raise InvalidInput(
                    f"{name} must be a state object or a State, not {type(item).__name__}"
                )
            if twice := named.keys() & objects.keys():
                raise InvalidInput(f"two objects are named {min(twice)!r}; rename one")
            objects |= named
        vars(self).update(_objects=objects, _parts=parts, _is_part=False)
        vars(self).update(_keep_turns=keep_turns, _earlier=(), _turns=0, _in_turn=False)

    _objects: dict[str, StateObject]
    _parts: dict[str, "State"]
    """As they were declared. `_objects` has the live objects."""
    _is_part: bool
    _keep_turns: int
    _earlier: tuple[Values, ...]
    """The state before each of the latest turns, oldest first."""
    _turns: int
    _in_turn: bool

    def __getattr__(self, name: str) -> Any:
        if (item := vars(self).get("_objects", {}).get(name)) is not None:
            return item
        if (declared := vars(self).get("_parts", {}).get(name)) is None:
            raise AttributeError(f"this State has no object named {name!r}")
        part = copy.copy(declared)
        part._objects = {inner: self._objects[f"{name}.{inner}"] for inner in declared._objects}
        part._is_part = True
        return part

    def __setattr__(self, name: str, value: object) -> None:
        # Anything else kept here would survive a rollback and be missing from a snapshot.
        if name not in vars(self):
            raise AttributeError(f"cannot assign {name!r}: commit to a declared object instead")
        vars(self)[name] = value

    @property
    def turns(self) -> int:
        return self._turns

    @contextmanager
    def turn(self) -> Iterator[Self]:
        """Commit everything on leaving the block; on any exception, undo everything."""
        self._require_between_turns("begin a turn")
        before = freeze(self)
        staged = {name: item.freeze(include_staged=True) for name, item in self._objects.items()}
        self._in_turn = True
        try:
            yield self
            commit_all(self)
        except BaseException:
            for name, item in self._objects.items():
                item.thaw(before.get(name), staged[name])
            raise
        finally:
            self._in_turn = False
        self._keep((*self._earlier, before))
        self._turns += 1

    def fork(self) -> Self:
        """An independent state that shares every committed byte and the history."""
        self._require_between_turns("fork")
        twin = copy.copy(self)
        twin._objects = {name: copy.copy(item) for name, item in self._objects.items()}
        thaw(twin, freeze(self))
        return twin

    def rewind(self, turns: int | None = None, *, to: int | None = None) -> None:
        """Undo the last `turns` turns (one by default), or all after turn `to`."""
        self._require_between_turns("rewind")
        oldest = self._turns - len(self._earlier)
        target = rewind_target(self._turns, oldest, turns, to)
        if target < self._turns:
            thaw(self, self._earlier[target - oldest])
            self._earlier, self._turns = self._earlier[: target - oldest], target

    def nbytes_by_device(self, seen: set[int] | None = None) -> dict[str, int]:
        """Bytes of the objects and their history, each storage counted once."""
        staged = [item.freeze(include_staged=True) for item in self._objects.values()]
        kept = [value for values in (*self._earlier, freeze(self)) for value in values.values()]
        return count_bytes(filter(None, [*staged, *kept]), seen)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the committed state and its history to one file, atomically."""
        self._require_between_turns("save")
        numbered = enumerate((*self._earlier, freeze(self)), self._turns - len(self._earlier))
        with writing_snapshot(path) as writer:
            recorder = Recorder(declared_in(self), writer)
            records = tuple(recorder.record(turn, values) for turn, values in numbered)
            writer.commit(Manifest({}, {}, records))

    def load(self, path: str | os.PathLike[str]) -> Self:
        """Become what a state with the same objects saved, or on an error change nothing."""
        self._require_between_turns("load")
        loader = Loader(declared_in(self))
        kept = {name: value for name, value in freeze(self).items() if name not in loader.objects}
        with open_snapshot(path) as snapshot:
            records = snapshot.manifest.savepoints
            *earlier, current = [{**kept, **loader.load(r, snapshot.get_all)} for r in records]
        thaw(self, current)
        self._keep(tuple(earlier))
        self._turns = records[-1].turn
        return self

    def _keep(self, earlier: tuple[Values, ...]) -> None:
        self._earlier = earlier[max(len(earlier) - self._keep_turns, 0) :]

    def _require_between_turns(self, action: str) -> None:
        if self._is_part:
            raise Conflict(f"cannot {action} in a part of a State; do that on the whole of it")
        if self._in_turn:
            raise Conflict(f"cannot {action} inside a turn; leave its `with` block first")


# The engine's handles on a State. As methods they would take names that models may want.


def declared_in(state: State) -> dict[str, StateObject]:
    """Its objects, but for those that an engine adds for itself."""
    return {name: item for name, item in state._objects.items() if not name.startswith("_")}


def objects_of(state: State) -> dict[str, StateObject]:
    return state._objects


def freeze(state: State) -> Values:
    frozen = ((name, item.freeze()) for name, item in state._objects.items())
    return {name: value for name, value in frozen if value}


def thaw(state: State, values: Values) -> None:
    for name, item in state._objects.items():
        item.thaw(values.get(name))


def commit_all(state: State) -> None:
    for item in state._objects.values():
        if item.resident:
            item.commit()
