import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tenuto import ContextOverflow, InvalidInput, OverBudget
from tenuto.memory.budget import parse_size
from tenuto.memory.sequence import SequenceDescriptor
from tenuto.state import CacheGroup, PagedKV, PagePool, State
from tenuto.state.base import Value

GROUP = CacheGroup(layers=2, heads=2, head_dim=6)


def rows(numbers, layers=2):
    """Keys that spell `numbers`, and values that are their negatives."""
    keys = torch.tensor(list(numbers), dtype=torch.float32).view(1, -1, 1, 1)
    keys = keys.expand(layers, -1, 2, 6)
    return keys, -keys


def spelt(kv, layer=1, **options):
    keys, values = kv.view(**options)[layer]
    assert torch.equal(keys, -values)
    return keys[:, 1, 5].int().tolist()


def fork(kv):
    twin = PagedKV(kv.pool)
    twin.thaw(kv.freeze())
    return twin


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 3), st.integers(0, 70)), max_size=25))
def test_forks_that_grow_and_shrink_at_both_ends_behave_as_lists(steps):
    pool, fresh = PagePool(GROUP, memory="4MiB"), iter(range(10**6))
    caches = [(PagedKV(pool), [])]
    for action, which, size in steps:
        kv, expected = caches[which % len(caches)]
        if action <= 1:
            expected += (new := [next(fresh) for _ in range(size)])
            kv.stage(rows(new))
        elif action == 2:
            kv.truncate(min(size, len(expected)))
            del expected[size:]
        elif action == 3:
            kv.drop_front(min(size, len(expected)))
            del expected[:size]
        elif action == 4:
            caches.append((fork(kv), expected.copy()))
        else:
            kv.stage(rows([-1] * size))
            kv.discard()
        kv.commit()
        for kv, expected in caches:
            assert (spelt(kv), len(kv)) == (expected, len(expected))
            assert kv.is_valid(kv.freeze())
        pool.audit()
    for kv, _ in caches:
        kv.reset()
    assert pool.held_pages == pool.budget.resident == 0


def test_cutting_a_sequence_frees_only_what_no_fork_holds():
    kv = PagedKV(pool := PagePool(GROUP))
    kv.commit(rows(range(64)))
    twin = fork(kv)
    kv.commit(rows(range(64, 100)))
    assert pool.held_pages == 4
    kv.truncate(37)
    kv.commit()
    assert pool.held_pages == 2
    kv.commit(rows([7]))
    assert (spelt(kv), spelt(twin)) == ([*range(37), 7], list(range(64)))


def test_appending_past_every_holder_copies_nothing():
    kv = PagedKV(pool := PagePool(GROUP))
    kv.commit(rows(range(10)))
    twin = fork(kv)
    kv.stage(rows(range(5)))
    kv.discard()
    twin.commit(rows(range(5)))
    assert pool.held_pages == 1
    kv.commit(rows(range(5)))
    assert pool.held_pages == 2


def test_a_windowed_group_frees_its_own_pages_and_refuses_a_cut_behind_them():
    local = CacheGroup(layers=1, heads=2, head_dim=6, window=8)
    kv = PagedKV(PagePool(GROUP, local))
    kv.commit(rows(range(100), layers=3))
    assert [len(ids) for ids in kv.sequence.block_ids()] == [4, 2]
    assert (spelt(kv, 0), spelt(kv, 2)) == (list(range(100)), list(range(92, 100)))
    with pytest.raises(InvalidInput, match="window"):
        kv.truncate(40)
    kv.truncate(80)
    assert spelt(kv, 2) == list(range(72, 80))


def test_a_placeholder_says_what_would_fit_without_allocating():
    pool = PagePool(GROUP, CacheGroup(4, 2, 64))
    sequence = SequenceDescriptor(pool)
    needed = sequence.bytes_needed(65)
    assert pool.budget.resident == 0
    sequence.reserve(65)
    assert (pool.budget.resident, sequence.seen, sequence.in_flight) == (needed, 0, 65)
    sequence.advance()
    assert (sequence.seen, sequence.in_flight) == (65, 0)


@pytest.mark.parametrize(
    ("bad", "error"),
    [
        (rows(range(100)), OverBudget),
        (rows(range(500)), ContextOverflow),
        (rows(range(3), layers=1), InvalidInput),
        ((torch.zeros(2, 3, 2, 6), torch.zeros(2, 3, 2, 5)), InvalidInput),
        (7, InvalidInput),
    ],
)
def test_a_refused_append_changes_nothing(bad, error):
    kv = PagedKV(pool := PagePool(GROUP, memory=3 * GROUP.page_bytes), max_context=400)
    kv.stage(rows(range(10)))
    with pytest.raises(error) as caught:
        kv.stage(bad)
    del caught
    assert (spelt(kv), spelt(kv, include_staged=False)) == (list(range(10)), [])
    assert pool.held_pages == 1


def test_a_description_that_claims_rows_it_lacks_is_not_valid():
    kv = PagedKV(PagePool(GROUP))
    kv.commit(rows(range(40)))
    meta, spans = kv.freeze()
    for change in ({"seen": 41}, {"seen": 72}, {"pages": [1]}, {"pages": []}, {"start": "0"}):
        assert not kv.is_valid(Value(meta | change, spans))


def test_the_pool_takes_memory_only_when_touched_and_gives_it_back():
    def resident():
        return psutil.Process().memory_info().rss / 2**20

    before = resident()
    pool = PagePool(CacheGroup(32, 8, 32), memory="16GiB")  # 2 MiB a page
    sequence = SequenceDescriptor(pool)
    sequence.reserve(32 * 50)
    pool.arenas[0].keys[:50] = pool.arenas[0].values[:50] = 1
    assert 90 < resident() - before < 115
    sequence.truncate(0)
    pool.trim()
    assert resident() - before < 15


def test_sizes_read_as_people_write_them():
    sizes = {"2GiB": 2**31, "1.5 mb": 1_500_000, "512k": 512_000, " 100 B": 100, 7: 7}
    assert {text: parse_size(text) for text in sizes} == sizes
    for bad in ("", "lots", "-1GiB", "0", 0, True, None):
        with pytest.raises(InvalidInput, match="2GiB"):
            parse_size(bad)


@pytest.mark.parametrize("verb", ["truncate", "drop_front"])
def test_a_count_of_tokens_is_any_kind_of_integer_and_nothing_else(verb, tmp_path):
    state = State(kv=PagedKV(PagePool(GROUP)))
    state.kv.commit(rows(range(4)))
    for bad in (1.5, -1, "2"):
        with pytest.raises(InvalidInput, match="integer"):
            getattr(state.kv, verb)(bad)
    assert spelt(state.kv) == [0, 1, 2, 3]
    with state.turn():
        getattr(state.kv, verb)(np.int64(2))
    state.save(tmp_path / "state")
    assert len(state.load(tmp_path / "state").kv) == 2


def test_rewinding_past_a_move_to_another_pool_reads_the_first_again():
    state = State(kv=PagedKV(PagePool(GROUP)))
    state.kv.commit(rows([7, 8]))
    with state.turn():
        state.kv.allocate(PagePool(GROUP))
    state.rewind()
    assert spelt(state.kv) == [7, 8]
