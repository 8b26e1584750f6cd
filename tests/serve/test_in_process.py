"""What needs a server to start again, or its own settings. None of it needs a socket."""

import base64
import re
import time
from contextlib import closing, contextmanager

import pytest
from fastapi.testclient import TestClient
from pydantic import ValidationError

import tenuto
from tenuto.serve import create_app
from tenuto.serve.http import events
from tenuto.serve.http.errors import Refusal
from tenuto.serve.openai.audio_ids import AudioIds
from tenuto.serve.openai.completions import NewCompletion
from tenuto.serve.openai.responses import store as response_store
from tenuto.store import Store
from tests.serve.support import user


@pytest.fixture
def serving(tiny_model, tmp_path):
    @contextmanager
    def serving(*keys):
        with tenuto.Engine(tiny_model, store=tmp_path, memory="8MiB") as engine:
            headers = {"Authorization": f"Bearer {keys[0].split()[-1]}"} if keys else {}
            with TestClient(create_app(engine, api_keys=keys or None), headers=headers) as client:
                yield client

    return serving


def test_a_tenants_sessions_outlive_its_key(serving):
    with serving("ada: old") as client:
        client.post("/v1/sessions", json={"id": "diary"})
        assert client.get("/metrics").is_success  # It is the only tenant.
    with serving("ada: new", "bob: old") as client:
        assert client.get("/v1/sessions/diary").is_success
        old = {"Authorization": "Bearer old"}
        assert client.get("/v1/sessions/diary", headers=old).status_code == 404
    with pytest.raises(tenuto.InvalidInput, match="same key"), serving("ada: one", "bob: one"):
        pass


@pytest.mark.parametrize("changed", ["new", "ada: old"])
def test_a_change_that_would_strand_sessions_is_refused_with_the_line_to_write(serving, changed):
    with serving("old", "other") as client:
        client.post("/v1/sessions", json={"id": "diary"})
    with serving("other", "bob: his"):  # Taking a key away is no mistake.
        pass
    with pytest.raises(tenuto.InvalidInput) as refused, serving(changed, "other"):
        pass
    line = re.search("`(key-.*?)`", str(refused.value))[1].replace("KEY", changed.split()[-1])
    with serving(line, "other") as client:
        assert client.get("/v1/sessions/diary").is_success


def test_the_program_may_name_an_adapters_path_and_its_clients_may_not(tiny_model, adapters):
    path = str(adapters["poet"])
    with tenuto.Engine(tiny_model) as engine, TestClient(create_app(engine)) as client:
        engine.session("own", adapter=path).send("Hi", max_tokens=1)
        for route, body in (
            ("chat/completions", {"messages": user("Hi"), "adapter": path}),
            ("sessions", {"adapter": path}),
            ("sessions/own/turns", {"content": "Hi"}),  # As an uploaded snapshot could name it.
        ):
            assert "no adapter" in client.post(f"/v1/{route}", json=body).json()["error"]["message"]


def test_a_session_that_no_turn_could_fit_is_refused(serving):
    with serving() as client:
        text = "word " * 10**5
        tool = {"type": "function", "function": {"name": "f", "description": text}}
        for body in ({"system": text}, {"messages": user(text)}, {"tools": [tool]}):
            error = client.post("/v1/sessions", json=body).json()["error"]
            assert error["code"] == "context_length_exceeded"


def test_a_store_keeps_every_response_by_default(serving, monkeypatch):
    monkeypatch.setattr(response_store, "WITHOUT_A_STORE", 1)
    with serving() as client:
        body = {"input": "Hi", "max_output_tokens": 1}
        ids = [client.post("/v1/responses", json=body).json()["id"] for _ in range(3)]
        assert client.get(f"/v1/responses/{ids[0]}").is_success


def test_an_audio_id_gives_its_text_only_to_its_tenant_on_its_store(tmp_path):
    text = "The code is 4417."
    with closing(Store(tmp_path)) as store:
        replica = AudioIds(store, issues=False)
        audio = AudioIds(store, issues=True).reference_to(text, "ada")
        assert b"4417" not in base64.urlsafe_b64decode(audio["id"].removeprefix("audio_"))
        assert replica.transcript(audio, "ada") == text
        for ids, tenant in ((replica, "bob"), (AudioIds(None, issues=True), "ada")):
            with pytest.raises(Refusal, match="send its transcript"):
                ids.transcript(audio, tenant)
    assert replica.transcript({"id": "audio_text_SGku"}, "") == "Hi."


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [0] * 9},
        {"logit_bias": dict.fromkeys("123", "x")},
        {"tools": [0] * 9},
        dict.fromkeys("abc", 0),
    ],
)
def test_only_the_first_of_many_faults_is_described(fields):
    with pytest.raises(ValidationError) as refused:
        NewCompletion.model_validate({"messages": user("Hi")} | fields)
    assert refused.value.error_count() == 1


def test_a_silent_stream_sends_comments(serving, tiny_model, monkeypatch):
    def slowly(*arguments, **options):
        time.sleep(0.2)
        return prepare(*arguments, **options)

    prepare = tiny_model.prepare
    monkeypatch.setattr(tiny_model, "prepare", slowly)
    monkeypatch.setattr(events, "QUIET_SECONDS", 0.02)
    with serving() as client:
        body = {"messages": user("Hi"), "stream": True, "max_tokens": 2}
        text = client.post("/v1/chat/completions", json=body).text
        assert text.startswith(events.KEEP_ALIVE) and events.DONE in text
        text = client.post("/v1/chat/completions", json=body | {"top_k": -5}).text
        assert text.startswith(events.KEEP_ALIVE) and 'data: {"type":"error"' in text
