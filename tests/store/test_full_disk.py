"""Cached prefixes and garbage give way to sessions."""

from itertools import count

import pytest

import tenuto
from tenuto.errors import InvalidInput, StoreError
from tenuto.store import Store, Unsettled
from tenuto.store.backend import PREFIXES
from tests.store.chats import TEXTS, say
from tests.store.small_disk import small_disk, used_by
from tests.store.support import contents, page, refs_of, write

DISK = 512 * 1024
CHUNK = 32 * 1024


def fill_with_prefixes(store):
    for number in range(2 * DISK // CHUNK):
        store.prefixes.put(bytes([number]) * 32, lambda number=number: page(number, CHUNK))


def fill_with_sessions(store):
    for number in count():
        try:
            write(store, str(number), None, page(number, CHUNK))
        except StoreError as error:
            assert not isinstance(error, Unsettled)
            return number
    return None


def test_prefixes_leave_part_of_the_disk_free_and_the_latest_stay(folder):
    with small_disk(folder, DISK):
        fill_with_prefixes(store := Store(folder))
    assert DISK / 2 < used_by(folder) < DISK
    assert bytes([2 * DISK // CHUNK - 1]) * 32 in store.prefixes


@pytest.mark.parametrize("is_quota", [False, True])
def test_sessions_get_the_whole_disk_whoever_filled_it_with_prefixes(folder, is_quota):
    with small_disk(folder, DISK, is_quota=is_quota):
        store = Store(folder)
        assert len(store.prefixes) == 0
        fill_with_prefixes(Store(folder))
        stored = fill_with_sessions(store)
    assert stored >= DISK // (CHUNK + 4096) - 1
    assert store.backend.names(PREFIXES) == []
    assert all(contents(store, str(n)) == [page(n, CHUNK)] for n in range(stored))


def test_deleting_on_a_full_disk_frees_space_though_a_prefix_shares_the_chunk(folder):
    with small_disk(folder, DISK):
        store = Store(folder)
        head = write(store, "a", None, page("a", CHUNK))
        store.prefixes.put(bytes(32), pytest.fail, refs_of(head)[0])
        fill_with_sessions(store)
        before = used_by(folder)
        Store(folder).delete("t", "a")
    assert before - used_by(folder) > CHUNK


def test_under_a_quota_a_session_reuses_the_space_of_its_old_turns(folder):
    with small_disk(folder, DISK, is_quota=True):
        store, head = Store(folder), None
        for turn in range(3 * DISK // CHUNK):
            head = write(store, "a", head, page(turn, CHUNK))
    assert contents(store, "a") == [page(turn, CHUNK)]


def test_durable_turns_go_on_after_stateless_chats_have_filled_the_disk(tiny_model, folder):
    with (
        small_disk(folder, DISK),
        tenuto.Engine(tiny_model, store=folder, memory="256KiB") as engine,
    ):
        for letter in "abcdefg":
            with engine.session() as chat:
                say(chat, letter * 400)
        assert engine.stats().stored_prefix_bytes > DISK / 2
        chat = engine.session("a")
        for text in TEXTS:
            say(chat, text)
    assert Store(folder).sessions()[0].turns == len(TEXTS)


@pytest.mark.parametrize(("bound", "pages"), [("1MiB", 13), (40_000, 4), (0, 0), ("0", 0)])
def test_prefix_disk_bounds_the_stored_prefixes(tiny_model, folder, bound, pages):
    for options in ({}, {"prefix_disk": bound}):
        with tenuto.Engine(tiny_model, store=folder, **options) as engine:
            say(engine.session(), "a" * 400)
    assert len(Store(folder).backend.names(PREFIXES)) == pages


@pytest.mark.parametrize("bound", [-1, "plenty", True])
def test_a_bad_prefix_disk_is_refused(tiny_model, bound):
    with pytest.raises(InvalidInput, match="prefix_disk"):
        tenuto.Engine(tiny_model, prefix_disk=bound)
