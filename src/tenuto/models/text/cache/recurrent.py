"""A cache with recurrent state, which cannot be cut: it goes back to a snapshot, and replays."""

from typing import Any

import numpy as np
import torch

from tenuto.kernels.batch import Carry, Carrying
from tenuto.memory.layout import PAGE_TOKENS
from tenuto.memory.prefix import Lineage, PrefixIndex
from tenuto.memory.sequence import SequenceDescriptor, pages_for
from tenuto.models.text.cache.base import SequenceCache
from tenuto.models.text.cache.none import LEAST_TURN_BYTES, NO_PAGES
from tenuto.models.text.cache.slots import Key, Slot, SlotPool
from tenuto.models.text.cache.snapshots import (
    RecurrentSnapshots,
    snapshot_objects,
    stored_positions,
)
from tenuto.ops.work import Scope
from tenuto.state import PagedKV, PagePool, State
from tenuto.state.base import StateObject

ANCHOR_MARGIN = 16
"""A template's opening of the reply, which it may render otherwise later, fits in this."""
STEPPED_SLICE = 8
"""Tokens a step, where each takes a forward pass of its own."""
LEAST_SHARED = 32
"""Stopping for a snapshot costs a step, so it must save others at least this many tokens."""
LONGEST_STEP = 2048
"""How far ahead a sequence with the same tokens can get between two look-ups."""


class RecurrentCache(SequenceCache):
    """Other sequences get its snapshots from the pool of slots, and its rows from the index."""

    is_cut_anywhere = False

    def __init__(self, decoder: Any, state: State) -> None:
        super().__init__(decoder, state)
        self._carrying: Carrying = decoder.carrying
        self._device: str = decoder.device
        self._kv: PagedKV | None = state.kv if decoder.cache_groups else None
        self._slots: SlotPool = state.recurrent.slots
        self._snapshots = RecurrentSnapshots(state, self._carrying.layout)
        self._after: Slot | None = None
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
        return snapshot_objects(pool) | rows

    @staticmethod
    def check(decoder: Any, state: State) -> None:
        position = max(stored_positions(state), default=0)
        sequence = state.kv.sequence if decoder.cache_groups else None
        if sequence and (sequence.start or sequence.window or sequence.seen < position):
            raise ValueError("its tokens do not describe its attention state")
        carrying, record = decoder.carrying, state.positions.view()
        if carrying.slot_shape and record and record["layout"] == carrying.layout:
            for blob in state.checkpoints.handles() + state.recurrent.freeze().chunks:
                found = [(each.shape, each.dtype) for each in blob.tensors]
                if found != [(carrying.slot_shape, torch.float32)]:
                    raise ValueError("its recurrent state does not fit this model")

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
        sequence, first = self.sequence, self.sequence.seen // PAGE_TOKENS
        if self._carry_bytes() > scope.pool.budget.available // 2:
            return
        end = min(limit, sequence.seen + LONGEST_STEP) if self._has_matched else limit
        if sequence.tables:
            pages = scope.prefixes.match(lineage, first, end)  # Now they cannot be evicted.
            end = (first + len(pages) - 1) * PAGE_TOKENS + pages[-1][0].stop if pages else 0
        for position in range(end, sequence.seen, -1):
            if slot := self._slots.find(_key(lineage, position)):
                self._keep_anchor(max(self._anchor, position))
                self._snapshots.advance(position, slot)
                if sequence.tables:
                    sequence.adopt(scope.prefixes.match(lineage, first, position))
                sequence.seen = position
                break
        if not self._has_matched:
            # Where this sequence leaves the rows that others computed, more are likely to.
            branches = (*self.branches, end)
            self.branches = {
                b for b in branches if sequence.seen + LEAST_SHARED <= b < self._anchor
            }
        self._has_matched = True

    def rollback(self, limit: int) -> int:
        return self._truncate(self._snapshots.go_back(limit))

    def release(self) -> None:
        self.rollback(0)
        if self._kv is not None:
            self._kv.commit()
            self.sequence = self._kv.sequence

    def span(self, end: int) -> int:
        seen = self.sequence.seen
        stops = (self._anchor, *self.branches) if self._has_matched else (self._anchor,)
        left = min([end, *(stop for stop in stops if stop > seen)]) - seen
        return min(left, STEPPED_SLICE) if seen and self._carrying.token_by_token else left

    def bytes_needed(self, end: int) -> int:
        return super().bytes_needed(end) + self._carry_bytes()

    def peak_bytes(self, end: int) -> int:
        return super().peak_bytes(end) + 2 * self._carry_bytes()

    def economise(self) -> None:
        self._snapshots.is_frugal = True

    def close(self) -> None:
        self._snapshots.write()

    def reserve(self, tokens: int) -> None:
        super().reserve(tokens)
        before = self._snapshots.latest
        if self._carrying.slot_shape is None:
            self.carry = Carry(before)
        else:
            self._after = self._slots.take(self._carrying.nbytes, self._new_slot)
            # One that was read from the store is on the host.
            self.carry = Carry(before and before.tensors[0].to(self._device), *self._after.tensors)

    def abort(self) -> None:
        super().abort()
        self.carry = self._after = None

    def reject_drafts(self) -> None:
        """The new state has seen them, so the next step replays the tokens that were right."""
        self.carry = self._after = None

    def advance(self, tokens: int) -> None:
        if self.carry is None:
            return
        after = self._after or self._slots.copy_in(self.carry.after)
        super().advance(tokens)
        self.carry = self._after = None
        self._snapshots.advance(self.sequence.seen, after)

    def publish(self, prefixes: PrefixIndex, lineage: Lineage, *, closing: bool) -> None:
        """A snapshot on the way lasts one step, for sequences that wait with the same prompt."""
        super().publish(prefixes, lineage, closing=closing)
        seen = self.sequence.seen
        for position in {self._anchor, seen} if closing else {seen}:
            if isinstance(slot := self._snapshots.at(position), Slot):
                keep = closing or position in self.branches
                self._slots.share(slot, _key(lineage, position), keep=keep)

    def _new_slot(self) -> torch.Tensor:
        shape = self._carrying.slot_shape
        assert shape
        with torch.inference_mode(False):  # It outlives this step's caller.
            if self._device == "cpu":
                # NumPy asks for huge pages, which are much quicker to touch for the first time.
                return torch.from_numpy(np.empty(shape, np.float32))
            return torch.empty(shape, dtype=torch.float32, device=self._device)

    def _keep_anchor(self, position: int) -> None:
        self._anchor = position
        self._snapshots.keep_anchor(position)

    def _carry_bytes(self) -> int:
        latest = self._snapshots.latest
        return max(self._carrying.nbytes, latest.nbytes if latest else 0)


def _key(lineage: Lineage, position: int) -> Key:
    page = position // PAGE_TOKENS
    return lineage.key_before(page), lineage.page_tokens(page, position)
