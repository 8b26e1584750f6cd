"""The importable application and the command on a real cluster, with a real S3 server."""

import json
import os
import secrets
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from itertools import count
from typing import NamedTuple

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

import tenuto
from tenuto.serve.cluster.listener import Address
from tests.cluster.support import SAMPLED, Client, at_listener, bits, eventually
from tests.cluster.two_nodes import two_nodes
from tests.serve.process import Server
from tests.store.conftest import s3_environment  # noqa: F401
from tests.store.s3_server import BUCKET, free_ports

KEY = "ada-key"


class Replica(NamedTuple):
    id: str
    pid: int
    node: str
    http: Client


class Deployed:
    def __init__(self, ray, model, keys):
        self.ray, (self._port,) = ray, free_ports(1)
        self._args = {"model": model, "store": f"s3://{BUCKET}/replicas", "api_keys": keys}
        self.http = Client(f"http://127.0.0.1:{self._port}/llm", KEY)

    def scale(self, replicas):
        application = {
            "name": "chat",
            "route_prefix": "/llm",
            "import_path": "tenuto.serve.cluster:app",
            "args": self._args | {"memory": "128MiB", "max_queue": 16},
            "deployments": [
                {"name": "Replica", "num_replicas": replicas, "max_replicas_per_node": 1}
            ],
        }
        options = {"host": "127.0.0.1", "port": self._port}
        self.ray.deploy(
            {"proxy_location": "HeadOnly", "http_options": options, "applications": [application]}
        )

    def states(self):
        application = self.ray.applications()["chat"]
        assert application["status"] != "DEPLOY_FAILED", application["message"]
        return {each["replica_id"]: each for each in application["replicas"]}

    def replicas(self, number, without=None):
        """Waits until just that many run, and the front knows it."""

        def settled():
            states = self.states()
            running = [id for id, each in states.items() if each["state"] == "RUNNING"]
            return len(running) == len(states) == number and without not in states and states

        states = eventually(settled)
        eventually(lambda: self.http.get("/healthz").is_success)
        eventually(lambda: self.http.get("/v1/stats").json().get("replicas") == number)
        return [
            Replica(
                id, states[id]["pid"], states[id]["node_id"], at_listener(Address(**listener), KEY)
            )
            for id, listener in self.ray.listeners("chat", number).items()
        ]

    def session_on(self, replica):
        return eventually(
            lambda: replica.http.holds(id := self.http.create(secrets.token_hex(4))) and id
        )


@pytest.fixture(scope="module")
def cluster(s3_environment, long_folder, tmp_path_factory):  # noqa: F811
    folder = tmp_path_factory.mktemp("cluster")
    (folder / "keys").write_text(f"operator: {KEY}\nbob-key\n")
    with two_nodes(s3_environment, folder / "log") as ray:
        deployed = Deployed(ray, long_folder, folder / "keys")
        deployed.scale(2)
        yield deployed


@pytest.fixture
def alone(long_model):
    """The same turns on one engine, where nothing goes wrong."""
    with tenuto.Engine(long_model) as engine:
        yield lambda id, text, **more: bits(asdict(engine.session(id).send(text, **SAMPLED | more)))


def test_the_listing_stats_and_metrics_cover_both_nodes(cluster):
    replicas, http = cluster.replicas(2), cluster.http
    assert replicas[0].node != replicas[1].node
    before, ids = http.read("/v1/stats"), [cluster.session_on(each) for each in replicas]
    for id in ids * 3:
        http.turn(id, secrets.token_hex(4)).raise_for_status()
    for replica in replicas:
        stats = replica.http.read("/v1/stats")
        assert stats["turns"] == before["turns"] + 6 and stats["wakes"] == before["wakes"]
        assert stats["budget_bytes"] == 256 * 2**20
        listed = {each["id"]: each for each in replica.http.read("/v1/sessions")["data"]}
        assert [(listed[id]["turns"], listed[id]["resident"]) for id in ids] == [(3, True)] * 2
    families = {
        each.name: each for each in text_string_to_metric_families(http.get("/metrics").text)
    }
    turns = {each.labels["replica"]: each.value for each in families["tenuto_turns"].samples}
    assert turns.keys() == {each.id for each in replicas} and min(turns.values()) >= 3

    assert Client(http.base_url).get("/v1/stats").status_code == 401
    assert Client(http.base_url, "bob-key").read("/v1/sessions")["data"] == []
    assert "<h1>tenuto</h1>" in http.get("/").text


def test_streams_hang_ups_and_websockets_pass_through_rays_proxy(cluster):
    cluster.replicas(2)
    http, id = cluster.http, cluster.http.create("leaves")
    rollbacks = http.read("/v1/stats")["rollbacks"]
    body = {"content": "Go on.", "stream": True, "max_tokens": 30_000, "ignore_eos": True}
    with http.stream("POST", f"/v1/sessions/{id}/turns", json=body) as answer:
        assert "delta" in next(answer.iter_lines())
    eventually(lambda: http.read("/v1/stats")["rollbacks"] == rollbacks + 1)
    assert http.said(id) == []

    url, key = str(http.base_url).replace("http", "ws"), {"Authorization": f"Bearer {KEY}"}
    robot = connect(url, additional_headers=key, proxy=None, open_timeout=120)
    with robot as socket, pytest.raises(ConnectionClosed, match="not a robot policy"):
        socket.recv()


