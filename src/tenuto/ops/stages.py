"""The stages of a pipeline: batch functions that hand a turn's data on through a buffer."""

import uuid
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from tenuto.ops.model import Turn
from tenuto.ops.work import Call, GetScope, Work
from tenuto.state.intermediate import Entries, IntermediateBuffer, Slot

Changes = Mapping[str, Any]


class Stage(NamedTuple):
    function: Callable[[list[Entries]], Sequence[Changes]]
    """From the entries of every turn that is at this stage, to what each hands on."""
    cost: int = 1
    batch_key: Hashable = None


class Relay:
    """One turn's slot in the buffer. However the `with` block ends, the slot is given up."""

    def __init__(self, buffer: IntermediateBuffer, slot: Slot, namespace: bytes) -> None:
        self._buffer, self._slot = buffer, slot
        self.namespace = namespace
        """Of the model and the tenant, for the keys of whatever a stage caches."""
        self.interrupted: Work | None = None
        """Work of the same turn that waits for the stages, and may be preempted meanwhile."""

    @classmethod
    def open(cls, buffer: IntermediateBuffer, **entries: Any) -> Turn[Self]:
        """Take a slot that counts against the budget, with the keywords of `buffer.add`."""
        scope = yield GetScope()
        slot = buffer.add(uuid.uuid4().hex, budget=scope.pool.budget, **entries)
        return cls(buffer, slot, scope.namespace)

    @property
    def entries(self) -> Entries:
        return self._buffer.gather([self._slot])[0]

    def update(self, changes: Changes) -> None:
        self._buffer.update(self._slot, changes)

    def run(self, stage: Stage) -> Turn[Entries]:
        # Written only afterwards, since a batch that fails runs again item by item.
        self.update((yield _StageCall(stage, self._buffer, self._slot, self.interrupted)))
        return self.entries

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._buffer.remove(self._slot)


class _StageCall(Call):
    def __init__(
        self, stage: Stage, buffer: IntermediateBuffer, slot: Slot, interrupted: Work | None
    ) -> None:
        super().__init__(stage.function, slot, cost=stage.cost, batch_key=stage.batch_key)
        self.batch = self.batch, id(buffer)
        self._buffer, self._interrupted = buffer, interrupted

    def run(self, items: list[Slot]) -> Sequence[Changes]:
        return self._function(self._buffer.gather(items))

    def preempt(self) -> bool:
        return self._interrupted is not None and self._interrupted.preempt()

    @property
    def holds_committed(self) -> bool:
        return self._interrupted is None or self._interrupted.holds_committed
