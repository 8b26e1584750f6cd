"""A program's own model, through the client and through plain HTTP."""

import gc
import socket
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import msgpack
import numpy as np
import pytest
import torch

import tenuto
from tenuto.errors import UnsupportedType
from tenuto.wire.values import MSGPACK

ONES = np.ones((4, 4), np.float32)


def test_the_verbs_give_what_the_library_gives(smoother, tmp_path):
    def story(engine, **where):
        cam = engine.session("a/b c.?%41", rate=0.25, **where)
        seen = [cam.send(ONES, gain=2.0), cam.send(ONES * 3), cam.brightness()]
        twin = cam.fork("twin", at=1)
        seen += engine.send_all([(cam, ONES), (twin, ONES * 9, {"gain": 3})])
        cam.rewind()
        seen += [cam.turns, cam.view("mean"), twin.info.forked_at, cam.nbytes]
        seen.append(cam.describe_state()[0].nbytes)
        cam.adopt(twin)
        cam.save(tmp_path / "cam.tenuto")
        cam.suspend()
        seen += [cam.resident, cam.view("mean"), cam.brightness()]
        cam.reset()
        copy = engine.load(tmp_path / "cam.tenuto", "copy", **where)
        copy.rewind(to=1)
        twin.delete(erase=True)
        engine.erase("never", **where)
        seen += [cam.turns, cam.view("rate"), copy.view("mean"), hasattr(cam, "blend")]
        seen += [each.id for each in engine.sessions(**where)]
        seen += [each.id for each in engine.sessions(after="b", limit=1, **where)]
        return [np.asarray(each).tolist() for each in seen]

    assert story(smoother.client) == story(smoother.engine, tenant="library")


@dataclass
class Pose:
    angles: np.ndarray
    name: str


class Point(NamedTuple):
    x: int
    count: int


def test_values_keep_their_types(echo, tmp_path):
    session = echo.client.session()
    data = {"a": (1, [2.5, None, b"\0"]), 7: {(1, "x"): True}, "inf": float("inf"), "é": -(2**63)}
    assert session.send(data) == data == session.view("last")
    assert session.type_of(np.float32(1)) == "float"

    array = np.arange(24, dtype=">i2").reshape(2, 3, 4)[:, ::2].T
    back = session.send([array, np.zeros((0, 3), bool), np.array(3.0)])
    assert back[0].dtype == array.dtype and (back[0] == array).all() and back[0].flags.writeable
    assert [each.shape for each in back[1:]] == [(0, 3), ()]

    tensor = torch.tensor([1.5, -2], dtype=torch.bfloat16, requires_grad=True)
    assert session.type_of(tensor) == "Tensor torch.bfloat16"
    assert session.send(tensor).dtype == np.float32 and session.view("last").tolist() == [1.5, -2]

    own = echo.engine.session("own")
    own.send([Pose(ONES, "up"), Point(1, 2)])
    pose, point = echo.client.session("own").view("last")
    assert (pose.name, pose.angles.sum(), point, point.count) == ("up", 16, (1, 2), 2)

    (tmp_path / "file").write_bytes(b"abc")
    assert session.send(tmp_path / "file") == b"abc"


