"""The pages of a model with LongRoPE, which rotates every key otherwise in a long sequence."""

from typing import Any

from tenuto.kernels.batch import Carry
from tenuto.memory.prefix import Lineage, PrefixIndex
from tenuto.models.text.cache.paged import PagedCache
from tenuto.ops.work import BackgroundJob, Scope
from tenuto.state import State
from tenuto.store.keys import key_under

LONG = Carry("long")
"""What the segments of a long sequence carry, even those among its first tokens."""


class LongRopeCache(PagedCache):
    """As in transformers, a sequence that outgrows `short_context` is computed again, once."""

    def __init__(self, decoder: Any, state: State) -> None:
        super().__init__(decoder, state)
        self._short_context: int = decoder.short_context
        # 0.1.0 stored the short context here.
        self.sequence.max_context = decoder.max_context
        self.carry = LONG if self.sequence.seen > self._short_context else None
        self._lineages: dict[Lineage, Lineage] = {}

    def span(self, end: int) -> int:
        if (end > self._short_context) != (self.carry is LONG):
            self._start_over(LONG if end > self._short_context else None)
        return super().span(end)

    def match(self, scope: Scope, lineage: Lineage, limit: int) -> BackgroundJob | None:
        return super().match(scope, self._own(lineage), limit)

    def publish(self, prefixes: PrefixIndex, lineage: Lineage, *, closing: bool) -> None:
        super().publish(prefixes, self._own(lineage), closing=closing)

    def resume(self, lineage: Lineage) -> None:
        super().resume(self._own(lineage))

    def close(self) -> None:
        # The next turn tells by their number how the rows were rotated.
        if self.carry is LONG and self.sequence.seen <= self._short_context:
            self._start_over(None)
        super().close()

    def _start_over(self, carry: Carry | None) -> None:
        self.carry = carry
        self._marks.clear()
        self._truncate(0)

    def _own(self, lineage: Lineage) -> Lineage:
        if self.carry is not LONG:
            return lineage
        if lineage not in self._lineages:
            self._lineages = {
                lineage: Lineage(key_under(lineage.namespace, "long"), lineage.tokens)
            }
        return self._lineages[lineage]
