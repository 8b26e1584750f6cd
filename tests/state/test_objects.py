import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tenuto import Conflict, CorruptSnapshot, InvalidInput, NotFound
from tenuto.state import CacheGroup, FixedState, LatentBuffer, PagedKV, PagePool, State


def rows(tokens):
    return torch.randn(1, tokens, 1, 4), torch.randn(1, tokens, 1, 4)


def new_state(**options):
    kv = PagedKV(PagePool(CacheGroup(1, 1, 4)))
    return State(frames=LatentBuffer(maxlen=4), carry=FixedState(), kv=kv, **options)


def take_turn(state, number):
    with state.turn():
        state.frames.append(number)
        state.carry.stage({"count": number})
        state.kv.stage(rows(20))


def contents(state):
    return state.frames.view(), state.carry.view(), state.kv.view()[0][0].tolist(), state.turns


def test_a_full_ring_gets_its_frames_back_when_staged_ones_are_discarded():
    ring = LatentBuffer(maxlen=4)
    ring.extend(torch.full((10,), float(i)) for i in range(4))
    ring.stage(torch.full((10,), 4.0))
    ring.stage(torch.full((10,), 5.0))
    assert [int(frame[0]) for frame in ring.view()] == [2, 3, 4, 5]
    assert [int(frame[0]) for frame in ring.view(include_staged=False)] == [0, 1, 2, 3]
    assert ring.nbytes_by_device(set()) == {"cpu": 6 * 40}
    ring.discard()
    assert [int(frame[0]) for frame in ring.view()] == [0, 1, 2, 3]
    assert (len(ring), ring.nbytes_by_device(set())) == (4, {"cpu": 4 * 40})


def test_neither_inputs_nor_views_alias_the_state():
    tensor, array = torch.zeros(3), np.zeros(3)
    fixed = FixedState({"tensor": tensor, "array": array, "list": [1]})
    tensor += 1
    array += 1
    view = fixed.view()
    view["tensor"] += 1
    view["list"].append(2)
    with pytest.raises(ValueError, match="read-only"):
        view["array"][0] = 1
    view = fixed.view()
    assert (view["tensor"].sum(), view["array"].sum(), view["list"]) == (0, 0, [1])


def test_plain_numbers_are_counted_too():
    assert FixedState([0.25] * 1000).nbytes_by_device() == {"cpu": 4000}


def test_a_bad_item_changes_nothing():
    buffer = LatentBuffer()
    with pytest.raises(TypeError, match="object"):
        buffer.extend([1, object()])
    assert buffer.view() == []


@pytest.mark.parametrize(("name", "item"), [("frames", "x"), ("carry", "x"), ("kv", rows(3))])
def test_a_reset_object_is_empty_and_refuses_use_until_allocated(name, item):
    target = getattr(new_state(), name)
    target.commit(item)
    assert target.resident and len(target) and target.nbytes_by_device(set())
    target.reset()
    assert (target.resident, len(target), target.nbytes_by_device(set())) == (False, 0, {})
    for use in (target.view, target.commit, target.discard, lambda: target.stage(item)):
        with pytest.raises(Conflict, match="allocate"):
            use()
    target.allocate()
    target.commit(item)
    assert len(target)


def test_a_failed_turn_undoes_commits_and_resets_too():
    state = new_state()
    take_turn(state, 1)
    before, held = contents(state), state.kv.pool.held_pages
    with pytest.raises(KeyboardInterrupt), state.turn():
        state.frames.append(2)
        state.carry.reset()
        state.kv.commit(rows(100))
        raise KeyboardInterrupt
    assert contents(state) == before
    assert state.kv.pool.held_pages == held
    state.kv.pool.audit()