def test_bad_input_gets_the_librarys_error_and_changes_nothing(smoother, monkeypatch):
    remote = smoother.client
    cam = remote.session("careful", rate=0.5)
    before = cam.send(ONES)
    monkeypatch.setitem(smoother.app.state._state, "max_body_bytes", 2**20)
    layout = {"shape": (4, 4), "typestr": "<f4", "data": bytes(64), "version": 3}
    disguised = SimpleNamespace(__array_interface__=layout)
    for error, words, call in [
        (tenuto.InvalidInput, r"4 x 4, not \[3\]", lambda: cam.send(np.ones(3))),
        (tenuto.InvalidInput, "model raised TypeError", lambda: cam.send("text")),
        (tenuto.InvalidInput, "'gian'", lambda: cam.send(ONES, gian=2)),
        (tenuto.InvalidInput, "'rat'", lambda: remote.session(rat=1)),
        (tenuto.InvalidInput, "limit of 1", lambda: cam.send(np.ones(2**22))),
        (tenuto.InvalidInput, "too many positional", lambda: cam.brightness(1)),
        (tenuto.InvalidInput, "has mean, rate", lambda: cam.view("mode")),
        (tenuto.InvalidInput, "JSON", lambda: remote.session(rate=ONES)),
        (tenuto.InvalidInput, "session id", lambda: remote.session("", create=False)),
        (tenuto.InvalidInput, "tenant is not", lambda: remote.session("x", tenant="bob")),
        (tenuto.InvalidInput, "empty rows", lambda: cam.send(np.empty((10**9, 0)))),
        (tenuto.InvalidInput, "may not be called", lambda: cam.send(disguised)),
        (UnsupportedType, "array of object", lambda: cam.send(np.array([None]))),
        (UnsupportedType, "this set", lambda: cam.send({1})),
        (tenuto.Conflict, "another rate", lambda: remote.session("careful", rate=1)),
        (tenuto.Conflict, "exists", lambda: remote.session("careful", exist_ok=False)),
        (tenuto.Conflict, "nothing was undone", lambda: cam.rewind(if_turns=2)),
        (tenuto.Conflict, "exists", lambda: cam.fork("careful")),
        (tenuto.NotFound, "no session '..'", lambda: remote.session("..", create=False)),
        (tenuto.NotFound, "no file", lambda: remote.load("nothing.tenuto")),
        (tenuto.CorruptSnapshot, "upload", lambda: remote.load(__file__)),
        (AttributeError, "no 'blend'", lambda: cam.blend),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert cam.turns == 1 and (cam.view("mean") == before).all()
    cam.delete()


def test_a_failed_save_keeps_the_old_file(echo, tmp_path):
    session, path = echo.client.session("saved"), tmp_path / "kept"
    path.write_text("old")
    session.delete()
    with pytest.raises(tenuto.NotFound):
        session.save(path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_a_client_cannot_name_a_path_on_the_server(echo, tmp_path):
    session = echo.client.session()
    assert session.export() is None
    for call in (
        lambda path: session.export(path),
        lambda path: session.export(path=path),
        lambda path: session.send(1, dump=path),
        lambda path: session.stream(1, dump=path.encode()),
        lambda path: echo.client.session(log=path),
    ):
        with pytest.raises(tenuto.InvalidInput, match="path on the server"):
            call(str(tmp_path / "out"))
    assert not list(tmp_path.iterdir())


def test_a_reply_that_cannot_be_sent_says_that_the_turn_ran(echo):
    session = echo.client.session()
    with pytest.raises(UnsupportedType, match="took effect"):
        session.send("odd")
    assert session.turns == 1


def test_temporary_sessions_go(echo):
    def ids():
        return {each.id for each in echo.engine.sessions()}

    before = ids()
    with tenuto.Client(echo.url + "/v1/") as remote:
        with remote.session() as first:
            stream, kept = first.stream("count"), first.fork()
            next(stream)
            first.fork()
        gc.collect()
        assert {each.id for each in remote.sessions()} == before | {kept.id}
    assert ids() == before
    with pytest.raises(tenuto.Conflict, match="closed"):
        kept.send(1)


def test_tenants_are_apart(smoother):
    with smoother.client.session() as mine, tenuto.Client(smoother.url, api_key="bob-key") as bob:
        with pytest.raises(tenuto.NotFound):
            bob.session(mine.id, create=False)
        with pytest.raises(tenuto.NotFound):
            bob.session().adopt(mine)
    with tenuto.Client(smoother.url) as nobody, pytest.raises(tenuto.TenutoError) as refused:
        nobody.sessions()
    assert refused.value.code == "invalid_api_key"


def test_no_server_is_a_clear_error():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # It never listens.
        remote = tenuto.Client(f"http://127.0.0.1:{ours.getsockname()[1]}")
        with remote, pytest.raises(tenuto.Disconnected, match="no answer from"):
            remote.session()
    with pytest.raises(tenuto.InvalidInput, match="looks like"):
        tenuto.Client("localhost:8000")


def test_json_takes_turns_and_shows_the_state(smoother):
    http, ada = smoother.http, {"Authorization": "Bearer ada-key"}
    http.post("sessions", json={"id": "json", "settings": {"rate": 1}}, headers=ada)
    body = {"content": ONES.tolist(), "options": {"gain": 2}}
    assert http.post("sessions/json/turns", json=body, headers=ada).json() == {
        "reply": (2 * ONES).tolist()
    }
    keyed = http.post("sessions/json/turns", json=body, headers=ada | {"Idempotency-Key": "k"})
    assert keyed.status_code == 400 and "only a chat" in keyed.text
    assert http.post("sessions/json/verbs/brightness", headers=ada).json() == {"reply": 1}
    assert http.post("sessions/json/verbs/blend", headers=ada).status_code == 404
    for _ in ("in memory", "in the store"):
        state = http.get("sessions/json/state", headers=ada).json()
        mean, rate = state["objects"]
        assert (state["turns"], mean["kind"], rate["preview"]) == (1, "FixedState", "1")
        assert mean["preview"] == "float32[4, 4] [1, 1, 1, 1, 1, 1, ... 16 in all]"
        assert mean["nbytes"] >= 64
        http.post("sessions/json/suspend", headers=ada)
    assert not state["resident"]
    smoother.client.session("json").send(ONES * np.inf)
    assert http.get("sessions/json/state/mean", headers=ada).json()["value"][0][0] in ("inf", "nan")
    http.delete("sessions/json", headers=ada)


def array(**fields):
    return {b"__ndarray__": True} | {name.encode(): value for name, value in fields.items()}


def nested(levels):
    return [nested(levels - 1)] if levels else 0


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (array(dtype="<f4", shape=[2**40], data=b""), "are not <f4"),
        (array(dtype="|O8", shape=[1], data=bytes(8)), "not a number"),
        (array(dtype="<U1", shape=[1], data=b"a\0\0\0", __tensor__="int8"), "convert"),
        ({b"__object__": {"x": 1}, b"class": "Audio"}, "unexpected keyword"),
        (nested(70), "deeper"),
        ([[0] * 1000] * 1001, "over 1,000,000 values"),
    ],
    ids=range(6),
)
def test_malformed_msgpack_is_refused(echo, content, words):
    session = echo.client.session()
    path, headers = f"sessions/{session.id}/turns", {"Content-Type": MSGPACK}
    answer = echo.http.post(path, content=msgpack.packb({"content": content}), headers=headers)
    assert answer.status_code == 400 and words in answer.text
    assert session.turns == 0
