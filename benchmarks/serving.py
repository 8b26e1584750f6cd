"""Starts `tenuto serve` for a benchmark."""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextmanager
def serving(model, *flags):
    """Gives the server's URL and process once it listens."""
    command = [sys.executable, "-m", "tenuto", "serve", model, "--port", "0", *flags]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            while not (found := re.search(r"serving on (\S+)\n", Path(log.name).read_text())):
                if process.poll() is not None:
                    raise SystemExit(f"tenuto did not start:\n{Path(log.name).read_text()}")
                time.sleep(0.02)
            yield found[1], process
        finally:
            process.terminate()
            process.wait()
