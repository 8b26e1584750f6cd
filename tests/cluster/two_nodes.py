"""A Ray cluster of two nodes on loopback, run by a process of its own.

That process does what an operator would: each line of its input is a call of `Operator`.
"""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tenuto.serve.cluster.local import head_options, new_folder, private_environment


class Operator:
    def __init__(self, cluster):
        self._cluster = cluster

    def address(self):
        return self._cluster.address

    def deploy(self, config):
        """What `serve deploy` has Ray's dashboard do, which these tests do not start."""
        from ray import serve
        from ray.serve.schema import ServeDeploySchema

        serve.start(config["proxy_location"], config["http_options"])
        serve.context._get_global_client().deploy_apps(ServeDeploySchema(**config))

    def applications(self):
        from ray import serve

        details = serve.context._get_global_client().get_serve_details()
        return {
            name: {
                "status": each["status"],
                "message": each["message"],
                "replicas": each["deployments"].get("Replica", {}).get("replicas", []),
            }
            for name, each in details["applications"].items()
        }

    def listeners(self, application, count):
        from ray import serve

        async def find():
            handle, found = serve.get_deployment_handle("Replica", application), {}
            while len(found) < count:
                async with handle.options(session_id=os.urandom(4).hex()).choose_replica() as one:
                    found[one.replica_id] = one.replica_metadata
            return found

        return asyncio.run(find())


def main():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Ray prints too.
    import ray
    from ray.cluster_utils import Cluster

    with new_folder() as folder:
        os.environ["RAY_TMPDIR"] = folder  # Where it leaves its address for `ray.init()` to find.
        Path(folder, "ray").mkdir()
        cluster = Cluster(enable_token_auth=True)
        try:
            with head_options() as options:
                # One replica of the shared application fits on each, and one more of any other.
                cluster.add_node(num_cpus=2, temp_dir=folder, **options)
                cluster.add_node(num_cpus=2, temp_dir=folder, **options)
            ray.init(cluster.address)
            for line in sys.stdin:
                name, *arguments = json.loads(line)
                answer = getattr(Operator(cluster), name)(*arguments)
                print(json.dumps(answer, default=str), file=answers, flush=True)
        finally:
            ray.shutdown()
            cluster.shutdown()


class TwoNodes:
    def __init__(self, process, environment, log):
        self._process, self.environment, self.log = process, environment, log

    def __getattr__(self, name):
        def call(*arguments):
            print(json.dumps([name, *arguments], default=str), file=self._process.stdin, flush=True)
            line = self._process.stdout.readline()
            assert line, f"the cluster ended:\n{self.log.read_text()[-8000:]}"
            return json.loads(line)

        return call


@contextmanager
def two_nodes(environment, log):
    environment = environment | private_environment()
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "tests.cluster.two_nodes"],
            cwd=Path(__file__).parents[2],
            env=inherited | environment,
            text=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=output,
        )
    try:
        yield TwoNodes(process, environment, log)
    finally:
        family = [
            psutil.Process(process.pid),
            *psutil.Process(process.pid).children(recursive=True),
        ]
        with suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=60)
        for each in family:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()


if __name__ == "__main__":
    main()
