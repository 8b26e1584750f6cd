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
from tenuto.models import dreamzero
from tenuto.models.dreamzero import sampling
from tenuto.serve import create_app
from tenuto.serve.robot import episodes, leases
from tests.dreamzero.checkpoints import JOINTS, LEFT, RIGHT, WRIST, observe
from tests.dreamzero.test_state import at_dit_pass, fail, play
from tests.dreamzero.vectors import assert_within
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


@contextmanager
def serving(model, app_options=None, **options):
    """A server in this process, whose model a test can hold up or break."""
    engine = tenuto.AsyncEngine(model, **options)
    app = create_app(engine, **app_options or {})
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off"))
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
def alone(quick_model):
    return play(tenuto.Engine(quick_model).session(), range(4))


def infer(client, index, **changes):
    return client.infer(observe(index, **changes)).tolist()


def test_the_episode_through_the_real_client_matches_upstream(vectors):
    model = dreamzero.load(vectors.checkpoint, prompts=vectors.prompts)
    with serving(model) as server, robot_at(server.url) as client:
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
        assert server.engine.session("two").turns == 3


def test_the_command_tells_a_robot_that_a_crash_lost_its_episode(checkpoint, quick_model, alone):
    with Server(checkpoint, "--schedule", "mask5") as crashed, robot_at(crashed.url) as client:
        assert infer(client, 0, session_id="arm") == alone[0]
        crashed.process.kill()
    path = episodes.default_path(httpx.URL(crashed.url).port)
    with serving(quick_model, {"episodes": path}) as server, robot_at(server.url) as client:
        with pytest.raises(RuntimeError, match=r"not_found: session_id 'arm' .* a restart"):
            infer(client, 1, session_id="arm")
        assert infer(client, 0, session_id="arm") == alone[0]


def test_a_robot_is_told_of_turns_that_a_restart_lost_from_a_store(quick_model, alone, tmp_path):
    def restarted():
        return serving(quick_model, {"episodes": tmp_path / "episodes"}, store=tmp_path / "store")

    with restarted() as server, robot_at(server.url) as client:
        for call in range(2):
            infer(client, call, session_id="arm")
        server.engine.session("arm").rewind()  # As if the last turn had not reached the store.
    with restarted() as server, robot_at(server.url) as client:
        with pytest.raises(RuntimeError, match="has lost its turns after 1"):
            infer(client, 2, session_id="arm")
        assert infer(client, 1, session_id="arm") == alone[1]


def test_an_observation_sent_again_after_a_lost_reply_counts_once(quick_model, alone, tmp_path):
    with serving(quick_model, store=tmp_path, keep_turns=0) as server:
        for calls in ([0], [0, 1]):
            with robot_at(server.url) as client:
                assert [infer(client, i, session_id="arm") for i in calls] == alone[: len(calls)]
    with serving(quick_model, store=tmp_path) as server, robot_at(server.url) as client:
        assert [infer(client, call, session_id="arm") for call in (1, 2)] == alone[1:3]
        assert infer(client, 2) != alone[2]  # No reply was lost here, so the scene stood still.
        assert server.engine.session("arm").turns == 4


def test_a_reset_after_reconnecting_is_for_the_next_id(quick_model, alone):
    with serving(quick_model) as server:
        with robot_at(server.url) as client:
            infer(client, 3, session_id="arm")
        with robot_at(server.url) as client:
            reset(client)
            assert [infer(client, call, session_id="arm") for call in range(2)] == alone[:2]


def test_a_message_can_give_a_seed_and_the_reply_can_be_a_map(quick_model):
    expected = tenuto.Engine(quick_model).session().send(observe(0), seed=7).actions
    with serving(quick_model, {"actions_map": True}) as server, robot_at(server.url) as client:
        assert client.infer(observe(0, seed=7))["actions"].tolist() == expected.tolist()


def test_only_the_longest_idle_episodes_are_forgotten(monkeypatch):
    monkeypatch.setattr(episodes, "REMEMBERED_IDS", 2)
    record = episodes.Episodes(None)
    for turns, id in enumerate("abbbbac", 1):
        record.record(("", id), turns)
    assert [record.find(("", id)) for id in "abc"] == [(6, False), None, (7, False)]


