"""The work that a turn yields, as the scheduler sees it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from tenuto.errors import InvalidInput
from tenuto.identity import digest
from tenuto.memory.pool import PagePool
from tenuto.memory.prefix import Lineage, PrefixIndex
from tenuto.ops.undo import undone_on_error
from tenuto.state import PagedKV
from tenuto.state.blob import Blob
from tenuto.state.cache import ResultCache


class BackgroundJob(NamedTuple):
    """Yield this to get `function()`, or to have its error raised, with no step waiting for it.

    It runs on another thread, and goes on to its end even if the turn is cancelled.
    """

    function: Callable[[], Any]


class Scope(NamedTuple):
    """What a turn may share with others."""

    namespace: bytes
    pool: PagePool
    prefixes: PrefixIndex | None
    results: WeakValueDictionary[Hashable, Blob]
    recall: Callable[[Lineage, int], BackgroundJob | None]
    """A job that loads a lineage's stored pages, from the given one on, if there are any."""
    streaming: bool
    """Whether someone reads the turn's output as it comes."""


class Work:  # Not an ABC, which would make each `isinstance` in a step several times slower.
    """Each step the scheduler calls `look_up`, then `reserve`, `run` and `finish` or `abort`."""

    batch: Hashable
    """Work with an equal `batch` runs in one call."""
    divisible = False
    result: Any = None

    @property
    @abstractmethod
    def pending(self) -> int:
        """The cost of the most that one step could do; at 0, the turn takes the result."""

    @abstractmethod
    def look_up(self, scope: Scope) -> BackgroundJob | None:
        """Take whatever others have computed; a returned job may find more."""

    def shared_key(self) -> Hashable | None:
        """Names what it would compute next, if `look_up` could find that once another has."""
        return None

    @abstractmethod
    def bytes_needed(self) -> int:
        """What reserving all that is pending would allocate."""

    @abstractmethod
    def reserve(self, cost: int) -> Any:
        """Allocate for `cost` of what is pending, and return this work's item of the batch."""

    @abstractmethod
    def run(self, items: list[Any]) -> Sequence[Any]:
        """Compute a whole batch. If it raises, running the items again does no harm."""

    @abstractmethod
    def finish(self, result: Any) -> None: ...

    @abstractmethod
    def abort(self) -> None:
        """Undo `reserve`."""

    def take_result(self) -> Any:
        """What the turn's `yield` gives. Work that is yielded again is pending from here on."""
        return self.result

    def peak_bytes(self) -> int:
        """The least memory in which this could run with the budget to itself."""
        return self.bytes_needed()

    def preempt(self) -> bool:
        """Drop something that can be computed again, and say whether there was any."""
        return False

    def start_over(self) -> bool:
        """The last resort before a refusal: let go of all that it holds, if that might help."""
        return False

    @property
    def holds_committed(self) -> bool:
        """False once preemption has let go of the session's committed pages too."""
        return True


