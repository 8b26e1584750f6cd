"""A bucket that is slow, throttled or configured elsewhere: SeaweedFS behind a relay."""

import os
import time

import pytest
import torch

import tenuto
from tenuto.errors import Conflict, CorruptSnapshot, StoreError
from tenuto.store import Store, collector, writer
from tenuto.store.backend import CHUNKS, HEADS
from tests.store.chats import OPTIONS
from tests.store.relay import STALL, relay_to
from tests.store.support import contents, flip, following, overwrite, page, write
from tests.store.test_whole_pages import ROWS, Rows


@pytest.fixture
def relay(bucket, monkeypatch):
    with relay_to(os.environ["AWS_ENDPOINT_URL"]) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", relay.url)
        yield relay


def once(method, area, answer):
    pending = [answer]
    return lambda verb, path: pending.pop() if pending and verb == method and area in path else None


@pytest.mark.parametrize(
    ("method", "area"), [("GET", "heads/"), ("PUT", "chunks/"), ("PUT", "heads/")]
)
def test_a_stalled_request_is_tried_again(bucket, relay, method, area, monkeypatch):
    monkeypatch.setenv("AWS_TIMEOUT", "1s")
    store = Store(bucket)
    relay.interfere, began = once(method, area, STALL), time.monotonic()
    write(store, "a", None, page(1))
    assert time.monotonic() - began < 25, "AWS_TIMEOUT was ignored"
    assert sum(verb == method and area in path for verb, path in relay.requests) >= 2
    assert contents(store, "a") == [page(1)]


def test_it_outlasts_a_slow_down(bucket, relay):
    store, until = Store(bucket), time.monotonic() + 2
    relay.interfere = lambda method, path: 503 if time.monotonic() < until else None
    write(store, "a", None, page(1))
    assert contents(store, "a") == [page(1)]


def test_a_server_may_allow_one_write_a_second_to_a_key(bucket, relay):
    written = {}

    def throttle(method, path):
        if method == "PUT":
            if time.monotonic() - written.get(path, 0) < 1:
                return 429
            written[path] = time.monotonic()
        return None

    relay.interfere, store = throttle, Store(bucket)
    write(store, "a", write(store, "a", None, page(1)), page(2))
    assert contents(store, "a") == [page(2)]


def test_a_profile_gives_the_key_region_and_endpoint(bucket, s3_environment, tmp_path, monkeypatch):
    write(Store(bucket), "a", None, page(1))
    (tmp_path / "config").write_text(
        f"[profile work]\nregion = us-east-1\nendpoint_url = {s3_environment['AWS_ENDPOINT_URL']}\n"
    )
    (tmp_path / "credentials").write_text(
        "[work]\naws_access_key_id = test\naws_secret_access_key = test-secret\n"
        "[wrong]\naws_access_key_id = test\naws_secret_access_key = other\n"
    )
    for name in ("ENDPOINT_URL", "REGION", "ACCESS_KEY_ID", "SECRET_ACCESS_KEY"):
        monkeypatch.delenv(f"AWS_{name}")
    # Were the profile ignored, no request may leave this machine.
    monkeypatch.setenv("AWS_PROXY_URL", s3_environment["AWS_ENDPOINT_URL"])
    monkeypatch.setenv("AWS_PROXY_EXCLUDES", "127.0.0.1")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_PROFILE", "work")
    assert contents(Store(bucket), "a") == [page(1)]
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_environment["AWS_ENDPOINT_URL"])
    for profile, cause in (("wrong", "403"), ("misspelt", "misspelt")):
        monkeypatch.setenv("AWS_PROFILE", profile)
        with pytest.raises(StoreError, match=cause):
            Store(bucket)


def test_pages_are_written_and_read_side_by_side(bucket, relay):
    relay.delay = 0.1
    with tenuto.Engine(Rows(), store=bucket) as engine:
        engine.session("a").send(ROWS)
    with tenuto.Engine(Rows(), store=bucket) as engine:
        assert torch.equal(engine.session("a").send(), ROWS)
    assert min(relay.most_at_once["PUT"], relay.most_at_once["GET"]) > 8


