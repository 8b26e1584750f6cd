"""The front and two replicas over real sockets, with a plain hash in the place of Ray."""

import asyncio
import itertools
import json
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from types import SimpleNamespace
from urllib.parse import quote

import numpy as np
import openai
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import tenuto
from tenuto.ops import Model
from tenuto.serve import create_app, process
from tenuto.serve.cluster.front import Front
from tenuto.serve.cluster.listener import ReplicaListener
from tenuto.serve.cluster.spool import CHUNK_BYTES, SpoolMiddleware
from tenuto.serve.http.access import Access
from tenuto.serve.http.json_body import MAX_BODY_BYTES
from tenuto.serve.robot.codec import pack, unpack
from tenuto.state import LatentBuffer, State
from tests.client.support import Echo
from tests.cluster.support import Client, at_listener, eventually
from tests.serve.call import calling
from tests.serve.support import error_of, events, user

KEYS = ["ada-key", "bob-key"]
ENDLESS = {"content": "Go on.", "stream": True, "max_tokens": 30_000, "ignore_eos": True}


@contextmanager
def replicated(model, store, keys=None, **options):
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    engines = [tenuto.AsyncEngine(model, store=store, memory="256MiB") for _ in range(2)]
    listeners = []

    async def choose(key):
        return listeners[int(key, 16) % len(listeners)].address

    def run(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result()

    async def start():
        listeners.extend(
            ReplicaListener(create_app(each, api_keys=keys, **options), "127.0.0.1")
            for each in engines
        )
        return asyncio.create_task(server.serve([listener]))

    async def stop():
        server.stop()
        await serving
        for each in (front, *listeners, *engines):
            await each.close()
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()

    front, listener = Front(Access(keys, ()), choose), process.bind("127.0.0.1", 0)
    server, key = (
        process.EmbeddedServer(process.configure(SpoolMiddleware(front), 1)),
        keys and keys[0],
    )
    thread.start()
    serving = run(start())
    try:
        yield SimpleNamespace(
            http=Client(process.listen(listener), key),
            listeners=[at_listener(each.address, key) for each in listeners],
            total=lambda name: sum(getattr(run(each.stats()), name) for each in engines),
            turns=lambda: [run(each.stats()).turns for each in engines],
            close_listeners=lambda: [run(each.close()) for each in listeners],
            drain=lambda index: run(listeners[index].close(60)),
            forget=listeners.pop,
        )
    finally:
        run(stop())
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@pytest.fixture(scope="module")
def pair(long_model, tmp_path_factory):
    with replicated(long_model, tmp_path_factory.mktemp("shared"), KEYS) as pair:
        yield pair


@pytest.fixture
def client(pair):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{pair.http.base_url}/v1", api_key=KEYS[0], http_client=http)


def test_a_session_stays_on_the_replica_that_made_it_whatever_its_id(pair):
    ids = ["a/b", "50% 🎻", "a?b#c", "//x", "%2F", "a\nb", *"cdefgh", *[None] * 8]
    wakes, before = pair.total("wakes"), pair.turns()
    for id in ids:
        path = quote(pair.http.create(id), safe="")
        pair.http.turn(path, "One.").raise_for_status()
        twin = pair.http.call(f"/v1/sessions/{path}/fork")["id"]
        pair.http.turn(twin, "Two.").raise_for_status()
        assert pair.http.said(twin) == ["One.", "Two."] and pair.http.holds(path)
    assert pair.total("wakes") == wakes
    assert all(now > then for now, then in zip(pair.turns(), before, strict=True))


def test_a_chat_returns_to_its_prefix_and_chats_with_one_system_prompt_spread(pair, client):
    before = pair.turns()
    for number in range(8):
        messages = [{"role": "system", "content": "Be brief."}, *user(f"{number} " * 50)]
        first = client.chat.completions.create(model="m", messages=messages, max_tokens=2)
        messages += [{"role": "assistant", "content": "Yes."}, *user("And?")]
        second = client.chat.completions.create(model="m", messages=messages, max_tokens=2)
        assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens
    assert all(now > then for now, then in zip(pair.turns(), before, strict=True))


def test_the_limit_on_responses_counts_all_replicas(tiny_model, tmp_path):
    with replicated(tiny_model, tmp_path, max_responses=3) as two:
        ids = [
            each.call("/v1/responses", input="Hi", max_output_tokens=1)["id"]
            for each in two.listeners * 3
        ]
        kept = [two.http.get(f"/v1/responses/{id}").is_success for id in ids]
    assert kept == [False] * 3 + [True] * 3


def test_a_chain_of_responses_stays_on_one_replica(pair, client):
    wakes, options = pair.total("wakes"), {"model": "m", "max_output_tokens": 2}
    for number in range(8):
        first = client.responses.create(input=f"Chain {number}", **options)
        with client.responses.stream(input="And?", previous_response_id=first.id, **options) as s:
            second = list(s)[-1].response
        assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens
        assert client.responses.retrieve(second.id).previous_response_id == first.id
    assert pair.total("wakes") == wakes
    for listener in pair.listeners:  # Yet any replica can go on from it, until one deletes it.
        listener.call("/v1/responses", input="More.", previous_response_id=second.id, **options)
    client.responses.delete(second.id)
    assert [
        listener.get(f"/v1/responses/{second.id}").status_code for listener in pair.listeners
    ] == [404] * 2


def test_a_conversation_goes_to_its_sessions_replica(pair, client):
    wakes = pair.total("wakes")
    for _ in range(6):
        id = client.conversations.create(items=[{"role": "user", "content": "Hi"}]).id
        client.responses.create(input="And?", conversation={"id": id}, max_output_tokens=2)
        client.conversations.items.create(id, items=[{"role": "user", "content": "So?"}])
        pair.http.call(f"/v1/sessions/{id}/turns", max_tokens=1)
        assert pair.http.said(id) == ["Hi", "And?", "So?"]
    assert pair.total("wakes") == wakes


def test_a_stale_replica_catches_up_before_it_reads_even_in_mid_turn(pair):
    stale, fresh = pair.listeners
    stale.turn(stale.create("stale"), "One.").raise_for_status()
    with stale.stream("POST", "/v1/sessions/stale/turns", json=ENDLESS) as doomed:
        lines = doomed.iter_lines()
        assert "delta" in next(lines)
        fresh.turn("stale", "Two.").raise_for_status()
        (listed,) = stale.read("/v1/sessions?after=stal&limit=1")["data"]
        assert (listed["id"], listed["turns"], listed["resident"]) == ("stale", 2, False)
        assert stale.said("stale") == ["One.", "Two."]
        lines.close()
    eventually(lambda: not pair.total("running"))
    fresh.call("/v1/sessions/stale/rewind", to=1)
    assert stale.said(stale.call("/v1/sessions/stale/fork")["id"]) == ["One."]
    fresh.delete("/v1/sessions/stale").raise_for_status()
    assert stale.turn("stale", "Three.").status_code == 404


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_hangs_up_rolls_its_turn_back(pair, stream):
    id, rollbacks = pair.http.create(None), pair.total("rollbacks")
    with pair.http.unread(f"/v1/sessions/{id}/turns", ENDLESS | {"stream": stream}):
        eventually(lambda: pair.total("running"))
    eventually(lambda: pair.total("rollbacks") == rollbacks + 1 and not pair.total("running"))
    assert pair.http.said(id) == []


def test_snapshots_and_streams_pass_whole(pair):
    answer = pair.http.turn(pair.http.create("saved"), "x" * 2000, "long", stream=True)
    *pieces, last, done = events(answer)
    assert "".join(each["delta"] for each in pieces) == last["reply"]["text"] and done == "[DONE]"
    data = pair.http.get("/v1/sessions/saved/snapshot").raise_for_status().content
    for id, content in (("sized", data), ("chunked", iter([data[:100], data[100:]]))):
        pair.http.put(f"/v1/sessions/{id}/snapshot", content=content).raise_for_status()
        assert pair.http.said(id) == ["x" * 2000]
    assert pair.http.head("/healthz").status_code == 200


def test_keys_keep_tenants_apart_and_a_replica_admits_only_the_front(pair):
    url = pair.http.base_url
    pair.http.create("private")
    assert Client(url, KEYS[1]).get("/v1/sessions/private").status_code == 404
    assert error_of(Client(url, "wrong").post("/v1/sessions", json={}), 401)
    assert Client(url).get("/healthz").is_success
    direct = Client(pair.listeners[0].base_url, KEYS[0])
    assert error_of(direct.get("/v1/sessions"), 403)["code"] == "not_relayed"
    assert pair.http.get("/v1/sessions", headers={"X-Tenuto-Relay": "a,b,c"}).is_success
    with pytest.raises(InvalidStatus) as refused:
        connect(str(url).replace("http", "ws"), proxy=None)
    assert json.loads(refused.value.response.body)["error"]["code"] == "invalid_api_key"


@pytest.mark.parametrize("path", ["sessions", "responses", "chat/completions"])
def test_a_bad_body_gets_the_answer_of_one_server(pair, path):
    bodies = [b"{", b"[]", b"\xff", b"[" * 100_000, b'{"id": "\\ud800", "input": "\\ud800"}']
    bodies += [
        b'{"id": 1, "messages": [1], "previous_response_id": {}}',
        b" " * (MAX_BODY_BYTES + 1),
    ]
    for body in bodies:
        relayed, direct = (
            at.post(f"/v1/{path}", content=body) for at in (pair.http, pair.listeners[0])
        )
        assert relayed.is_client_error and relayed.json() == direct.json()


def test_a_replica_drains_its_own_requests_and_later_ones_wait_for_another(long_model, tmp_path):
    with replicated(long_model, tmp_path) as two, ThreadPoolExecutor() as pool:
        id = eventually(lambda: two.listeners[1].holds(id := two.http.create(None)) and id)
        with two.http.slow_turn(id, "One.") as finish:
            assert two.http.said(id) == []  # So the turn before it has arrived.
            draining = pool.submit(two.drain, 1)
            assert not wait([draining], 0.3).done and finish()["token_ids"]
        draining.result()
        later = pool.submit(two.http.turn, id, "Two.")
        assert not wait([later], 0.3).done
        two.forget(1)
        assert later.result().is_success and two.http.said(id) == ["One.", "Two."]


def test_an_upload_that_no_replica_reads_is_not_kept_in_memory():
    async def main():
        async def receive():
            if next(left) < 0:
                arrived.set()
                await asyncio.Future()
            return {"type": "http.request", "body": bytes(CHUNK_BYTES), "more_body": True}

        async def paused(scope, receive, send):
            await arrived.wait()
            assert tracemalloc.get_traced_memory()[1] < 8 * CHUNK_BYTES
            for _ in range(32):
                assert len((await receive())["body"]) == CHUNK_BYTES

        left, arrived = itertools.count(31, -1), asyncio.Event()
        await SpoolMiddleware(paused)({"type": "http"}, receive, None)

    tracemalloc.start()
    try:
        asyncio.run(main())
    finally:
        tracemalloc.stop()


def test_replicas_that_have_gone_are_a_503_and_host_names_are_still_checked(
    long_model, tmp_path, monkeypatch
):
    monkeypatch.setattr("tenuto.serve.cluster.front.WAIT_SECONDS", 0.2)
    with replicated(long_model, tmp_path) as pair:
        assert pair.http.get("/v1/models").is_success
        assert error_of(pair.http.get("/v1/models", headers={"Host": "other.example"}), 403)
        pair.close_listeners()
        assert error_of(pair.http.get("/v1/models"), 503)["code"] == "no_replica"


class Tally(Model):
    """A policy whose action is every reading so far."""

    def __init__(self):
        self.openpi_metadata = {"name": "tally"}

    def new_state(self, pool):
        return State(readings=LatentBuffer(maxlen=16))

    def turn(self, state, request):
        state.readings.append(request["reading"])
        return SimpleNamespace(actions=np.array(state.readings.view()))


@contextmanager
def robot_at(pair):
    with connect(str(pair.http.base_url).replace("http", "ws"), proxy=None) as socket:
        assert unpack(socket.recv()) == {"name": "tally"}

        def call(**request):
            socket.send(pack(request))
            answer = socket.recv()
            return answer if isinstance(answer, str) else np.frombuffer(unpack(answer)[b"data"])

        yield call


def test_a_client_streams_forks_and_adopts_across_replicas(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with (
        replicated(Echo(), tmp_path, KEYS) as pair,
        tenuto.Client(str(pair.http.base_url), api_key=KEYS[0]) as remote,
    ):
        for id in "abcdef":
            session = remote.session(id)
            with session.stream("count", ahead=3) as stream:
                assert [next(stream), next(stream)] == [1, 2]
                twin = session.fork(f"{id}'s twin")
                assert next(stream) == 3
            assert (session.view("log"), twin.view("log")) == ([0, 1, 2], [0, 1])
            assert twin.send(np.ones(2**20, np.uint8)).sum() == 2**20
            session.adopt(twin)
            assert (session.view("log"), session.view("last").size) == ([0, 1], 2**20)
        assert min(pair.turns()) > 0


def test_a_robot_comes_back_to_its_replica_where_a_rival_is_refused(tmp_path):
    with replicated(Tally(), tmp_path) as pair:
        for id in "abcdef":
            with robot_at(pair) as call:
                assert list(call(session_id=id, reading=1.0, image=np.zeros(2**20))) == [1]
            with robot_at(pair) as call:
                assert list(call(session_id=id, reading=2.0)) == [1, 2]
        assert pair.total("wakes") == 0 and min(pair.turns()) > 0

        with robot_at(pair) as call, robot_at(pair) as rival:
            assert list(call(session_id="a", reading=3.0)) == [1, 2, 3]
            assert "in use by another connection" in rival(session_id="a", reading=9.0)
            for id in "bcdef":  # On one socket, a new id is served where the socket is.
                assert list(call(session_id=id, reading=3.0)) == [1, 2, 3]
            assert call(endpoint="reset") == "reset successful"
            pair.close_listeners()
            with pytest.raises(ConnectionClosed, match="1012"):
                call(reading=4.0)


def test_a_realtime_call_goes_to_its_sessions_replica(long_model, tmp_path):
    with replicated(long_model, tmp_path) as pair:
        client = openai.OpenAI(base_url=f"{pair.http.base_url}/v1", api_key="unused")
        for id in "abcd" * 2:
            with calling(client, session=id) as call:
                call.write("Hello")
                assert call.respond(max_output_tokens=2, ignore_eos=True).usage.output_tokens == 2
            assert pair.http.get(f"/v1/sessions/{id}").json()["messages"][0]["content"] == "Hello"
        assert pair.total("wakes") == 0 and min(pair.turns()) > 0
        with pytest.raises(InvalidStatus) as refused, calling(client, intent="transcription"):
            pass
        assert b"intent is not supported" in refused.value.response.body
