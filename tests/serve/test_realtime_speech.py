"""/v1/realtime with the real Silero, Whisper and Piper, and a chat model that is told its words."""

import base64
import time

import pytest

from tenuto.media.audio import read_audio
from tests.cluster.support import eventually
from tests.serve.call import calling, held
from tests.speech.support import noise, recorded, words

QUESTION = "Can you name a river?"
ANSWER = "The river is long and very cold. It runs to the sea."
MANUAL = {"input": {"turn_detection": None}}
SECOND = 48_000
HEARD = "conversation.item.input_audio_transcription.completed"


@pytest.fixture(scope="module")
def question(_speaking_server):
    return read_audio(recorded(QUESTION))


@pytest.fixture(autouse=True)
def _forget_the_call(speaking):
    yield
    speaking.http.delete("/v1/sessions/call")


def test_speech_is_found_answered_aloud_and_cut_to_what_was_played(speaking, question):
    with calling(speaking.client, session="call") as call:
        call.update(temperature=0)
        speaking.direct(say=ANSWER)
        hiss = noise(0, 0.02).encode("pcm16")
        call.append(hiss + question.encode("pcm16") + hiss)
        item = call.until("response.done").response.output[0]
        (start,), (stop,) = (
            call.of(f"input_audio_buffer.speech_{x}") for x in ("started", "stopped")
        )
        (heard,), sound = call.of(HEARD), call.sound
        assert (
            600 < start.audio_start_ms < 1000 < stop.audio_end_ms - 1000 * question.seconds < 1700
        )
        assert start.item_id == heard.item_id and "river" in words(heard.transcript)
        assert held(speaking) == [heard.transcript, ANSWER]

        ms = len(sound) * 1000 // SECOND
        past = {"item_id": item.id, "audio_end_ms": ms + 2}
        assert "past" in call.refused("conversation.item.truncate", **past).message
        assert call.truncate(item.id, ms) == ANSWER
        # The first moment at which a word is kept is where the sound has just said it.
        at = next(t for t in range(0, ms, 60) if call.truncate(item.id, t).endswith("long"))
        assert held(speaking) == [heard.transcript, "The river is long"]
        played = base64.b64encode(sound[: at * SECOND // 1000]).decode()
        call.add({"role": "user", "content": [{"type": "input_audio", "audio": played}]})
        assert words(call.of(HEARD)[0].transcript) == words("The river is long")
        assert call.truncate(item.id, 0) == ""
        assert len(held(speaking)) == 2


def test_speech_during_an_answer_stops_it_where_the_listener_is(speaking, question):
    with calling(speaking.client, session="call") as call:
        call.update(temperature=0)
        call.write("Talk.")
        speaking.direct(say=ANSWER + "\n" + "x" * 2000, delay=0.01)
        began = time.monotonic()
        call.connection.response.create()
        call.until("response.output_audio.delta")
        time.sleep(0.7)
        call.append(question.encode("pcm16")[:SECOND])
        response = call.until("response.done").response
        assert "input_audio_buffer.speech_started" in call.kinds
        assert (response.status, response.status_details.reason) == ("cancelled", "turn_detected")
        item, elapsed = response.output[0], time.monotonic() - began
        kept = item.content[0].transcript
        assert kept.startswith("The river") and held(speaking) == ["Talk.", kept]
        assert kept != ANSWER or elapsed > 2

        # The client knows better, and its last word counts though it then hangs up.
        call.connection.response.cancel()
        call.connection.conversation.item.truncate(item_id=item.id, content_index=0, audio_end_ms=0)
    eventually(lambda: held(speaking) == ["Talk."])


def test_a_telephone_with_a_button_to_talk(speaking, question):
    line = {"format": {"type": "audio/pcmu"}}
    with calling(speaking.client) as call:
        hearing = MANUAL["input"] | line | {"transcription": {"language": "en"}}
        call.update(audio={"input": hearing, "output": line}, temperature=0)
        call.append(noise(0).encode("g711_ulaw"))
        call.connection.input_audio_buffer.clear()
        call.append(question.encode("g711_ulaw"))
        call.connection.input_audio_buffer.commit()
        speaking.direct(say="Yes, the Nile.")
        call.respond()
        (heard,), usual = call.of(HEARD), len(call.sound)
        assert "river" in words(heard.transcript)
        assert heard.usage.seconds == pytest.approx(question.seconds, abs=0.01)
        assert 0.5 < usual / 8000 < 2.5

        call.update(audio={"output": {"speed": 1.5}})
        speaking.direct(say="Yes, the Nile.")
        call.respond()
        assert len(call.sound) < 0.9 * usual
        speaking.direct(say="Typed.")
        assert call.respond(output_modalities=["text"]).output[0].content[0].text == "Typed."


def test_buffered_sound_is_limited_counted_and_let_go(speaking):
    before = speaking.wait_for(running=0)["resident_bytes"]
    with calling(speaking.client) as call:
        call.update(audio={"input": {"format": {"type": "audio/pcma"}, "turn_detection": None}})
        call.append(bytes(20 * 8000), 2**20)
        too_much = base64.b64encode(bytes(590 * 8000)).decode()
        call.update()
        error = call.refused("input_audio_buffer.append", audio=too_much)
        assert error.code == "input_audio_buffer_full"
        assert "base64" in call.refused("input_audio_buffer.append", audio="%").message
        wrong = {"audio": {"input": {"transcription": {"language": "Klingon"}}}}
        assert "language" in call.refused("session.update", session=wrong).message
        assert speaking.get("/v1/stats")["resident_bytes"] > before + 19 * 64_000
    eventually(lambda: speaking.get("/v1/stats")["resident_bytes"] <= before)
