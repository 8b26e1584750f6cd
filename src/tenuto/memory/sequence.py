"""The sequence descriptor: which pages hold which tokens of one sequence."""

from collections.abc import Iterator

from tenuto.errors import ContextOverflow, InvalidInput
from tenuto.memory.layout import PAGE_TOKENS
from tenuto.memory.pool import PagePool, Span


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class SequenceDescriptor:
    """A block table for each cache group, and the count of tokens that they cover.

    Token `t` lives in row `t % PAGE_TOKENS` of its page. Each table is contiguous and ends at
    `seen + in_flight`; it starts later than 0 once pages were freed from the front. A new
    descriptor holds nothing, so it is also the placeholder for a sequence not yet admitted.
    """

    def __init__(self, pool: PagePool, max_context: int | None = None) -> None:
        self.pool = pool
        self.max_context = max_context
        self.start = 0
        """The first token that was not dropped."""
        self.seen = 0
        self.in_flight = 0
        """Tokens that have rows, which a forward pass has yet to fill."""
        self.tables: list[list[Span]] = [[] for _ in pool.groups]

    @property
    def end(self) -> int:
        return self.seen + self.in_flight

    def block_ids(self) -> list[list[int]]:
        return [[span.page.id for span in table] for table in self.tables]

    def first_page(self, group: int) -> int:
        return pages_for(self.end) - len(self.tables[group])

    def first_visible(self, group: int, length: int) -> int:
        """The first token that this group's layers need when the sequence is `length` long."""
        window = self.pool.groups[group].window
        return min(length, max(self.start, length - window if window else 0))

    def rows(self, group: int, start: int, stop: int) -> Iterator[tuple[int, slice]]:
        """The page ids and rows of tokens `start` to `stop`."""
        table, first = self.tables[group], self.first_page(group)
        for index in range(start // PAGE_TOKENS, pages_for(stop) if stop > start else 0):
            base = index * PAGE_TOKENS
            rows = slice(max(start - base, 0), min(stop - base, PAGE_TOKENS))
            yield table[index - first].page.id, rows

    def bytes_needed(self, tokens: int) -> int:
        """What `reserve(tokens)` would allocate. Changes nothing."""
        new_pages = pages_for(self.end + tokens) - pages_for(self.end)
        row, total = self.end % PAGE_TOKENS, 0
        for group, table in zip(self.pool.groups, self.tables, strict=True):
            needs_own_tail = tokens and row and not (table and table[-1].page.held_rows == row)
            total += (new_pages + bool(needs_own_tail)) * group.page_bytes
        return total

    def reserve(self, tokens: int) -> None:
        """Put `tokens` more in flight, in every group or, on an error, in none."""
        if self.max_context is not None and self.end + tokens > self.max_context:
            raise ContextOverflow(
                f"{self.end + tokens} tokens do not fit a context of {self.max_context}"
            )
        tails = [self._grown_tail(group, tokens) for group in range(len(self.tables))]
        replaces_last = tokens and self.end % PAGE_TOKENS
        for table, tail in zip(self.tables, tails, strict=True):
            table[-1 if replaces_last else len(table) :] = tail
        self.in_flight += tokens

    def advance(self) -> None:
        """The forward pass has finished: tokens in flight are seen, and windows slide."""
        self.seen, self.in_flight = self.end, 0
        for group, table in enumerate(self.tables):
            behind = self.first_visible(group, self.seen) // PAGE_TOKENS - self.first_page(group)
            del table[: max(behind, 0)]

    def adopt(self, pages: list[list[Span]]) -> None:
        """Replace the partial last page, if any, with `pages[i][group]` that others computed."""
        first = self.seen // PAGE_TOKENS
        for group, table in enumerate(self.tables):
            table[first - self.first_page(group) :] = [spans[group] for spans in pages]
        self.seen = (first + len(pages) - 1) * PAGE_TOKENS + pages[-1][0].stop
        self.advance()

    def can_truncate(self, length: int) -> bool:
        """False if a window has slid past tokens that the shorter sequence would need."""
        return length <= self.start or all(
            self.first_page(group) * PAGE_TOKENS <= self.first_visible(group, length)
            for group in range(len(self.tables))
        )

    def truncate(self, length: int) -> None:
        """Keep the first `length` tokens; whatever is in flight goes too."""
        if not 0 <= length <= self.seen:
            raise InvalidInput(f"cannot cut a sequence of {self.seen} tokens to {length}")
        if not self.can_truncate(length):
            raise InvalidInput(
                f"cannot cut to {length} tokens: a window has freed the ones before that; "
                "rewind to a checkpoint, or cut to 0 and compute them again"
            )
        stop = (length - 1) % PAGE_TOKENS + 1
        for group, table in enumerate(self.tables):
            del table[pages_for(length) - self.first_page(group) if length > self.start else 0 :]
            if table and table[-1].stop != stop:
                table[-1] = Span(table[-1].page, table[-1].start, stop)
        self.start, self.seen, self.in_flight = min(self.start, length), length, 0

    def drop_front(self, tokens: int) -> None:
        """Forget the oldest `tokens`. The rest keep their positions."""
        if not 0 <= tokens <= self.seen - self.start:
            raise InvalidInput(f"cannot drop {tokens} of {self.seen - self.start} tokens")
        self.start += tokens
        for group, table in enumerate(self.tables):
            behind = self.start // PAGE_TOKENS - self.first_page(group)
            del table[: len(table) if self.start == self.end else max(behind, 0)]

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
