import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tenuto
from tenuto import Conflict, InvalidInput, OverBudget
from tenuto.ops import Model
from tenuto.state import RetrievalStore, State
from tenuto.state.base import Value
from tenuto.state.blob import Blob

EAST, NORTH, WEST = [1, 0], [0, 1], [-1, 0]


def values(store, **options):
    return [value for _, value in store.view(**options)]


@settings(max_examples=30)
@given(st.integers(1, 12), st.integers(0, 30), st.integers(0, 15))
def test_a_search_gives_the_nearest_of_the_latest_entries(maxlen, count, k):
    query, *keys = torch.randn(count + 1, 5, generator=torch.Generator().manual_seed(count))
    store = RetrievalStore(maxlen)
    for number, key in enumerate(keys):
        store.add(key, number)
    kept = list(range(count))[-maxlen:]
    cosines = {i: torch.cosine_similarity(keys[i], query, 0).item() for i in kept}
    matches = store.search(query, k)
    assert (len(store), values(store)) == (len(kept), kept)
    assert [match.value for match in matches] == sorted(kept, key=cosines.get, reverse=True)[:k]
    for score, position, value in matches:
        assert (score, kept[position]) == (pytest.approx(cosines[value], abs=1e-6), value)


def test_ties_go_to_the_newest_and_extreme_keys_score_sanely():
    store = RetrievalStore()
    for name, key in {"old": EAST, "zero": [0, 0], "huge": [3e38, 0], "tiny": [-1e-40, 0]}.items():
        store.add(key, name)
    found = [(match.value, match.score) for match in store.search(EAST, 9)]
    assert found == [("huge", 1), ("old", 1), ("zero", 0), ("tiny", -1)]


def test_discarding_brings_back_what_a_staged_entry_pushed_out():
    store = RetrievalStore(maxlen=1)
    store.add(EAST, "east")
    store.stage((NORTH, "north"))
    assert (values(store), values(store, include_staged=False)) == (["north"], ["east"])
    assert store.search(NORTH, include_staged=False)[0].value == "east"
    assert store.nbytes_by_device() == {"cpu": 8 + 4 + 8 + 5}
    store.discard()
    assert (values(store), store.nbytes_by_device()) == (["east"], {"cpu": 8 + 4})


def test_a_reset_store_refuses_use_until_allocated():
    store = RetrievalStore()
    store.add(EAST, 1)
    store.reset()
    assert (store.resident, len(store), store.nbytes_by_device()) == (False, 0, {})
    for use in (store.view, lambda: store.search(EAST), lambda: store.add(EAST, 1)):
        with pytest.raises(Conflict, match="allocate"):
            use()
    store.allocate(2)
    store.add([1, 2, 3], 1)
    assert len(store) == 1


def test_inputs_are_copied_and_an_addition_copies_no_other_entry():
    store, key, value = RetrievalStore(), np.float32(EAST), torch.zeros(100)
    store.add(key, value)
    key += 5
    value += 1
    assert store.search(EAST)[0].score == 1 and not store.search(EAST)[0].value.any()
    before, seen = store.freeze(), set()
    store.nbytes_by_device(seen)
    store.add(NORTH, value)
    assert store.nbytes_by_device(seen) == {"cpu": 8 + 400}
    assert store.freeze().chunks[:2] == before.chunks


@pytest.mark.parametrize("bad", [[1, 2, 3], [], [EAST], [np.nan, 0], [1e99, 0], "key", None])
def test_a_bad_key_or_query_changes_nothing(bad):
    store = RetrievalStore()
    store.add(EAST, 1)
    with pytest.raises(InvalidInput, match="key"):
        store.add(bad, 2)
    with pytest.raises(InvalidInput, match="query"):
        store.search(bad)
    assert values(store) == [1]


def test_other_bad_arguments_are_refused():
    store = RetrievalStore()
    for call in (
        lambda: RetrievalStore(None),
        lambda: store.search(EAST, -1),
        lambda: store.stage("entry"),
        lambda: store.add(EAST, object()),
    ):
        with pytest.raises(InvalidInput):
            call()
    assert store.view() == []


def test_it_forks_rewinds_and_saves_with_its_state(tmp_path):
    state = State(seen=RetrievalStore(maxlen=2))
    for name, key in {"east": EAST, "north": NORTH, "west": WEST}.items():
        with state.turn():
            state.seen.stage((key, name))
    twin = state.fork()
    twin.rewind(1)
    assert (values(state.seen), values(twin.seen)) == (["north", "west"], ["east", "north"])
    state.save(tmp_path / "state")
    loaded = State(seen=RetrievalStore()).load(tmp_path / "state")
    assert loaded.seen.search(WEST, 2) == state.seen.search(WEST, 2)
    loaded.rewind(1)
    loaded.seen.add(WEST, "again")
    assert values(loaded.seen) == ["north", "again"]


def test_only_well_formed_entries_load():
    def is_valid(maxlen, *items):
        chunks = tuple(Blob.of(item, None) for item in items)
        return RetrievalStore().is_valid(Value({"maxlen": maxlen}, chunks))

    key = np.float32(EAST)
    assert is_valid(2, key, 1, key, 2)
    assert not is_valid(1, key, 1, key, 2) and not is_valid(None) and not is_valid(2, key)
    assert not is_valid(2, key, 1, key[:1], 2) and not is_valid(2, "key", 1)


class Notes(Model):
    def new_state(self, pool):
        return State(notes=RetrievalStore(maxlen=3))

    def turn(self, state, note):
        state.notes.add(*note)
        yield
        return [match.position for match in state.notes.search(EAST, 3)]


def test_in_an_engine_it_is_charged_bounded_and_resumed(tmp_path):
    with tenuto.Engine(Notes(), memory="1MiB", keep_turns=0, store=tmp_path) as engine:
        session = engine.session("notes")
        for number in range(20):
            session.send(([20 - number, 1], torch.zeros(25_000)))
        assert engine.stats().resident_bytes == 3 * (8 + 100_000)
        with pytest.raises(OverBudget):
            session.send((EAST, torch.zeros(1 << 20)))
    with tenuto.Engine(Notes(), store=tmp_path) as engine:
        assert engine.session("notes").send((EAST, "new")) == [2, 0, 1]
