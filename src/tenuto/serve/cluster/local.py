"""A Ray for this machine alone, which ends with the block that started it."""

import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from tenuto.errors import TenutoError, import_extra

OBJECT_STORE_BYTES = 80 * 2**20
"""Nearly Ray's least: no state passes through it."""
MAX_FOLDER_LENGTH = 20
"""Ray puts sockets deep in its folder, and a socket's path has at most 107 bytes."""


def private_environment() -> dict[str, str]:
    return {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On every system, this means loopback only.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_enable_metrics_collection": "0",  # Ray's own, which nothing would read.
        # Or any user of this machine could run code as this one.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_worker_niceness": "0",  # By default any other program would starve the replicas.
        "RAY_DEDUP_LOGS": "0",  # Each request has its line.
    }


@contextmanager
def head_options() -> Iterator[dict[str, Any]]:
    """Within the block, a Ray started with these options calls on no other host."""

    def python_for(component: str, *_: object) -> list[str]:
        wrapper = (
            ["-m", "tenuto.serve.cluster.idle_agent"] if component == "dashboard_agent" else []
        )
        return [sys.executable, "-u", *wrapper]

    launcher = "ray._private.services._build_python_executable_command_memory_profileable"
    with (
        # Even with the dashboard and usage statistics off, Ray starts the dashboard's process,
        # which asks three clouds' metadata addresses where it is. No setting stops that.
        mock.patch("ray._private.node.Node.start_api_server"),
        mock.patch(launcher, python_for, create=True),
    ):
        # Given a TPU, Ray would ask about that too.
        yield {"resources": {"TPU": 0}, "object_store_memory": OBJECT_STORE_BYTES}


def keep_replica_on_loopback() -> None:
    """Ray has each replica open a gRPC port on every interface, even on a node of loopback."""
    replica = import_extra("ray.serve._private.replica", "cluster")
    if add_port := getattr(replica, "add_port_to_grpc_server", None):
        vars(replica)["add_port_to_grpc_server"] = lambda server, address: add_port(
            server, address.replace("[::]", "127.0.0.1")
        )


def new_folder() -> tempfile.TemporaryDirectory[str]:
    parent = None if len(tempfile.gettempdir()) <= MAX_FOLDER_LENGTH else "/tmp"
    return tempfile.TemporaryDirectory(prefix="tenuto-", dir=parent, ignore_cleanup_errors=True)


@contextmanager
def local_ray(cores: int, **options: Any) -> Iterator[None]:
    os.environ.update(private_environment())
    os.environ.setdefault("PYTHONWARNINGS", "ignore::DeprecationWarning")  # Ray warns itself.
    ray = import_extra("ray", "cluster")
    with new_folder() as folder:
        try:
            try:
                with head_options() as head:
                    ray.init("local", num_cpus=cores, _temp_dir=folder, **head, **options)
            except Exception as error:  # Ray raises nothing narrower.
                message = f"Ray did not start ({error}); if this machine is very busy, try again"
                raise TenutoError(message) from error
            yield
        finally:
            ray.shutdown()
