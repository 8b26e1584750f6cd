"""Lists of calls, batch keys, and turns that give no estimate of their memory."""

import os

import pytest
import torch

from tenuto import Engine, InvalidInput, OverBudget
from tenuto.ops import BackgroundJob, Call, Model, Receive
from tenuto.state import CacheGroup, LatentBuffer, PagedKV, State
from tests.engine.support import Scripted, assert_empty


def test_a_list_shares_a_batch_with_other_turns_and_gives_its_results_in_order():
    batches = []

    def double(items):
        batches.append(sorted(items))
        return [2 * item for item in items]

    def several(state):
        return (yield [Call(double, 1), Call(list, "other"), Call(double, 2)])

    def one(state):
        return (yield Call(double, 3))

    with Engine(Scripted()) as engine:
        replies = engine.send_all([(engine.session(), several), (engine.session(), one)])
    assert (replies, batches) == ([[2, "other", 4], 6], [[1, 2, 3]])


def test_a_list_finds_keyed_results_and_fails_only_its_own_turn():
    computed = []

    def invert(items):
        computed.extend(items)
        return [1 / item for item in items]

    def keyed(state):
        known = yield Call(invert, 2, key=2)
        again, fresh = yield Call(invert, 2, key=2), Call(invert, 4)
        return again is known, fresh

    def of(*numbers):
        return lambda state: (yield [Call(invert, number) for number in numbers])

    with Engine(Scripted()) as engine:
        assert (engine.session().send(keyed), computed) == ((True, 0.25), [2, 4])
        turns = [(engine.session(), of(1, 0)), (engine.session(), of(1, 2))]
        error, reply = engine.send_all(turns, return_exceptions=True)
    assert (type(error), reply) == (ZeroDivisionError, [1, 0.5])


class Guided(Scripted):
    cache_groups = (CacheGroup(1, 1, 16),)

    def new_state(self, pool):
        return State(wanted=PagedKV(pool), unwanted=PagedKV(pool))

    def attend(self, items):
        return [len(kv.update(0, *torch.ones(2, rows, 1, 16))[0]) for kv, rows in items]

    def call(self, kv, rows):
        return Call(self.attend, (kv, rows), rows=[(kv, rows)])


def test_each_call_of_a_list_gets_its_rows():
    def script(state):
        return (yield [model.call(state.wanted, 40), model.call(state.unwanted, 3)])

    with Engine(model := Guided()) as engine:
        session = engine.session()
        assert [session.send(script), session.send(script)] == [[40, 3], [80, 6]]


def test_what_cannot_run_together_is_refused():
    model = Guided()
    scripts = {
        "only Calls": lambda state: (yield [Call(list, 1), "output"]),
        "one PagedKV": lambda state: (yield [model.call(state.wanted, 1) for _ in "ab"]),
        "yield from": lambda state: (yield (Call(list, each) for each in "ab")),
        "parentheses": lambda state: (yield Receive),
        "in a list": lambda state: (yield {"wanted": Call(list, 1)}),
        "by itself": lambda state: (yield [BackgroundJob(list), BackgroundJob(list)]),
        "hashable": lambda state: (yield Call(list, 1, batch_key=[2, 3])),
    }
    with Engine(model) as engine:
        for message, script in scripts.items():
            with pytest.raises(InvalidInput, match=message):
                engine.session().send(script)


@pytest.mark.parametrize("keyed", [True, False])
def test_an_odd_shape_has_its_own_batch_with_a_key_and_is_reported_without(keyed, caplog):
    sizes = []

    def total(items):
        sizes.append(len(items))
        return torch.stack(items).sum(1).tolist()

    def script(width):
        def turn(state):
            for _ in range(3):
                item = torch.ones(width)
                result = yield Call(total, item, batch_key=item.shape if keyed else None)
            return result

        return turn

    with Engine(Scripted()) as engine:
        widths = [4] * 7 + [5]
        assert engine.send_all([(engine.session(), script(each)) for each in widths]) == widths
        assert engine.stats().failed_batches == (0 if keyed else 3)
    assert sizes == 3 * ([7, 1] if keyed else [8] + [1] * 8)
    assert caplog.text.count("batch_key") == (0 if keyed else 1)


class Hungry(Model):
    """It uses its request up, and does not say how much memory it needs."""

    def new_state(self, pool):
        return State(log=LatentBuffer())

    def turn(self, state, sizes):
        while size := sizes.pop() if isinstance(sizes, list) and sizes else next(iter(sizes), 0):
            state.log.append(os.urandom((yield Call(list, size))))
        return len(state.log)


@pytest.mark.parametrize("chunks", [3, 9])
def test_turns_that_fit_alone_all_finish_without_an_estimate(chunks):
    with Engine(Hungry(), memory=100_000) as engine:
        sessions = [engine.session() for _ in range(8)]
        turns = [(session, [10_000] * chunks) for session in sessions]
        assert engine.send_all(turns) == [chunks] * 8


def test_a_turn_that_fits_nowhere_still_fails():
    with Engine(Hungry(), memory=100_000) as engine:
        with engine.session() as big, engine.session() as small:
            turns = [(big, [10_000] * 11), (small, [1000] * 40)]
            error, reply = engine.send_all(turns, return_exceptions=True)
            assert (type(error), reply, big.turns) == (OverBudget, 40, 0)
        assert_empty(engine)


def test_a_turn_that_has_used_up_an_iterator_does_not_begin_again():
    with Engine(Hungry(), memory=100_000) as engine:
        turns = [(engine.session(), iter([10_000] * 9)) for _ in range(2)]
        replies = engine.send_all(turns, return_exceptions=True)
    assert 9 in replies and {type(reply) for reply in replies} == {int, OverBudget}
