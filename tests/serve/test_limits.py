import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.serve.support import ENDLESS, error_of, user

CHAT = "/v1/chat/completions"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["completions", "responses", "turns"])
def test_a_client_that_hangs_up_rolls_its_turn_back_and_frees_its_memory(server, route, stream):
    session = f"/v1/sessions/{server.post('/v1/sessions')['id']}"
    endless = {name: ENDLESS[name] for name in ("ignore_eos", "logit_bias")}
    path, body = {
        "completions": (CHAT, {"messages": user("hi"), "n": 2}),
        "responses": ("/v1/responses", {"input": "hi"}),
        "turns": (f"{session}/turns", {"content": "hi"}),
    }[route]
    turns, before = body.get("n", 1), server.wait_for(running=0)
    server.direct(delay=0.02)
    with server.unread_request(path, stream=stream, **body, **endless):
        steps = server.wait_for(running=turns)["steps"]
    after = server.wait_for(running=0, resident_bytes=before["resident_bytes"])
    assert after["steps"] - steps < 50
    assert (after["turns"], after["rollbacks"]) == (before["turns"], before["rollbacks"] + turns)
    assert server.get(session)["turns"] == 0


def test_a_reader_that_takes_nothing_is_paused_and_stalls_no_one(server):
    body = {"messages": user("hi"), "stream": True, "logprobs": True, "top_logprobs": 20}
    with server.unread_request(CHAT, **body, **ENDLESS):
        stats, previous = server.wait_for(running=1), None
        while stats != previous or stats["steps"] == 0:
            time.sleep(0.3)
            stats, previous = server.get("/v1/stats"), stats
        assert server.chat("hi").usage.completion_tokens
        assert server.get("/v1/stats")["running"] == 1
        assert server.http.get("/healthz").is_success
    server.wait_for(running=0)


def test_a_reader_that_stays_stalled_loses_its_turn_and_its_place(server):
    body = {"messages": user("hi"), "stream": True, "logprobs": True, "top_logprobs": 20}
    rollbacks = server.wait_for(running=0)["rollbacks"]
    server.direct(patience=0.2)
    with server.unread_request(CHAT, **body, **ENDLESS):
        server.wait_for(running=0, rollbacks=rollbacks + 1)


def test_an_upload_that_stalls_is_given_up(server):
    server.direct(patience=0.2)
    address = server.http.base_url
    with closing(HTTPConnection(address.host, address.port, timeout=15)) as connection:
        connection.request("PUT", "/v1/sessions/stalled/snapshot", b"x", {"Content-Length": "9"})
        answer = connection.getresponse()
        assert (answer.status, json.load(answer)["error"]["code"]) == (408, "client_stalled")


def test_a_full_queue_answers_429_until_it_has_room(keyed):
    keyed.direct(delay=0.02)
    with keyed.unread_request(CHAT, messages=user("hi"), n=4, **ENDLESS | {"max_tokens": 9999}):
        while (stats := keyed.get("/v1/stats"))["running"] + stats["queued"] < 4:
            time.sleep(0.01)
        with pytest.raises(openai.RateLimitError) as refused:
            keyed.chat("hi", stream=True)
        assert refused.value.response.headers["Retry-After"] == "1"
    keyed.direct()
    assert keyed.client.with_options(max_retries=5).responses.create(model="tiny", input="hi").id
    with pytest.raises(openai.BadRequestError, match="queue of 4"):
        keyed.chat("hi", n=5)


def test_a_prompt_larger_than_the_budget_is_refused_and_the_next_is_served(keyed):
    with pytest.raises(openai.BadRequestError, match=r"needs 2.*MiB.*budget is 1.*MiB") as refused:
        keyed.chat("x" * 9000)
    assert refused.value.code == "over_budget"
    assert keyed.chat("hi").usage.completion_tokens


