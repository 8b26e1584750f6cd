import socket
import subprocess
import sys
import threading

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

import tenuto
from tests.serve.support import ENDLESS, GREEDY, PuppetServer, error_of


@pytest.mark.parametrize("ending", ["SIGTERM", "SIGKILL"])
def test_sessions_responses_and_idempotency_keys_outlive_the_process(tiny_folder, tmp_path, ending):
    # With this durability, only an orderly ending writes anything.
    durability = ["--durability", "suspend"] if ending == "SIGTERM" else []
    arguments = ["--store", tmp_path, "--max-responses", 2, "--drain", 2, *durability]

    def keyed_turn(server):
        body, headers = {"content": "hi", "max_tokens": 9}, {"Idempotency-Key": "once"}
        return server.http.post("/v1/sessions/ada/turns", json=body, headers=headers).json()

    def respond(server, **options):
        return server.post(
            "/v1/responses", input="hi", temperature=0, max_output_tokens=9, **options
        )

    with PuppetServer(tiny_folder, *arguments) as server:
        server.post("/v1/sessions", id="ada")
        reply, first = keyed_turn(server), respond(server)
        second = respond(server, previous_response_id=first["id"])
        server.direct(delay=0.02)
        with server.unread_request("/v1/sessions/ada/turns", content="never ends", **ENDLESS):
            server.wait_for(running=1)
            if ending == "SIGTERM":
                draining = server.chat("hi", stream=True, extra_body=ENDLESS | {"max_tokens": 15})
                assert server.stop() == 0
                assert list(draining)[-1].choices[0].finish_reason == "length"
                assert "Traceback" not in server.log
            else:
                server.process.kill()
                server.process.wait()

    with PuppetServer(tiny_folder, *arguments) as server:
        assert keyed_turn(server) == reply
        assert server.get("/v1/sessions/ada")["turns"] == 1
        assert server.get(f"/v1/responses/{first['id']}") == first
        again = respond(server, previous_response_id=first["id"])
        assert again["output"][0]["content"] == second["output"][0]["content"]
        cached = again["usage"]["input_tokens_details"]["cached_tokens"]
        assert cached >= first["usage"]["input_tokens"]
        error_of(server.http.get(f"/v1/responses/{first['id']}"), 404)


def test_a_port_in_use_is_reported_before_any_model_is_loaded():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        command = [sys.executable, "-m", "tenuto", "serve", "no-such-model", "--port", port]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1 and "cannot listen" in result.stderr


def test_the_app_works_mounted_in_another_and_shares_its_engine(tiny_folder):
    with tenuto.Engine(tiny_folder) as engine:
        outer = FastAPI()
        outer.mount("/v1/llm", tenuto.serve.create_app(engine))
        outer.mount("/locked", tenuto.serve.create_app(engine, api_keys=["key"]))
        chat = engine.session("a/b")
        expected = chat.fork().send("hi", **GREEDY)
        with TestClient(outer) as client:
            body = {"content": "hi", **GREEDY}
            reply = client.post("/v1/llm/v1/sessions/a%2Fb/turns", json=body).json()
            assert (reply["token_ids"], chat.turns) == (expected.token_ids, 1)
            assert client.get("/v1/llm/").is_success
            error_of(client.get("/locked/v1/sessions"), 401)
    error_of(TestClient(outer).get("/v1/llm/healthz"), 503)


def test_closing_an_engine_ends_the_threads_that_its_app_started(tiny_model):
    before = set(threading.enumerate())
    with tenuto.Engine(tiny_model) as engine:
        tenuto.serve.create_app(engine)
        engine.session().send("Hi", max_tokens=1)
        started = set(threading.enumerate()) - before
    assert started
    for thread in started:
        thread.join(30)
        assert not thread.is_alive()
