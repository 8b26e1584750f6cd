"""Whisper, SmolLM2 and Piper with their real weights."""

import difflib
import sys

import numpy as np
import pytest

import tenuto
from tenuto import Audio, Transcript, cli
from tenuto.api import load_model
from tenuto.cli.talk import _answer
from tenuto.media.audio import RATE, read_audio
from tenuto.models.speech.model import SpeechModel
from tenuto.models.speech.question import WINDOW, _is_silent, windows
from tests.cli.command import SMOLLM
from tests.speech.support import VOICE, WHISPER, noise, recorded, saying, words
from tests.tiny_models import CHATML, tiny_checkpoint

UNSPOKEN = {"max_tokens": 1, "speak": False}


@pytest.fixture
def engine(smollm, whisper, voice):
    with tenuto.Engine(SpeechModel(smollm, whisper, voice), memory="512MiB") as engine:
        yield engine


def likeness(one, other):
    return difflib.SequenceMatcher(None, words(one), words(other)).ratio()


def test_questions_in_one_batch_are_transcribed_as_whisper_alone_does(engine):
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    texts = ["How many people live in London?", "Please tell me a story about a dog and a cat."]
    questions = [recorded(text) for text in texts]
    replies = engine.send_all([(engine.session(), each) for each in questions], **UNSPOKEN)

    alone = WhisperForConditionalGeneration.from_pretrained(WHISPER)
    processor = WhisperProcessor.from_pretrained(WHISPER)
    for text, question, reply in zip(texts, questions, replies, strict=True):
        heard = processor(read_audio(question).samples, sampling_rate=RATE, return_tensors="pt")
        tokens = alone.generate(heard.input_features)[0]
        assert reply.transcript == processor.decode(tokens, skip_special_tokens=True).strip()
        assert likeness(reply.transcript, text) > 0.7


def test_speech_starts_with_the_first_sentence_and_reads_back_as_the_text(engine):
    chat, answer = engine.session(), "Dogs are good friends. They like to run and play outside."
    with chat.stream(recorded("Tell me about dogs."), **saying(answer)) as stream:
        events = list(stream.events())
    reply, kinds = stream.reply, [type(event) for event in events]
    first = kinds.index(Audio)
    assert events[0] == Transcript(reply.transcript) and str in kinds[first:]
    assert len([word for word in "".join(events[1:first]).split() if word[-1] in ".!?"]) == 1
    sounds = [event.samples for event in events if isinstance(event, Audio)]
    assert np.array_equal(np.concatenate(sounds), reply.audio.samples)
    assert np.abs(sounds[0]).max() == pytest.approx(0.9)
    assert [each["content"] for each in chat.messages] == [reply.transcript, reply.text]

    read_back = engine.session().send(reply.audio.encode("mp3"), **UNSPOKEN).transcript
    assert likeness(read_back, reply.text) > 0.85


