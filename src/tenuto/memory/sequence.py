"""The sequence descriptor: which pages hold which tokens of one sequence."""

import copy
from array import array
from collections.abc import Iterator, Sequence
from typing import Self

from tenuto.errors import ContextOverflow, InvalidInput
from tenuto.memory.layout import PAGE_TOKENS, Rows
from tenuto.memory.pool import PagePool, Span
from tenuto.memory.window import Window


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class SequenceDescriptor:
    """A block table for each cache group, and the count of tokens that they cover.

    Token `t` lives in row `t % PAGE_TOKENS` of its page. Each table is contiguous and ends at
    `seen + in_flight`; it starts later than 0 once pages were freed from the front. Under a
    `window` or a group's `sink` the pages of its first tokens stay, and those after them are freed:

        page     0  1  2  3  4  5  6  7
        table   [a  b           c  d  e]      first_page is 3, and first_held is 5

    A new descriptor holds nothing, so it is also the placeholder for a sequence not yet admitted.
    """

    def __init__(
        self,
        pool: PagePool,
        max_context: int | None = None,
        window: Window | None = None,
        groups: Sequence[int] | None = None,
    ) -> None:
        self.pool = pool
        self.groups = range(len(pool.groups)) if groups is None else groups
        """The cache groups in which it has rows. The others' tables stay empty."""
        self.tracking_id = 0
        """Tells the sequences of live `PagedKV`s apart."""
        self.max_context = max_context
        self.window = window
        """It applies to the groups that have no window of their own."""
        self.start = 0
        """The first token that was not dropped."""
        self.seen = 0
        self.in_flight = 0
        """Tokens that have rows, which a forward pass has yet to fill."""
        self.tables: list[list[Span]] = [[] for _ in pool.groups]

    @property
    def end(self) -> int:
        return self.seen + self.in_flight

    @property
    def shortest_reach(self) -> int | None:
        """The least `reach` of any group that has one."""
        return min(filter(None, map(self.reach, self.groups)), default=None)

    @property
    def first_whole_page(self) -> int:
        """The page from which every group holds them all."""
        return max(map(self.first_held, self.groups), default=0)

    def block_ids(self, first: int = 0) -> "list[array[int]]":
        """For each group, from its table's entry `first` on."""
        return [array("i", [span.page.id for span in table[first:]]) for table in self.tables]

    def spans(self, page: int) -> list[Span]:
        """Of one page, in each group."""
        return [table[page - self.first_page(group)] for group, table in self._own_tables()]

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin.restore(self)
        return twin

    def restore(self, other: Self) -> None:
        """Hold what `other` holds, in place of what this does."""
        self.start, self.seen, self.in_flight = other.start, other.seen, other.in_flight
        self.tables = [table.copy() for table in other.tables]

    def reach(self, group: int) -> int | None:
        """The most tokens that this group's layers read, if there is a limit."""
        shape = self.pool.groups[group]
        if shape.window:
            return shape.sink + shape.window
        return self.window.total if self.window else None

    def first_page(self, group: int) -> int:
        """A page that is held, from `first_held` on, is at its number less this in the table."""
        return pages_for(self.end) - len(self.tables[group])

    def first_held(self, group: int) -> int:
        """The page from which none is missing."""
        freed = self.first_page(group)
        return freed and freed + self._front_pages(group)

    def first_visible(self, group: int, length: int) -> int:
        """From where this group's layers need every token when the sequence is `length` long."""
        shape = self.pool.groups[group]
        if shape.window:
            first = length - shape.window if length > shape.sink + shape.window else 0
            return min(length, max(self.start, first))
        if self.window and length >= self.window.total:
            return self.window.start(length)
        return min(length, self.start)

    def visible(self, group: int, stop: int) -> list[range]:
        """The tokens that this group's layers read, with those in flight up to `stop`."""
        first, sink = self.first_visible(group, self.seen), self.pool.groups[group].sink
        return [range(sink), range(first, stop)] if first and sink else [range(first, stop)]

    def rows(self, group: int, start: int, stop: int) -> Iterator[Rows]:
        """The page ids and rows of tokens `start` to `stop`."""
        table = self.tables[group]
        first = 0 if stop <= self.pool.groups[group].sink else self.first_page(group)
        for index in range(start // PAGE_TOKENS, pages_for(stop) if stop > start else 0):
            base = index * PAGE_TOKENS
            rows = slice(max(start - base, 0), min(stop - base, PAGE_TOKENS))
            yield table[index - first].page.id, rows

    def bytes_needed(self, tokens: int, at_once: int | None = None) -> int:
        """What `reserve(tokens)` would allocate. Changes nothing.

        With `at_once`, the tokens come in slices of that many, and each slice in a group with a
        window takes the pages that the one before has freed.
        """
        row, total = self.end % PAGE_TOKENS, 0
        for index, table in self._own_tables():
            held = at_once if at_once and at_once < tokens and self.reach(index) else tokens
            new_pages = pages_for(self.end + held) - pages_for(self.end)
            needs_own_tail = tokens and row and not (table and table[-1].page.held_rows == row)
            total += (new_pages + bool(needs_own_tail)) * self.pool.groups[index].page_bytes
        return total

    def peak_bytes(self, length: int, margin: int) -> int:
        """What `length` tokens take, if windows keep up to `margin` more than they read."""
        return sum(
            pages_for(min(length, (self.reach(index) or length) + margin))
            * self.pool.groups[index].page_bytes
            for index in self.groups
        )

    def reserve(self, tokens: int, *, clear: bool = True) -> None:
        """Put `tokens` more in flight, in every group or, on an error, in none.

        Recycled pages hold other sessions' rows. Only a caller that fills every layer of the new
        rows, or gives them back, may leave them uncleared.
        """
        if self.max_context is not None and self.end + tokens > self.max_context:
            raise ContextOverflow(
                f"{self.end + tokens} tokens do not fit a context of {self.max_context}"
            )
        tails = [self._grown_tail(group, tokens) for group in self.groups]
        replaces_last = tokens and self.end % PAGE_TOKENS
        for (_, table), tail in zip(self._own_tables(), tails, strict=True):
            table[-1 if replaces_last else len(table) :] = tail
        self.in_flight += tokens
        if clear:
            for group in self.groups:
                self.pool.arenas[group].clear(list(self.rows(group, self.end - tokens, self.end)))

    def advance(self) -> None:
        """The forward pass has finished: tokens in flight are seen, and windows slide."""
        self.seen, self.in_flight = self.end, 0
        self.slide()

    def slide(self, slack: int = 0) -> None:
        """Free the pages behind the windows, but for those needed to cut `slack` tokens off."""
        for group, table in self._own_tables():
            if needed := self.first_visible(group, max(self.seen - slack, self.start)):
                behind = needed // PAGE_TOKENS - self.first_page(group)
                del table[self._front_pages(group) : max(behind, 0)]

    def adopt(self, pages: list[list[Span]], slack: int = 0) -> None:
        """Replace the partial last page, if any, with `pages[i][group]` that others computed."""
        self.truncate(self.seen)
        first = self.seen // PAGE_TOKENS
        for group, table in self._own_tables():
            table[first - self.first_page(group) :] = [spans[group] for spans in pages]
        self.seen = (first + len(pages) - 1) * PAGE_TOKENS + pages[-1][0].stop
        self.slide(slack)

    def can_truncate(self, length: int) -> bool:
        """False if a window has slid past tokens that the shorter sequence would need."""
        return length <= self.start or all(
            self.first_held(group) * PAGE_TOKENS <= self.first_visible(group, length)
            for group in self.groups
        )

    def truncate(self, length: int) -> None:
        """Keep the first `length` tokens; whatever is in flight goes too."""
        if not 0 <= length <= self.seen:
            raise InvalidInput(f"cannot cut a sequence of {self.seen} tokens to {length}")
        if not self.can_truncate(length):
            raise InvalidInput(
                f"cannot cut to {length} tokens: a window has freed the ones before that; "
                "rewind to an earlier turn, or cut to 0 and compute them again"
            )
        stop = (length - 1) % PAGE_TOKENS + 1
        for group, table in self._own_tables():
            del table[pages_for(length) - self.first_page(group) if length > self.start else 0 :]
            if table and table[-1].stop != stop:
                table[-1] = Span(table[-1].page, table[-1].start, stop)
        self.start, self.seen, self.in_flight = min(self.start, length), length, 0

    def drop_front(self, tokens: int) -> None:
        """Forget the oldest `tokens`. The rest keep their positions."""
        if not 0 <= tokens <= self.seen - self.start:
            raise InvalidInput(f"cannot drop {tokens} of {self.seen - self.start} tokens")
        if tokens and any(self.pool.groups[group].sink for group in self.groups):
            raise InvalidInput(
                "cannot drop the first tokens, which a cache group keeps as its sink"
            )
        self.start += tokens
        for group, table in self._own_tables():
            behind = self.start // PAGE_TOKENS - self.first_page(group)
            del table[: len(table) if self.start == self.end else max(behind, 0)]

    def _own_tables(self) -> list[tuple[int, list[Span]]]:
        return [(group, self.tables[group]) for group in self.groups]

    def _front_pages(self, group: int) -> int:
        if self.window is None or self.pool.groups[group].window:
            return pages_for(self.pool.groups[group].sink)
        return self.window.first // PAGE_TOKENS

    def _grown_tail(self, group: int, tokens: int) -> list[Span]:
        table, tail = self.tables[group], list[Span]()
        position, end = self.end, self.end + tokens
        while position < end:
            row = position % PAGE_TOKENS
            stop = min(PAGE_TOKENS, row + end - position)
            if row and table:
                tail.append(self.pool.extend(table[-1], stop))
            else:
                tail.append(self.pool.allocate(group, row, stop))
            position += stop - row
        return tail
