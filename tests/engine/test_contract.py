"""A model that is no chat gets batching, sharing and the budget from the contract alone."""

import pytest
import torch

from tenuto import Engine, OverBudget
from tenuto.ops import Call, Model, verb
from tenuto.state import CacheGroup, FixedState, LatentBuffer, PagedKV, State
from tests.engine.support import assert_empty

GROUP = CacheGroup(1, 1, 16)


class Recorder(Model):
    cache_groups = (GROUP,)
    step_tokens = 100

    def __init__(self):
        self.encoded, self.batches = [], []

    def new_state(self, pool):
        return State(kv=PagedKV(pool), frames=LatentBuffer(maxlen=2), topic=FixedState())

    def turn_bytes(self, request):
        return 2 * GROUP.page_bytes + 8000

    def turn(self, state, topic):
        state.topic.commit((yield Call(self.encode, topic, key=topic)))
        state.frames.append(torch.ones(1000))
        return (yield Call(self.attend, state.kv, cost=32, rows=[(state.kv, 32)]))

    def encode(self, topics):
        self.encoded += topics
        return [torch.full((1000,), float(len(topic))) for topic in topics]

    def attend(self, caches):
        self.batches.append(len(caches))
        rows = torch.ones(32, 1, 16)
        return [len(kv.update(0, rows, rows)[0]) for kv in caches]

    @verb
    def count(self, state):
        return len(state.frames)

    @verb
    def clear(self, state):
        state.frames.allocate(2)


def test_indivisible_work_batches_within_the_step_and_keyed_work_runs_once():
    with Engine(model := Recorder()) as engine:
        sessions = [engine.session() for _ in range(4)]
        assert engine.send_all(zip(sessions, "aaab", strict=True)) == [32] * 4
        assert (sorted(model.encoded), sum(model.batches)) == (["a", "b"], 4)
        assert engine.stats().resident_bytes == 4 * (GROUP.page_bytes + 4000) + 2 * 4000
        model.batches.clear()
        engine.send_all(zip(sessions, "aaab", strict=True))
        assert (len(model.encoded), model.batches) == (2, [3, 1])
        engine.session(tenant="other").send("a")
        assert len(model.encoded) == 3


def test_two_functions_with_one_name_and_key_share_nothing():
    class Twice(Recorder):
        def turn(self, state, number):
            double = yield Call(lambda items: [2 * x for x in items], number, key=number)
            square = yield Call(lambda items: [x * x for x in items], number, key=number)
            return double.view(), square.view()

    with Engine(Twice()) as engine:
        assert engine.session().send(5) == (10, 25)


def test_a_verb_is_a_turn_only_if_it_changes_the_state():
    with Engine(Recorder()) as engine:
        session = engine.session()
        session.send("a")
        assert (session.count(), session.turns) == (1, 1)
        session.clear()
        assert (session.count(), session.turns) == (0, 2)
        session.rewind()
        assert session.count() == 1
        assert not hasattr(session, "attend")


def test_sessions_many_times_the_budget_take_their_turns():
    with Engine(Recorder(), memory=60_000) as engine:
        sessions = [engine.session() for _ in range(30)]
        for turn in range(1, 5):
            turns = [(session, f"topic {i}") for i, session in enumerate(sessions)]
            assert engine.send_all(turns) == [32 * turn] * 30
        with pytest.raises(OverBudget):
            while True:
                turns = sessions[0].turns
                sessions[0].send("a")
        assert sessions[0].turns == turns
        for session in sessions:
            session.delete()
        assert_empty(engine)


class Scripted(Recorder):
    """Each turn is the generator function that was sent."""

    def turn(self, state, script):
        return script(state)


def test_work_that_fills_a_step_is_not_starved_by_smaller_work():
    ran = []

    def record(names):
        ran.extend(names)
        return names

    def large(state):
        yield Call(record, "large", cost=Scripted.step_tokens)

    def small(state):
        for _ in range(50):
            yield Call(record, "small")

    with Engine(Scripted()) as engine:
        engine.send_all([(engine.session(), large), (engine.session(), small)])
    assert ran.index("large") == 1


def test_malformed_work_fails_only_its_own_turn():
    def bad(state):
        yield Call(list, 1, rows=[(state.kv, None)])

    def good(state):
        return (yield Call(list, 1))

    with Engine(Scripted()) as engine:
        turns = [(engine.session(), bad), (engine.session(), good)]
        error, reply = engine.send_all(turns, return_exceptions=True)
    assert (type(error), reply) == (TypeError, 1)


def test_keyed_work_may_be_any_callable():
    def script(state):
        return (yield Call(torch.nn.Identity(), 3, key=3)).view()

    with Engine(Scripted()) as engine:
        assert engine.session().send(script) == 3


def test_a_model_saves_and_loads_its_state_as_a_state_alone_would(tmp_path):
    class Seeded(Model):
        def new_state(self, pool):
            return State(topic=FixedState())

        def start(self, state, seed, padding):
            state.load(seed)

        def turn(self, state, path):
            yield from ()
            state.save(path)

    State(topic=FixedState("rivers")).save(tmp_path / "seed")
    with Engine(Seeded()) as engine:
        session = engine.session(seed=tmp_path / "seed", padding="x" * 5000)
        session.reset()
        session.send(tmp_path / "saved")
    assert State(topic=FixedState()).load(tmp_path / "saved").topic.view() == "rivers"
