"""Divides a step's attention into jobs that keep the whole GPU busy."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tenuto.kernels.cuda import plan
from tenuto.kernels.cuda.plan import Group

CHUNK = 256
"""Keys are cut at multiples of this. It is part of the arithmetic."""

Integers = NDArray[np.int64]


class Blocks(NamedTuple):
    """How many of one segment's tokens a job takes at most."""

    short: int
    tall: int
    """0 if the step has no tall jobs."""


def runs(lengths: Integers) -> tuple[Integers, Integers]:
    """For each item of runs with these lengths, its run's number and its own within that."""
    run = np.repeat(np.arange(len(lengths)), lengths)
    return run, np.arange(len(run)) - (np.cumsum(lengths) - lengths)[run]


def fill_jobs(group: Group, lengths: Integers, origins: Integers, blocks: Blocks) -> None:
    """From the group's spans, and each segment's length and `FIRST_PAGES` and `LATEST_PAGES`."""
    is_long = lengths > 2 * blocks.short
    heights = np.where(is_long, blocks.tall or blocks.short, blocks.short)
    segment, number = runs(-(-lengths // heights))
    offset = number * heights[segment]
    row = (np.cumsum(lengths) - lengths)[segment] + offset
    length = np.minimum(heights[segment], lengths[segment] - offset)
    last = group.spans[row + length - 1]

    jobs = np.empty((len(row), plan.JOB_FIELDS), np.int64)
    jobs[:, plan.ROW], jobs[:, plan.LENGTH] = row, length
    jobs[:, plan.FIRST_STOP] = last[:, plan.FIRST]
    jobs[:, plan.START] = group.spans[row, plan.LOW]
    jobs[:, plan.STOP] = last[:, plan.POSITION] + 1
    jobs[:, plan.FIRST_PAGES : plan.LATEST_PAGES + 1] = origins[segment]
    jobs[:, plan.PART] = -1
    chunks = (jobs[:, plan.STOP] - 1) // CHUNK - jobs[:, plan.START] // CHUNK + 1
    jobs[:, plan.PARTS] = parts = chunks + (jobs[:, plan.FIRST_STOP] > 0)

    is_split = (parts > 1) & ~is_long[segment]
    is_split &= np.cumsum(parts * length * is_split) <= plan.MOST_PARTS
    is_tall = is_long[segment] & (blocks.tall > 0)
    tall = _longest_first(jobs[is_tall])
    short = np.concatenate(
        [_longest_first(jobs[~is_tall & ~is_split]), _split(group, jobs[is_split])]
    )
    group.tall_count[0], group.tall[: len(tall)] = len(tall), tall
    group.short_count[0], group.short[: len(short)] = len(short), short


def _longest_first(jobs: Integers) -> Integers:
    return jobs[np.argsort(jobs[:, plan.START] - jobs[:, plan.STOP])]


def _split(group: Group, jobs: Integers) -> Integers:
    """One job for each chunk, after one for a window's first tokens; and the merges for them."""
    parts, lengths = jobs[:, plan.PARTS], jobs[:, plan.LENGTH]
    jobs[:, plan.PART] = np.cumsum(parts * lengths) - parts * lengths

    job, token = runs(lengths)
    group.merge_count[0], merges = len(job), group.merges[: len(job)]
    merges[:, 0] = jobs[job, plan.ROW] + token
    merges[:, 1] = jobs[job, plan.PART] + token * parts[job]
    merges[:, 2] = parts[job]

    job, part = runs(parts)
    split = jobs[job]
    chunk = part - (split[:, plan.FIRST_STOP] > 0)
    start = (split[:, plan.START] // CHUNK + chunk) * CHUNK
    split[:, plan.PART] += part
    split[:, plan.FIRST_STOP] *= chunk < 0
    split[:, plan.START] = np.maximum(split[:, plan.START], start)
    split[:, plan.STOP] = np.minimum(split[:, plan.STOP], start + CHUNK) * (chunk >= 0)
    return split