def test_two_replicas_forced_to_write_one_session_never_fork_it(cluster, alone):
    listeners, id = [each.http for each in cluster.replicas(2)], cluster.http.create("contested")
    acknowledged, refused = {}, 0
    with ThreadPoolExecutor(2) as pool:
        for round in count():
            texts = [f"Round {round}, side {side}." for side in "AB"]
            answers = pool.map(
                lambda listener, text: listener.turn(id, text, max_tokens=64), listeners, texts
            )
            for text, answer in zip(texts, answers, strict=True):
                assert answer.status_code in (200, 409), answer.text
                refused += answer.status_code == 409
                acknowledged |= {text: bits(answer.json())} if answer.is_success else {}
            assert listeners[0].said(id) == listeners[1].said(id)
            if refused >= 3:
                break
            assert round < 100, "the replicas never met"
    history = cluster.http.said(id)
    assert sorted(history) == sorted(acknowledged) and len(history) > round
    for text in history:
        assert acknowledged[text] == alone(id, text, max_tokens=64)


def test_a_killed_replica_loses_no_acknowledged_turn_and_a_retry_doubles_none(cluster, alone):
    (victim, other), http = cluster.replicas(2), cluster.http
    ids = cut_off, unheard, _ = [cluster.session_on(each) for each in (victim, victim, other)]
    for id in ids:  # Each its own, so that no other's cached prefix could stand in for it.
        assert bits(http.turn(id, id).json()) == alone(id, id)
    for text in ("One.", "Two."):
        expected = {id: alone(id, text) for id in ids}
        assert {id: bits(http.turn(id, text).json()) for id in ids} == expected

    body = SAMPLED | {"content": "Three.", "max_tokens": 30_000, "stream": True}
    path, headers = f"/v1/sessions/{cut_off}/turns", {"Idempotency-Key": "Three."}
    with http.stream("POST", path, json=body, headers=headers) as answer:
        lines = filter(None, answer.iter_lines())
        assert "delta" in next(lines)
        os.kill(victim.pid, signal.SIGKILL)
        *_, last = lines
    assert json.loads(last.removeprefix("data: "))["error"]["code"] == "replica_lost"

    # This client never heard the answer to a turn that did commit, and asks again.
    assert bits(http.turn(unheard, "Two.").raise_for_status().json()) == expected[unheard]
    for id in ids:
        reply = http.turn(id, "Three.").raise_for_status().json()
        assert bits(reply) == alone(id, "Three.") and reply["usage"]["cached_tokens"] > 64
    cluster.replicas(2, without=victim.id)  # Ray has replaced it, and sessions move again.
    for id in ids:
        assert bits(http.turn(id, "Four.").raise_for_status().json()) == alone(id, "Four.")
        assert http.said(id) == [id, "One.", "Two.", "Three.", "Four."]


def test_scaling_down_finishes_requests_and_hands_over_sessions_and_prefixes(cluster, alone):
    replicas, http = cluster.replicas(2), cluster.http
    ids = [cluster.session_on(each) for each in replicas]
    chats = [[{"role": "user", "content": secrets.token_hex(64)}] for _ in replicas]
    for replica, id, chat in zip(replicas, ids, chats, strict=True):
        assert bits(http.turn(id, "One.").json()) == alone(id, "One.")
        replica.http.call("/v1/chat/completions", model="m", messages=chat, max_tokens=1)

    with http.slow_turn(ids[0], "Two.") as first, http.slow_turn(ids[1], "Two.") as second:
        assert [http.said(id) for id in ids] == [["One."]] * 2  # So those before have arrived.
        cluster.scale(1)
        eventually(lambda: "STOPPING" in [each["state"] for each in cluster.states().values()])
        eventually(lambda: http.read("/v1/stats")["replicas"] == 1)
        assert [bits(first()), bits(second())] == [alone(id, "Two.") for id in ids]
    cluster.replicas(1)
    for id, chat in zip(ids, chats, strict=True):
        assert bits(http.turn(id, "Three.").json()) == alone(id, "Three.")
        usage = http.call("/v1/chat/completions", model="m", messages=chat, max_tokens=1)["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] >= 128


def test_the_command_joins_a_cluster_and_leaves_it_as_it_was(cluster, long_folder, monkeypatch):
    for name, value in cluster.ray.environment.items():
        monkeypatch.setenv(name, value)
    flags = ["--replicas", 1, "--ray-address", cluster.ray.address(), "--name", "visitor"]
    with Server(long_folder, *flags, "--store", f"s3://{BUCKET}/visitor") as server:
        http = Client(server.url)
        assert http.turn(http.create("ada"), "One.").is_success
        assert http.read("/v1/stats").items() >= {"model": "visitor", "replicas": 1}.items()
        assert server.stop() == 0 and "Traceback" not in server.log
    assert cluster.ray.applications().keys() == {"chat"}


def test_the_command_runs_a_private_ray_that_ends_with_it(long_folder, tmp_path):
    with Server(long_folder, "--replicas", 2, "--store", tmp_path, "--keep-turns", 0) as server:
        http = Client(server.url)
        assert http.turn(http.create("ada"), "One.").is_success
        assert not http.post("/v1/sessions/ada/rewind", json={"to": 0}).is_success
        stats = http.read("/v1/stats")
        assert stats["replicas"] == 2 and stats["budget_bytes"] <= psutil.virtual_memory().total / 2

        family = psutil.Process(server.process.pid).children(recursive=True)
        commands = [" ".join(each.cmdline()) for each in family]
        assert any("raylet" in each for each in commands)
        assert not any("dashboard/dashboard.py" in each for each in commands)
        sockets = [each for member in family for each in member.net_connections()]
        hosts = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
        assert hosts and hosts <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}

        eventually(lambda: "POST /v1/sessions/ada/turns 200" in server.log)
        assert server.stop() == 0 and "Traceback" not in server.log
    eventually(lambda: not any(map(is_alive, family)), 30)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
