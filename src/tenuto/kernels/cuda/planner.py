"""From segments to a plan, by whole columns: no Python runs for each token or page."""

from array import array
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from tenuto.errors import InvalidInput
from tenuto.kernels.architecture import Architecture
from tenuto.kernels.batch import Segment, check_segment, slot_addresses
from tenuto.kernels.cuda import plan
from tenuto.kernels.cuda.jobs import Blocks, Integers, fill_jobs, runs
from tenuto.kernels.cuda.lora import BLOCK
from tenuto.kernels.cuda.plan import HEAD_ROWS, Group, Plan, Sizes
from tenuto.kernels.cuda.sampler import MOST_TOP_LOGPROBS
from tenuto.memory.layout import PAGE_TOKENS
from tenuto.memory.slab import DeviceArena


class Batch:
    """Segments that fit the model and the pool, as columns."""

    def __init__(
        self, segments: Sequence[Segment], shape: Architecture, arenas: Sequence[DeviceArena]
    ) -> None:
        self._groups = [arena.group for arena in arenas]
        columns: Any = Segment._make(zip(*segments, strict=True))
        self.columns = columns
        """Each field holds the values of all the segments."""
        self.lengths = _lengths(columns.tokens)
        self.wanted = np.array(columns.wanted)
        self._starts = np.array(columns.start)
        self._ends = self._starts + self.lengths
        self._tokens = np.fromiter(chain.from_iterable(columns.tokens), np.int64)
        self._segment, within = runs(self.lengths)
        self._positions = self._starts[self._segment] + within
        windows = [(each.first, each.total) if each else (0, 0) for each in columns.window]
        self._windows = np.array(windows).T if any(columns.window) else None
        ranks = [
            each.ranks if each.sampler is None else each.sampler.top_logprobs for each in segments
        ]
        if max(ranks) > MOST_TOP_LOGPROBS:
            raise InvalidInput(f"top_logprobs is at most {MOST_TOP_LOGPROBS}, not {max(ranks)}")
        self.ranks = np.minimum(ranks, shape.vocab_size)
        self.embeddings = [rows for rows in columns.embeddings if rows is not None]

        check = partial(check_segment, shape=shape, groups=self._groups)
        if set(map(len, columns.tables)) != {len(arenas)} or not self.lengths.all():
            for segment in segments:
                check(segment)
        self._tables = [_joined(tables) for tables in zip(*columns.tables, strict=True)]
        self._spans = [self._attention_spans(group.window) for group in self._groups]
        for number in np.flatnonzero(self._is_doubtful(shape)).tolist():
            check(segments[number])
        for (pages, _), arena in zip(self._tables, arenas, strict=True):
            if pages.min() < 0 or pages.max() >= len(arena.slots):
                raise InvalidInput(f"page ids must be from 0 to {len(arena.slots) - 1}")
        net, device = shape.delta_net, arenas[0].slab.device
        self._slots = slot_addresses(columns.carry, net, device) if net else None

    @property
    def needs(self) -> Sizes:
        pages = max(len(pages) for pages, _ in self._tables)
        ranks = [adapter.rank for adapter in self.columns.adapter if adapter is not None]
        return Sizes(len(self._tokens), pages, max(ranks, default=0))

    def fill(self, step: Plan, blocks: Sequence[Blocks], embeddings: int) -> list[Integers]:
        """Write the plan, and return the pages that the step writes in each group."""
        samplers = np.array([0 if each is None else each.address for each in self.columns.sampler])
        count, is_given = len(self._tokens), self._tokens < 0
        step.count[0] = count
        step.tokens[:count] = np.where(is_given, -is_given.cumsum(dtype=int), self._tokens)
        step.samplers[:count] = _halves((samplers * self.columns.uncollected)[self._segment])
        step.embeddings[:] = _halves(np.array([embeddings]))[0]
        self._fill_choices(step, samplers)
        if step.sizes.rank:
            self._fill_adapted(step)
        if self._slots is not None:
            self._fill_carries(step, self._slots)
        return [self._fill_group(n, group, blocks[n]) for n, group in enumerate(step.groups)]

    def _attention_spans(self, sliding: int | None) -> tuple[Integers, Integers]:
        """`Segment.attention_span` for every token. A window with no gap yet counts as none."""
        none = np.zeros_like(self._positions)
        if sliding:
            return none, np.maximum(self._positions + 1 - sliding, 0)
        if self._windows is None:
            return none, none
        first, total = self._windows[:, self._segment]
        gap = (self._positions // PAGE_TOKENS + 1) * PAGE_TOKENS - total
        has_gap = (gap > 0) & (total > 0)
        return first * has_gap, (first + gap) * has_gap

    def _is_doubtful(self, shape: Architecture) -> Any:
        """Whether `check_segment` could refuse each segment, or else it need not be asked."""
        doubtful = (self._starts < 0) | (self.wanted < 0) | (self.wanted > self.lengths)
        seen = self._ends
        if self._windows is not None:
            seen = np.where(self._windows[1] > 0, np.minimum(seen, self._windows[1]), seen)
        doubtful |= seen > shape.max_context
        firsts = np.cumsum(self.lengths) - self.lengths
        for (_, held), (first, low) in zip(self._tables, self._spans, strict=True):
            doubtful |= self._ends > (held + (low - first)[firsts] // PAGE_TOKENS) * PAGE_TOKENS
        doubtful[self._segment[(self._tokens < 0) | (self._tokens >= shape.vocab_size)]] = True
        if self.embeddings:
            doubtful |= [rows is not None for rows in self.columns.embeddings]
        return doubtful | (shape.delta_net is not None)

    def _fill_choices(self, step: Plan, samplers: Integers) -> None:
        segment, within = runs(self.wanted)
        count, choices = len(segment), step.choices[: len(segment)]
        tiles = np.arange(len(step.wanted_counts))
        step.wanted_counts[:, 0] = np.clip(count - tiles * HEAD_ROWS, 0, HEAD_ROWS)
        step.wanted[:count] = (np.cumsum(self.lengths) - self.wanted)[segment] + within
        step.wanted[count:] = 0
        masked = np.array(self.columns.masked)
        choices[:, plan.SAMPLER : plan.SAMPLER + 2] = _halves(samplers[segment])
        choices[:, plan.ARGUMENT] = (self._ends * (samplers != 0))[segment]
        choices[:, plan.MASK] = (np.cumsum(masked) * masked - 1)[segment]
        choices[:, plan.RANKS] = self.ranks[segment]
        if any(map(len, self.columns.targets)):
            is_scored = (_lengths(self.columns.targets) > 0)[segment]
            choices[is_scored, plan.ARGUMENT] = list(chain.from_iterable(self.columns.targets))

    def _fill_adapted(self, step: Plan) -> None:
        """Blocks of rows that have the same adapter, from whichever segments."""
        addresses = [0 if each is None else each.address for each in self.columns.adapter]
        by_token = np.array(addresses)[self._segment]
        rows = np.argsort(by_token, kind="stable")[np.count_nonzero(by_token == 0) :]
        adapters, starts, lengths = np.unique(by_token[rows], return_index=True, return_counts=True)
        adapter, number = runs(-(-lengths // BLOCK.value))
        offset, blocks = number * BLOCK.value, step.adapted[: len(number)]
        blocks[:, :2], blocks[:, 2] = _halves(adapters[adapter]), starts[adapter] + offset
        blocks[:, 3] = np.minimum(lengths[adapter] - offset, BLOCK.value)
        step.adapted_count[0], step.adapted_rows[: len(rows)] = len(blocks), rows

    def _fill_carries(self, step: Plan, slots: Integers) -> None:
        carries, ends = step.carries[: len(slots)], np.cumsum(self.lengths)
        carries[:, plan.BEFORE : plan.AFTER + 2] = slots.view(np.int32)
        carries[:, plan.FIRST_ROW], carries[:, plan.END_ROW] = ends - self.lengths, ends
        step.carry_count[0], step.owners[: len(self._segment)] = len(slots), self._segment

    def _fill_group(self, number: int, group: Group, blocks: Blocks) -> Integers:
        (pages, held), (first, low) = self._tables[number], self._spans[number]
        first_pages = np.cumsum(held) - held
        latest_pages = first_pages - np.maximum(-(-self._ends // PAGE_TOKENS) - held, 0)
        own = latest_pages[self._segment] + self._positions // PAGE_TOKENS
        spans = group.spans[: len(own)]
        spans[:, plan.POSITION], spans[:, plan.PAGE] = self._positions, own
        spans[:, plan.FIRST], spans[:, plan.LOW] = first, low
        group.page_count[0], group.pages[: len(pages)] = len(pages), pages
        fill_jobs(group, self.lengths, np.stack([first_pages, latest_pages], 1), blocks)
        written: Integers = pages[own]
        return written


def _lengths(items: Sequence[Any]) -> Integers:
    return np.fromiter(map(len, items), np.int64, len(items))


def _joined(tables: Sequence[Sequence[int]]) -> tuple[Any, Integers]:
    """All their pages, and how many each has."""
    return np.frombuffer(b"".join(map(partial(array, "i"), tables)), np.int32), _lengths(tables)


def _halves(addresses: Integers) -> Any:
    return addresses.view(np.int32).reshape(-1, 2)
