import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import tenuto
from tenuto.errors import UnsupportedType
from tests.client.support import Echo, Smoother, serving
from tests.cluster.support import eventually

ONES = np.ones((4, 4), np.float32)


def socket_at(served, id, **options):
    return connect(f"ws{served.url[4:]}/v1/sessions/{id}/stream", **options)


def is_idle(session):
    try:
        session.suspend()
    except tenuto.Conflict:
        return False
    return True


@pytest.mark.parametrize("ahead", [None, 3])
def test_a_fork_in_mid_stream_starts_at_the_reader(smoother, ahead):
    cam = smoother.client.session()
    with cam.stream(ahead=ahead, gain=2) as stream:
        for _ in range(5):
            stream.send(ONES)
        assert [next(stream)[0, 0] for _ in range(3)] == [1, 1.5, 1.75]
        twin = cam.fork()
        assert (cam.turns, twin.turns, twin.brightness()) == (3, 3, 0.875)
        assert (twin.send(ONES, gain=2) == next(stream)).all()
        with pytest.raises(tenuto.Conflict, match="middle of a turn"):
            cam.stream()
        with pytest.raises(tenuto.InvalidInput, match="from 0 to 4"):
            stream.stop(at=5)
        stream.stop(at=2)
        assert list(stream) == []
    assert (cam.turns, cam.brightness()) == (2, 0.75)


@pytest.mark.parametrize("ending", ["close", "drop", "stop", "hang up"])
def test_outputs_that_arrived_unread_are_not_kept(echo, ending):
    session, echo.engine.model.made = echo.client.session(), 0
    stream = session.stream("count", ahead=4)
    assert [next(stream), next(stream)] == [1, 2]
    eventually(lambda: len(stream._channel.outputs) == 4, 30)
    assert echo.engine.model.made == 6
    if ending == "drop":
        stream = None
    elif ending == "hang up":
        stream._channel._socket.socket.shutdown(socket.SHUT_RDWR)
        with pytest.raises(tenuto.Disconnected):
            next(stream)
        eventually(lambda: is_idle(session), 30)
    else:
        getattr(stream, ending)()
    assert session.send(0) == 0 and session.view("log") == [0, 1]


def test_events_and_stop_count_as_in_the_library(echo):
    def story(session):
        stream = session.stream("talk", ahead=2)
        seen = [next(stream), next(stream), next(stream.events()), stream.stop(at=1)]
        seen.append(session.view("log"))
        with session.stream("talk") as stream:
            seen.append(next(stream))
        with pytest.raises(tenuto.Conflict, match="rolled back"):
            _ = stream.reply
        stream = session.stream("talk")
        seen += [*stream.events(), stream.reply, stream.stop(), session.view("log")]
        with pytest.raises(tenuto.Conflict, match="cannot be cut"):
            stream.stop(at=1)
        with pytest.raises(tenuto.Conflict, match="no more input"):
            stream.send(1)
        return seen

    assert story(echo.client.session()) == story(echo.engine.session())


@pytest.mark.parametrize("ending", ["send", "stop", "close"])
def test_one_thread_sends_while_another_reads(echo, ending):
    session = echo.client.session()
    with ThreadPoolExecutor(1) as pool, session.stream("listen") as stream:
        heard = pool.submit(list, stream)
        for number in (1, 2, 4):
            stream.send(number)
        eventually(lambda: session.turns == 3, 30)
        stream.send(None) if ending == "send" else getattr(stream, ending)()
        assert heard.result(30) == [1, 0.5, 0.25] and session.turns == 3


def test_a_verb_streams(echo):
    session = echo.client.session()
    with session.replay.stream("xyz", times=2, ahead=1) as stream:
        assert list(stream) == ["xx", "yy", "zz"] and stream.reply == 3
    with pytest.raises(tenuto.InvalidInput, match="path on the server"):
        session.export.stream("out")


def test_a_refused_input_ends_nothing(echo):
    session = echo.client.session()
    with session.stream("listen") as stream:
        with pytest.raises(tenuto.InvalidInput, match="send it in parts"):
            stream.send(np.zeros(2**26 + 1, np.uint8))
        with pytest.raises(tenuto.OverBudget):
            stream.send(np.zeros(2**24, np.uint8))
        for number in range(1, 19):
            stream.send(number)
            next(stream)
        with pytest.raises(tenuto.InvalidInput, match="at most 16"):
            stream.stop(at=0)
        stream.send(2)
        assert next(stream) == 0.5
    assert session.turns == 19


