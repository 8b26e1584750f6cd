"""A step as one array of integers, so that a single copy tells the GPU all about it.

Each part has a fixed place and capacity, and a count says how much of it is in use. An address
takes two integers.
"""

from math import prod
from typing import Any, NamedTuple

POSITION, LOW, FIRST, PAGE = range(SPAN_FIELDS := 4)
"""A token in one cache group: its position, its attention span, and its own page in the table."""

ROW, LENGTH, FIRST_STOP, START, STOP, FIRST_PAGES, LATEST_PAGES, PART, PARTS = range(
    JOB_FIELDS := 9
)
"""A job of attention: `LENGTH` tokens from `ROW` see keys up to `FIRST_STOP`, and from `START` to
`STOP`. For each range, page 0 is (or would be) at that place in the table. If a token's keys are
split among `PARTS` jobs, each leaves its result in a `PART`, which is otherwise negative."""

SAMPLER, _, ARGUMENT, MASK, RANKS, _ = range(CHOICE_FIELDS := 6)
"""A wanted row: its sampler's address and the position to fill, or else 0 and the target. `MASK` is
the number of its mask, or negative. `RANKS` is how many of the likeliest tokens to list."""

BEFORE, _, AFTER, _, FIRST_ROW, END_ROW = range(CARRY_FIELDS := 6)
"""A segment with recurrent state: the addresses of its two slots, the first 0 at the start of a
sequence; and its rows."""

MOST_PARTS = 4096
"""Of split attention in one step and group. Tokens that find no room are not split."""
HEAD_ROWS = 256
"""How many rows of logits exist at once."""


class Sizes(NamedTuple):
    """Capacities, which are all that the launches of a step depend on."""

    tokens: int
    pages: int
    """In the tables of one cache group."""
    rank: int
    """Of one stack's adapter, or 0 if the step has none."""


class Group(NamedTuple):
    """The parts that are one cache group's."""

    spans: Any
    merge_count: Any
    merges: Any
    """[token, 3]: the row, first part and number of parts of each token that is split."""
    tall_count: Any
    tall: Any
    """Jobs for the blocks of long prompts."""
    short_count: Any
    short: Any
    page_count: Any
    pages: Any
    """Every block table in turn."""


class Plan(NamedTuple):
    """Views of the array, on the host or on the device."""

    sizes: Sizes
    count: Any
    tokens: Any
    """A negative one is row `-1 - token` of the embeddings."""
    samplers: Any
    """For each token, 0, or the address of the sampler whose latest choice it is."""
    embeddings: Any
    """Their address."""
    wanted_counts: Any
    """One for each `HEAD_ROWS` of the wanted rows."""
    wanted: Any
    choices: Any
    adapted_count: Any
    adapted: Any
    """[block, 4]: an adapter's address, and the start and length of a run of `adapted_rows`."""
    adapted_rows: Any
    carry_count: Any
    carries: Any
    owners: Any
    """For each token, which of the carries is its segment's."""
    groups: list[Group]

    @classmethod
    def within(cls, array: Any, sizes: Sizes, groups: int) -> "Plan":
        parts, start = [], 0
        own, each = _shapes(sizes)
        for shape in own + each * groups:
            parts.append(array[start : start + prod(shape)].reshape(shape))
            start += _room(shape)
        starts = range(len(own), len(parts), len(each))
        by_group = [Group(*parts[first : first + len(each)]) for first in starts]
        return cls._make([sizes, *parts[: len(own)], by_group])

    @staticmethod
    def length(sizes: Sizes, groups: int) -> int:
        own, each = _shapes(sizes)
        return sum(map(_room, own + each * groups))


_Shapes = list[tuple[int, ...]]


def _shapes(sizes: Sizes) -> tuple[_Shapes, _Shapes]:
    tokens, count = sizes.tokens, (1,)
    own: _Shapes = [count, (tokens,), (tokens, 2), (2,)]
    own += [(-(-tokens // HEAD_ROWS), 4), (tokens,), (tokens, CHOICE_FIELDS)]
    own += [count, (tokens, 4), (tokens,)]
    own += [count, (tokens, CARRY_FIELDS), (tokens,)]
    each: _Shapes = [(tokens, SPAN_FIELDS), count, (tokens, 3), count, (tokens, JOB_FIELDS)]
    each += [count, (tokens + MOST_PARTS, JOB_FIELDS), count, (sizes.pages,)]
    return own, each


def _room(shape: tuple[int, ...]) -> int:
    """To 16 bytes: Triton would compile a kernel again for a pointer that is not aligned."""
    return -(-prod(shape) // 4) * 4
