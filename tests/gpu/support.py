import atexit
import os
import shutil
import tempfile
from pathlib import Path

SIMULATED = os.environ.get("TRITON_INTERPRET") == "1"
"""The interpreter is slow, so there the checks take fewer and smaller cases."""

_SCRATCH = tempfile.mkdtemp(prefix="tenuto-gpu-")
atexit.register(shutil.rmtree, _SCRATCH, ignore_errors=True)


def new_folder():
    return Path(tempfile.mkdtemp(dir=_SCRATCH))
