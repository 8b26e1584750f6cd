"""Erasing, and other models' sessions, over HTTP."""

from contextlib import contextmanager

import pytest
from fastapi.testclient import TestClient

import tenuto
from tenuto.serve import create_app
from tests.serve.support import GREEDY, error_of
from tests.store.chats import Hybrid
from tests.store.support import files_mentioning

SECRET = "My password is xylophone. " * 5


@contextmanager
def serving(model, store, **options):
    with (
        tenuto.Engine(model, store=store, **options) as engine,
        TestClient(create_app(engine)) as client,
    ):
        yield client


def turn(client, id, text):
    return client.post(f"/v1/sessions/{id}/turns", json={"content": text, **GREEDY})


def begin(client, id, text):
    client.post("/v1/sessions", json={"id": id}).raise_for_status()
    return turn(client, id, text).raise_for_status().json()


@pytest.mark.parametrize("before", ["nothing", "a delete", "damage"])
def test_an_erase_leaves_no_text_and_no_cache(tiny_model, tmp_path, before):
    with serving(tiny_model, tmp_path) as client:
        begin(client, "ada", SECRET * 20)
        if before == "a delete":
            client.delete("/v1/sessions/ada").raise_for_status()
        if before == "damage":
            next((tmp_path / "heads").iterdir()).write_text("xylophone")
        assert files_mentioning(b"xylophone", tmp_path)
        answer = client.delete("/v1/sessions/ada?erase=true")
        assert answer.status_code == 404 if before == "a delete" else answer.json()["erased"]
        assert "xylophone" not in answer.text
        assert files_mentioning(b"xylophone", tmp_path) == []
        assert begin(client, "bob", SECRET)["usage"]["cached_tokens"] == 0


def test_a_stored_response_can_be_erased(tiny_model, tmp_path):
    with serving(tiny_model, tmp_path) as client:
        body = {"input": SECRET * 20, "max_output_tokens": 16}
        id = client.post("/v1/responses", json=body).raise_for_status().json()["id"]
        assert client.delete(f"/v1/responses/{id}?erase=true").json()["deleted"]
        assert files_mentioning(b"xylophone", tmp_path) == []
        usage = client.post("/v1/responses", json=body).json()["usage"]
        assert usage["input_tokens_details"]["cached_tokens"] == 0


def test_another_models_session_is_read_exported_deleted_or_moved(
    tiny_folder, tiny_model, tmp_path
):
    with tenuto.Engine(Hybrid(), store=tmp_path) as engine:
        engine.session("robot").send(1)
    with serving(tiny_folder, tmp_path, kv_dtype="float32") as client:
        begin(client, "ada", "Hello.")
    with serving(tiny_model, tmp_path) as client:
        assert client.get("/v1/sessions/ada").json()["messages"][0]["content"] == "Hello."
        assert client.get("/v1/sessions/robot").json()["turns"] == 1
        assert "--migrate" in error_of(turn(client, "ada", "More."), 400)["message"]
        snapshot = client.get("/v1/sessions/ada/snapshot").raise_for_status().content
        for id in ("ada", "robot"):
            assert client.delete(f"/v1/sessions/{id}").json()["deleted"]
    with serving(tiny_model, tmp_path, migrate=True) as client:
        client.put("/v1/sessions/ada/snapshot", content=snapshot).raise_for_status()
        assert turn(client, "ada", "More.").is_success
