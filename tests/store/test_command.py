import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import tenuto
from tenuto.cli import app
from tenuto.errors import CorruptSnapshot, InvalidInput, NotFound
from tenuto.store import Store
from tenuto.store.backend import CHUNKS, HEADS
from tenuto.store.head import head_key
from tests.store.chats import TEXTS, say
from tests.store.support import chunk_names, flip, overwrite

ODD = "[bold]\x1b[2J🎻"


@pytest.fixture
def sessions(tiny_model, location):
    with tenuto.Engine(tiny_model, store=location) as engine:
        chat = engine.session("ada", system=f"Be {ODD}.")
        say(chat, TEXTS[0])
        chat.fork(ODD, at=0)
        say(engine.session("ada", tenant="acme"), TEXTS[1])

    def run(*arguments, status=0):
        command = ["sessions", *arguments, "--store", str(location)]
        result = CliRunner().invoke(app, command, catch_exceptions=False)
        assert result.exit_code == status
        return result.stdout

    return run


def test_list_and_show_print_users_text_as_text(sessions):
    listed = json.loads(sessions("list", "--json"))
    assert [(each["tenant"], each["id"], each["turns"]) for each in listed] == [
        ("", ODD, 0),
        ("", "ada", 1),
        ("acme", "ada", 1),
    ]
    assert "ada at turn 0" in sessions("list")
    assert "🎻" not in sessions("list", "--tenant", "acme")
    for output in (sessions("list"), sessions("show", "ada")):
        assert "[bold]\\x1b[2J🎻" in output
    shown = json.loads(sessions("show", "ada", "--tenant", "acme", "--json"))
    assert shown["messages"][0] == {"role": "user", "content": TEXTS[1]}
    assert shown["objects"]["kv"]["chunks"] == 3


def test_verify_finds_damage_and_rm_and_gc_clear_it_away(sessions, location):
    assert "3 sessions: none damaged" in sessions("verify")
    store = Store(location)
    page = store.read("acme", "ada").manifest.savepoints[-1].objects["kv"].chunks[0]
    overwrite(store, CHUNKS, page.name, flip)
    overwrite(store, HEADS, head_key("", ODD), flip)
    report = sessions("verify", status=1)
    assert f"acme/ada: the stored chunk chunks/{page.name} does not match" in report
    assert "2 damaged" in report
    assert "1 session: none damaged" in sessions("verify", "ada")
    with pytest.raises(CorruptSnapshot):
        sessions("show", ODD)
    with pytest.raises(NotFound, match="typo"):
        sessions("rm", "ada", "typo")
    sessions("rm", ODD)
    sessions("rm", "ada", "--tenant", "acme")
    assert "0 expired sessions" in sessions("gc", "--expire-after", "1.5h")
    assert chunk_names(store) == {
        r.name for r in store.read("", "ada").manifest.refs().values()
    } - {""}
    assert "1 session: none damaged" in sessions("verify")
    with pytest.raises(InvalidInput, match="30d"):
        sessions("gc", "--expire-after", "30")  # Days were surely meant, not seconds.
    assert "1 expired session" in sessions("gc", "--expire-after", "0s")
    assert not chunk_names(store)


def test_it_needs_no_torch_and_makes_no_store_of_a_typo(tmp_path):
    Store(tmp_path / "store")
    command = [sys.executable, "-X", "importtime", "-m", "tenuto", "sessions", "verify", "--store"]
    done = subprocess.run(
        [*command, tmp_path / "store"], capture_output=True, text=True, check=True
    )
    assert "tenuto.store" in done.stderr
    assert "torch" not in done.stderr
    assert "obstore" not in done.stderr
    done = subprocess.run([*command, tmp_path / "typo"], capture_output=True, text=True)
    assert (done.returncode, (tmp_path / "typo").exists()) == (1, False)
    assert "error: there is no store" in done.stderr