def test_four_robots_with_no_ids_each_get_what_they_get_alone(quick_model, alone):
    def drive(calls):
        with robot_at(server.url + "/any/path") as client:
            assert [infer(client, call) for call in range(calls)] == alone[:calls]

    with serving(quick_model) as server, ThreadPoolExecutor(4) as pool:
        list(pool.map(drive, [2, 3, 1, 2]))


def test_a_bad_message_gets_an_error_that_names_the_field_and_the_session_goes_on(
    quick_model, alone
):
    good = observe(1)
    bad = [
        (WRIST, {key: value for key, value in good.items() if key != WRIST}),
        (LEFT, good | {LEFT: good[LEFT][:, :90]}),
        (RIGHT, good | {RIGHT: good[RIGHT].astype(np.float32)}),
        (RIGHT, good | {RIGHT: wire.pack_array(good[RIGHT]) | {b"data": b"cut short"}}),
        (JOINTS, good | {JOINTS: np.full(7, np.nan)}),
        (JOINTS, {key: value for key, value in good.items() if key != JOINTS}),
        ("seed", good | {"seed": -1}),
        ("session_id", good | {"session_id": 7}),
        ("endpoint", good | {"endpoint": "rest"}),
    ]
    with serving(quick_model) as server, robot_at(server.url) as client:
        infer(client, 0)
        for field, message in bad:
            with pytest.raises(RuntimeError, match=f"invalid_input: {field}"):
                client.infer(message)
        for frame in (b"\xc1", wire.packb(good)[:-9], "hello"):
            assert exchange(client, frame).startswith("invalid_input: the message")
        assert infer(client, 1) == alone[1]


def test_an_id_belongs_to_one_connection_and_outlives_it(quick_model, alone, monkeypatch):
    with serving(quick_model) as server, robot_at(server.url) as second:
        with robot_at(server.url) as first, monkeypatch.context() as patch:
            patch.setattr(leases, "HANDOVER_SECONDS", 0.05)
            infer(first, 0, session_id="arm")
            with pytest.raises(RuntimeError, match="conflict: session_id 'arm' is in use"):
                infer(second, 9, session_id="arm")
            assert infer(first, 1) == alone[1]  # No id means the last one used.
        assert infer(second, 2, session_id="arm") == alone[2]
        assert infer(second, 0, session_id="other") == alone[0]
        assert infer(second, 3, session_id="arm") == alone[3]


@pytest.mark.parametrize("naming", [{}, {"session_id": "arm"}], ids=["its own", "named"])
def test_a_refused_message_with_another_id_leaves_the_robot_in_its_session(
    quick_model, alone, naming
):
    with serving(quick_model) as server, robot_at(server.url) as client:
        infer(client, 0, **naming)
        with pytest.raises(RuntimeError, match=LEFT):
            client.infer({"session_id": "other"})
        assert infer(client, 1) == alone[1]
        with robot_at(server.url) as second:
            assert infer(second, 0, session_id="other") == alone[0]


def test_a_robot_that_leaves_at_any_step_changes_nothing(quick_model, alone):
    with serving(quick_model) as server:
        with robot_at(server.url) as client:
            infer(client, 0, session_id="arm")
        before = server.engine.stats().resident_bytes
        for number in range(6):

            def leave(number=number):
                client._ws.close()
                eventually(lambda: server.engine.stats().rollbacks == number + 1)

            with robot_at(server.url) as client, at_dit_pass(quick_model, number, leave):
                with pytest.raises(ConnectionClosed):
                    infer(client, 3, session_id="arm")
                eventually(lambda: server.engine.stats().resident_bytes == before)
        with robot_at(server.url) as client:
            assert infer(client, 1, session_id="arm") == alone[1]


def test_a_call_whose_robot_left_while_it_was_being_stored_is_undone(
    quick_model, alone, tmp_path, monkeypatch
):
    with serving(quick_model, store=tmp_path) as server:
        residency = server.engine._runtime.residency
        replace = residency.replace

        def leave_then_write(*arguments):
            monkeypatch.undo()
            client._ws.close()
            replace(*arguments)

        with robot_at(server.url) as client:
            infer(client, 0, session_id="arm")
            monkeypatch.setattr(residency, "replace", leave_then_write)
            with pytest.raises(ConnectionClosed):
                infer(client, 3)
        with robot_at(server.url) as client:
            assert infer(client, 1, session_id="arm") == alone[1]
        assert server.engine.stats().turns == 3


