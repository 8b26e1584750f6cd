"""A real S3 server, SeaweedFS, on loopback."""

import http.client
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

BUCKET = "tenuto"
KEY = {"accessKey": "test", "secretKey": "test-secret"}
IDENTITIES = [
    {"name": "test", "credentials": [KEY], "actions": ["Admin"]},
    {"name": "anonymous", "actions": ["Admin"]},  # makes the bucket, unsigned
]
PORTS = [
    f"-{part}.{port}"
    for part in ("master", "volume", "filer", "s3")
    for port in ("port", "port.grpc")
]


def find_weed():
    tools = Path(__file__).resolve().parents[2] / ".tools" / "bin"
    return shutil.which("weed") or shutil.which("weed", path=tools)


def free_ports(count):
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


def request(port, method, path, body=b""):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        connection.request(method, path, body)
        return connection.getresponse().status
    finally:
        connection.close()


@contextmanager
def s3_server(weed):
    """Run a server with one empty bucket, and give the AWS_* variables that reach it."""
    ports = dict(zip(PORTS, free_ports(len(PORTS)), strict=True))
    port = ports["-s3.port"]
    with tempfile.TemporaryDirectory(prefix="weed") as folder:
        log = Path(folder, "log")
        Path(folder, "s3.json").write_text(json.dumps({"identities": IDENTITIES}))
        command = [
            *(weed, "-logtostderr", "server", "-s3", f"-dir={folder}", "-ip=127.0.0.1"),
            *(f"{flag}={number}" for flag, number in ports.items()),
            *("-master.telemetry=false", "-s3.port.iceberg=0", "-s3.iam=false"),
            "-s3.config=s3.json",
            *("-master.volumeSizeLimitMB=256", "-volume.max=32", "-volume.minFreeSpace=0"),
            *("-master.raftHashicorp", "-master.electionTimeout=500ms"),
            *(f"-filer.localSocket={folder}/filer.sock", f"-s3.localSocket={folder}/s3.sock"),
        ]
        with log.open("wb") as output:
            process = subprocess.Popen(
                command,
                cwd=folder,
                stdout=output,
                stderr=output,
                env={
                    "HOME": folder,
                    "TMPDIR": folder,
                    "PATH": os.defpath,
                    "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1",
                },
            )
        try:
            deadline = time.monotonic() + 90
            while not _ready(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-4000:]}")
                time.sleep(0.1)
            yield {
                "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
                "AWS_REGION": "us-east-1",
                # Without a key, a client would look for one on other hosts.
                "AWS_ACCESS_KEY_ID": KEY["accessKey"],
                "AWS_SECRET_ACCESS_KEY": KEY["secretKey"],
                "AWS_METADATA_ENDPOINT": f"http://127.0.0.1:{port}",
                "AWS_EC2_METADATA_DISABLED": "true",
                "AWS_CONFIG_FILE": os.devnull,
                "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            }
        finally:
            process.kill()
            process.wait()
            # It puts these in /tmp whatever it is told.
            for number in ports.values():
                for path in Path("/tmp").glob(f"seaweedfs-*-{number}.sock"):
                    path.unlink()


def _ready(port):
    with suppress(OSError, http.client.HTTPException):
        request(port, "PUT", f"/{BUCKET}")
        # The second write waits out the master's warm-up, which takes some 15 seconds.
        return all(request(port, "PUT", f"/{BUCKET}/ready", b"ready") == 200 for _ in range(2))
    return False
