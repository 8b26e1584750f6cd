"""Frameworks, each in a program of its own under `clients/`, since they patch what they import."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

INSTALLED = Path(sys.prefix) / "clients"


@pytest.fixture
def run(tmp_path):
    if not INSTALLED.is_dir():
        pytest.skip("the clients are absent; `make test` installs them")

    def run_program(name, server, *arguments):
        # None of the developer's keys, proxies or settings reach them.
        kept = {name: value for name, value in os.environ.items() if name.startswith("PYTHON")}
        own = {"PYTHONPATH": str(INSTALLED), "HOME": str(tmp_path), "OMP_NUM_THREADS": "1"}
        command = [sys.executable, Path(__file__).with_name("clients") / name, server.url]
        done = subprocess.run(
            [*command, *arguments], env=kept | own, cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr

    return run_program


def test_the_agents_sdk_runs_tools_streams_handoffs_and_sessions(run, keyed):
    run("use_agents_sdk.py", keyed)  # It has no adapters, and so takes the SDK's default model.


def test_litellm_calls_tools_and_knows_an_overflow_by_each_protocol(run, server):
    run("use_litellm.py", server)


def test_lm_eval_gives_the_scores_of_its_hf_backend(run, server, tiny_folder):
    run("use_lm_eval.py", server, tiny_folder)