@pytest.mark.parametrize(
    ("body", "status", "reason"),
    [
        (b"", 400, "JSON object"),
        (b"[]", 400, "JSON object"),
        (b'{"messages": ', 400, "not JSON"),
        (b'{"user": "\xff"}', 400, "not JSON"),
        (b'{"user": "\\ud800"}', 400, "surrogate"),
        (b'{"temperature": NaN}', 400, "not a JSON number"),
        (b"[" * 66 + b"]" * 66, 400, "64 levels"),
        (b"[" * 100_000, 400, "64 levels"),
        (b'{"messages": [' + b"0," * 2_000_000 + b"0]}", 413, "1,000,000 values"),
        (b'{"messages": [' + b"0," * 900_000 + b"0]}", 400, "messages.0"),
        (b'{"user": "' + b"," * 2_000_000 + b'"}', 400, "messages"),
        (b" " * (8 * 2**20 + 1), 413, "8"),
        ([b" " * 2**20] * 9, 413, "8"),
    ],
    ids=lambda value: repr(value[:20])[:30] if isinstance(value, bytes) else None,
)
def test_a_bad_body_is_refused_with_the_reason(server, body, status, reason):
    assert reason in error_of(server.http.post(CHAT, content=body), status)["message"]


def test_a_body_is_json_whatever_curl_or_an_editor_made_of_it(server):
    body = b'\xef\xbb\xbf{"messages": [{"role": "user", "content": "hi"}],\r\n"max_tokens": 1}'
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    assert server.http.post(CHAT, content=body, headers=form).json()["choices"]


def test_unknown_routes_and_methods_fail_in_openais_shape(server):
    assert error_of(server.http.get("/v1/embeddings"), 404)["code"] == "not_found"
    assert error_of(server.http.get(CHAT), 405)["code"] == "method_not_allowed"


def assert_becomes_unhealthy(server):
    for _ in range(300):
        if not (health := server.http.get("/healthz")).is_success:
            break
        time.sleep(0.05)
    assert error_of(health, 503)["code"] == "stalled"
    assert server.http.head("/healthz").status_code == 503


def test_a_store_that_hangs_fails_the_health_check_until_it_answers(server):
    session = f"/v1/sessions/{server.post('/v1/sessions')['id']}"
    server.direct(hold_store=True)
    with ThreadPoolExecutor() as pool:
        suspended = pool.submit(server.post, f"{session}/suspend")
        try:
            assert_becomes_unhealthy(server)
        finally:
            server.direct()
    assert not suspended.result()["resident"] and server.http.get("/healthz").is_success


@pytest.mark.parametrize("waiting_for", ["engine", "client"])
def test_a_long_reply_or_a_slow_client_does_not_fail_the_health_check(server, waiting_for):
    address = server.http.base_url
    body = json.dumps({"messages": user("hi"), **ENDLESS})
    length = len(body) + (waiting_for == "client")
    server.direct(delay=0.02)
    with closing(HTTPConnection(address.host, address.port)) as connection:
        connection.request("POST", CHAT, body, {"Content-Length": str(length)})
        for _ in range(10):  # Well past twice this server's --stall-after.
            time.sleep(0.25)
            assert server.http.get("/healthz").is_success
    server.wait_for(running=0)


def test_a_stuck_step_holds_up_no_route_and_fails_the_health_check(server):
    server.direct(hold=True)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(server.chat, "hi")
        try:
            assert_becomes_unhealthy(server)
            assert server.post("/v1/sessions")["turns"] == 0
            assert server.http.get("/metrics").is_success and not reply.done()
        finally:
            server.direct()
    assert reply.result().choices and server.http.get("/healthz").is_success


def test_metrics_and_the_log_account_for_a_request(server):
    def read():
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}

    server.chat("Measure me")
    before = read()
    server.direct(say="Measured")
    usage = server.chat("Measure me").usage
    grown = {key: value - before.get(key, 0) for key, value in read().items()}
    assert grown["tenuto_requests_total", CHAT, "200"] == 1
    assert grown["tenuto_time_to_first_token_seconds_count",] == 1
    assert grown["tenuto_reply_tokens_per_second_count",] == 1
    assert grown["tenuto_generated_tokens_total",] == usage.completion_tokens == 9
    assert grown["tenuto_prefix_hit_tokens_total",] == usage.prompt_tokens - 1
    assert before["tenuto_state_bytes", "cached"] > 0
    line = [line for line in server.log.splitlines() if CHAT in line][-1]
    assert f"POST {CHAT} 200" in line and "completion_tokens=9" in line
    assert "Measure" not in server.log