def test_a_fork_shares_every_byte_and_goes_its_own_way():
    state = new_state()
    take_turn(state, 1)
    twin, before, seen = state.fork(), contents(state), set()
    assert state.nbytes_by_device(seen)["cpu"] > 0
    assert twin.nbytes_by_device(seen) == {}
    take_turn(twin, 2)
    after = contents(twin)
    assert contents(state) == before
    take_turn(state, 3)
    assert contents(twin) == after


def test_rewind_reaches_back_as_far_as_keep_turns():
    state, past = new_state(keep_turns=2), []
    for number in range(5):
        take_turn(state, number)
        past.append(contents(state))
    with pytest.raises(InvalidInput, match="keep_turns"):
        state.rewind(3)
    state.rewind()
    assert contents(state) == past[3]
    state.rewind(to=3)
    assert contents(state) == past[2]


def test_save_and_load_keep_every_kind_of_value_and_the_history(tmp_path):
    state = new_state()
    take_turn(state, 1)
    first = contents(state)
    plain = {"$ref": (1, float("inf"), b"\0", None), "text": "é\ud800", "big": 2**70}
    with state.turn():
        state.carry.commit([plain, torch.ones(2, 0), torch.tensor(3).bfloat16(), np.eye(2) > 0])
        state.frames.reset()
    state.save(tmp_path / "state")
    loaded = new_state().load(tmp_path / "state")
    again, empty, half, mask = loaded.carry.view()
    assert (again, empty.shape, half.dtype, half.item()) == (plain, (2, 0), torch.bfloat16, 3)
    assert mask.tolist() == [[True, False], [False, True]]
    assert not loaded.frames.resident
    loaded.rewind(1)
    assert contents(loaded) == first


def test_a_failed_load_changes_nothing(tmp_path):
    State(frames=LatentBuffer()).save(tmp_path / "other")
    state = new_state()
    take_turn(state, 1)
    before = contents(state)
    with pytest.raises(CorruptSnapshot, match="carry"):
        state.load(tmp_path / "other")
    with pytest.raises(NotFound):
        state.load(tmp_path / "missing")
    assert contents(state) == before


def test_state_outside_the_declared_objects_is_refused():
    state = new_state()
    with pytest.raises(AttributeError, match="frames"):
        state.frames = []
    with pytest.raises(InvalidInput, match="fork"):
        State(fork=FixedState())
    with state.turn(), pytest.raises(Conflict, match="inside a turn"):
        state.rewind()


def test_the_state_layer_stands_alone():
    program = "import sys, tenuto.state; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"transformers", "numba", "fastapi", "tenuto.engine"} & set(loaded)


@given(st.sampled_from([None, 3]), st.lists(st.sampled_from("sacdtf"), max_size=12))
def test_a_buffer_behaves_as_two_lists(maxlen, verbs):
    state, committed, staged = State(items=LatentBuffer(maxlen)), [], []
    buffer, latest = state.items, slice(-(maxlen or 99), None)
    for number, verb in enumerate(verbs):
        if verb in "sa":
            (buffer.stage if verb == "s" else buffer.append)(number)
            (staged if verb == "s" else committed).append(number)
        elif verb == "f":
            with pytest.raises(KeyError), state.turn():
                buffer.append("undone")
                raise KeyError
            if len(staged) >= (maxlen or 99):  # Nothing committed shows, as after a cut.
                buffer.discard()
                staged = []
        elif verb == "t":
            cut = [*committed, *staged][latest][:-1]
            buffer.truncate(len(cut))
            assert (buffer.view(), len(buffer)) == (cut, len(committed[latest]))
            buffer.commit()
            committed, staged = cut, []
        else:
            (buffer.commit if verb == "c" else buffer.discard)()
            committed, staged = committed + staged if verb == "c" else committed, []
        assert buffer.view(include_staged=False) == committed[latest]
        assert buffer.view() == [*committed, *staged][latest]


def test_appending_copies_none_of_the_earlier_items():
    buffer = LatentBuffer()
    buffer.extend(range(5000))
    tracemalloc.start()
    buffer.append(1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5000
