import os
import re

import pytest

from tests.cli.command import SMOLLM, run


@pytest.mark.parametrize("command", [[], ["chat"], ["demo"], ["serve"], ["sessions"]])
def test_help_imports_nothing_heavy(command):
    done = run(*command, "--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "Usage" in done.stdout
    assert "typer" in imported
    assert not imported & {"torch", "numba", "transformers", "fastapi"}


def test_an_error_is_one_line_and_exit_status_one(tmp_path):
    done = run("chat", str(tmp_path / "[bold]absent"))
    assert done.returncode == 1
    assert done.stdout == ""
    assert done.stderr.splitlines()[1:] == [
        f"error: there is no model folder '{tmp_path}/[bold]absent'"
    ]


def test_the_demo_shows_real_replies_and_leaves_nothing_behind(tmp_path):
    done = run("demo", cwd=tmp_path, env=os.environ | {"TMPDIR": str(tmp_path), "COLUMNS": "200"})
    assert done.returncode == 0, done.stderr
    for word in ("Paris", "Seine", "Louvre", "copying 0 bytes", f"tenuto chat {SMOLLM}"):
        assert word in done.stdout
    assert done.stdout.count("The same bits") == 2

    sizes = re.search(r"(\S+) MiB saved: .* hold (\S+) MiB.* take (\S+) MiB", done.stdout)
    saved, held, apart = map(float, sizes.groups())
    assert 0 < saved == pytest.approx(apart - held, abs=0.11)
    resumed = re.search(r"(\d+) of (\d+) prompt tokens came from disk", done.stdout)
    assert int(resumed[1]) > 0.8 * int(resumed[2])
    assert not list(tmp_path.glob("tenuto*"))
