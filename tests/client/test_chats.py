"""Chats and raw sessions give a client the very replies that the library gives."""

import dataclasses

import numpy as np
import pytest
from PIL import Image

import tenuto
from tenuto.ops.reply import Reply
from tests.client.support import serving
from tests.example_files import write_lora
from tests.video.tiny import tiny_smolvlm

SEEDED = {"max_tokens": 6, "seed": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def chats(tiny_model):
    with serving(tenuto.Engine(tiny_model, memory="32MiB", prefix_cache=False)) as served:
        yield served


def both(served, story):
    with tenuto.Client(served.url, timeout=60) as remote:
        theirs = story(remote)
    assert theirs == story(served.engine)
    return theirs


def test_a_chat(chats):
    def story(engine):
        chat = engine.session(system="Be brief.")
        seen = [chat.send("Hi", top_logprobs=2, logit_bias={70: 1.0}, **SEEDED)]
        seen.append(chat.append([{"role": "user", "content": "More."}]))
        seen += [chat.score(["a", [5, 6]], top_logprobs=1), chat.tokenize("x")]
        with chat.stream(top_logprobs=1, **SEEDED) as stream:
            seen += [(piece, piece.tokens) for piece in stream]
        seen.append(stream.reply)
        stream = chat.stream("Go on.", logit_bias={70: 100}, **SEEDED)
        pieces = [next(stream) for _ in range(6)]
        assert stream.stop(at=2).text == "".join(pieces[:2])
        with chat.stream("Never mind.", **SEEDED):
            pass
        seen += [chat.send("Once.", idempotency_key="k", max_tokens=3) is None for _ in range(2)]
        chat.rewind()
        with pytest.raises(tenuto.ContextOverflow):
            chat.send("word " * 100_000)
        with pytest.raises(tenuto.InvalidInput, match="temperature"):
            chat.stream("Hi", temperature=-1)
        return [*seen, chat.messages, chat.turns]

    seen = both(chats, story)
    assert type(seen[0]) is Reply and dataclasses.is_dataclass(seen[1]) and seen[-1] == 4
    assert chats.http.get("stats").json()["generated_tokens"] >= 6 + 6 + 2 + 3


def test_no_verb_or_stream_takes_an_adapters_path(chats, tmp_path):
    path = str(write_lora(tmp_path, layers=2, width=64))
    chats.engine.session().tokenize("Hi", adapter=path)
    with tenuto.Client(chats.url) as remote:
        chat = remote.session()
        for call in (chat.send, chat.stream, chat.tokenize, chat.tokenize.stream):
            with pytest.raises(tenuto.NotFound, match="no adapter"):
                call("Hi", adapter=path)


def test_an_array_in_a_messages_field_is_refused_by_name(chats):
    with tenuto.Client(chats.url) as remote:
        chat, array = remote.session(), np.ones(3)
        with pytest.raises(tenuto.InvalidInput, match="'type' cannot be an array"):
            chat.send([{"type": array}])
        with pytest.raises(tenuto.InvalidInput, match="'audio' cannot be an array"):
            chat.stream(messages=[{"role": "user", "content": "Hi", "audio": array}])


def test_a_raw_session(chats):
    def story(engine):
        raw = engine.session(raw=True)
        raw.send([5, 6, 7], max_tokens=0)
        with raw.fork() as fork:
            reply = fork.send([], **SEEDED)
            raw.adopt(fork)
        return reply, raw.token_ids

    reply, tokens = both(chats, story)
    assert tokens == [5, 6, 7, *reply.token_ids]
    chats.http.post("sessions", json={"id": "raw", "raw": True})
    chats.http.post("sessions/raw/turns", json={"content": [5, 6], "max_tokens": 0})
    assert chats.http.get("sessions/raw/state/tokens").json() == {"value": [5, 6]}
    assert chats.http.get("sessions/raw/state").is_success
    assert "cannot be sent" in chats.http.get("sessions/raw/state/kv").text


def test_pictures_and_files_are_the_clients(tmp_path):
    picture = Image.new("RGB", (48, 32), "red")
    picture.save(path := tmp_path / "red.png")

    def story(engine):
        chat = engine.session()
        with pytest.raises(tenuto.InvalidInput):
            chat.observe(str(path))
        return chat.observe(path), chat.send([picture, "What?"], **SEEDED), chat.messages

    model = tiny_smolvlm(tmp_path / "model")
    with serving(tenuto.Engine(model, memory="32MiB", prefix_cache=False)) as served:
        both(served, story)
