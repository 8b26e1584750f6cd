"""The engine's promises, across all the stages."""

import asyncio
import copy
import io

import av
import numpy as np
import pytest
from PIL import Image

import tenuto
from tenuto import Audio, InvalidInput, Transcript
from tenuto.api import load_model
from tenuto.media.audio import read_audio
from tenuto.models.speech.microphone import Detection, Sound
from tenuto.models.speech.model import SpeechModel
from tenuto.ops.stages import Stage
from tenuto.state import Payload
from tests.engine.support import assert_empty, bits, cold
from tests.speech.support import VOICE, as_part, noise, recorded, saying
from tests.tiny_models import CHATML, tiny_checkpoint
from tests.video.tiny import tiny_smolvlm


@pytest.fixture
def model(tiny_model, toy_whisper, voice):
    return SpeechModel(tiny_model, copy.copy(toy_whisper), copy.copy(voice))


@pytest.fixture
def engine(model):
    with tenuto.Engine(model, memory="64MiB") as engine:
        yield engine
    assert_empty(engine)
    assert len(model.buffer) == 0


SHORT = saying("Hi. Go.")


def spy(stage, before):
    def function(batch):
        before(batch)
        return stage.function(batch)

    return Stage(function, stage.cost)


def test_200_cancellations_in_every_stage_return_to_baseline(engine, model):
    runtime, chat = engine._runtime, engine.session()
    chat.send(noise(0), max_tokens=2, speak=False)
    baseline, places = engine.stats().resident_bytes, set()
    # The second half resend a recording that was heard, which reaches the later stages cheaply.
    rounds = [(steps, steps + 1) for steps in range(13)] + [(steps, 0) for steps in range(12)]
    for steps, seed in rounds * 2:
        forks = [chat.fork() for _ in range(4)]
        sound, options = noise(seed), {"max_tokens": 8, **saying("A")}
        salt = f"{engine.stats().rollbacks}" if seed else ""
        streams = [fork.stream(sound, cache_salt=salt, **options) for fork in forks]
        for _ in range(steps):
            runtime.scheduler.step()
        for stream in streams:
            places.add(place_of(stream._transaction.task))
            stream.close()
        assert all(fork.messages == chat.messages for fork in forks)
        assert (len(model.buffer), engine.stats().resident_bytes) == (0, baseline)
    stages = {"_embed", "_encode", "_hand_over", "_decode", "Generate", "_spell", "_synthesize"}
    assert places == {"queue", "BackgroundJob", "WaitForReader", *stages}
    assert engine.stats().rollbacks == 200


def place_of(task):
    function = getattr(task.awaiting, "_function", type(task.awaiting))
    return getattr(function, "func", function).__name__ if task.admitted else "queue"


def test_stages_batch_across_sessions(engine, model):
    heard, spelt = [], []
    model.whisper._decoding = spy(model.whisper._decoding, lambda batch: heard.append(len(batch)))
    model.voice._spelling = spy(model.voice._spelling, lambda batch: spelt.append(len(batch)))
    # One tenant's second turn would wait a step for the prefix that the first computes.
    turns = [(engine.session(tenant=tenant), noise(0)) for tenant in "ab"]
    # With no grammar, since two background jobs need not end in the same step.
    letter = dict.fromkeys(model.tokenizer.encode("a"), 100)
    one, other = engine.send_all(turns, logit_bias=letter, max_tokens=3, temperature=0)
    assert set(heard) == {2} and set(spelt) == {2}
    assert np.array_equal(one.audio.samples, other.audio.samples)


def test_a_chat_gets_a_token_in_each_step_while_others_are_heard(engine):
    with engine.session().stream("Hi", speak=False, **saying("abcdefgh")) as typed:
        next(typed)
        others = [engine.session().stream(noise(seed), **SHORT) for seed in range(3)]
        steps = engine.stats().steps
        assert "".join(typed) == 'abcdefgh"' and engine.stats().steps - steps <= 10
        assert {place_of(other._transaction.task) for other in others} == {"_decode"}


def test_the_chat_answers_the_transcript_as_if_it_were_typed(engine, tiny_model):
    options = {"max_tokens": 5, "temperature": 0, "ignore_eos": True}
    reply = engine.session().send(["Listen:", noise(0)], speak=False, **options)
    assert reply.transcript and reply.audio is None and isinstance(reply, tenuto.Reply)
    assert [bits(reply)] == cold(tiny_model, [f"Listen:\n{reply.transcript}"], options)


