import json
from urllib.parse import quote

import pytest
from fastapi.testclient import TestClient

import tenuto
from tenuto.serve import create_app
from tests.serve.support import CONTEXT, GREEDY, WEATHER, error_of, events


def new(server, **settings):
    return "/v1/sessions/" + quote(server.post("/v1/sessions", **settings)["id"], safe="")


def turn(server, path, content="hi", **options):
    return server.post(f"{path}/turns", content=content, **GREEDY | options)


def bits(reply):
    return reply["token_ids"], reply["logprobs"]


def test_a_session_forks_rewinds_suspends_and_is_deleted(server):
    path = new(server, id="life", system="Be brief.")
    first, second = turn(server, path, "One"), turn(server, path, "Two")
    fork = server.post(f"{path}/fork", id="life-fork", at=1)
    assert (fork["turns"], fork["parent"], fork["forked_at"]) == (1, "life", 1)
    assert bits(turn(server, "/v1/sessions/life-fork", "Two")) == bits(second)

    assert server.post(f"{path}/rewind", to=1)["turns"] == 1
    assert server.post(f"{path}/suspend")["resident"] is False
    contents = [message["content"] for message in server.get(path)["messages"]]
    assert contents == ["Be brief.", "One", first["text"]]
    assert bits(turn(server, path, "Two")) == bits(second)

    assert server.http.delete(path).json()["deleted"]
    assert error_of(server.http.get(path), 404)["code"] == "not_found"


def test_creating_again_resumes_unless_the_settings_differ(server):
    turn(server, new(server, id="again", system="A"))
    assert server.post("/v1/sessions", id="again", system="A")["turns"] == 1
    clash = server.http.post("/v1/sessions", json={"id": "again", "system": "B"})
    assert error_of(clash, 409)["code"] == "conflict"


@pytest.mark.parametrize("id", ["a/snapshot", "../up", "50%25 ?#", "<b>\n🎻", "x/v1/y"])
def test_any_text_is_an_id(server, id):
    path = new(server, id=id)
    turn(server, path)
    assert server.get(path).items() >= {"id": id, "turns": 1}.items()


def test_the_list_comes_in_pages(server):
    ids = [server.post("/v1/sessions", id=f"~page-{n}")["id"] for n in range(3)]
    first = server.get("/v1/sessions?limit=2&after=~page")
    second = server.get(f"/v1/sessions?limit=1&after={first['last_id']}")
    assert [each["id"] for each in first["data"] + second["data"]] == ids
    assert first["has_more"]


def test_a_streamed_turn_sends_deltas_and_then_the_reply(server):
    whole = turn(server, new(server))
    body = {"content": "hi", "stream": True, "options": GREEDY}
    *deltas, last, done = events(server.http.post(f"{new(server)}/turns", json=body))
    assert "".join(each["delta"] for each in deltas) == whole["text"]
    assert (bits(last["reply"]), done) == (bits(whole), "[DONE]")


def test_an_option_given_twice_must_agree(server):
    path = new(server)
    body = {"content": "hi", "max_tokens": 2, "options": {"max_tokens": 4}}
    assert error_of(server.http.post(f"{path}/turns", json=body), 400)["param"] == "max_tokens"
    assert turn(server, path, options=GREEDY)["usage"]["completion_tokens"]


def test_a_stop_string_stays_out_of_the_history(server):
    server.direct(say="one END two")
    turn(server, path := new(server), stop="END")
    assert server.get(path)["messages"][-1] == {"role": "assistant", "content": "one "}


def test_a_turn_that_is_too_long_leaves_the_session_as_it_was(server):
    turn(server, path := new(server))
    before = server.get(path)
    refused = server.http.post(f"{path}/turns", json={"content": "x" * CONTEXT})
    assert error_of(refused, 400)["code"] == "context_length_exceeded"
    assert server.get(path) == before


def test_a_sessions_tools_are_called_and_answered(server):
    path = new(server, tools=[WEATHER])
    (call,) = turn(server, path, tool_choice="required", max_tokens=200)["tool_calls"]
    assert json.loads(call["function"]["arguments"])["city"] in ("Paris", "Oslo")
    result = {"role": "tool", "tool_call_id": call["id"], "content": "Rain"}
    turn(server, path, None, messages=[result])
    _, called, answered, _ = server.get(path)["messages"]
    assert (called["tool_calls"], answered) == ([call], result)


def test_a_turn_retried_with_its_key_runs_once(server):
    path = new(server)

    def send(key, **body):
        body = {"content": "hi", "max_tokens": 12, "ignore_eos": True} | body
        return server.http.post(f"{path}/turns", json=body, headers={"Idempotency-Key": key})

    first = send("one").json()
    assert send("two").json() != first
    generated = server.get("/v1/stats")["generated_tokens"]
    assert send("one").json() == events(send("one", stream=True))[-2]["reply"] == first
    assert "another request" in error_of(send("one", content="bye"), 409)["message"]
    assert server.get("/v1/stats")["generated_tokens"] == generated
    assert server.get(path)["turns"] == 2


def test_a_session_moves_to_another_server_as_its_snapshot(server, keyed):
    turn(server, path := new(server, id="mover", system="Be brief."))
    snapshot = server.http.get(f"{path}/snapshot").content
    for damaged in (b"", snapshot[:-9], snapshot[:999] + b"\xff\x00" + snapshot[1001:]):
        error = error_of(keyed.http.put(f"{path}/snapshot", content=damaged), 400)
        assert error["code"] == "corrupt_snapshot" and "tenuto-" not in error["message"]
    assert keyed.http.put(f"{path}/snapshot", content=snapshot).json()["turns"] == 1
    error_of(keyed.http.put(f"{path}/snapshot", content=snapshot), 409)
    there, here = turn(keyed, path, "More"), turn(server, path, "More")
    assert bits(there) == bits(here) and there["usage"]["cached_tokens"] > 20


def test_a_snapshot_over_the_budget_is_refused_without_the_servers_path(server, keyed):
    path = new(server)
    turn(server, path, "x" * 10_000)
    snapshot = server.http.get(f"{path}/snapshot").content
    error = error_of(keyed.http.put(f"{path}/snapshot", content=snapshot), 400)
    assert error["code"] == "over_budget" and "tenuto-" not in error["message"]


def test_a_session_whose_messages_are_damaged_can_be_deleted(tiny_folder, tmp_path):
    with tenuto.Engine(tiny_folder, store=tmp_path) as engine:
        engine.session("ada", system="Too long to ride in the manifest. " * 100).suspend()
        (chunk,) = (tmp_path / "chunks").iterdir()
        chunk.unlink()
        with TestClient(create_app(engine)) as client:
            assert error_of(client.get("/v1/sessions/ada"), 400)["code"] == "corrupt_snapshot"
            assert client.delete("/v1/sessions/ada").json().get("deleted")
        assert engine.sessions() == []
