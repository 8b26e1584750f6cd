"""Who runs when, and what waiting costs. The turns are scripts, so no model is loaded."""

import sys
from collections import Counter

import pytest

from tenuto import Engine
from tenuto.engine.scheduling.lanes import PATIENCE
from tenuto.ops import Call
from tests.engine.support import Scripted


def run(turns, calls):
    """The names in each batch, when each `(name, cost, priority)` makes that many calls."""
    batches = []

    def record(names):
        batches.append(names)
        return names

    with Engine(Scripted()) as engine:
        engine.send_all(
            (engine.session(), repeat(record, name, cost, calls), {"priority": priority})
            for name, cost, priority in turns
        )
    return batches


def repeat(function, item, cost, calls):
    def script(state):
        for _ in range(calls):
            yield Call(function, item, cost=cost)

    return script


@pytest.mark.parametrize(("turns", "cost"), [(3, 4680), (8, 45), (150, 1)])
def test_long_turns_of_equal_priority_get_equal_shares(turns, cost):
    counts = Counter(dict.fromkeys(range(turns), 0))
    for batch in run([(name, cost, 0) for name in range(turns)], calls=40):
        counts.update(batch)
        assert max(counts.values()) - min(counts.values()) <= 1
    assert set(counts.values()) == {40}


def test_an_urgent_turn_gets_most_steps_but_not_all():
    names = [name for (name,) in run([("idle", 100, 1), ("urgent", 100, 0)], calls=40)]
    assert names[: 2 * PATIENCE + 2] == (["urgent"] * PATIENCE + ["idle"]) * 2


def test_urgent_turns_are_admitted_first():
    began = []
    with Engine(Scripted(), memory=1000) as engine:
        turns = [
            (engine.session(), lambda state, p=p: began.append(p), {"priority": p, "nbytes": 900})
            for p in (2, 0, -1, 1)
        ]
        engine.send_all(turns)
    assert began == [-1, 0, 1, 2]


@pytest.mark.parametrize("nbytes", [0, 10**6], ids=["admitted", "queued"])
def test_the_work_for_a_turn_does_not_grow_with_those_that_wait(nbytes):
    def calls_for_each(turns):
        calls = Counter()
        with Engine(Scripted(), memory=16 * 10**6) as engine:
            requests = [(engine.session(), repeat(list, 0, 10, calls=4)) for _ in range(turns)]
            sys.setprofile(lambda frame, event, argument: calls.update([event]))
            try:
                engine.send_all(requests, nbytes=nbytes)
            finally:
                sys.setprofile(None)
        return calls.total() / turns

    assert calls_for_each(1000) <= 1.05 * calls_for_each(64)