def test_plain_iteration_gives_text_and_still_speaks(engine):
    with engine.session().stream(noise(0), **SHORT) as stream:
        assert "".join(stream) == '"Hi. Go."'
    assert stream.reply.audio.seconds > 0.5


def test_each_word_ends_somewhere_in_the_sound(engine):
    text = (
        "In the end - **I** paid $42.\u00a0... Then " + "we walked and talked, " * 4 + "and slept"
    )
    reply = engine.session().send("Hi", **saying(text))
    said, ends = zip(*reply.audio.words, strict=True)
    assert "".join(said) == reply.text and said[:4] == ('"In', " the", " end", " - **I**")
    assert list(ends) == sorted(set(ends)) and ends[-1] == pytest.approx(
        reply.audio.seconds, abs=0.3
    )
    assert ends[5] - ends[4] > 3 * (ends[1] - ends[0])  # The price is three words aloud.


def test_speech_is_found_at_the_same_places_however_its_sound_is_cut(engine):
    spoken, pause = read_audio(recorded("Good morning.")).samples, noise(0, 0.01).samples
    sound = np.concatenate([pause, spoken, pause, spoken, pause])

    def places(size):
        found, detection = [], Detection(0.5, 0.3, 0.5)
        with engine.session().detect_speech.stream() as stream:
            for start in range(0, len(sound), size):
                stream.send(Sound(Audio(sound[start : start + size], 16_000), detection))
                found += (heard := next(stream)).events
        assert heard.held_seconds < 0.4
        for start, stop, utterance in (found[:3], found[3:]):
            first, last = round(start.seconds * 16_000), round(stop.seconds * 16_000)
            assert np.array_equal(utterance.samples, sound[first:last])
        return [each.seconds for each in found]

    assert places(333) == places(len(sound))


def test_stop_keeps_the_text_and_sound_that_were_read(engine):
    chat, text = engine.session(), ""
    with chat.stream(noise(0), **saying("Hi. Go. On. No.")) as stream:
        engine.session().send(
            "Meanwhile it runs ahead.", max_tokens=40, ignore_eos=True, speak=False
        )
        for event in stream.events():
            if isinstance(event, Audio):
                reply = stream.stop()
                assert np.array_equal(reply.audio.samples, event.samples)
            text += event if isinstance(event, str) else ""
    assert reply.text == text == chat.messages[-1]["content"] == '"Hi. '


def test_async_events(model):
    async def main():
        async with tenuto.AsyncEngine(model, memory="64MiB") as engine:
            chat = await engine.session()
            async with chat.stream(noise(0), **SHORT) as stream:
                kinds = [type(event) async for event in stream.events()]
            assert kinds == [Transcript, *[str] * 5, Audio, *[str] * 4, Audio]
            async with chat.stream(noise(0), **SHORT) as stream:
                assert [piece async for piece in stream] == list('"Hi. Go."')
            async with chat.stream(noise(0), **SHORT) as stream:
                async for event in stream.events():
                    if isinstance(event, Audio):
                        break
            assert (chat.turns, len(model.buffer)) == (2, 0)

    asyncio.run(main())


def test_an_answer_with_nothing_to_say_has_no_samples(engine):
    reply = engine.session().send("Hi", logit_bias={2: 100})
    assert (reply.text, reply.transcript, reply.audio.seconds) == ("", None, 0)
    assert engine.session().send("Hi", **saying("*** ...")).audio.seconds == 0


def test_reasoning_that_the_template_opens_is_not_spoken(voice, tmp_path):
    template = CHATML + "{% if add_generation_prompt %}<think>\n{% endif %}"
    (tiny_checkpoint(tmp_path, "llama") / "chat_template.jinja").write_text(template)
    with tenuto.Engine(SpeechModel(load_model(tmp_path), None, voice)) as engine:
        bias = {engine.model.tokenizer.encode("a")[0]: 100}
        reply = engine.session().send("Hi", logit_bias=bias, max_tokens=3)
        assert (reply.reasoning, reply.text, reply.audio.seconds) == ("aaa", "", 0)
        assert (
            engine.session().send("Hi", reasoning_effort="none", **saying("Hi")).audio.seconds > 0
        )


