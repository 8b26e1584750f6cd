"""Good values with something wrong deep inside. TENUTO_FUZZ=100 makes a hundred times as many."""

import os
import random

GONE = object()
ODD = [
    *(GONE, None, True, False, "", "x", "\0", "é" * 300, 0.5, 1e308, float("nan"), float("inf")),
    *(0, 1, -1, 2, 31, 32, 33, 255, 4096, 2**31, -(2**31) - 1, 2**40, 2**63 - 1, 2**64 - 1),
    *([], [0], [-1], [[]], [None], [1, 2, 3], [0, 2**62], [-1, -1], [1] * 70, {}, {"": 0}),
]


def places(value, path=()):
    """The keys that lead to each part of `value`."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from places(value[key], (*path, key))


def at(value, place):
    return at(value[place[0]], place[1:]) if place else value


def replaced(value, place, other):
    """A copy of `value` with `other` at `place`, or nothing there if it is GONE."""
    key, *rest = place
    copy = value.copy()
    if rest or other is not GONE:
        copy[key] = replaced(value[key], rest, other) if rest else other
    else:
        del copy[key]
    return copy


def mutants(good, count, odd=()):
    """Each has one to three parts dropped, made odd, nudged, or swapped for another part."""
    rng = random.Random(0)
    for _ in range(count * int(os.environ.get("TENUTO_FUZZ", 1))):
        value, changes = good, []
        for _ in range(rng.choice([1, 1, 1, 2, 3])):
            if not (everywhere := list(places(value))):
                break
            place = rng.choice(everywhere)
            choices = [rng.choice([*ODD, *odd]), rng.choice(odd or ODD)]
            choices += [at(value, rng.choice(everywhere)), _nudged(at(value, place), rng)]
            value = replaced(value, place, other := rng.choice(choices))
            changes.append(f"{place} = {other!r:.60}")
        yield value, "; ".join(changes)


def _nudged(value, rng):
    match value:
        case int():
            return value + rng.choice([-32, -1, 1, 32])
        case bytes() | str() | list() if value and rng.random() < 0.5:
            cut = rng.randrange(len(value))
            return rng.choice([value[:cut], value[cut:], value + value[cut:]])
        case bytes() if value:
            cut = rng.randrange(len(value))
            return value[:cut] + rng.choice([b"\xff", b"\x7f", b"\0"]) + value[cut + 1 :]
    return GONE
