import time
from itertools import islice

import pytest

import tenuto
from tenuto.store import Store, directory
from tenuto.store.backend import HEADS
from tests.store.support import watch, write


def test_a_page_reads_its_own_heads_and_new_ones_and_sees_other_writers(location):
    writer, loads = Store(location), []
    heads = {id: write(writer, id, None, b"x") for id in "abcdefghijkl"}
    write(writer, "b", None, b"x", tenant="other")
    reader = watch(Store(location), lambda name, _, call: loads.append(name == "load") or call())
    assert [each.id for each in reader.sessions("t")] == list(heads)

    write(writer, "ca", None, b"x")
    write(writer, "c", heads["c"], b"y")
    writer.delete("t", "d")
    loads.clear()
    listings = reader.listings("t", "b", 3)
    assert [next(listings)[1:3] for _ in range(3)] == [("c", 2), ("ca", 1), ("e", 1)]
    assert sum(loads) == 3
    assert [each.id for each in listings] == list("fghijkl")


def test_later_pages_do_not_list_every_head_again(location, monkeypatch):
    other, calls = Store(location), []
    for id in "acdeg":
        write(other, id, None, b"x")
    store = watch(Store(location), lambda name, arguments, call: calls.append(arguments) or call())

    def page(after):
        return "".join(each.id for each in islice(store.listings("t", after, 2), 2))

    assert page("") == "ac"
    write(store, "f", None, b"x")
    write(other, "b", None, b"x")
    other.delete("t", "d")
    assert [page("c"), page("f"), page("g")] == ["ef", "g", ""]
    assert calls.count((HEADS,)) == 1
    assert page("") == "ab"
    write(other, "bb", None, b"x")
    monkeypatch.setattr(directory, "PAGING_SECONDS", 0)
    assert page("b") == "bbc"


def test_pages_join_memory_and_the_store_and_pass_over_what_expired(
    tiny_model, folder, monkeypatch
):
    with tenuto.Engine(tiny_model, store=folder, durability="suspend", expire_after=100) as engine:
        now = time.time
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: now() - 1000)
            for id in ("a1", "a2", "a3"):
                engine.session(id).suspend()
        for id in "abcdefg":
            session = engine.session(id)
            if id in "bcf":
                session.suspend()
        pages = [engine.sessions(after=after, limit=3) for after in ("", "c", "f", "g")]
        assert ["".join(each.id for each in page) for page in pages] == ["abc", "def", "g", ""]
        assert [each for page in pages for each in page] == engine.sessions()
        for bad in ({"limit": 0}, {"limit": "3"}, {"after": 3}):
            with pytest.raises(tenuto.InvalidInput):
                engine.sessions(**bad)
