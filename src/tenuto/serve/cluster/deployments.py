"""The replicas and the front, as Ray Serve runs them."""

import inspect
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from tenuto.errors import TenutoError
from tenuto.serve.cluster.front import Front, no_replica
from tenuto.serve.cluster.listener import Address, ReplicaListener
from tenuto.serve.cluster.local import keep_replica_on_loopback
from tenuto.serve.cluster.spool import SpoolMiddleware
from tenuto.serve.own_model import OwnModel
from tenuto.serve.recipe import Recipe

ASK_SECONDS = 5
CLOSE_SECONDS = 30
"""A drained replica's time to write its cached prefixes."""
UNLIMITED = 100_000
"""Ray would queue requests past its limit, where the app answers 429 past its own."""

_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
_QUIET = {"enable_access_log": False, "log_level": "WARNING"}


class Replica:
    async def __init__(self, recipe: Recipe) -> None:  # type: ignore[misc]
        recipe.start_log()
        self._drain = recipe.drain
        self._engine, app = _within_its_share(_sorted_out(recipe)).make()
        context = serve.get_replica_context()
        self._name = context.replica_tag
        self._replicas = serve.get_deployment_handle(context.deployment, context.app_name)
        self._status = app.state.status
        self._status.ask_replicas = partial(self._ask_all, "answer")
        self._listener = ReplicaListener(app, host := ray.util.get_node_ip_address())
        if host == "127.0.0.1":
            keep_replica_on_loopback()

    async def record_replica_metadata(self) -> dict[str, str]:
        return self._listener.address._asdict()

    async def check_health(self) -> None:
        if not await self._status.health.is_good():
            raise RuntimeError("the engine has stopped making progress")

    async def answer(self, question: str, *arguments: Any) -> tuple[str, Any]:
        return self._name, await getattr(self._status, question)(*arguments)

    async def take_over(self) -> None:
        await self._engine.find_stored_prefixes()

    async def __del__(self) -> None:
        """Ray sends it no more. Its sessions are in the store already, and its prefixes follow."""
        if hasattr(self, "_listener"):
            await self._listener.close(self._drain)
            await self._engine.close()
            await self._ask_all("take_over")

    async def _ask_all(self, method: str, *arguments: Any) -> list[Any]:
        """The answers of those that give one in time."""
        asking = self._replicas.broadcast(method, *arguments)
        with suppress(TimeoutError, RayServeException):
            answers = await asking.results_async(timeout_s=ASK_SECONDS, return_exceptions=True)
            return [each for each in answers if not isinstance(each, BaseException)]
        return []


def _sorted_out(recipe: Recipe) -> Recipe:
    """An application's arguments come as one list, with the app's among the engine's."""
    from tenuto.serve import create_app

    engine, names = dict(recipe.engine), inspect.signature(create_app).parameters
    app = {name: engine.pop(name) for name in names if name in engine}
    return replace(recipe, engine=engine, app={**recipe.app, **app})


def _within_its_share(recipe: Recipe) -> Recipe:
    """Each of the replicas on a node would otherwise take the defaults for a whole machine."""
    import torch  # Only in a replica: a front and the command start without it.

    from tenuto.engine.limits import default_budget, default_host_memory

    here = ray.get_runtime_context()
    assigned = here.get_assigned_resources()
    cores = assigned.get("CPU", 1)
    torch.set_num_threads(max(int(cores), 1))
    node = next(each for each in ray.nodes() if each["NodeID"] == here.get_node_id())
    scarce = "GPU" if "GPU" in assigned else "CPU"
    mine = assigned.get(scarce, 1)
    share = mine / max(node["Resources"].get(scarce, 0), mine)
    if "GPU" in assigned or str(recipe.engine.get("device")).startswith("cuda"):
        pinned = int(default_host_memory(default_budget()) * share)
        return replace(recipe, engine={"host_memory": pinned, **recipe.engine})
    engine = {"memory": int(default_budget() * share), **recipe.engine}
    # Ray does not hide the GPUs that it has not assigned. A program's own model may take no device.
    if engine.get("device", None if OwnModel.named_by(recipe.model) else "auto") == "auto":
        engine["device"] = "cpu"
    return replace(recipe, engine=engine)


def front_of(recipe: Recipe, replicas: DeploymentHandle[Any]) -> Front:
    async def choose(key: str) -> Address:
        try:
            # Ray never takes back a reservation whose holder has died.
            async with replicas.options(session_id=key).choose_replica(_reserve=False) as chosen:
                return Address(**chosen.replica_metadata)
        except (RayServeException, RayError) as error:
            raise no_replica() from error

    return Front(recipe.access(), choose)


class Ingress:
    def __init__(self, recipe: Recipe, replicas: DeploymentHandle[Any]) -> None:
        self._front = front_of(recipe, replicas)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return SpoolMiddleware(self._front)

    async def __del__(self) -> None:
        await self._front.close()


def replicas_of(recipe: Recipe, cores: int = 1, **options: Any) -> serve.Application:
    routing: dict[str, Any] = {
        "request_router_class": _ROUTER,
        # With fallbacks, a session would move whenever its replica took 0.1 s over a probe.
        "request_router_kwargs": {"num_fallback_replicas": 0, "num_virtual_nodes": 500},
    }
    # A replica sees only the GPU that Ray assigns it, so one that names its own asks for none.
    gpus = int(recipe.engine.get("device") == "cuda")
    deployment = serve.deployment(
        Replica,
        ray_actor_options={"num_cpus": cores, "num_gpus": gpus},
        request_router_config=RequestRouterConfig(**routing),
        max_ongoing_requests=UNLIMITED,
        health_check_period_s=1,  # A dead replica's sessions wait until Ray has seen it.
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=recipe.drain + CLOSE_SECONDS,
        logging_config=_QUIET,
    )
    return deployment.options(**options).bind(recipe)


def behind_proxy(recipe: Recipe) -> serve.Application:
    deployment = serve.deployment(
        serve.ingress()(Ingress),
        name="Front",
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=UNLIMITED,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=recipe.drain,
        logging_config=_QUIET,
    )
    application: serve.Application = deployment.bind(recipe, replicas_of(recipe))
    return application


@contextmanager
def deployed(
    application: serve.Application, name: str, *, is_shared: bool
) -> Iterator[DeploymentHandle[Any]]:
    """Runs the application, with no route through Ray's proxies, until the block ends."""
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    was_running = "SERVE_CONTROLLER_ACTOR" in {
        each["name"] for each in ray.util.list_named_actors(all_namespaces=True)
    }
    serve.start(proxy_location="Disabled", logging_config={"log_level": "ERROR"})
    try:
        try:
            handle = serve.run(application, name=name, route_prefix=None)
        except RuntimeError as error:
            ours = re.findall(r"^tenuto\.errors\.\w+: (.*)", str(error), re.MULTILINE)
            raise TenutoError(ours[-1] if ours else f"a replica did not start: {error}") from error
        yield handle
    finally:
        serve.delete(name)
        if is_shared and not was_running and not serve.status().applications:
            serve.shutdown()  # Or later applications would find it running without proxies.