def test_a_long_question_is_heard_to_its_end(engine):
    start, end = (read_audio(recorded(t)).samples for t in ("Good morning.", "What time is it?"))
    # The last words lie across the 30 second mark.
    samples = np.concatenate([start, np.zeros(WINDOW - len(start) - RATE // 2, "f4"), end])
    parts = windows(samples)
    assert len(parts) == 2 and len(parts[1]) > len(end)
    assert np.array_equal(np.concatenate(parts), samples)
    transcript = engine.session().send((samples, RATE), **UNSPOKEN).transcript
    assert words(transcript) == words("Good morning. What time is it?")


def test_silence_and_faint_noise_are_not_made_into_words(engine):
    chat = engine.session()
    for level in (0, 0.002):
        with pytest.raises(tenuto.InvalidInput, match="no speech"):
            chat.send(noise(0, level, seconds=3))
    for seed in range(1, 20):
        assert _is_silent(noise(seed, 0.002, 3).samples)
    faint = read_audio(recorded("What time is it?")).samples / 30
    faint += noise(0, 0.002, 3).samples[: len(faint)]
    assert "what" in words(engine.session().send((faint, RATE), **UNSPOKEN).transcript)
    assert chat.turns == 0
    assert chat.send(["Hello.", noise(0, 0)], **UNSPOKEN).transcript == ""


def test_a_transcript_that_loops_is_written_again(engine, whisper, monkeypatch):
    write, temperatures = whisper._write, []

    def looping_at_first(relay, temperature):
        temperatures.append(temperature)
        tokens = yield from write(relay, temperature)
        return tokens if temperature else tokens * 20

    monkeypatch.setattr(whisper, "_write", looping_at_first)
    reply = engine.session().send(recorded("What time is it?"), **UNSPOKEN)
    assert (words(reply.transcript), temperatures) == (words("What time is it?"), [0, 0.2])


def talk(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["tenuto", "talk", *arguments])
    with pytest.raises(SystemExit) as exit:
        cli.main()
    return exit.value.code, *capsys.readouterr()


def test_talk_answers_aloud_and_goes_on_from_a_stored_chat(
    smollm, voice, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "q.wav").write_bytes(recorded("What is my name?"))
    with tenuto.Engine(smollm, store="store") as engine:
        engine.session("ada", system="Be brief.").send("I am Ada.", max_tokens=2, temperature=0)
    status, out, err = talk(
        monkeypatch,
        capsys,
        *("q.wav", "-o", "a.ogg", "--model", SMOLLM, "--listen", WHISPER, "--voice", VOICE),
        *("--store", "store", "--session", "ada", "--max-tokens", "6", "--temperature", "0"),
    )
    assert not status and "my name" in err
    with tenuto.Engine(SpeechModel(smollm, None, voice), store="store") as engine:
        chat = engine.session("ada")
        said = [message["content"] for message in chat.messages]
        again = chat.fork(at=1).send(said[3], max_tokens=6, temperature=0, repetition_penalty=1.1)
    # However the model words its answer, the file holds all of it.
    assert again.text == said[4] and again.audio.seconds > 0
    assert read_audio(tmp_path / "a.ogg").seconds == pytest.approx(again.audio.seconds, abs=0.02)
    assert said[:2] == ["Be brief.", "I am Ada."] and said[4:] == [out[:-1]]
    assert f"Heard: {said[3]}" in err


def test_talk_shows_a_thought_and_does_not_speak_it(voice, toy_whisper, tmp_path, capsys):
    template = CHATML + "{% if add_generation_prompt %}<think>\n{% endif %}"
    (tiny_checkpoint(tmp_path, "llama") / "chat_template.jinja").write_text(template)
    model = SpeechModel(load_model(tmp_path), toy_whisper, voice)
    with tenuto.Engine(model) as engine:
        letter = dict.fromkeys(model.tokenizer.encode("a"), 100)
        audio = _answer(engine.session(), noise(0), {"logit_bias": letter, "max_tokens": 5})
    out, err = capsys.readouterr()
    assert (audio.seconds, out) == (0, "\n") and "\naaaaa\n" in err


@pytest.mark.parametrize(
    "arguments",
    [["absent.wav"], ["cut.wav"], *(["q.wav", "-o", o] for o in ("a.txt", "no/a.wav", "q.wav"))],
)
def test_talk_refuses_a_bad_file_before_it_loads(arguments, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    noise(0).save("q.wav")
    (tmp_path / "cut.wav").write_bytes(noise(0).encode("wav")[:999])
    status, _, err = talk(monkeypatch, capsys, *arguments)
    assert status == 1 and err.startswith("error: ")


def test_talk_gives_its_device_to_the_engine(voice, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    noise(0).save("q.wav")
    stages = ("--listen", WHISPER, "--voice", VOICE)
    status, _, err = talk(monkeypatch, capsys, "q.wav", *stages, "--device", "abacus")
    assert status == 1 and "error: device" in err
