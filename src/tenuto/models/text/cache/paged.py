"""A cache that is all attention rows, and so can be cut to a token."""

from tenuto.kernels.runner import Decoder
from tenuto.memory.layout import PAGE_TOKENS
from tenuto.memory.prefix import Lineage
from tenuto.memory.sequence import SequenceDescriptor, pages_for
from tenuto.models.text.cache.base import SequenceCache
from tenuto.ops.work import BackgroundJob, Scope
from tenuto.state import PagedKV, PagePool, State
from tenuto.state.base import StateObject

SLACK_TOKENS = PAGE_TOKENS
"""Windows trail by this much, so that a sequence can lose its last few tokens."""
SLICE_TOKENS = 256
"""The most that a sequence with a window takes in one step, which bounds its pages."""
WINDOW_MARGIN = SLACK_TOKENS + SLICE_TOKENS + PAGE_TOKENS


class PagedCache(SequenceCache):
    def __init__(self, decoder: Decoder, state: State) -> None:
        super().__init__(decoder, state)
        self._kv: PagedKV = state.kv
        self.sequence = self._kv.sequence
        self._slides = self.sequence.shortest_reach is not None
        self._marks: list[SequenceDescriptor] = []
        """Earlier forms of a sliding sequence, for a rollback to behind its windows."""
        self._prompt_end = 0
        self._has_recalled = False

    @staticmethod
    def objects(decoder: Decoder, pool: PagePool) -> dict[str, StateObject]:
        return {"kv": PagedKV(pool, decoder.max_context)}

    @staticmethod
    def check(decoder: Decoder, state: State) -> None:
        sequence = state.kv.sequence
        if sequence.start or (sequence.window and sequence.window.total > decoder.max_context):
            raise ValueError("its attention state does not fit this model")

    @staticmethod
    def growth(decoder: Decoder, tokens: int) -> int:
        return sum(
            (pages_for(min(tokens, (group.window or tokens) + WINDOW_MARGIN)) + 1)
            * group.page_bytes
            for group in decoder.cache_groups
        )

    @property
    def origin(self) -> str | None:
        return self._kv.origin

    @origin.setter
    def origin(self, origin: str | None) -> None:
        self._kv.origin = origin

    def begin(self, limit: int, prompt_end: int) -> None:
        self._prompt_end = prompt_end
        self.rollback(limit)

    def match(self, scope: Scope, lineage: Lineage, limit: int) -> BackgroundJob | None:
        assert scope.prefixes
        sequence = self.sequence
        first = sequence.seen // PAGE_TOKENS
        found = scope.prefixes.match(lineage, first, limit)
        if found and (first + len(found) - 1) * PAGE_TOKENS + found[-1][0].stop > sequence.seen:
            sequence.adopt(found, SLACK_TOKENS)
            self.settle()
        if self._has_recalled:
            return None
        self._has_recalled = True
        return scope.recall(lineage, sequence.seen // PAGE_TOKENS)

    def rollback(self, limit: int) -> int:
        sequence = self.sequence
        while self._marks and not sequence.can_truncate(min(limit, sequence.seen)):
            sequence.restore(self._marks.pop())
        length = min(limit, sequence.seen)
        position = self._truncate(length if sequence.can_truncate(length) else 0)
        self._marks = [mark for mark in self._marks if mark.seen < position]
        self._mark()
        return position

    def release(self) -> None:
        self._marks.clear()
        self._truncate(0)
        self._kv.commit()
        self.sequence = self._kv.sequence

    def span(self, end: int) -> int:
        seen = self.sequence.seen
        if not self._slides:
            return end - seen
        if seen < self._prompt_end < end:
            end = self._prompt_end  # For its mark.
        return min(end - seen, SLICE_TOKENS)

    def bytes_needed(self, end: int) -> int:
        sequence = self.sequence
        missing = end - sequence.seen - sequence.in_flight
        return sequence.bytes_needed(missing, SLICE_TOKENS) if missing > 0 else 0

    def peak_bytes(self, end: int) -> int:
        return self.sequence.peak_bytes(end, WINDOW_MARGIN)

    def economise(self) -> None:
        self._prompt_end = -1  # Its mark would keep pages that the window has left.

    def close(self) -> None:
        self._marks.clear()

    def settle(self) -> None:
        if self._slides:
            self.sequence.slide(SLACK_TOKENS)
            self._list_pages()
            if self.sequence.seen == self._prompt_end:
                self._mark()

    def _mark(self) -> None:
        if self._slides:
            mark = self.sequence.copy()
            mark.truncate(mark.seen)
            self._marks.append(mark)
