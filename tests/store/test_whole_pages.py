"""Full pages are read from a folder straight into the pool."""

import threading

import pytest
import torch

import tenuto
from tenuto.errors import CorruptSnapshot
from tenuto.ops import Model
from tenuto.state import CacheGroup, PagedKV, State
from tests.store.support import watch

# Two groups whose pages have one size, and enough of them for two threads.
GROUP = CacheGroup(1, 8, 64)
ROWS = torch.randn(4, 20 * 32 + 5, 8, 64, generator=torch.Generator().manual_seed(0))


class Rows(Model):
    cache_groups = (GROUP, GROUP)

    def new_state(self, pool):
        return State(kv=PagedKV(pool))

    def turn(self, state, rows):
        yield
        if rows is not None:
            state.kv.stage((rows[:2], rows[2:]))
        return torch.stack([layer[part] for part in (0, 1) for layer in state.kv.view()])


@pytest.fixture
def stored(folder):
    with tenuto.Engine(Rows(), store=folder) as engine:
        engine.session("a").send(ROWS)
    return folder


def test_every_row_comes_back_in_a_budget_with_no_page_to_spare(stored):
    threads = threading.active_count()
    with tenuto.Engine(Rows(), store=stored, memory=42 * GROUP.page_bytes) as engine:
        assert torch.equal(engine.session("a").send(), ROWS)
    assert threading.active_count() == threads


def test_a_thread_that_outlives_the_main_one_still_wakes_a_session(stored, monkeypatch):
    with tenuto.Engine(Rows(), store=stored) as engine:
        monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
        assert torch.equal(engine.session("a").send(), ROWS)


@pytest.mark.parametrize("read", ["fill", "stream"])
def test_the_health_check_would_see_the_read_hang(stored, read):
    waited = []

    def note(name, _, call):
        if name == read:
            waited.append(store.waits.longest)
        return call()

    with tenuto.Engine(Rows(), store=stored) as engine:
        store = watch(engine._runtime.storage.open(), note)
        engine.session("a").send()
    assert waited and all(waited)


DAMAGE = {
    "header": (lambda data: data[:20] + b"?" + data[21:], "checksum"),
    "rows": (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
    "longer": (lambda data: data + b"\0", "checksum"),
    "shorter": (lambda data: data[:-1], "truncated"),
}


@pytest.mark.parametrize("how", DAMAGE)
def test_a_damaged_page_is_refused_and_holds_no_memory(stored, how):
    change, cause = DAMAGE[how]
    path = next(
        path
        for path in (stored / "chunks").iterdir()
        if rb"\"group\":0,\"rows\":[0,32]" in path.read_bytes()[:100]
    )
    path.write_bytes(change(path.read_bytes()))
    with tenuto.Engine(Rows(), store=stored) as engine:
        with pytest.raises(CorruptSnapshot, match=cause):
            engine.session("a").send()
        assert engine.stats().resident_bytes == 0
