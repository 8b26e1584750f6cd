"""Speech in and out through OpenAI's chat fields, and in sessions."""

import base64

import openai
import pytest

import tenuto
from tenuto.media.audio import read_audio
from tests import example_files
from tests.serve.support import GREEDY, data_url, error_of, events, image_part, picture, user
from tests.speech.support import as_part, recorded, words

QUESTION = "Can you name a river?"
ANSWER = "The river is long. It runs to the sea."
LONG = {"max_tokens": 99}


def spoken(format):
    return {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": format}, **LONG}


@pytest.fixture(scope="module")
def question(_speaking_server):
    return [as_part(recorded(QUESTION))]


def heard_in(server, data):
    """What the server's own Whisper makes of a file."""
    path = f"/v1/sessions/{server.post('/v1/sessions')['id']}"
    reply = server.post(f"{path}/turns", content=[as_part(data)], max_tokens=1)
    assert reply["audio"] is None
    assert server.get(path)["messages"][0]["content"] == reply["transcript"]
    return reply["transcript"]


def test_a_spoken_question_gets_a_spoken_answer_that_can_go_back_as_history(speaking, question):
    speaking.direct(say=ANSWER)
    message = speaking.chat(user(question), **spoken("mp3")).choices[0].message
    assert (message.content, message.audio.transcript) == (None, ANSWER)
    assert {"river", "long", "sea"} <= {
        *words(heard_in(speaking, base64.b64decode(message.audio.data)))
    }

    def following(first, answer):
        completion = speaking.chat([*user(first), answer, *user("Why?")], logprobs=True)
        assert completion.choices[0].message.audio is None
        return completion.choices[0].logprobs.content

    transcript = heard_in(speaking, recorded(QUESTION))
    assert words(transcript) == words(QUESTION)
    as_text = following(transcript, {"role": "assistant", "content": ANSWER})
    assert following(question, {"role": "assistant", "audio": {"id": message.audio.id}}) == as_text
    assert following(question, message) == as_text


def test_streamed_audio_comes_by_sentence_and_adds_up_to_the_whole(speaking, question):
    speaking.direct(say=ANSWER)
    whole = speaking.chat(user(question), **spoken("pcm16")).choices[0].message.audio
    speaking.direct(say=ANSWER)
    arguments = {"model": "m", "messages": user(question), **GREEDY, **spoken("pcm16")}
    with speaking.client.chat.completions.stream(**arguments) as stream:
        chunks = [event.chunk.to_dict() for event in stream if event.type == "chunk"]
        final = stream.get_final_completion().choices[0]
    assert final.message.audio.id and final.message.audio.transcript == ANSWER
    assert final.finish_reason == "stop"
    deltas = [chunk["choices"][0]["delta"].get("audio", {}) for chunk in chunks]
    sounds = [base64.b64decode(delta["data"]) for delta in deltas if delta.get("data")]
    assert len(sounds) == 2
    assert sum(map(len, sounds)) == pytest.approx(len(base64.b64decode(whole.data)), abs=16)
    assert base64.b64decode(final.message.audio.data, validate=True) == b"".join(sounds)


def test_a_session_hears_and_speaks(speaking, question):
    path = f"/v1/sessions/{speaking.post('/v1/sessions')['id']}/turns"
    speaking.direct(say="Yes.")
    reply = speaking.post(path, content=question, audio={"format": "wav"}, **LONG)
    assert words(reply["transcript"]) == words(QUESTION)
    assert 0.1 < read_audio(base64.b64decode(reply["audio"])).seconds < 3

    speaking.direct(say="No.")
    body = {"content": question, "audio": {"format": "pcm16"}, "stream": True, **LONG}
    kinds = [kind for each in events(speaking.http.post(path, json=body))[:-1] for kind in each]
    assert list(dict.fromkeys(kinds)) == ["transcript", "delta", "audio", "reply"]


def test_samples_with_no_header_are_heard_if_their_format_is_named(speaking):
    part = as_part(read_audio(recorded(QUESTION)).encode("pcm16"))
    part["input_audio"]["format"] = "pcm16"
    path = f"/v1/sessions/{speaking.post('/v1/sessions')['id']}/turns"
    assert "river" in words(speaking.post(path, content=[part], max_tokens=1)["transcript"])


def test_the_other_routes_still_work_with_a_voice(speaking, question):
    speaking.direct(say="Yes.")
    with speaking.client.responses.stream(model="m", input=user(question)) as stream:
        assert stream.get_final_response().output_text == "Yes."
    path = f"/v1/sessions/{speaking.post('/v1/sessions')['id']}"
    speaking.post(f"{path}/observe", content=[image_part(data_url(picture("red")))])
    speaking.post(f"{path}/turns", content=question, max_tokens=1)
    assert [part["type"] for part in speaking.get(path)["messages"][0]["content"]] == [
        "image",
        "text",
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (spoken("wav") | {"stream": True}, "pcm16"),
        (spoken("midi"), "audio.format"),
        ({"modalities": ["audio"]}, "needs audio"),
        ({"messages": [{"role": "assistant", "audio": {"id": "audio_abc"}}]}, "its transcript"),
        ({"messages": [{"role": "assistant", "audio": {"id": "audio_text_é"}}]}, "its transcript"),
        ({"messages": user([as_part(b"RIFF")])}, "not audio|truncated"),
        ({"messages": user([{"type": "input_audio", "input_audio": {"data": "q.wav"}}])}, "base64"),
    ],
)
def test_a_bad_request_names_its_cause(speaking, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        speaking.chat(**{"messages": "Hello"} | options)


def test_a_server_with_no_voice_says_how_to_give_it_one(server):
    with pytest.raises(openai.BadRequestError, match="--voice"):
        server.chat("Hello", **spoken("wav"))
    body = {"messages": user([as_part(b"RIFF")])}
    assert (
        "input_audio"
        in error_of(server.http.post("/v1/chat/completions", json=body), 400)["message"]
    )


def test_a_client_sends_a_recording_and_gets_sound(speaking, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    example_files.question(path := tmp_path / "question.wav", None)
    with tenuto.Client(speaking.url) as remote, remote.session() as chat:
        heard = chat.transcribe(path)
        stream = chat.stream(path, max_tokens=2, logit_bias={70: 100})
        first, *_, last = stream.events()
        assert "France" in heard and first == tenuto.Transcript(heard)
        assert isinstance(last, tenuto.Audio) and stream.reply.audio.seconds >= last.seconds > 0
        assert not hasattr(chat, "detect_speech")
