"""The robot endpoint over real sockets, with the real client."""

import asyncio
import runpy
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
import uvicorn
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

import tenuto
from tenuto.models.dreamzero import sampling
from tenuto.serve import create_app
from tenuto.serve.robot import openpi
from tests.dreamzero.test_state import at_dit_pass, fail, play
from tests.dreamzero.vectors import JOINTS, LEFT, RIGHT, WRIST, assert_within
from tests.serve.process import Server

wire = pytest.importorskip("openpi_client.msgpack_numpy")
Client = pytest.importorskip("openpi_client.websocket_client_policy").WebsocketClientPolicy

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:openpi_client")


@contextmanager
def robot_at(url):
    client = Client(url.replace("http", "ws"))
    try:
        yield client
    finally:
        client._ws.close()


def exchange(client, frame):
    """For what `infer` cannot send, or would take for an error."""
    client._ws.send(frame)
    return client._ws.recv()


def reset(client, **fields):
    assert exchange(client, wire.packb({"endpoint": "reset", **fields})) == "reset successful"


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture(scope="module")
def server(vectors):
    with Server(vectors.checkpoint, "--prompts", vectors.prompts) as server:
        yield server
        assert server.stop() == 0
        assert "Traceback" not in server.log


@contextmanager
def serving(model, **options):
    """A server in this process, whose model a test can hold up or break."""
    engine = tenuto.AsyncEngine(model, **options)
    server = uvicorn.Server(uvicorn.Config(create_app(engine), log_config=None, lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            yield SimpleNamespace(url=url, engine=engine._engine)
        finally:
            server.should_exit = True
            thread.join()
            asyncio.run(engine.close())


@pytest.fixture(scope="module")
def alone(vectors, quick_model):
    return play(tenuto.Engine(quick_model).session(), vectors, range(4))


def infer(client, vectors, index, **changes):
    return client.infer(vectors.observation(index, **changes)).tolist()


def test_the_episode_through_the_real_client_matches_upstream(vectors, server):
    with robot_at(server.url) as client:
        greeting = wire.unpackb(bytes.fromhex(vectors.wire["greeting_hex"]))
        assert client.get_server_metadata() == greeting
        for index, message in enumerate(vectors.messages):
            if message["endpoint"] == "reset":
                request = bytes.fromhex(vectors.wire["reset_request_hex"])
                assert exchange(client, request) == vectors.wire["reset_reply_text"]
                continue
            fields = {name: message[name] for name in ("endpoint", "session_id")}
            assert_within(
                client.infer(vectors.observation(index, **fields)), vectors.actions(index)
            )
    assert server.http.get("/v1/sessions/two").json()["turns"] == 3


def test_four_robots_with_no_ids_each_get_what_they_get_alone(vectors, server):
    def drive(run):
        with robot_at(server.url + "/any/path") as client:
            for index in run:
                assert_within(client.infer(vectors.observation(index)), vectors.actions(index))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(drive, [(0, 1), (0, 1, 2), (9, 10), (11, 12)]))


def test_a_bad_message_gets_an_error_that_names_the_field_and_the_session_goes_on(vectors, server):
    good = vectors.observation(1)
    bad = [
        (WRIST, {key: value for key, value in good.items() if key != WRIST}),
        (LEFT, good | {LEFT: good[LEFT][:, :90]}),
        (RIGHT, good | {RIGHT: good[RIGHT].astype(np.float32)}),
        (RIGHT, good | {RIGHT: wire.pack_array(good[RIGHT]) | {b"data": b"cut short"}}),
        (JOINTS, good | {JOINTS: np.full(7, np.nan)}),
        ("session_id", good | {"session_id": 7}),
        ("endpoint", good | {"endpoint": "rest"}),
    ]
    with robot_at(server.url) as client:
        client.infer(vectors.observation(0))
        for field, message in bad:
            with pytest.raises(RuntimeError, match=f"invalid_input: {field}"):
                client.infer(message)
        for frame in (b"\xc1", wire.packb(good)[:-9], "hello"):
            assert exchange(client, frame).startswith("invalid_input: the message")
        assert_within(client.infer(good), vectors.actions(1))


def test_an_id_belongs_to_one_connection_and_outlives_it(vectors, quick_model, alone, monkeypatch):
    with serving(quick_model) as server, robot_at(server.url) as second:
        with robot_at(server.url) as first, monkeypatch.context() as patch:
            patch.setattr(openpi, "HANDOVER_SECONDS", 0.05)
            infer(first, vectors, 0, session_id="arm")
            with pytest.raises(RuntimeError, match="conflict: session_id 'arm' is in use"):
                infer(second, vectors, 9, session_id="arm")
            assert infer(first, vectors, 1) == alone[1]  # No id means the last one used.
        assert infer(second, vectors, 2, session_id="arm") == alone[2]
        assert infer(second, vectors, 0, session_id="other") == alone[0]
        assert infer(second, vectors, 3, session_id="arm") == alone[3]


@pytest.mark.parametrize("naming", [{}, {"session_id": "arm"}], ids=["its own", "named"])
def test_a_refused_message_with_another_id_leaves_the_robot_in_its_session(
    vectors, quick_model, alone, naming
):
    with serving(quick_model) as server, robot_at(server.url) as client:
        infer(client, vectors, 0, **naming)
        with pytest.raises(RuntimeError, match=LEFT):
            client.infer({"session_id": "other"})
        assert infer(client, vectors, 1) == alone[1]
        with robot_at(server.url) as second:
            assert infer(second, vectors, 0, session_id="other") == alone[0]


def test_a_robot_that_leaves_at_any_step_changes_nothing(vectors, quick_model, alone):
    with serving(quick_model) as server:
        with robot_at(server.url) as client:
            infer(client, vectors, 0, session_id="arm")
        before = server.engine.stats().resident_bytes
        for number in range(6):

            def leave(number=number):
                client._ws.close()
                eventually(lambda: server.engine.stats().rollbacks == number + 1)

            with robot_at(server.url) as client, at_dit_pass(quick_model, number, leave):
                with pytest.raises(ConnectionClosed):
                    infer(client, vectors, 3, session_id="arm")
                eventually(lambda: server.engine.stats().resident_bytes == before)
        with robot_at(server.url) as client:
            assert infer(client, vectors, 1, session_id="arm") == alone[1]


def test_a_call_whose_robot_left_while_it_was_being_stored_is_undone(
    vectors, quick_model, alone, tmp_path, monkeypatch
):
    with serving(quick_model, store=tmp_path) as server:
        residency = server.engine._runtime.residency
        replace = residency.replace

        def leave_then_write(*arguments):
            monkeypatch.undo()
            client._ws.close()
            replace(*arguments)

        with robot_at(server.url) as client:
            infer(client, vectors, 0, session_id="arm")
            monkeypatch.setattr(residency, "replace", leave_then_write)
            with pytest.raises(ConnectionClosed):
                infer(client, vectors, 3)
        with robot_at(server.url) as client:
            assert infer(client, vectors, 1, session_id="arm") == alone[1]
        assert server.engine.stats().turns == 3


def test_a_failure_in_the_model_is_an_error_and_the_session_goes_on(vectors, quick_model, alone):
    with serving(quick_model) as server, robot_at(server.url) as client:
        infer(client, vectors, 0)
        with at_dit_pass(quick_model, 3, fail), pytest.raises(RuntimeError, match="internal_error"):
            infer(client, vectors, 3)
        assert infer(client, vectors, 1) == alone[1]


def test_pings_greetings_and_health_are_answered_during_a_step(vectors, quick_model, alone):
    answered = []

    def probe():  # The step lasts until all three have their answers.
        answered.append(client._ws.ping().wait(10))
        with robot_at(server.url) as other:
            answered.append(other.get_server_metadata()["needs_session_id"])
        answered.append(httpx.get(server.url + "/healthz", trust_env=False).is_success)

    with (
        serving(quick_model) as server,
        robot_at(server.url) as client,
        at_dit_pass(quick_model, 2, probe),
    ):
        assert infer(client, vectors, 0) == alone[0]
    assert answered == [True] * 3


def test_finished_episodes_give_back_all_that_they_held(vectors, quick_model, monkeypatch):
    monkeypatch.setattr(openpi, "GRACE_SECONDS", 0.3)
    monkeypatch.setattr(sampling, "STEPS", 1)  # A call holds as much with one step as with 16.
    monkeypatch.setitem(sampling._MASKS, "mask5", (0,))
    (first,) = play(tenuto.Engine(quick_model).session(), vectors, [0])
    with serving(quick_model, memory="512KiB") as server:
        for episode in range(0, 100, 4):
            with robot_at(server.url) as client:
                assert infer(client, vectors, 0) == first
                for id in range(episode + 1, episode + 4):
                    assert infer(client, vectors, 0, session_id=str(id)) == first
                    if id % 4 == 1:
                        reset(client)
        eventually(lambda: not server.engine.sessions())
        stats = server.engine.stats()
        assert (stats.resident_bytes, stats.resident_sessions) == (0, 0)

        with robot_at(server.url) as client:
            with pytest.raises(RuntimeError, match="not_found: session_id '3' has lost"):
                infer(client, vectors, 1, session_id="3")
            assert infer(client, vectors, 0, session_id="3") == first


@pytest.mark.parametrize("kept_by", ["store", "program"])
def test_a_stored_or_borrowed_session_is_suspended_instead(
    vectors, quick_model, alone, tmp_path, monkeypatch, kept_by
):
    monkeypatch.setattr(openpi, "GRACE_SECONDS", 0)
    with serving(quick_model, store=tmp_path if kept_by == "store" else None) as server:
        if kept_by == "program":
            server.engine.session("arm")
        for index in range(2):
            with robot_at(server.url) as client:
                assert infer(client, vectors, index, session_id="arm") == alone[index]
            eventually(lambda: server.engine.stats().resident_bytes == 0)


@pytest.mark.parametrize("connected", [True, False], ids=["connected", "away"])
def test_a_robot_whose_session_was_deleted_is_told_unless_it_resets(
    vectors, quick_model, alone, connected
):
    def lose_session():
        if not connected:
            infer(client, vectors, 0, session_id="elsewhere")
        server.engine.session("arm", create=False).delete()

    with serving(quick_model) as server, robot_at(server.url) as client:
        infer(client, vectors, 0, session_id="arm")
        lose_session()
        with pytest.raises(RuntimeError, match="not_found"):
            infer(client, vectors, 1, session_id="arm")
        assert infer(client, vectors, 0, session_id="arm") == alone[0]
        lose_session()
        reset(client, session_id="arm")
        assert infer(client, vectors, 0) == alone[0]


@pytest.mark.parametrize("robot_returns", [False, True])
@pytest.mark.parametrize("change", ["continued", "replaced"])
def test_a_session_that_a_program_took_over_is_not_deleted(
    vectors, quick_model, alone, monkeypatch, change, robot_returns
):
    with serving(quick_model) as server:
        with robot_at(server.url) as client:
            infer(client, vectors, 0, session_id="arm")
            monkeypatch.setattr(openpi, "GRACE_SECONDS", 60 if robot_returns else 0)
            if robot_returns:
                reset(client, session_id="elsewhere")
            arm = server.engine.session("arm")
            if change == "replaced":
                backup = arm.fork()
                arm.delete()
                arm = backup.fork("arm")
                backup.delete()
            play(arm, vectors, [1])
            if robot_returns:
                assert infer(client, vectors, 2, session_id="arm") == alone[2]
                monkeypatch.setattr(openpi, "GRACE_SECONDS", 0)
        eventually(lambda: server.engine.stats().resident_bytes == 0)
        assert server.engine.session("arm", create=False).turns == 2 + robot_returns


def test_a_model_that_is_no_robot_policy_says_so(request):
    tracker = runpy.run_path(request.config.rootpath / "examples" / "own_model.py")["Tracker"]
    with (
        serving(tracker()) as server,
        connect(server.url.replace("http", "ws")) as websocket,
        pytest.raises(ConnectionClosed, match="not a robot policy"),
    ):
        websocket.recv()
