import pytest

from tenuto.errors import StoreError
from tenuto.store import Store
from tenuto.store.backend import PREFIXES
from tests.store.support import flip, overwrite, page, refs_of, watch, write

SIZE = 5000


def key(number):
    return bytes([number]) * 32


def put(store, *numbers):
    for number in numbers:
        store.prefixes.put(key(number), lambda number=number: page(number, SIZE))


def held(store):
    return [number for number in range(10) if key(number) in store.prefixes]


def test_the_least_recently_used_prefix_goes_first(location):
    store = Store(location, prefix_bytes=3 * SIZE)
    put(store, 1, 2, 3)
    assert store.prefixes.get(key(1)) == page(1, SIZE)
    put(store, 4)
    assert held(store) == held(Store(location)) == [1, 3, 4]
    assert store.prefixes.nbytes == 3 * SIZE
    assert store.prefixes.get(key(2)) is None


def test_the_order_of_use_survives_a_restart(folder):
    store = Store(folder)
    put(store, 1, 2, 3)
    store.prefixes.get(key(1))
    assert held(Store(folder, prefix_bytes=2 * SIZE)) == [1, 3]
    assert len(store.backend.names(PREFIXES)) == 2


def test_a_collection_bounds_what_several_processes_added(location):
    first, second = (Store(location, prefix_bytes=3 * SIZE) for _ in range(2))
    assert held(first) == held(second) == []
    put(first, 1, 2, 3)
    put(second, 3, 4, 5)
    first.gc()
    assert len(held(first)) == len(first.backend.names(PREFIXES)) == 3


def test_a_stored_chunk_is_not_encoded_again_and_outlives_its_session(location):
    store = Store(location)
    (ref,) = refs_of(write(store, "a", None, page(1)))
    store.prefixes.put(key(1), pytest.fail, ref)
    store.delete("t", "a")
    assert store.gc().chunks_removed == 1
    store.prefixes.put(key(2), lambda: page(1), ref)
    assert store.prefixes.get(key(1)) == store.prefixes.get(key(2)) == page(1)


@pytest.mark.parametrize("damage", [flip, lambda data: data[:10], lambda data: None])
def test_a_damaged_prefix_is_a_miss_and_can_be_put_again(location, damage):
    store = Store(location)
    put(store, 1)
    overwrite(store, PREFIXES, *store.backend.names(PREFIXES), damage)
    assert store.prefixes.get(key(1)) is None
    assert (held(store), store.prefixes.nbytes) == ([], 0)
    put(store, 1)
    assert store.prefixes.get(key(1)) == page(1, SIZE)


def test_a_failing_disk_only_loses_prefixes(folder):
    def full(name, _, call):
        if name == "put":
            raise StoreError("full")
        return call()

    store = watch(Store(folder), full)
    put(store, 1)
    assert held(store) == []
