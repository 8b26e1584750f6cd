import os
import re
import subprocess
import sys

import pytest

from tests.cli.command import SMOLLM, run

EVERY_HELP = """
import sys, typer

def show_helps(root, command, *path):
    root.main([*path, "--help"], prog_name="tenuto", standalone_mode=False)
    for name, inner in getattr(command, "commands", {}).items():
        show_helps(root, inner, *path, name)

def packages_after_helps_of(app):
    root = typer.main.get_command(app)
    show_helps(root, root)
    return {name.partition(".")[0] for name in sys.modules} - sys.stdlib_module_names

bare = typer.Typer()
bare.command("one")(lambda: None)
bare.command("two")(lambda: None)
needed_by_typer = packages_after_helps_of(bare)
from tenuto.cli import app
print(*packages_after_helps_of(app) - needed_by_typer, file=sys.stderr)
"""


def test_no_commands_help_imports_more_than_typer_does():
    done = subprocess.run([sys.executable, "-c", EVERY_HELP], capture_output=True, text=True)
    assert done.stderr.strip() == "tenuto"
    for command in ("chat", "demo", "serve", "sessions", "sessions gc"):
        assert f"Usage: tenuto {command} " in done.stdout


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