def test_a_failure_in_the_model_is_an_error_and_the_session_goes_on(quick_model, alone):
    with serving(quick_model) as server, robot_at(server.url) as client:
        infer(client, 0)
        with at_dit_pass(quick_model, 3, fail), pytest.raises(RuntimeError, match="internal_error"):
            infer(client, 3)
        assert infer(client, 1) == alone[1]


def test_pings_greetings_and_health_are_answered_during_a_step(quick_model, alone):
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
        assert infer(client, 0) == alone[0]
    assert answered == [True] * 3


def test_finished_episodes_give_back_all_that_they_held(quick_model, monkeypatch):
    monkeypatch.setattr(leases, "GRACE_SECONDS", 0.3)
    monkeypatch.setattr(sampling, "STEPS", 1)  # A call holds as much with one step as with 16.
    monkeypatch.setitem(sampling._MASKS, "mask5", (0,))
    (first,) = play(tenuto.Engine(quick_model).session(), [0])
    with serving(quick_model, memory="512KiB") as server:
        for episode in range(0, 100, 4):
            with robot_at(server.url) as client:
                assert infer(client, 0) == first
                for id in range(episode + 1, episode + 4):
                    assert infer(client, 0, session_id=str(id)) == first
                    if id % 4 == 1:
                        reset(client)
        eventually(lambda: not server.engine.sessions())
        stats = server.engine.stats()
        assert (stats.resident_bytes, stats.resident_sessions) == (0, 0)

        with robot_at(server.url) as client:
            with pytest.raises(RuntimeError, match="not_found: session_id '3' has lost"):
                infer(client, 1, session_id="3")
            assert infer(client, 0, session_id="3") == first


@pytest.mark.parametrize("kept_by", ["store", "program"])
def test_a_stored_or_borrowed_session_is_suspended_instead(
    quick_model, alone, tmp_path, monkeypatch, kept_by
):
    monkeypatch.setattr(leases, "GRACE_SECONDS", 0)
    with serving(quick_model, store=tmp_path if kept_by == "store" else None) as server:
        if kept_by == "program":
            server.engine.session("arm")
        for index in range(2):
            with robot_at(server.url) as client:
                assert infer(client, index, session_id="arm") == alone[index]
            eventually(lambda: server.engine.stats().resident_bytes == 0)


@pytest.mark.parametrize("connected", [True, False], ids=["connected", "away"])
def test_a_robot_whose_session_was_deleted_is_told_unless_it_resets(quick_model, alone, connected):
    def lose_session():
        if not connected:
            infer(client, 0, session_id="elsewhere")
        server.engine.session("arm", create=False).delete()

    with serving(quick_model) as server, robot_at(server.url) as client:
        infer(client, 0, session_id="arm")
        lose_session()
        with pytest.raises(RuntimeError, match="not_found"):
            infer(client, 1, session_id="arm")
        assert infer(client, 0, session_id="arm") == alone[0]
        lose_session()
        reset(client, session_id="arm")
        assert infer(client, 0) == alone[0]


@pytest.mark.parametrize("robot_returns", [False, True])
@pytest.mark.parametrize("change", ["continued", "replaced"])
def test_a_session_that_a_program_took_over_is_not_deleted(
    quick_model, alone, monkeypatch, change, robot_returns
):
    with serving(quick_model) as server:
        with robot_at(server.url) as client:
            infer(client, 0, session_id="arm")
            monkeypatch.setattr(leases, "GRACE_SECONDS", 60 if robot_returns else 0)
            if robot_returns:
                reset(client, session_id="elsewhere")
            arm = server.engine.session("arm")
            if change == "replaced":
                backup = arm.fork()
                arm.delete()
                arm = backup.fork("arm")
                backup.delete()
            play(arm, [1])
            if robot_returns:
                assert infer(client, 2, session_id="arm") == alone[2]
                monkeypatch.setattr(leases, "GRACE_SECONDS", 0)
        eventually(lambda: server.engine.stats().resident_bytes == 0)
        assert server.engine.session("arm", create=False).turns == 2 + robot_returns


def test_a_model_that_is_no_robot_policy_says_so(request):
    tracker = runpy.run_path(f"{request.config.rootpath}/examples/own_model.py")["Tracker"]
    with (
        serving(tracker()) as server,
        connect(server.url.replace("http", "ws")) as websocket,
        pytest.raises(ConnectionClosed, match="not a robot policy"),
    ):
        websocket.recv()
