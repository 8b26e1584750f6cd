"""The page pool. A page is held for exactly as long as some `Span` of it is alive."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import torch

from tenuto.errors import InvalidInput
from tenuto.memory.budget import Budget, format_size, parse_size
from tenuto.memory.devices import CPU, choose_device
from tenuto.memory.layout import PAGE_TOKENS, Arena, BaseArena, CacheGroup
from tenuto.memory.slab import device_arenas

if TYPE_CHECKING:
    from tenuto.memory.prefix import Entry
    from tenuto.store import ChunkRef


@dataclass(eq=False, slots=True)
class Page:
    pool: PagePool
    group: int
    id: int
    nbytes: int
    stops: list[int] = field(default_factory=list)
    """Where each live span of this page ends."""
    entry: Entry | None = None
    """Its place in the prefix index, which keeps it cached once no span is left."""
    ref: ChunkRef | None = None
    """Where the full page was stored, so that no other holder has to hash it again."""

    @property
    def held_rows(self) -> int:
        return max(*self.stops, len(self.entry.tokens) if self.entry else 0)


class Span:
    """Rows `start` to `stop` of a page: the immutable chunk of attention state.

    Python's own reference counts free it, so a page can be neither forgotten nor freed twice.
    """

    __slots__ = ("__weakref__", "_ref", "page", "start", "stop")

    def __init__(self, page: Page, start: int, stop: int) -> None:
        self.page, self.start, self.stop = page, start, stop
        self._ref: ChunkRef | None = None
        page.pool.hold(page, stop)

    def __del__(self) -> None:
        self.page.pool.release(self.page, self.stop)

    def __deepcopy__(self, memo: object) -> Span:
        return self

    @property
    def ref(self) -> ChunkRef | None:
        return self.page.ref if self.stop - self.start == PAGE_TOKENS else self._ref

    @ref.setter
    def ref(self, ref: ChunkRef) -> None:
        self._ref = ref
        if self.stop - self.start == PAGE_TOKENS:
            self.page.ref = ref

    def storages(self) -> Iterator[tuple[int, str, int]]:
        yield id(self.page), str(self.page.pool.device), self.page.nbytes


class OtherCache(Protocol):
    """Results that no session holds. It keeps its own bytes in the budget's `droppable`."""

    @property
    def nbytes(self) -> int: ...

    def evict(self) -> bool: ...

    def discard(self, among: Callable[[bytes], bool]) -> None: ...


Cache = TypeVar("Cache", bound=OtherCache)


