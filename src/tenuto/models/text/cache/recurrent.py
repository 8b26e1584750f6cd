"""A cache with recurrent state, which cannot be cut: it goes back to a snapshot, and replays."""

from collections.abc import Hashable
from typing import Any

from tenuto.kernels.batch import Carry
from tenuto.memory.layout import PAGE_TOKENS
from tenuto.memory.prefix import Lineage, PrefixIndex
from tenuto.memory.sequence import SequenceDescriptor, pages_for
from tenuto.models.text.cache.base import SequenceCache
from tenuto.models.text.cache.none import LEAST_TURN_BYTES, NO_PAGES
from tenuto.models.text.cache.snapshots import (
    RecurrentSnapshots,
    snapshot_objects,
    stored_positions,
)
from tenuto.ops.work import Scope
from tenuto.state import PagedKV, PagePool, State
from tenuto.state.base import StateObject
from tenuto.state.cache import ResultCache

ANCHOR_MARGIN = 16
"""A template's opening of the reply, which it may render otherwise later, fits in this."""
STEPPED_SLICE = 8
"""Tokens a step, where each takes a forward pass of its own."""


class RecurrentCache(SequenceCache):
    """Other sessions get its snapshots from the result cache, and its rows from the index."""

    def __init__(self, decoder: Any, state: State) -> None:
        super().__init__(decoder, state)
        self._carrying = decoder.carrying
        self._kv: PagedKV | None = state.kv if decoder.cache_groups else None
        self._snapshots = RecurrentSnapshots(state, self._carrying.layout)
        self._anchor = 0
        self._has_matched = False
        if self._kv is None:
            self.sequence = SequenceDescriptor(NO_PAGES)
            self.sequence.seen = self._snapshots.position
        else:
            self.sequence = self._kv.sequence

    @staticmethod
    def objects(decoder: Any, pool: PagePool) -> dict[str, StateObject]:
        rows = {"kv": PagedKV(pool, decoder.max_context)} if decoder.cache_groups else {}
        return snapshot_objects() | rows

    @staticmethod
    def check(decoder: Any, state: State) -> None:
        position = max(stored_positions(state), default=0)
        sequence = state.kv.sequence if decoder.cache_groups else None
        if sequence and (sequence.start or sequence.window or sequence.seen < position):
            raise ValueError("its tokens do not describe its attention state")

    @staticmethod
    def growth(decoder: Any, tokens: int) -> int:
        rows: int = (pages_for(tokens) + 1) * sum(each.page_bytes for each in decoder.cache_groups)
        # The anchor, a recent snapshot, and the state before and after a step.
        carried: int = 4 * decoder.carrying.nbytes
        return max(rows + carried, LEAST_TURN_BYTES)

    @property
    def origin(self) -> str | None:
        return self._snapshots.origin

    @origin.setter
    def origin(self, origin: str | None) -> None:
        self._snapshots.origin = origin

    def begin(self, limit: int, prompt_end: int) -> None:
        self._keep_anchor(max(prompt_end - ANCHOR_MARGIN, self.rollback(limit)))

    def match(self, scope: Scope, lineage: Lineage, limit: int) -> None:
        """Takes the latest snapshot that has all its rows."""
        assert scope.prefixes
        if self._has_matched or self._carry_bytes() > scope.pool.budget.available // 2:
            return
        self._has_matched, sequence = True, self.sequence
        first = sequence.seen // PAGE_TOKENS
        if sequence.tables:
            pages = scope.prefixes.match(lineage, first, limit)  # Now they cannot be evicted.
            limit = (first + len(pages) - 1) * PAGE_TOKENS + pages[-1][0].stop if pages else 0
        shared = ResultCache.of(scope.pool)
        for position in range(limit, sequence.seen, -1):
            if (carried := shared.get(_key(lineage, position))) is not None:
                self._keep_anchor(max(self._anchor, position))
                self._snapshots.advance(position, carried)
                if sequence.tables:
                    sequence.adopt(scope.prefixes.match(lineage, first, position))
                sequence.seen = position
                return

    def rollback(self, limit: int) -> int:
        return self._truncate(self._snapshots.go_back(limit))

    def release(self) -> None:
        self.rollback(0)
        if self._kv is not None:
            self._kv.commit()
            self.sequence = self._kv.sequence

    def span(self, end: int) -> int:
        seen = self.sequence.seen
        left = (min(self._anchor, end) if seen < self._anchor else end) - seen
        return min(left, STEPPED_SLICE) if seen and self._carrying.token_by_token else left

    def bytes_needed(self, end: int) -> int:
        return super().bytes_needed(end) + self._carry_bytes()

    def peak_bytes(self, end: int) -> int:
        return super().peak_bytes(end) + 2 * self._carry_bytes()

    def economise(self) -> None:
        self._snapshots.is_frugal = True

    def reserve(self, tokens: int) -> None:
        super().reserve(tokens)
        self.carry = Carry(self._snapshots.latest)

    def abort(self) -> None:
        super().abort()
        self.carry = None

    def advance(self, tokens: int) -> None:
        assert self.carry
        super().advance(tokens)
        after, self.carry = self.carry.after, None
        self._snapshots.advance(self.sequence.seen, after)

    def publish(self, prefixes: PrefixIndex, lineage: Lineage, *, closing: bool) -> None:
        """Only the snapshots from which this sequence itself may go on."""
        if closing:
            super().publish(prefixes, lineage, closing=closing)
            kept = self._snapshots.views({self._anchor, self.sequence.seen})
            for position, carried in kept.items():
                ResultCache.of(prefixes.pool).put(_key(lineage, position), carried)

    def _keep_anchor(self, position: int) -> None:
        self._anchor = position
        self._snapshots.keep_anchor(position)

    def _carry_bytes(self) -> int:
        return max(int(self._carrying.nbytes), self._snapshots.latest_bytes)


def _key(lineage: Lineage, position: int) -> Hashable:
    page = position // PAGE_TOKENS
    return lineage.key_before(page), lineage.page_tokens(page, position)
