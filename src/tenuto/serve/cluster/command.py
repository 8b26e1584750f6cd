"""`tenuto serve --replicas`: the replicas run on Ray, and the front in this process."""

import logging
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from tenuto.engine.container import usable_cores
from tenuto.errors import InvalidInput, import_extra
from tenuto.serve import process
from tenuto.serve.cluster.local import local_ray
from tenuto.serve.cluster.safety import require_safe
from tenuto.serve.recipe import Recipe
from tenuto.store import Store

_log = logging.getLogger("tenuto.serve")


def run(
    recipe: Recipe, listener: socket.socket, replicas: int, cores: int | None, address: str | None
) -> None:
    require_safe(recipe, one_machine=address is None)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        if address is None:
            Store(recipe.engine["store"]).close()  # A bad one fails here sooner than in a replica.
            cores = cores or max(usable_cores() // replicas, 1)
            stack.enter_context(local_ray(replicas * cores, logging_level=logging.ERROR))
        else:
            stack.enter_context(_connected(address))
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray's own would not clean up.
        deployments = import_extra("tenuto.serve.cluster.deployments", "cluster")
        application = deployments.replicas_of(
            recipe, cores or 1, num_replicas=replicas, max_constructor_retry_count=1
        )
        # A command that was killed leaves its replicas, and the next in its place replaces them.
        name = f"tenuto-{socket.gethostname()}-{listener.getsockname()[1]}"
        _log.info("starting %d replicas as the Ray Serve application %s", replicas, name)
        running = deployments.deployed(application, name, is_shared=address is not None)
        front = deployments.front_of(recipe, stack.enter_context(running))
        process.run(front, listener, recipe.drain, front.close)


@contextmanager
def _connected(address: str) -> Iterator[None]:
    if address == "local" or "://" in address:
        raise InvalidInput(
            f"--ray-address is HOST:PORT of a cluster's head, or auto, not {address!r}; run the "
            "command on one of the cluster's nodes"
        )
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")
    ray = import_extra("ray", "cluster")
    try:
        if address != "auto":  # Ray would go on trying for many minutes.
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, ValueError, OverflowError, RuntimeError, ray.exceptions.RayError) as error:
        raise InvalidInput(
            f"cannot join the Ray cluster at {address} ({error}); give HOST:PORT of its head, and "
            "run the command on one of its nodes"
        ) from error
    try:
        yield
    finally:
        ray.shutdown()