@pytest.mark.parametrize(
    ("handed_on", "error"),
    [
        (None, RuntimeError),
        (Payload(bytes(3), (1,), "float32"), InvalidInput),
        (Payload(bytes(4), (1,), "unknown"), InvalidInput),
    ],
)
@pytest.mark.parametrize(("part", "name"), [("whisper", "_decoding"), ("voice", "_spelling")])
def test_a_failing_stage_fails_its_turn_alone(engine, model, part, name, handed_on, error):
    stage = getattr(getattr(model, part), name)

    def function(batch):
        guilty = [not entries["voice"]["repeatable"] for entries in batch]
        if any(guilty) and handed_on is None:
            raise RuntimeError("injected")
        results = zip(stage.function(batch), guilty, strict=True)
        return [{"embeddings": handed_on} if bad else result for result, bad in results]

    setattr(getattr(model, part), name, Stage(function, stage.cost))
    good, bad = engine.session(), engine.session()
    turns = [(good, noise(0)), (bad, noise(1), {"temperature": 1})]
    reply, failure = engine.send_all(turns, return_exceptions=True, **saying("Hi"))
    assert isinstance(failure, error) and reply.audio.seconds > 0
    assert (good.turns, bad.turns, bad.messages) == (1, 0, [])


def test_fork_rewind_spill_and_resume_come_from_the_engine(model, tiny_model, tmp_path):
    with tenuto.Engine(model, store=tmp_path) as engine:
        chat = engine.session("ada")
        chat.send(noise(0), **saying("Hi"))
        first = chat.fork().send(noise(1), **SHORT)
        chat.send(noise(2), max_tokens=1, speak=False)
        chat.rewind()
        chat.annotate("a verb of the chat")
        chat.suspend()
    with tenuto.Engine(model, store=tmp_path) as engine:
        again = engine.session("ada").send(noise(1), **SHORT)
    assert bits(again) == bits(first) and again.usage.cached_tokens > 0
    assert np.array_equal(again.audio.samples, first.audio.samples)
    with tenuto.Engine(tiny_model, store=tmp_path) as engine:
        assert engine.session("ada").messages[-2]["content"] == first.transcript


def test_turns_wait_for_memory_and_one_that_cannot_fit_is_refused(model):
    options = {"max_tokens": 1, "speak": False}
    with tenuto.Engine(model, memory=model.whisper.peak_bytes + 100_000) as engine:
        turns = [(engine.session(), noise(seed)) for seed in range(3)]
        assert all(reply.transcript for reply in engine.send_all(turns, **options))
    with tenuto.Engine(model, memory=100_000) as engine, pytest.raises(tenuto.OverBudget):
        engine.session().send(noise(3), **options)
    assert len(model.buffer) == 0


def test_a_reader_who_pauses_does_not_hold_the_chats_memory(model):
    with tenuto.Engine(model, memory="600KiB") as engine:
        paused = engine.session().stream("x" * 1200, max_tokens=8, **saying("Hi"))
        next(paused)
        engine.session().send("y" * 1500, max_tokens=9, ignore_eos=True, speak=False)
        engine.session().send("z" * 1500, max_tokens=9, ignore_eos=True, speak=False)
        assert engine.stats().preemptions and "".join(paused) == 'Hi"'


def test_resent_recordings_are_heard_once_for_each_tenant(engine, model):
    heard = []
    first, *rest = model.whisper._encoding
    model.whisper._encoding = [spy(first, heard.extend), *rest]
    messages = [{"role": "user", "content": [as_part(noise(0).encode("wav"))]}]
    options = {"messages": messages, "max_tokens": 1, "speak": False}
    counts = []
    for tenant, salt in (("a", ""), ("a", ""), ("b", ""), ("a", "salt")):
        assert engine.session(tenant=tenant).send(cache_salt=salt, **options).transcript
        counts.append(len(heard))
    assert counts == [1, 1, 2, 3]


def test_an_erase_forgets_its_tenants_transcripts(engine, model):
    for tenant in ("ada", "bob"):
        engine.session("call", tenant=tenant).send(noise(0), max_tokens=1, speak=False)
    _, bobs = model._transcripts
    engine.session("call", tenant="ada").delete(erase=True)
    assert list(model._transcripts) == [bobs]
    engine.session("call", tenant="bob").delete()


def test_a_retry_under_one_key_is_spoken_again_and_counted_once(engine):
    chat = engine.session()
    first, second = (chat.send(noise(0), idempotency_key="k", **SHORT) for _ in range(2))
    assert chat.turns == 1 and np.array_equal(first.audio.samples, second.audio.samples)


