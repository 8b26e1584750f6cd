"""The order of service and the plan of a step, from plain numbers."""

import random

import pytest

from tenuto.engine.scheduling.lanes import PATIENCE, Lanes
from tenuto.engine.scheduling.plan import Demand, Free, plan


def prompt(cost, **fields):
    return Demand(cost=cost, divisible=True, **fields)


def test_the_last_prompt_that_fits_is_sliced_and_no_more_turns_are_read():
    tasks = [prompt(1), prompt(1), prompt(500), prompt(1), prompt(1)]
    unread = iter(tasks)
    assert plan(unread, Free(50, 0)).slices == list(zip(tasks, [1, 1, 48], strict=False))
    assert list(unread) == tasks[4:]


def test_a_call_that_costs_more_than_a_step_runs_alone():
    small, large = Demand(cost=1), Demand(cost=500)
    assert plan([small, large], Free(50, 0)).slices == [(small, 1)]
    assert plan([large, small], Free(50, 0)).slices == [(large, 500)]


def test_work_that_another_turn_is_about_to_do_waits_for_it():
    first, second = prompt(9, shared_key="a"), prompt(9, shared_key="a")
    chosen = plan([first, second], Free(50, 0))
    assert (chosen.slices, chosen.deferred) == ([(first, 9)], [second])


def test_a_blocked_turn_takes_memory_from_paused_and_then_from_younger_turns():
    old, young, youngest = (prompt(1, rank=(0, number)) for number in (1, 3, 4))
    paused, needy = prompt(1, rank=(0, 0), paused=True), prompt(5, rank=(0, 2), bytes_needed=30)
    chosen = plan([needy], Free(50, 10, [young, old, paused, youngest]))
    assert (chosen.slices, chosen.blocked, chosen.bytes_wanted) == ([], [needy], 20)
    assert chosen.preempt == [paused, youngest, young]


def test_a_younger_prompt_does_not_take_the_memory_that_an_older_one_waits_for():
    older, younger = prompt(5, rank=(0, 1), bytes_needed=30), prompt(5, rank=(0, 2), bytes_needed=5)
    decode = prompt(1, rank=(0, 3))
    chosen = plan([older, younger, decode], Free(50, 10))
    assert (chosen.slices, chosen.blocked) == ([(decode, 1)], [older, younger])


@pytest.mark.parametrize("seed", range(20))
def test_no_turn_starves_and_no_plan_passes_the_budget(seed):
    """Turns never end, so an order that favoured any for good would leave others unserved."""
    rng, lanes, served = random.Random(seed), Lanes(), {}
    tokens, memory, turns = rng.choice([1, 16, 256]), 100, rng.randrange(2, 24)

    def next_work(task):
        task.cost = rng.choice([1, 1, 1, rng.randrange(1, 3 * tokens + 1)])
        task.divisible, task.shared_key = rng.random() < 0.5, rng.choice([None, None, "a", "b"])
        task.bytes_needed = rng.choice([0, rng.randrange(memory + 1)])

    for number in range(turns):
        next_work(task := Demand(rank=(rng.randrange(3), number)))
        lanes.add((task.rank[0], task.cost > 1), task)
        served[task] = 0

    blocked = []
    for step in range(1, 1500):
        # As in the scheduler, those that lacked memory ask first; here a step frees it again.
        asking = blocked[:1]
        chosen = plan((task for source in (asking, lanes) for task in source), Free(tokens, memory))
        blocked = blocked[1:] + chosen.blocked
        keys = {task.shared_key for task, _ in chosen.slices} - {None}
        costs = [cost for _, cost in chosen.slices]
        assert costs and (sum(costs) <= tokens or len(costs) == 1)
        assert sum(task.bytes_needed for task, _ in chosen.slices) <= memory
        for task, cost in chosen.slices:
            assert 0 < cost <= task.cost and (task.divisible or cost == task.cost)
            served[task], task.cost = step, task.cost - cost
            if not task.cost:
                next_work(task)
        for task in chosen.deferred:
            assert task.shared_key in keys  # So this step has computed what it needs.
            served[task] = step
            next_work(task)
        for task in (*chosen.deferred, *dict(chosen.slices)):
            lanes.add((task.rank[0], task.cost > 1), task)
        assert step - min(served.values()) <= 2 * PATIENCE * turns