@pytest.mark.parametrize("damage", [flip, lambda data: flip(data, 20), lambda data: data[:-1]])
def test_a_damaged_whole_page_is_refused(bucket, damage):
    with tenuto.Engine(Rows(), store=bucket) as engine:
        engine.session("a").send(ROWS[:, :32])
    store = Store(bucket)
    overwrite(store, CHUNKS, store.backend.names(CHUNKS)[0], damage)
    with tenuto.Engine(Rows(), store=bucket) as engine, pytest.raises(CorruptSnapshot):
        engine.session("a").send()


def test_prefixes_move_side_by_side(tiny_model, bucket, relay):
    relay.delay, replies = 0.1, []
    for _ in range(2):
        with tenuto.Engine(tiny_model, store=bucket) as engine, engine.session() as chat:
            replies.append(chat.send("a" * 16 * 32, **OPTIONS))
    assert replies[1].usage.cached_tokens == 16 * 32
    assert replies[1].logprobs == replies[0].logprobs
    assert min(relay.most_at_once["PUT"], relay.most_at_once["GET"]) > 4


def all_heads(store):
    """Tombstones too."""
    return [entry.name for entry, _ in store.backend._list(HEADS)]


@pytest.fixture
def aged(monkeypatch):
    monkeypatch.setattr(collector, "TOMBSTONE_SECONDS", -10)


def deleted(store, id):
    write(store, id, None, b"x")
    store.delete("t", id)


def test_a_tombstone_is_collected_once_it_is_old(bucket, request):
    store = Store(bucket)
    deleted(store, "a")
    write(store, "b", None, b"y")
    store.gc()
    assert len(all_heads(store)) == 2
    request.getfixturevalue("aged")
    store.gc()
    assert (len(all_heads(store)), contents(store, "b")) == (1, [b"y"])


def test_a_session_made_again_as_its_tombstone_goes_survives(bucket, aged, monkeypatch):
    store, other = Store(bucket), Store(bucket)
    deleted(store, "a")
    delete_if = store.backend._delete_if

    def late(path, tag):
        if path.startswith(HEADS):
            write(other, "a", None, page(1))
        return delete_if(path, tag)

    monkeypatch.setattr(store.backend, "_delete_if", late)
    store.gc()
    assert contents(store, "a") == [page(1)]


def test_a_write_that_began_on_a_tombstone_lands_once_that_is_gone(bucket, aged):
    store = Store(bucket)
    deleted(store, "a")
    with store.writing("t", "a", None) as slow:
        manifest = following(None, [slow.add(lambda: page(1))])
        Store(bucket).gc()
        assert all_heads(store) == []
        slow.commit(manifest)
    assert contents(store, "a") == [page(1)]


def test_a_stalled_creation_stays_shut_out_once_its_tombstone_is_gone(bucket, aged, monkeypatch):
    for module in (collector, writer):
        monkeypatch.setattr(module, "CLAIM_SECONDS", -10)
    store = Store(bucket)
    store.backend.batch_bytes = 1
    with store.writing("t", "a", None) as stalled:
        manifest = following(None, [stalled.add(lambda: page(1))])
        assert Store(bucket).gc().chunks_removed == 1
        assert all_heads(store) == []
        with pytest.raises(Conflict):
            stalled.commit(manifest)
    assert store.read("t", "a") is None


def test_tombstones_stay_on_a_server_that_ignores_the_condition(bucket, aged):
    store = Store(bucket)
    deleted(store, "a")
    events = store.backend.client.meta.events
    events.register(
        "before-sign.s3.DeleteObject", lambda request, **_: request.headers.__delitem__("If-Match")
    )
    store.gc()
    assert len(all_heads(store)) == 1