@pytest.mark.parametrize(
    ("bad", "error", "words"),
    [(0, tenuto.InvalidInput, "ZeroDivisionError"), ("odd", UnsupportedType, "this object")],
)
def test_a_failure_in_mid_stream_keeps_what_was_read(echo, bad, error, words):
    session = echo.client.session()
    stream = session.stream("listen")
    for value in (2, bad):
        stream.send(value)
    assert next(stream) == 0.5
    with pytest.raises(error, match=words):
        next(stream)
    assert session.send(0) == 0 and session.view("log") == [2]


def test_json_over_the_socket(echo, monkeypatch):
    monkeypatch.setitem(echo.app.state._state, "max_body_bytes", 1000)
    session = echo.client.session()
    with socket_at(echo, session.id) as raw:

        def ask(text=None, **message):
            raw.send(text or json.dumps(message))
            return json.loads(raw.recv(30))

        assert ask(type="begin", arguments=["listen"]) == {"type": "ok", "max_bytes": 1000}
        assert "not JSON" in ask("{")["error"]["message"]
        assert ask(type="send", value="x" * 1000)["error"]["code"] == "too_large"
        raw.send('{"type": "send", "value": 4}')
        got = sorted((json.loads(raw.recv(30)) for _ in range(2)), key=len)
        assert got == [{"type": "ok"}, {"type": "output", "value": 0.25, "commits": True}]
        assert session.turns == 0
        assert ask(type="read") == {"type": "ok"} and session.turns == 1
        assert "no output to read" in ask(type="read")["error"]["message"]
    assert session.view("log") == [4]


def test_the_socket_checks_keys_origins_tenants_and_the_queue(smoother):
    cam = smoother.client.session()
    key = {"additional_headers": {"Authorization": "Bearer ada-key"}}
    for status, options in ((401, {}), (403, key | {"origin": "https://other.example"})):
        with (
            pytest.raises(InvalidStatus, match=str(status)),
            socket_at(smoother, cam.id, **options),
        ):
            pass
    with socket_at(smoother, cam.id, additional_headers={"X-Api-Key": "bob-key"}) as raw:
        raw.send('{"type": "begin"}')
        assert json.loads(raw.recv(30))["error"]["code"] == "not_found"
    with ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(cam.fork().stream())
        with pytest.raises(tenuto.TenutoError, match="queue of 4"):
            cam.stream()
    assert cam.send(ONES).shape == (4, 4)


def test_a_server_that_stops_keeps_what_was_read(tmp_path):
    with serving(tenuto.Engine(Echo(), store=tmp_path)) as served:
        stream = tenuto.Client(served.url).session("kept").stream("count", ahead=3)
        assert [next(stream), next(stream)] == [1, 2]
    with pytest.raises(tenuto.Disconnected):
        next(stream)
    with tenuto.Engine(Echo(), store=tmp_path) as engine:
        assert engine.session("kept").view("log") == [0, 1]


KILLED = """
import os, sys, numpy, tenuto
cam = tenuto.Client(sys.argv[1], api_key="ada-key").session("killed")
cam.send(numpy.ones((4, 4)))
cam.save(sys.argv[2])
stream = cam.stream(ahead=4)
for _ in range(5):
    stream.send(numpy.ones((4, 4)))
next(stream), next(stream)
os._exit(3 if {"torch", "transformers", "fastapi"} & sys.modules.keys() else 0)
"""


def test_a_client_needs_no_torch_and_its_death_leaves_the_session_at_its_reader(smoother, tmp_path):
    subprocess.run([sys.executable, "-c", KILLED, smoother.url, tmp_path / "saved"], check=True)
    cam = smoother.client.session("killed")
    eventually(lambda: is_idle(cam), 30)
    assert (cam.turns, cam.brightness()) == (3, 0.875)
    with tenuto.Engine(Smoother()) as engine:
        assert engine.load(tmp_path / "saved").brightness() == 0.5
