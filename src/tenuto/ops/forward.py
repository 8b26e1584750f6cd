"""A decoder's work: prefill, decode and recomputation are all KV catching up with tokens."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenuto.identity import digest
from tenuto.kernels.batch import Adapter, Logits, Segment
from tenuto.memory.layout import PAGE_TOKENS
from tenuto.memory.prefix import Lineage
from tenuto.memory.sequence import SequenceDescriptor, pages_for
from tenuto.ops.work import BackgroundJob, Scope, Work
from tenuto.state import PagedKV

Embed = Callable[[list[int]], NDArray[np.float32] | None]
"""Gives a row for each negative id among some tokens, or None if there is none."""

SLACK_TOKENS = PAGE_TOKENS
"""Windows trail by this much, so that a sequence can lose its last few tokens."""
SLICE_TOKENS = 256
"""The most that a sequence with a window takes in one step, which bounds its pages."""
WINDOW_MARGIN = SLACK_TOKENS + SLICE_TOKENS + PAGE_TOKENS


class Forward(Work):
    """Yield this to get the `Logits` after `tokens`; append a token and yield it again.

    The first `reusable` rows of `kv` must be those of `tokens`; later rows are dropped. Only
    turns with an equal `salt` share prefixes, so it must cover the `adapter`; with None, none do.

    A list may leave out `skipped` tokens that are behind the window of `kv`. Its rows can then
    never be computed again, so they must all be reusable, and they are shared with no one.
    """

    divisible = True

    def __init__(
        self,
        decoder: Any,
        kv: PagedKV,
        tokens: list[int],
        reusable: int,
        salt: object = "",
        *,
        adapter: Adapter | None = None,
        embed: Embed | None = None,
        skipped: int = 0,
    ) -> None:
        self.batch = id(decoder)
        self._decoder = decoder
        self.tokens = tokens
        self.computed = 0
        """How many tokens this has run, as against found in the session or the cache."""
        self._kv = kv
        self._salt, self._adapter, self._embed, self._skipped = salt, adapter, embed, skipped
        self._scope: Scope | None = None
        self._lineage: Lineage | None = None
        self._published = 0
        self._recalled = False
        self._holds_committed = True
        self._started_over = False
        self._kept = False
        self._slides = any(map(kv.sequence.reach, range(len(kv.pool.groups))))
        self._marks: list[SequenceDescriptor] = []
        """Earlier forms of a sliding sequence, for a cut that is behind its windows."""
        self._prompt_end = skipped + len(tokens)
        # The last token always runs, since its logits are wanted.
        self._cut(min(skipped + reusable, self._prompt_end - 1))
        self._inherited = kv.sequence.seen

    @property
    def pending(self) -> int:
        return self._skipped + len(self.tokens) - self._kv.sequence.seen

    @property
    def holds_committed(self) -> bool:
        return self._holds_committed

    def keep(self, tokens: int) -> None:
        """End with at most this many rows, which are then safe from preemption."""
        self._cut(self._skipped + tokens)
        self._marks.clear()
        self._kept = self._kv.sequence.window is not None

    def look_up(self, scope: Scope) -> BackgroundJob | None:
        if self._scope is None:
            self._enter(scope)
        if not (scope.prefixes and self._lineage) or self.pending == 1 or self._started_over:
            return None
        sequence = self._kv.sequence
        first = sequence.seen // PAGE_TOKENS
        found = scope.prefixes.match(self._lineage, first, len(self.tokens) - 1)
        if found and (first + len(found) - 1) * PAGE_TOKENS + found[-1][0].stop > sequence.seen:
            sequence.adopt(found, SLACK_TOKENS)
        if self._recalled:
            return None
        self._recalled = True
        return scope.recall(self._lineage, sequence.seen // PAGE_TOKENS)

    def shared_key(self) -> object:
        if self.pending == 1 or not self._lineage:
            return None
        at = self._kv.sequence.seen
        page = at // PAGE_TOKENS
        return self._lineage.key_before(page), self._lineage.page_tokens(page, at + 1)

    def bytes_needed(self) -> int:
        return self._kv.sequence.bytes_needed(self.pending, SLICE_TOKENS)

    def peak_bytes(self) -> int:
        return self._kv.sequence.peak_bytes(self._skipped + len(self.tokens), WINDOW_MARGIN)

    def reserve(self, cost: int) -> Segment:
        sequence = self._kv.sequence
        sequence.reserve(min(cost, SLICE_TOKENS) if self._slides else cost, clear=False)
        end = sequence.end - self._skipped
        tokens = self.tokens[sequence.seen - self._skipped : end]
        return Segment(
            tokens,
            sequence.seen,
            sequence.block_ids(),
            end == len(self.tokens),
            self._embed(tokens) if self._embed else None,
            sequence.window,
            self._adapter,
        )

    def run(self, items: list[Segment]) -> Sequence[Logits | None]:
        rows = iter(self._decoder.step(self._kv.pool.arenas, items))
        return [next(rows) if item.wanted else None for item in items]

    def finish(self, result: Logits | None) -> None:
        self.computed += self._kv.sequence.in_flight
        self._publish()
        self._kv.sequence.advance(SLACK_TOKENS)
        if self._kv.sequence.seen == self._prompt_end:
            self._mark()
        self.result = result

    def abort(self) -> None:
        self._kv.sequence.truncate(self._kv.sequence.seen)

    def preempt(self) -> bool:
        """First this turn's own rows go; asked again, so do those that it inherited."""
        if self._kept:
            return False
        if self._kv.sequence.seen > self._inherited:
            self._cut(self._inherited)
            return True
        if self._skipped or not self._holds_committed:
            return False
        self._marks.clear()
        self._cut(0)
        self._kv.commit()
        self._inherited, self._holds_committed = 0, False
        return True

    def start_over(self) -> bool:
        """Copying a shared last page takes one page more than computing every row afresh."""
        if self._started_over:
            return False
        self._started_over = True
        while self.preempt():
            pass
        return True

    def _mark(self) -> None:
        if self._slides:
            self._marks.append(self._kv.sequence.copy())

    def _cut(self, length: int) -> None:
        """To `length`, or else to the latest point before it for which there are pages."""
        sequence = self._kv.sequence
        while not sequence.can_truncate(min(length, sequence.seen)) and self._marks:
            sequence.restore(self._marks.pop())
        length = min(length, sequence.seen)
        sequence.truncate(length if sequence.can_truncate(length) else 0)
        self._marks = [mark for mark in self._marks if mark.seen < sequence.seen]
        self._mark()
        self._published = min(self._published, sequence.seen // PAGE_TOKENS)

    def _enter(self, scope: Scope) -> None:
        self._scope = scope
        window = self._kv.sequence.window
        sight = (window.first, window.total) if window else ()
        namespace = digest((scope.namespace, self._salt, *sight))
        # Rows from other kernels or another salt serve this session, but no other.
        shareable = self._kv.sequence.seen == 0 or self._kv.origin == namespace.hex()
        shareable &= self._salt is not None and not self._skipped
        self._kv.origin = namespace.hex() if shareable else None
        if shareable and scope.prefixes:
            self._lineage = Lineage(namespace, self.tokens)

    def _publish(self) -> None:
        """Offer the prefix index every filled row that it may not know yet."""
        if not (self._scope and self._scope.prefixes and self._lineage):
            return
        sequence = self._kv.sequence
        groups = range(len(sequence.tables))
        firsts = list(map(sequence.first_page, groups))
        held = max(map(sequence.first_held, groups)) if self._slides else 0
        for page in range(max(self._published, held), pages_for(sequence.end)):
            self._scope.prefixes.publish(
                self._lineage.key_before(page),
                self._lineage.page_tokens(page, sequence.end),
                [table[page - first] for table, first in zip(sequence.tables, firsts, strict=True)],
            )
        self._published = sequence.end // PAGE_TOKENS
