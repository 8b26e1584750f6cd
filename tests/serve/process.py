"""A real server process on a free loopback port."""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

ROOT = Path(__file__).parents[2]


class Server:
    """`with Server(model, "--memory", "8MiB") as server:` gives `server.url` and `server.http`.

    `program` is Python source to run in place of the `tenuto` command, with the same arguments.
    """

    def __init__(self, model, *arguments, program="from tenuto.cli import main; main()", cwd=ROOT):
        self._folder = tempfile.TemporaryDirectory(prefix="tenuto-test-")
        self._log = Path(self._folder.name) / "log"
        command = [sys.executable, "-c", program, "serve", model, "--port", 0, *arguments]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, command)), stdout=log, stderr=log, cwd=cwd
            )
        try:
            self.url = self._wait_for_address()
        except BaseException:
            self.process.kill()
            self.process.wait()
            raise
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)

    @property
    def log(self):
        return self._log.read_text()

    def stop(self):
        """Send SIGTERM and return the exit status."""
        self.process.terminate()
        try:
            return self.process.wait(60)
        finally:
            self.process.kill()
            self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.http.close()
        self.stop()
        self._folder.cleanup()

    def _wait_for_address(self):
        deadline = time.monotonic() + 400  # The first start compiles the kernels.
        while not (found := re.search(r"serving on (http://\S+)\n", self.log)):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the server did not start:\n{self.log}")
            time.sleep(0.05)
        return found[1]