def test_the_callers_samples_are_copied(engine):
    samples = noise(0).samples
    with engine.session().stream((samples, 16_000), max_tokens=1, speak=False) as stream:
        samples[:] = np.nan
        assert (
            next(stream.events()).text
            == engine.session(tenant="b").send(noise(0), max_tokens=1, speak=False).transcript
        )


def test_bad_input_is_refused_before_the_turn(engine):
    picture = io.BytesIO()
    Image.new("RGB", (8, 8)).save(picture, "PNG")
    chat = engine.session()
    for content, options, cause in [
        (b"not audio", {}, "not audio"),
        (picture.getvalue(), {}, "text"),
        (noise(0).samples, {}, "their rate"),
        ([{"type": "input_audio", "input_audio": {"data": "%%%"}}], {}, "base64"),
        ([{"type": "input_audio"}], {}, "base64"),
        (noise(0), {"temperature": -1}, "temperature"),
        (noise(0), {"speak": "yes"}, "speak"),
        (noise(0), {"speed": 0}, "speed"),
        (noise(0), {"language": "Klingon"}, "language"),
        ([as_part(b"never decoded")] * 129, {}, "128 recordings"),
        (noise(0), {"messages": "text"}, "list"),
        (None, {"messages": [{"role": "system", "content": [as_part(b"")]}]}, "text"),
    ]:
        with pytest.raises(InvalidInput, match=cause):
            chat.stream(content, **options)


def test_a_session_cannot_begin_with_audio_and_says_where_it_goes(engine):
    for audio in (as_part(b"RIFF"), noise(0), b"RIFF"):
        with pytest.raises(InvalidInput, match=r"in a turn"):
            engine.session(messages=[{"role": "user", "content": [audio]}])


def test_a_spoken_question_about_a_picture(toy_whisper, tmp_path):
    picture = io.BytesIO()
    Image.new("RGB", (8, 8), "red").save(picture, "PNG")
    sees = load_model(tiny_smolvlm(tmp_path))
    with tenuto.Engine(SpeechModel(sees, toy_whisper, None), memory="64MiB") as engine:
        chat = engine.session()
        chat.observe(np.zeros((8, 8, 3), np.uint8))
        reply = chat.send([picture.getvalue(), noise(0)], max_tokens=1)
        *images, text = chat.messages[0]["content"]
    assert [each["type"] for each in images] == ["image"] * 2 and text["text"] == reply.transcript


def test_a_film_with_sound_is_seen_by_a_model_that_can_and_heard_by_others(
    tiny_model, toy_whisper, tmp_path
):
    film = io.BytesIO()
    with av.open(film, "w", "matroska") as container:
        pictures = container.add_stream("mpeg4", rate=1, width=16, height=16)
        sound = container.add_stream("pcm_s16le", rate=16_000, layout="mono")
        samples = av.AudioFrame.from_ndarray(noise(0).samples[None], "flt", "mono")
        samples.sample_rate, samples.pts = 16_000, 0
        frame = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
        frame.pts = 0
        for stream, content in ((pictures, frame), (sound, samples)):
            container.mux([*stream.encode(content), *stream.encode()])
    for chat_model, sees in ((load_model(tiny_smolvlm(tmp_path)), True), (tiny_model, False)):
        with tenuto.Engine(SpeechModel(chat_model, toy_whisper, None)) as engine:
            chat = engine.session()
            reply = chat.send([film.getvalue(), "What?"], max_tokens=1)
            assert isinstance(chat.messages[0]["content"], list) == sees != bool(reply.transcript)


def test_either_stage_may_be_left_out(tiny_model, toy_whisper, voice):
    with tenuto.Engine(SpeechModel(tiny_model, toy_whisper, None)) as engine:
        assert engine.session().send(noise(0), max_tokens=1).audio is None
        with pytest.raises(InvalidInput, match="voice="):
            engine.session().send("Hi", speak=True)
    with tenuto.Engine(tiny_model, voice=VOICE) as engine:
        assert engine.session().send("Hi", **SHORT).audio.seconds > 0.5
        with pytest.raises(InvalidInput, match="listen="):
            engine.session().send(noise(0))


def test_the_engine_refuses_stages_of_the_wrong_kind(tiny_model, tiny_folder):
    for options, cause in [({"listen": tiny_folder}, "Whisper"), ({"voice": True}, "names")]:
        with pytest.raises(InvalidInput, match=cause):
            tenuto.Engine(tiny_model, **options)
