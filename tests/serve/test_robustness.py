import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from benchmarks.crowd import Crowd
from tests.fuzzing import places, replaced
from tests.serve.support import WEATHER, PuppetServer, user

ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e308, 1e308) | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=3,
)
FUNCTION = WEATHER["function"] | {"strict": True}
SAMPLING = {"temperature": 1, "top_p": 0.9, "seed": 1, "stop": ["x"], "logit_bias": {"5": 1}}
CHAT = SAMPLING | {
    "messages": [
        *user([{"type": "text", "text": "hi"}]),
        {
            "role": "assistant",
            "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}],
        },
        {"role": "tool", "tool_call_id": "1", "content": "ok"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "tool_choice": {"type": "function", "function": {"name": "weather"}},
    "response_format": {"type": "json_schema", "json_schema": {"schema": FUNCTION["parameters"]}},
    "max_tokens": 2,
}
RESPONSE = SAMPLING | {
    "input": [
        *user([{"type": "input_text", "text": "hi"}]),
        {"role": "assistant", "content": "Wait"},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "ok"},
    ],
    "tools": [{"type": "function", **FUNCTION}],
    "text": {"format": {"type": "json_schema", "schema": FUNCTION["parameters"]}},
    "previous_response_id": None,
    "max_output_tokens": 2,
}
RESPONSE["input"].insert(1, {"type": "reasoning", "content": [{"text": "Hm"}]})
RESPONSE["tools"] += [{"type": "namespace", "name": "n", "tools": RESPONSE["tools"][:]}]
RESPONSE["tool_choice"] = {"type": "allowed_tools", "mode": "auto", "tools": RESPONSE["tools"][:1]}
TEXT = SAMPLING | {"prompt": [[5, 6]], "echo": True, "logprobs": 1, "max_tokens": 2}
MESSAGE = {
    "system": [{"type": "text", "text": "Hi"}],
    "messages": [
        *user("hi"),
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm"},
                {"type": "tool_use", "id": "1", "name": "f", "input": {}},
            ],
        },
        *user([{"type": "tool_result", "tool_use_id": "1", "content": "ok"}]),
    ],
    "tools": [{"name": "f", "input_schema": FUNCTION["parameters"]}],
    "stop_sequences": ["x"],
    "max_tokens": 2,
}
BODIES = {"chat/completions": CHAT, "responses": RESPONSE, "completions": TEXT, "messages": MESSAGE}


@pytest.mark.parametrize(("path", "body"), BODIES.items(), ids=BODIES)
@settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(other=ANY_JSON, data=st.data())
def test_one_wrong_value_deep_in_a_good_request_is_never_a_5xx(server, path, body, other, data):
    """Schemathesis seldom builds a request good enough to get this far."""
    place = data.draw(st.sampled_from([None, *places(body)]))
    wrong = replaced(body, place, other) if place else body
    answer = server.http.post(f"/v1/{path}", json=wrong)
    assert answer.status_code in ((200,) if wrong is body else (200, 400, 404)), answer.text


def test_a_crowd_that_hangs_up_at_random_meets_no_5xx_and_leaks_no_page(tiny_folder, tmp_path):
    limits = ["--memory", "1MiB", "--max-queue", 48, "--max-responses", 20, "--keep-turns", 3]
    storage = ["--store", tmp_path, "--durability", "suspend"]
    with PuppetServer(tiny_folder, *storage, *limits) as server:
        crowd = Crowd(server.url, clients=64)
        asyncio.run(crowd.run(seconds=6))
        stats = server.wait_for(running=0, queued=0)
        assert not crowd.failures and "Traceback" not in server.log, (crowd.failures, server.log)
        assert crowd.outcomes["ok"] and crowd.outcomes["hung up"]
        assert stats["turns"] and stats["rollbacks"] and stats["spills"]

        # Clients that hung up never learnt their responses' ids, so newer ones push those out.
        # Some are still being named after their turns have ended, hence twice the limit.
        ids = [server.post("/v1/responses", input="", max_output_tokens=1)["id"] for _ in range(40)]
        for id in ids[20:]:
            server.http.delete(f"/v1/responses/{id}").raise_for_status()
        while sessions := server.get("/v1/sessions?limit=1000")["data"]:
            for session in sessions:
                server.http.delete(f"/v1/sessions/{session['id']}").raise_for_status()
        server.wait_for(resident_bytes=0, resident_sessions=0)
        assert server.get("/puppet/pages") == 0


def test_schemathesis_finds_no_5xx(server, tmp_path):
    server.post("/v1/sessions", id="fuzzed")
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    command += ["--checks=not_a_server_error", "--max-examples=15", "--seed=1"]
    # Health is left out because this server calls a step of one second a stall.
    command += ["--phases=examples,fuzzing", "--exclude-path=/healthz"]
    (tmp_path / "schemathesis.toml").write_text(
        '[[operations]]\ninclude-method = "POST"\nparameters = { "path.id" = "fuzzed" }\n'
    )
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "POST /v1/sessions/fuzzed/turns 200" in server.log


def test_the_race_runs_all_its_workloads(server, shared):
    command = [sys.executable, shared / "peers/race.py", f"tenuto={server.url}"]
    result = subprocess.run([*command, "--repeats=1", "--seed=1"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    runs = {run["workload"]: run for run in map(json.loads, result.stdout.splitlines())}
    assert runs.keys() == {"solo", "crowd", "chat", "branch", "return"}
    assert runs["branch"]["cached_tokens"] > 0.9 * runs["branch"]["prompt_tokens"]
