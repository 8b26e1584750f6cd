"""The prefix index: finds, to the token, pages that were computed from the same beginning."""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from tenuto.memory.layout import PAGE_TOKENS
from tenuto.memory.pool import Page, PagePool, Span
from tenuto.store.keys import key_under

_TOKENS = attrgetter("tokens")


def common_prefix(left: Sequence[int], right: Sequence[int]) -> int:
    length = min(len(left), len(right))
    differs = np.not_equal(left[:length], right[:length])
    return int(differs.argmax()) if differs.any() else length


def page_key(parent: bytes, tokens: Sequence[int]) -> bytes:
    return key_under(parent, array("q", tokens).tobytes())


class Lineage:
    """The keys of a growing list of tokens. Each says how a page was computed."""

    def __init__(self, namespace: bytes, tokens: Sequence[int]) -> None:
        self.namespace, self.tokens = namespace, tokens
        self._keys = {0: namespace}

    def page_tokens(self, page: int, end: int) -> tuple[int, ...]:
        return tuple(self.tokens[page * PAGE_TOKENS : min((page + 1) * PAGE_TOKENS, end)])

    def key_before(self, page: int) -> bytes:
        """The key of all the tokens in earlier pages."""
        known = page
        while known not in self._keys:
            known -= 1
        for done in range(known, page):
            tokens = self.page_tokens(done, len(self.tokens))
            self._keys[done + 1] = page_key(self._keys[done], tokens)
        return self._keys[page]

    def resume(self, page: int, entry: "Entry | None") -> bool:
        """Take a key from the entry of a page that the sequence holds, if that is its own."""
        own = self.namespace, self.page_tokens(page, len(self.tokens))
        if entry is None or (entry.namespace, entry.tokens) != own:
            return False
        self._keys[page] = entry.parent
        return True


@dataclass(eq=False, slots=True)
class Entry:
    namespace: bytes
    parent: bytes
    tokens: tuple[int, ...]
    pages: list[Page]
    """One for each cache group."""
    is_storable: bool = True
    """False from when its session is deleted until another prompt matches it."""

    def hold(self, rows: int) -> list[Span]:
        return [Span(page, 0, rows) for page in self.pages]


class PrefixIndex:
    """A tree of pages. Siblings are sorted, so the best match is a neighbour in a bisection."""

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self.on_evict: Callable[[bytes, list[Span]], None] | None = None
        """Gets each full page, with its key, as it leaves memory."""
        self._children: dict[bytes, list[Entry]] = {}
        pool.evict = self.evict

    def match(self, lineage: Lineage, first_page: int, end: int) -> list[list[Span]]:
        """The known pages from `first_page` on, up to token `end`; the last may be partial."""
        found: list[list[Span]] = []
        with self.pool.lock:
            while tokens := lineage.page_tokens(page := first_page + len(found), end):
                rows, entry = self._closest(lineage.key_before(page), tokens)
                if entry:
                    found.append(entry.hold(rows))
                    entry.is_storable |= rows == PAGE_TOKENS
                if rows < PAGE_TOKENS:
                    break
        return found

    def publish(self, lineage: Lineage, page: int, end: int, spans: list[Span]) -> None:
        """Record that `spans`, one for each group, hold that page's tokens up to `end`."""
        parent, tokens = lineage.key_before(page), lineage.page_tokens(page, end)
        with self.pool.lock:
            if self._closest(parent, tokens)[0] == len(tokens):
                return
            entry = Entry(lineage.namespace, parent, tokens, [span.page for span in spans])
            for held in entry.pages:
                if held.entry:
                    self._remove(held.entry)
                held.entry = entry
            siblings = self._children.setdefault(parent, [])
            siblings.insert(bisect_left(siblings, tokens, key=_TOKENS), entry)

    def evict(self, save: Callable[[bytes, list[Span]], None] | None = None) -> bool:
        """Forget the least recently used page that no session holds. `save` replaces `on_evict`."""
        with self.pool.lock:
            oldest = next(iter(self.pool.cached), None)
            if oldest is None or oldest.entry is None:
                return False
            entry = oldest.entry
            spans = entry.hold(len(entry.tokens))
            self._remove(entry)
        if (
            (save := save or self.on_evict)
            and len(entry.tokens) == PAGE_TOKENS
            and entry.is_storable
        ):
            save(page_key(entry.parent, entry.tokens), spans)
        return True

    def disown(self, among: Callable[[bytes], bool]) -> None:
        with self.pool.lock:
            for parent in filter(among, self._children):
                for entry in self._children[parent]:
                    entry.is_storable = False

    def discard_unheld(self, among: Callable[[bytes], bool]) -> None:
        """Forget each page, under such a key, that has a row which no session holds."""
        with self.pool.lock:
            for parent in list(filter(among, self._children)):
                for entry in self._children[parent].copy():
                    stops = (stop for page in entry.pages for stop in page.stops)
                    if max(stops, default=0) < len(entry.tokens):
                        self._remove(entry)

    def _closest(self, parent: bytes, tokens: tuple[int, ...]) -> tuple[int, Entry | None]:
        siblings = self._children.get(parent, [])
        at = bisect_left(siblings, tokens, key=_TOKENS)
        if at < len(siblings) and siblings[at].tokens[: len(tokens)] == tokens:
            return len(tokens), siblings[at]
        best: tuple[int, Entry | None] = 0, None
        for entry in siblings[max(at - 1, 0) : at + 1]:
            if (rows := common_prefix(entry.tokens, tokens)) > best[0]:
                best = rows, entry
        return best

    def _remove(self, entry: Entry) -> None:
        siblings = self._children[entry.parent]
        del siblings[bisect_left(siblings, entry.tokens, key=_TOKENS)]
        if not siblings:
            del self._children[entry.parent]
        for page in entry.pages:
            self.pool.forget(page)
