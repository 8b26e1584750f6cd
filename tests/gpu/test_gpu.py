"""Triton decides on import whether it interprets or compiles, so each has a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import tenuto
from tenuto.state import CacheGroup, PagePool


def run(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, "-m", *arguments],
        cwd=Path(__file__).resolve().parents[2],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_gpu_command_passes_on_the_simulator():
    assert "logprobs are equal" in run("tests.gpu", "--simulate")


def test_the_kernels_compile_for_sm_80_and_sm_90(tmp_path):
    printed = run("tests.gpu.compiling", TRITON_CACHE_DIR=str(tmp_path))
    assert printed.count("sm_80 _attend") == printed.count("sm_90 _attend") == 1
    assert printed.count("of DreamZero") == 4


@pytest.mark.parametrize("device", ["cuda", "cuda:1"])
def test_asking_for_a_gpu_where_there_is_none_names_the_remedy(device):
    with pytest.raises(tenuto.InvalidInput, match='or use "cpu"'):
        tenuto.Engine("a model that is never looked for", device=device)
    with pytest.raises(tenuto.InvalidInput, match='or use "cpu"'):
        PagePool(CacheGroup(1, 1, 2), device=device)