class Call(Work):
    """Yield this to get `function([item, ...])[i]`, batched with other turns' calls of it.

    `cost` counts against the model's `step_tokens`. Each `(kv, tokens)` in `rows` gets that many
    rows for the function to fill with `kv.update`; afterwards they are staged. Only calls with an
    equal `batch_key`, such as a shape, share a batch.

    With a `key`, which must cover all that the result depends on, the result is computed once
    for all sessions that hold it. It then comes as an immutable handle: read it with `.view()`,
    or commit it to a state object, which shares it. If it is `cached`, it is also kept after the
    last of them has let go, until the room is needed.
    """

    def __init__(
        self,
        function: Callable[[list[Any]], Sequence[Any]],
        item: Any,
        *,
        cost: int = 1,
        rows: Iterable[tuple[PagedKV, int]] = (),
        key: object = None,
        cached: bool = False,
        batch_key: Hashable = None,
    ) -> None:
        self._function = function
        if not isinstance(batch_key, Hashable):
            raise InvalidInput(f"batch_key must be hashable, as a tuple is, not {batch_key!r:.80}")
        self.batch = function if batch_key is None else (function, batch_key)
        self._item = item
        self._pending = max(cost, 1)
        self._rows = [(kv.sequence, tokens) for kv, tokens in rows]
        self._digest = None if key is None else digest(key)
        self._key: Hashable | None = None
        """Under which turns find each other's result. It needs the scope, so `look_up` sets it."""
        self._cached = cached

    @property
    def pending(self) -> int:
        return self._pending

    def look_up(self, scope: Scope) -> None:
        self._scope = scope
        if self._digest and not self._rows:
            self._key = scope.namespace, self.batch, self._digest
            if (known := scope.results.get(self._key)) is not None:
                self.result, self._pending = known, 0
            elif self._cached and (kept := ResultCache.of(scope.pool).get(self._key)) is not None:
                self.finish(kept)

    def shared_key(self) -> Hashable | None:
        return self._key

    def bytes_needed(self) -> int:
        return sum(sequence.bytes_needed(tokens) for sequence, tokens in self._rows)

    def reserve(self, cost: int) -> Any:
        for sequence, tokens in self._rows:
            sequence.reserve(tokens)
        return self._item

    def run(self, items: list[Any]) -> Sequence[Any]:
        if len(items) == 1:
            return self._call(items)
        # After an error each item runs again alone, and must be as its turn gave it.
        with undone_on_error(items):
            return self._call(items)

    def _call(self, items: list[Any]) -> list[Any]:
        flat = [each for item in items for each in (item if type(item) is _Group else [item])]
        count, results = len(flat), list(self._function(flat))
        if len(results) != count:
            raise ValueError(f"a batch function gave {len(results)} results for {count} items")
        left = iter(results)
        return [
            [*islice(left, len(item))] if type(item) is _Group else next(left) for item in items
        ]

    def finish(self, result: Any) -> None:
        for sequence, _ in self._rows:
            sequence.advance()
        if self._key and self._cached and self._scope.prefixes:
            ResultCache.of(self._scope.pool).put(self._key, result)
        if self._digest:
            result = Blob.of(result, self._scope.pool.budget)
        if self._key:
            self._scope.results[self._key] = result
        self.result, self._pending = result, 0

    def abort(self) -> None:
        for sequence, _ in self._rows:
            sequence.truncate(sequence.seen)


class GetScope(Call):
    """Yield this to get the turn's `Scope`. It takes no step."""

    def __init__(self) -> None:
        super().__init__(list, None)

    def look_up(self, scope: Scope) -> None:
        self.result, self._pending = scope, 0


class HasReader(GetScope):
    """Yield this to get True in a stream, and False under `send`, where outputs are dropped."""

    def take_result(self) -> bool:
        return bool(self.result.streaming)


class _Group(tuple[Any, ...]):
    """The items that one turn has in a batch."""


class Calls(Work):
    """What a yielded list of calls becomes. Those with an equal `batch` run in one step."""

    def __init__(self, calls: Sequence[Any]) -> None:
        if not all(isinstance(call, Call) for call in calls):
            raise InvalidInput("a yielded list holds only Calls, or none; yield outputs apart")
        sequences = [id(sequence) for call in calls for sequence, _ in call._rows]
        if len(set(sequences)) < len(sequences):
            raise InvalidInput("calls in one list cannot add rows to one PagedKV; yield them apart")
        self._calls: list[Call] = list(calls)
        self._choose_group()

    @property
    def pending(self) -> int:
        return sum(call.pending for call in self._group)

    def look_up(self, scope: Scope) -> None:
        for call in self._calls:
            if call.pending:
                call.look_up(scope)
        self._choose_group()

    def shared_key(self) -> Hashable | None:
        return self._group[0].shared_key() if self._group else None

    def bytes_needed(self) -> int:
        return sum(call.bytes_needed() for call in self._group)

    def reserve(self, cost: int) -> _Group:
        return _Group(call.reserve(call.pending) for call in self._group)

    def run(self, items: list[Any]) -> Sequence[Any]:
        return self._group[0].run(items)

    def finish(self, result: list[Any]) -> None:
        for call, its_result in zip(self._group, result, strict=True):
            call.finish(its_result)
        self._choose_group()

    def abort(self) -> None:
        for call in self._group:
            call.abort()

    def take_result(self) -> list[Any]:
        return [call.take_result() for call in self._calls]

    def _choose_group(self) -> None:
        left = [call for call in self._calls if call.pending]
        self.batch = left[0].batch if left else None
        self._group = [call for call in left if call.batch == self.batch]
