"""What a model's author puts in state: other states, odd keys, generators and changing bounds."""

import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import tenuto
from tenuto import Conflict, InvalidInput
from tenuto.ops import Model
from tenuto.state import FixedState, IntermediateBuffer, LatentBuffer, RetrievalStore, State


def through_a_file(value, path):
    State(held=FixedState(value)).save(path / "state")
    return State(held=FixedState()).load(path / "state").held


def test_keys_keep_their_types_and_order(tmp_path):
    value = {2: "a", "2": {(0, "k"): [1.5], None: {"$items": 3}}, 0.5: {}, np.int64(7): True}
    assert list(through_a_file(value, tmp_path).view().items()) == list(value.items())
    with pytest.raises(TypeError, match="keys"):
        FixedState({object(): 1})


@pytest.mark.parametrize(
    ("generator", "draw"),
    [
        (torch.Generator().manual_seed(1), lambda g: torch.randn(3, generator=g).tolist()),
        (np.random.RandomState(1), lambda g: g.normal()),
        (np.random.default_rng(1), lambda g: [g.normal(), g.spawn(1)[0].normal()]),
        (np.random.Generator(np.random.MT19937(1)), lambda g: g.normal()),
        (random.Random(1), lambda g: g.gauss()),
    ],
)
def test_a_generator_goes_on_from_its_commit(generator, draw, tmp_path):
    draw(generator)
    held = through_a_file(generator, tmp_path)
    assert draw(held.view()) == draw(held.view()) == draw(generator)


class Part(State):
    steps: LatentBuffer[int]

    def total(self):
        return sum(self.steps.view())


class Nested(Model):
    def new_state(self, pool):
        return State(
            thinker=Part(steps=LatentBuffer()), talker=State(voice=Part(steps=LatentBuffer()))
        )

    def turn(self, state, number):
        yield
        state.thinker.steps.append(number)
        state.talker.voice.steps.stage(10 // number)
        return state.thinker.total(), state.talker.voice.total()


def test_the_parts_of_a_state_roll_back_fork_and_resume_with_it(tmp_path):
    with tenuto.Engine(Nested(), store=tmp_path) as engine:
        session = engine.session("a")
        session.send(1)
        with pytest.raises(ZeroDivisionError):
            session.send(0)
        assert (session.fork().send(2), session.send(5)) == ((3, 15), (6, 12))
    with tenuto.Engine(Nested(), store=tmp_path) as engine:
        assert engine.session("a").view("talker.voice.steps") == [10, 2]


def test_only_the_whole_state_takes_turns():
    state = Nested().new_state(None)
    with state.turn():
        state.thinker.steps.append(1)
    with pytest.raises(Conflict, match="whole"):
        state.thinker.rewind()
    state.rewind()
    assert state.thinker.total() == 0
    with pytest.raises(InvalidInput, match="two objects"):
        State(a=State(b=FixedState()), **{"a.b": FixedState()})


def test_committing_none_empties_a_fixed_state_and_committing_nothing_does_not():
    held = FixedState(7)
    held.commit()
    assert held.view() == 7
    held.commit(None)
    assert (held.view(), len(held)) == (None, 0)


def test_appending_leaves_staged_items_staged():
    buffer = LatentBuffer(maxlen=3)
    buffer.stage("staged")
    buffer.extend("ab")
    assert (buffer.view(include_staged=False), buffer.view()) == (["a", "b"], ["a", "b", "staged"])
    buffer.discard()
    buffer.truncate(1)
    buffer.append("c")
    assert buffer.view(include_staged=False) == ["a", "c"]


def test_a_buffer_of_no_length_holds_nothing():
    buffer = LatentBuffer[int](maxlen=0)
    buffer.append(1)
    buffer.stage(2)
    assert (buffer.view(), len(buffer), buffer.nbytes_by_device()) == ([], 0, {})


class Rings(Model):
    identity = {"weights": "none"}  # noqa: RUF012

    def __init__(self, maxlen):
        self.maxlen = maxlen

    def new_state(self, pool):
        n = self.maxlen
        return State(ring=LatentBuffer(n), memory=RetrievalStore(n), own=LatentBuffer(n))

    def start(self, state):
        state.own.allocate(3)

    def turn(self, state, numbers):
        yield
        for number in numbers:
            state.ring.append(np.full(1000, number))
            state.memory.add([1.0], number)
            state.own.append(number)


@pytest.mark.parametrize(("maxlen", "kept"), [(2, [5, 6]), (9, [2, 3, 4, 5, 6])])
def test_a_resumed_ring_takes_the_declared_bound_unless_it_had_its_own(maxlen, kept, tmp_path):
    with tenuto.Engine(Rings(4), store=tmp_path) as engine:
        engine.session("a").send(range(6))
    with tenuto.Engine(Rings(maxlen), store=tmp_path) as engine:
        session = engine.session("a")
        session.send([6])
        session.suspend()
        assert [each[0] for each in session.view("ring")] == kept
        assert [value for _, value in session.view("memory")] == kept
        assert session.view("own") == [4, 5, 6]


def entries_after(*updates, **request):
    buffer = IntermediateBuffer()
    slot = buffer.add("request", **request)
    for changes in updates:
        buffer.update(slot, changes)
    return buffer.gather([slot])[0], buffer.nbytes


def test_an_update_merges_into_a_group_and_replaces_what_lies_deeper():
    first = {"a": {"b": {"x": 1}, "c": 2, 3: {4: 5}}}
    assert entries_after(first, {"a": {"b": {}}})[0]["a"] == {"b": {}, "c": 2, 3: {4: 5}}
    assert entries_after(first, {("a", "b"): {"y": 2}})[0]["a"]["b"] == {"y": 2}
    assert entries_after(first, {"a.b.y": 2})[0]["a"]["b"] == {"x": 1, "y": 2}


@dataclass
class Feature:
    pixels: torch.Tensor
    notes: dict


def test_a_dataclass_is_copied_in_and_counted():
    given = Feature(torch.ones(1000), {"a.b": 1})
    entries, nbytes = entries_after(features=[given])
    given.pixels.zero_()
    (held,) = entries["features"]
    assert (type(held), held.pixels.sum(), held.notes) == (Feature, 1000, {"a.b": 1})
    assert nbytes >= 4000


@pytest.mark.parametrize("key", ["id", "embeddings", "embeddings.part"])
def test_extra_cannot_overwrite_the_requests_own(key):
    with pytest.raises(InvalidInput, match="would overwrite"):
        entries_after(embeddings=torch.ones(2), extra={key: 1})


def test_an_index_is_no_slot():
    with pytest.raises(InvalidInput, match="Slot that add"):
        IntermediateBuffer().gather([0])
