"""What every kind of cache does for the work that fills it."""

from abc import ABC, abstractmethod
from array import array
from typing import Any, ClassVar

from tenuto.kernels.batch import Carry
from tenuto.memory.layout import PAGE_TOKENS
from tenuto.memory.prefix import Lineage, PrefixIndex
from tenuto.memory.sequence import SequenceDescriptor, pages_for
from tenuto.ops.work import BackgroundJob, Scope
from tenuto.state import PagePool, State
from tenuto.state.base import StateObject


class SequenceCache(ABC):
    """The class declares a session's objects. An instance works on one turn's copy of them."""

    is_incremental: ClassVar[bool] = True
    """If not, every step reads the sequence from its start."""
    is_cut_anywhere: ClassVar[bool] = True
    """If not, other sequences can share only what ends at one of its `branches`."""
    origin: str | None = None
    """The namespace in which all of it was computed; only that one may share it."""
    carry: Carry | None = None
    """For the step that was reserved last."""
    sequence: SequenceDescriptor
    """Its `seen` is the cache's position: how many tokens it holds."""

    def __init__(self, decoder: Any, state: State) -> None:
        self.tables: list[array[int]] = []
        """The block tables, as of the last `reserve`."""
        self.branches: set[int] = set()
        """Positions up to which other sequences are likely to have the same tokens."""
        self._listed = 0
        """How many pages at the start of each are sure to be the sequence's still."""
        self._published = 0
        """The first page that the prefix index may not know whole."""

    @staticmethod
    @abstractmethod
    def objects(decoder: Any, pool: PagePool) -> dict[str, StateObject]: ...

    @staticmethod
    @abstractmethod
    def check(decoder: Any, state: State) -> None:
        """Raise ValueError unless the objects agree with each other."""

    @staticmethod
    @abstractmethod
    def growth(decoder: Any, tokens: int) -> int:
        """About how many bytes this many more tokens take."""

    @abstractmethod
    def begin(self, limit: int, prompt_end: int) -> None:
        """Roll back to `limit`, and get ready for a later rollback to about `prompt_end`."""

    @abstractmethod
    def match(self, scope: Scope, lineage: Lineage, limit: int) -> BackgroundJob | None:
        """Move on, up to `limit`, over what others computed. A returned job may find more."""

    @abstractmethod
    def rollback(self, limit: int) -> int:
        """Go back to `limit`, or else to the latest position before it that can be had."""

    @abstractmethod
    def release(self) -> None:
        """Let go of everything, the session's committed pages included."""

    def span(self, end: int) -> int:
        """How many of the tokens before `end` the next step may take."""
        return end - self.sequence.seen

    def bytes_needed(self, end: int) -> int:
        return self.sequence.bytes_needed(max(end - self.sequence.end, 0))

    def peak_bytes(self, end: int) -> int:
        return self.sequence.peak_bytes(end, 0)

    def economise(self) -> None:  # noqa: B027 (optional)
        """From now on, need as little memory as can be, whatever later rollbacks cost."""

    def close(self) -> None:  # noqa: B027 (optional)
        """Let go of what only this turn's rollbacks needed."""

    def reserve(self, tokens: int) -> None:
        """Rows are taken to the end of a page, so most decodes allocate and list nothing."""
        sequence = self.sequence
        if tokens > sequence.in_flight:
            needed = sequence.seen + tokens
            page_end = pages_for(needed) * PAGE_TOKENS
            end = max(needed, min(page_end, sequence.max_context or page_end))
            sequence.reserve(end - sequence.end, clear=False)
            self._list_pages()

    def abort(self) -> None:
        """Give back the rows that are reserved and not filled."""
        self.sequence.truncate(self.sequence.seen)

    def advance(self, tokens: int) -> None:
        """A step has filled this many of the reserved rows."""
        sequence = self.sequence
        sequence.seen += tokens
        sequence.in_flight -= tokens

    def reject_drafts(self) -> None:  # noqa: B027 (optional)
        """The step went past what `advance` will be told, with tokens that were wrong."""

    def settle(self) -> None:  # noqa: B027 (optional)
        """Free what has fallen behind. Steady decodes call this only once a page."""

    def publish(self, prefixes: PrefixIndex, lineage: Lineage, *, closing: bool) -> None:
        """Offer the index every filled row that it may not know yet."""
        sequence = self.sequence
        if not sequence.tables:
            return
        first = max(self._published, sequence.first_whole_page)
        for page in range(first, pages_for(sequence.seen)):
            prefixes.publish(lineage, page, sequence.seen, sequence.spans(page))
        self._published = sequence.seen // PAGE_TOKENS

    def resume(self, lineage: Lineage) -> None:
        """Take up the keys where the index has them, so that earlier turns are not hashed again."""
        sequence = self.sequence
        if not sequence.tables:
            return
        for page in reversed(range(sequence.first_whole_page, sequence.seen // PAGE_TOKENS)):
            if lineage.resume(page, sequence.spans(page)[0].page.entry):
                self._published = page + 1
                return

    def _list_pages(self) -> None:
        sequence, listed = self.sequence, self._listed
        tables = sequence.block_ids(listed)
        if listed:
            tables = [old[:listed] + new for old, new in zip(self.tables, tables, strict=True)]
        # A window frees pages at the front, and a partial page may be swapped for a copy.
        self._listed = 0 if sequence.shortest_reach else sequence.seen // PAGE_TOKENS
        self.tables = tables

    def _truncate(self, length: int) -> int:
        self.sequence.truncate(length)
        self._listed = min(self._listed, length // PAGE_TOKENS)
        self._published = min(self._published, length // PAGE_TOKENS)
        return length
