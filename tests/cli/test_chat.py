import os
import re
import textwrap

import pexpect
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import tenuto
from tenuto.cli import app
from tenuto.cli.conversation import Conversation
from tenuto.cli.terminal import printable, wrapped
from tests.cli.command import SMOLLM, TENUTO, run
from tests.dialects.published import scripted_engine
from tests.dialects.test_reasoning import REPLY, THINKING
from tests.dreamzero import checkpoints
from tests.example_files import write_lora

OBEYED = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
SHORT = ("--max-tokens", "6", "--temperature", "0")


@pytest.fixture
def chat(tiny_folder, tmp_path):
    """Pipes text into the command, within this process."""

    def invoke(text, *options):
        arguments = ["chat", str(tiny_folder), "--store", str(tmp_path), *(options or SHORT)]
        return CliRunner().invoke(app, arguments, input=text)

    return invoke


@pytest.fixture
def stored(tiny_folder, tmp_path):
    """What each session in the store holds from one role."""

    def read(role="user"):
        with tenuto.Engine(tiny_folder, store=tmp_path) as engine:
            chats = {each.id: engine.session(each.id).messages for each in engine.sessions()}
        return {id: [m["content"] for m in chats[id] if m["role"] == role] for id in chats}

    return read


def test_a_new_process_picks_up_where_the_chat_stopped(tiny_folder, tmp_path, chat, stored):
    """Its locale cannot spell the random reply, which must not stop it."""
    options = ("--temperature", "100", "--seed", "1", "--max-tokens", "50")
    first = chat("one\n", *options, "--session", "ada", "--system", "Be brief.")
    arguments = ("chat", tiny_folder, "--store", tmp_path, "--session", "ada", *options)
    second = run(*arguments, input=b"two", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    unbroken = chat("one\ntwo\n", *options, "--system", "Be brief.")
    assert second.returncode == 0, second.stderr
    assert stored() == {"ada": ["one", "two"], "main": ["one", "two"]}
    expected = unbroken.stdout.removeprefix(first.stdout)
    assert not expected.isascii()
    assert second.stdout == expected.encode("ascii", "backslashreplace").decode()


def test_fork_switch_and_rewind_change_the_sessions_they_name(chat, stored):
    script = "a\n/fork\nb\n/fork my idea\nc\nd\n/rewind 2\ne\n/switch main\n/fork\nf\n/rewind\n"
    done = chat(script + "/switch\n/quit\nnever sent\n")
    assert done.exit_code == 0
    assert stored() == {
        "main": ["a"],
        "fork-1": ["a", "b"],
        "my idea": ["a", "b", "e"],
        "fork-2": ["a"],
    }
    assert "* fork-2: 1 turn, from main at turn 1" in done.stderr


def test_standard_output_holds_the_replies_alone(chat, stored):
    done = chat("hello\n/stats\n/help\n")
    assert done.stdout == printable(stored("assistant")["main"][0]) + "\n"
    assert re.search(r"last reply +6 tokens", done.stderr)
    assert "Cut off after 6 tokens" in done.stderr
    assert "/rewind [N]" in done.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_file_as_people_save_it_just_works(chat, stored, encoding):
    text = "\ufeffcafé\r\n\r\n  \r\n//etc\r\n/fork b\r\n last"
    assert chat(text.encode(encoding)).exit_code == 0
    assert stored() == {"main": ["café", "/etc"], "b": ["café", "/etc", " last"]}


def test_no_text_is_taken_for_markup_or_an_escape(chat, stored):
    hostile = "[red]x[/oops] :smile: \x1b]0;title\x07"
    script = f"/fork {hostile}\n{hostile}\n" + "more\n" * 5 + "/rewind 5\n/switch\n/stats\n"
    done = chat(script, "--temperature", "100", "--seed", "1", "--max-tokens", "200")
    assert done.exit_code == 0
    assert OBEYED.search(stored("assistant")[hostile][0])
    assert not OBEYED.search(done.stdout + done.stderr)
    assert r"user: [red]x[/oops] :smile: \x1b]0;title\x07" in done.stderr
    assert stored()[hostile] == [hostile]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"/frok", "no command '/frok'"),
        (b"/rewind many", "number of turns"),
        (b"/rewind 9", "cannot rewind by 9"),
        (b"/switch nobody", "no session 'nobody'"),
        (b"/fork main", "already exists"),
        (b"caf\xe9", "not valid utf-8"),
        (b"x" * 5000, "context of 4096"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_piped_line_ends_the_run_and_loses_nothing(chat, stored, line, cause):
    done = chat(b"kept\n" + line + b"\nnever sent\n")
    assert isinstance(done.exception, tenuto.TenutoError)
    assert cause in str(done.exception)
    assert stored() == {"main": ["kept"]}


def test_a_bad_option_is_refused_before_a_session_is_made(chat, stored):
    assert "top_p must be" in str(chat("", "--top-p", "7").exception)
    assert stored() == {}


def test_an_adapter_gives_the_replies_that_it_gives_in_the_library(
    chat, stored, tiny_model, tmp_path_factory
):
    adapter = write_lora(tmp_path_factory.mktemp("adapter"), layers=2, width=64, seed=0)
    assert "no adapter" in str(chat("", "--adapter", "absent").exception)
    assert stored() == {}
    chat("hello\n", *SHORT, "--repetition-penalty", "1", "--adapter", str(adapter))
    with tenuto.Engine(tiny_model) as engine:
        tuned, plain = (
            engine.session(adapter=each).send("hello", max_tokens=6, temperature=0).text
            for each in (adapter, None)
        )
    assert stored("assistant")["main"] == [tuned] != [plain]


def test_a_robot_model_is_sent_to_the_server(tmp_path):
    checkpoints.tiny_checkpoint(tmp_path)
    done = CliRunner().invoke(app, ["chat", str(tmp_path)], input="hello")
    assert "not a chat model; run it with `tenuto serve`" in str(done.exception)


@given(st.lists(st.text("ab", min_size=1, max_size=9), max_size=30), st.integers(1, 7))
def test_streamed_lines_break_between_words_however_the_text_arrives(words, size):
    text = " ".join(words)
    pieces = [text[start : start + size] for start in range(0, len(text), size)]
    assert "".join(wrapped(pieces, 12)) == textwrap.fill(text, 12)


def test_wrapping_keeps_indentation_and_streams_text_without_spaces():
    assert "".join(wrapped(["if x:\n ", "   y\n\n", "z"], 12)) == "if x:\n    y\n\nz"
    source = iter("河" * 100)
    assert next(wrapped(source, 80)).startswith("河")
    assert len(list(source)) > 50


def test_ctrl_c_undoes_the_turn_and_the_chat_goes_on():
    program, *arguments = [*TENUTO, "chat", SMOLLM, "--temperature", "0"]
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": "1"}
    child = pexpect.spawn(program, arguments, env=environment, encoding="utf-8", timeout=300)

    def say(line):
        child.sendline(line)
        child.expect_exact("main> ")
        return child.before

    with child:
        child.expect_exact("main> ")
        before = say("What is the capital of France?")
        assert "Paris" in before
        assert "back at its start" in say("/rewind")

        child.sendline("Tell me a very long story.")
        child.expect(r"story\.\s.*\w+ \w+ \w+ ")
        child.sendintr()
        child.expect_exact("Undone: main is still at turn 0.")
        child.expect_exact("main> ")
        assert say("What is the capital of France?") == before

        assert "there is no command" in say("/frok")
        say("\x1b[200~Say hi.\n/quit\x1b[201~")  # A paste of two lines is one message.
        assert "main: 2 turns" in say("/switch")
        child.sendeof()
        child.expect(pexpect.EOF)
    assert child.exitstatus == 0


def test_a_thought_is_shown_apart_from_the_reply(tmp_path, capsys):
    with scripted_engine(tmp_path, THINKING) as engine:
        engine.model.decoder.direct(say=REPLY)
        capsys.readouterr()  # An earlier command may have left the loader's log on.
        Conversation(engine, engine.session(), {}).handle("Hi")
    assert capsys.readouterr() == ("Yes.\n", "Hm, é.\n\n")