class PagePool:
    """Pages of 32 tokens for one or more cache groups, within `memory` bytes in all.

    On the CPU a page takes memory once it is used. On a GPU all of `memory` is taken at once.
    """

    def __init__(
        self, *groups: CacheGroup, memory: int | str = "1GiB", device: str | torch.device = "cpu"
    ) -> None:
        if not all(isinstance(group, CacheGroup) for group in groups):
            raise InvalidInput("a PagePool takes CacheGroup(layers, heads, head_dim) arguments")
        self.groups = groups
        self.budget = Budget(parse_size(memory), self._drop_one)
        self.lock = self.budget.lock
        self.device = choose_device(device)
        self.arenas = _new_arenas(groups, self.budget.limit, self.device)
        self.held_pages = 0
        self.cached_bytes = 0
        self.cached: OrderedDict[Page, None] = OrderedDict()
        """Pages that only the prefix index knows, least recently used first."""
        self.evict: Callable[[], bool] = lambda: False
        """Set by the prefix index: turns the oldest cached page into a spare one."""
        self._other_caches: dict[object, Any] = {}
        self._spare: list[list[int]] = [[] for _ in groups]

    def other_cache(self, kind: Callable[[Budget], Cache]) -> Cache:
        """This pool's one cache of a kind. It gives way once no cached page is left."""
        with self.lock:
            if kind not in self._other_caches:
                self._other_caches[kind] = kind(self.budget)
            cache: Cache = self._other_caches[kind]
            return cache

    @property
    def other_caches(self) -> list[OtherCache]:
        return list(self._other_caches.values())

    def allocate(self, group: int, start: int, stop: int) -> Span:
        """A span of a page that no one else holds. Its rows hold garbage until written."""
        nbytes, spare = self.groups[group].page_bytes, self._spare[group]
        while True:
            with self.lock:
                if spare:
                    self.budget.droppable -= nbytes
                    self.budget.resident += nbytes
                    return Span(Page(self, group, spare.pop(), nbytes), start, stop)
                if self.budget.try_charge(nbytes):
                    return Span(Page(self, group, self.arenas[group].take(), nbytes), start, stop)
            # Spilling may leave spare pages behind, which are better reused than given back.
            if not (self.budget.make_room(nbytes) and spare):
                self.budget.reclaim(nbytes)

    def extend(self, span: Span, stop: int) -> Span:
        """`span` grown to `stop`: in place if no one holds later rows, else in a copy."""
        page = span.page
        with self.lock:
            if page.held_rows == span.stop:
                page.ref = None
                return Span(page, span.start, stop)
        copy = self.allocate(page.group, span.start, stop)
        self.arenas[page.group].copy_page(page.id, copy.page.id)
        return copy

    def hold(self, page: Page, stop: int) -> None:
        with self.lock:
            page.stops.append(stop)
            if len(page.stops) > 1:
                return
            self.held_pages += 1
            if page in self.cached:
                self._uncache(page)
                self.budget.droppable -= page.nbytes
                self.budget.resident += page.nbytes

    def release(self, page: Page, stop: int) -> None:
        with self.lock:
            page.stops.remove(stop)
            if page.stops:
                return
            self.held_pages -= 1
            self.budget.resident -= page.nbytes
            self.budget.droppable += page.nbytes
            if page.entry:
                self.cached[page] = None
                self.cached_bytes += page.nbytes
            else:
                self._spare[page.group].append(page.id)

    def forget(self, page: Page) -> None:
        """The prefix index no longer knows this page."""
        with self.lock:
            page.entry = None
            if page in self.cached:
                self._uncache(page)
                self._spare[page.group].append(page.id)

    def trim(self) -> None:
        """Give every page that no session holds back to the system."""
        while self._drop_one():
            pass
        with self.lock:
            for arena in self.arenas:
                arena.trim()

    def audit(self) -> None:
        """Prove that each page in use is held, cached or spare, and exactly one of them."""
        with self.lock:
            idle = [(page.group, page.id) for page in self.cached]
            idle += [(group, page) for group, spare in enumerate(self._spare) for page in spare]
            assert len(set(idle)) == len(idle), "a page was freed twice"
            assert all(page.entry and not page.stops for page in self.cached)
            assert self.held_pages + len(idle) == sum(arena.in_use for arena in self.arenas)
            other = sum(cache.nbytes for cache in self.other_caches)
            assert self.budget.droppable == other + sum(self.groups[g].page_bytes for g, _ in idle)
            assert 0 <= self.budget.resident <= self.budget.limit - self.budget.droppable

    def _uncache(self, page: Page) -> None:
        del self.cached[page]
        self.cached_bytes -= page.nbytes

    def _drop_one(self) -> bool:
        with self.lock:
            for arena, spare in zip(self.arenas, self._spare, strict=True):
                if spare:
                    arena.give_back(spare.pop())
                    self.budget.droppable -= arena.group.page_bytes
                    return True
        return self.evict() or any(cache.evict() for cache in self.other_caches)


def _new_arenas(
    groups: tuple[CacheGroup, ...], nbytes: int, device: torch.device
) -> tuple[BaseArena, ...]:
    try:
        if device == CPU:
            return tuple(Arena(group, nbytes // group.page_bytes) for group in groups)
        return device_arenas(groups, nbytes, device)
    except (OSError, OverflowError, torch.OutOfMemoryError) as error:
        size = format_size(nbytes)
        raise InvalidInput(f"cannot reserve {size} ({error}); lower `memory`") from error
