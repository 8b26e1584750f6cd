"""From streamed text to phonemes."""

import pytest

from tenuto import InvalidInput, NotFound, TenutoError
from tenuto.models.speech.phonemes import Phonemizer
from tenuto.models.speech.sentences import LONGEST, Sentences
from tenuto.models.speech.voice import Voice
from tests.speech.support import VOICE


@pytest.mark.parametrize("step", [1, 3, 1000])
def test_sentences_do_not_depend_on_how_the_text_came(step):
    wanted = [
        "Dr. J. Smith paid 3.50, e.g. for tea. ",
        'He asked "why?" ',
        "So:\n",
        "1. It was 1990. ",
        "日本。",
        "word " * 47 + "word ",
        "word ",
    ]
    text, sentences = "".join(wanted), Sentences()
    found = [s for at in range(0, len(text), step) for s in sentences.push(text[at : at + step])]
    assert [each.strip() for each in found + sentences.flush()] == [each.strip() for each in wanted]


def test_text_with_no_break_is_not_held_for_ever():
    assert Sentences().push("x" * (2 * LONGEST + 1)) == ["x" * LONGEST] * 2


def test_text_stays_text(voice, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spell = Phonemizer("en-us")
    plain, marked, empty, divider, _, longest = spell(
        [
            "Hello, big world!",
            "# **Hello,** [[big]]\x01\n`world`! \U0001f600",
            "*** ...",
            "[[ppppffffpppp]]",
            "-w out.wav $(touch made)",
            "\U00020000" * LONGEST,
        ]
    )
    assert plain == marked and [clause[-1] for clause in plain] == [",", "!"]
    assert empty == [] and len(divider) == 1 and len(longest) <= 1
    assert not list(tmp_path.iterdir())


def test_a_missing_program_or_language_is_named(voice, monkeypatch):
    with pytest.raises(TenutoError, match="has the language"):
        Phonemizer("zz-absent")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(TenutoError, match="install espeak-ng"):
        Voice(VOICE)


def test_what_is_not_a_voice_is_refused(tmp_path):
    with pytest.raises(NotFound, match="no voice"):
        Voice("alloy")
    (tmp_path / "v.onnx").write_bytes(b"damaged")
    (tmp_path / "v.onnx.json").write_text("{}")
    with pytest.raises(InvalidInput, match="as a Piper voice"):
        Voice(tmp_path / "v.onnx")
