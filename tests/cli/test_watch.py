import os
import signal
import subprocess

import pytest
from typer.testing import CliRunner

import tenuto
from tenuto.cli import app
from tenuto.cli.terminal import printable
from tenuto.media.video import Video
from tests.cli.command import TENUTO
from tests.media.clips import clip
from tests.video.tiny import tiny_smolvlm

TIMES = [i / 10 for i in range(50)]
SHORT = ["--max-tokens", "4"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_smolvlm(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture
def film(tmp_path, monkeypatch):
    """FFmpeg would take this name for a protocol's."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "take:1.mp4").write_bytes(clip(TIMES))
    return "take:1.mp4"


def watch(*arguments):
    return CliRunner().invoke(app, ["watch", *map(str, arguments)], catch_exceptions=False)


def answers(model, steps, **sampling):
    """What the library says when given a number of frames, or a question, at each step."""
    with tenuto.Engine(model) as engine, Video(clip(TIMES)) as video:
        session, frames = engine.session(), video.frames(**sampling)
        for step in steps:
            if isinstance(step, str):
                yield printable(session.send(step, max_tokens=4, temperature=0).text.lstrip())
            else:
                session.observe([next(frames).pixels for _ in range(step)])


def test_it_answers_as_the_library_does(model, film):
    part = ["--fps", 2, "--start", 1, "--end", 4]
    done = watch(model, film, "--ask", "What?", "--ask", "Why?", *part, *SHORT)
    wanted = answers(model, [6, "What?", "Why?"], fps=2, start=1)
    assert done.stdout == "".join(f"{answer}\n" for answer in wanted)
    assert "Watching 0:01 of 0:04: 1 frame" in done.stderr and "Watched 6 frames" in done.stderr


def test_questions_can_be_put_along_the_way(model, film):
    done = watch(model, film, "--ask", "What?", "--every", 3, *SHORT)
    first, last = answers(model, [4, "What?", 1, "What?"])
    assert done.stdout == f"[0:03] {first}\n[0:04] {last}\n"


def test_a_stored_session_can_be_asked_later(model, film):
    assert watch(model, film, "--store", "kept", "--session", "door").stdout == ""
    options = ["--temperature", "0", "--repetition-penalty", "1", *SHORT]
    arguments = ["chat", str(model), "--store", "kept", "--session", "door", *options]
    done = CliRunner().invoke(app, arguments, "/switch door\nWhat?\n", catch_exceptions=False)
    assert done.stdout.lstrip() == next(answers(model, [5, "What?"])) + "\n"
    assert "user: [5 images]" in done.stderr


def test_a_video_longer_than_the_context_needs_no_option(tmp_path, film):
    small = tiny_smolvlm(tmp_path / "small", text={"max_position_embeddings": 512})
    assert "Watched 50 frames" in watch(small, film, "--fps", 10, "--ask", "What?", *SHORT).stderr


def test_bad_frames_are_reported(model, tmp_path):
    (tmp_path / "spoilt.mp4").write_bytes(clip(TIMES, codec="mjpeg", spoil={7, 8}))
    done = watch(model, tmp_path / "spoilt.mp4", "--ask", "What?", *SHORT)
    assert "Skipped 2 frames" in done.stderr and done.exit_code == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["take:1.mp4"], "--ask"),
        (["gone.mp4", "--ask", "What?"], "no file"),
        (["cut.mp4", "--ask", "What?"], "cut short"),
        (["take:1.mp4", "--ask", "What?", "--fps", 0], "fps"),
        (["take:1.mp4", "--ask", "What?", "--every", -1], "--every"),
        (["take:1.mp4", "--ask", "What?", "--start", 60], "no frame"),
        (["take:1.mp4", "--ask", "What?", "--format", "nonsense"], "nonsense"),
        (["take:1.mp4", "--ask", "What?", "--device", "abacus"], "device.*abacus"),
    ],
)
def test_mistakes_show_before_any_model_is_looked_for(film, tmp_path, arguments, message):
    (tmp_path / "cut.mp4").write_bytes(clip(TIMES)[:900])
    with pytest.raises(tenuto.TenutoError, match=message):
        watch("./absent", *arguments)


def test_a_model_that_cannot_see_is_refused(tiny_folder, film):
    with pytest.raises(tenuto.InvalidInput, match="SmolVLM"):
        watch(tiny_folder, film, "--ask", "What?", "--store", "kept")
    with tenuto.Engine(tiny_folder, store="kept") as engine:
        assert engine.sessions() == []


def test_ctrl_c_ends_a_live_source_and_the_question_is_answered(model):
    endless = ["testsrc=size=64x48", "--format", "lavfi"]
    command = [*TENUTO, "watch", model, *endless, "--ask", "What?", *SHORT]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert any(line.startswith(b"Watching 0:00: 1 frame") for line in process.stderr)
            os.kill(process.pid, signal.SIGINT)
            answer, notes = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 0 and b"Watched" in notes and answer.strip()
