import atexit
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np

SIMULATED = os.environ.get("TRITON_INTERPRET") == "1"
"""The interpreter is slow, so there the checks take fewer and smaller cases."""

GREEDY = {"max_tokens": 2, "temperature": 0, "ignore_eos": True}

_SCRATCH = tempfile.mkdtemp(prefix="tenuto-gpu-")
atexit.register(shutil.rmtree, _SCRATCH, ignore_errors=True)


def new_folder():
    return Path(tempfile.mkdtemp(dir=_SCRATCH))


def assert_alike(got, want):
    """Two chat replies, from devices that round differently."""
    assert got.token_ids == want.token_ids and got.usage == want.usage, (got, want)
    np.testing.assert_allclose(got.logprobs, want.logprobs, atol=0.02)
