import asyncio
import gc
import socket
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from tenuto import InvalidInput
from tenuto.cli import app as command
from tenuto.serve.cluster import affinity, app, deployments
from tenuto.serve.recipe import Recipe
from tests.tiny_models import tiny_llama


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--replicas 2", "replicas need a store"),
        ("--replicas 2 --store here --durability suspend", "leave durability out"),
        ("--replicas 2 --store here --ray-address 127.0.0.1:1", "its own folder"),
        ("--replicas 2 --store s3://b --ray-address ray://127.0.0.1:1", "is HOST:PORT"),
        ("--replicas 2 --store gs://b", "a store is a folder or"),
        ("--ray-address auto", "need --replicas"),
    ],
)
def test_options_that_cannot_work_are_refused_before_ray_starts(flags, reason):
    result = CliRunner().invoke(command, ["serve", "model", "--port", "0", *flags.split()])
    assert isinstance(result.exception, InvalidInput) and reason in str(result.exception)


def test_a_cluster_that_does_not_answer_is_reported_at_once():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        flags = f"--replicas 2 --store s3://b --ray-address 127.0.0.1:{deaf.getsockname()[1]}"
        result = CliRunner().invoke(command, ["serve", "model", "--port", "0", *flags.split()])
    assert "cannot join the Ray cluster" in str(result.exception)


@pytest.mark.parametrize(
    ("args", "reason"),
    [
        ({}, "give `model`"),
        ({"model": "m"}, "replicas need a store"),
        ({"model": "m", "store": "here"}, "its own folder"),
        ({"model": "m", "store": "s3://b", "durability": "suspend"}, "leave durability out"),
        ({"model": "m", "store": "s3://b", "api_keys": "absent.txt"}, "cannot read the keys"),
        ({"model": "m", "store": "s3://b", "drain": "soon"}, "drain"),
    ],
)
def test_the_application_refuses_the_same(args, reason):
    with pytest.raises(InvalidInput, match=reason):
        app(args)


def test_a_replica_reports_a_bad_option_from_within_its_loop(tmp_path, request):
    async def start():
        Recipe(str(tiny_llama(tmp_path)), {}, {"max_queue": 0}).make()

    request.addfinalizer(gc.enable)
    with pytest.raises(InvalidInput, match="max_queue"):
        asyncio.run(start())


def test_a_crowd_on_one_prefix_spreads_but_a_session_never_does():
    crowds = affinity.Crowds()
    prefix = affinity.of_body("", "/v1/chat/completions", b'{"messages": [{"content": "Hi"}]}')
    for wanted, spread in ((prefix, 3), (affinity.of_id("", "ada"), 1)):
        with ExitStack() as stack:
            keys = {stack.enter_context(crowds.joining(wanted)) for _ in range(3 * affinity.CROWD)}
        assert len(keys) == spread
        with crowds.joining(wanted) as key:
            assert key == wanted.key


@pytest.mark.parametrize(("device", "gpus", "share"), [("cuda", 1, 1 / 4), ("cuda:1", 0, 1 / 8)])
def test_replicas_on_gpus_divide_the_memory_that_they_may_pin(monkeypatch, device, gpus, share):
    recipe = Recipe("model", {"device": device}, {})
    asked = deployments.replicas_of(recipe)._bound_deployment.ray_actor_options
    assert asked["num_gpus"] == gpus

    assigned = {"CPU": 1} | ({"GPU": gpus} if gpus else {})
    here = SimpleNamespace(get_assigned_resources=lambda: assigned, get_node_id=lambda: "a")
    monkeypatch.setattr("ray.get_runtime_context", lambda: here)
    monkeypatch.setattr("ray.nodes", lambda: [{"NodeID": "a", "Resources": {"CPU": 8, "GPU": 4}}])
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)
    monkeypatch.setattr("tenuto.engine.limits._free_on_host", lambda: 2**30)
    engine = deployments._within_its_share(recipe).engine
    assert engine == {"device": device, "host_memory": 2**28 * share}
