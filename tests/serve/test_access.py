import openai
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tenuto import InvalidInput
from tenuto.serve.http.tenants import read_keys
from tests.serve.support import error_of, user

BOB = {"Authorization": "Bearer bob-key"}


def handshake(server, **headers):
    """The HTTP status with which a WebSocket is answered."""
    url = server.url.replace("http", "ws") + "/any/path"
    try:
        with connect(url, additional_headers=headers, proxy=None) as socket:
            with pytest.raises(ConnectionClosed, match="not a robot"):
                socket.recv()
            return 101
    except InvalidStatus as refused:
        return refused.response.status_code


def test_everything_but_health_and_static_pages_needs_a_key(keyed):
    with pytest.raises(openai.AuthenticationError):
        keyed.client_for("eve-key").models.list()
    nobody = {"Authorization": ""}
    for path in ("/v1/sessions", "/v1/stats", "/v1/responses/x", "/metrics", "/%761/sessions"):
        assert error_of(keyed.http.get(path, headers=nobody), 401)["code"] == "invalid_api_key"
    for path in ("/healthz", "/", "/docs", "/openapi.json"):
        assert keyed.http.get(path, headers=nobody).is_success
    assert handshake(keyed) == handshake(keyed, Authorization="Api-Key eve-key") == 401
    assert handshake(keyed, Authorization="Api-Key ada-key") == 101
    assert "ada-key" not in keyed.log


def test_a_tenant_sees_only_its_own_sessions_and_responses(keyed):
    keyed.post("/v1/sessions", id="diary", system="Ada's")
    response = keyed.post("/v1/responses", input="hi", max_output_tokens=1)["id"]
    assert keyed.http.get("/v1/sessions", headers=BOB).json()["data"] == []
    for method, path, body in [
        ("GET", "/v1/sessions/diary", None),
        ("GET", "/v1/sessions/diary/snapshot", None),
        ("DELETE", "/v1/sessions/diary", None),
        ("POST", "/v1/sessions/diary/fork", None),
        ("POST", "/v1/sessions/diary/turns", {"content": "hi"}),
        ("GET", f"/v1/responses/{response}", None),
        ("DELETE", f"/v1/responses/{response}", None),
        ("POST", "/v1/responses", {"input": "hi", "previous_response_id": response}),
    ]:
        error_of(keyed.http.request(method, path, json=body, headers=BOB), 404)
    keyed.http.post("/v1/sessions", json={"id": "diary", "system": "Bob's"}, headers=BOB)
    assert keyed.http.delete("/v1/sessions/diary", headers=BOB).is_success
    assert keyed.get("/v1/sessions/diary")["messages"][0]["content"] == "Ada's"


def test_a_tenant_among_others_is_told_only_its_own_totals(keyed):
    def bobs():
        return keyed.http.get("/v1/stats", headers=BOB).json()

    before = bobs()
    keyed.chat("Ada's")
    assert bobs() == before
    assert before.keys() == {"model", "chat", "generated_tokens", "prompt_tokens", "cached_tokens"}
    bob = keyed.client_for("bob-key")
    usage = bob.chat.completions.create(model="any", messages=user("hi"), max_tokens=2).usage
    assert bobs()["prompt_tokens"] == before["prompt_tokens"] + usage.prompt_tokens
    assert keyed.get("/v1/stats")["prompt_tokens"] > bobs()["prompt_tokens"]
    assert error_of(keyed.http.get("/metrics", headers=BOB), 403)["code"] == "not_operator"
    assert keyed.http.get("/metrics").is_success


@pytest.mark.parametrize("spilled", [False, True])
def test_prefixes_are_shared_only_within_a_tenant_and_a_salt(keyed, spilled):
    def cached(key, salt, text=f"{spilled}: a long shared prompt. " * 20):
        reply = keyed.client_for(key).chat.completions.create(
            model="tiny", messages=user(text), max_tokens=1, extra_body={"cache_salt": salt}
        )
        return reply.usage.prompt_tokens_details.cached_tokens

    cached("ada-key", "a")
    for filler in range(3 if spilled else 0):
        cached("ada-key", "filler", str(filler) * 2500)
    assert not spilled or keyed.get("/v1/stats")["stored_prefix_bytes"]
    assert cached("ada-key", "b") == cached("bob-key", "a") == 0
    assert cached("ada-key", "a") > 400


@pytest.mark.parametrize("origin", ["https://other.example", "null", "http://127.0.0.1:1"])
def test_another_sites_page_cannot_drive_the_server(server, origin):
    headers = {"Origin": origin, "Content-Type": "text/plain"}
    refused = server.http.post("/v1/sessions", content='{"id": "planted"}', headers=headers)
    assert error_of(refused, 403)["code"] == "forbidden_origin"
    assert "access-control-allow-origin" not in refused.headers
    assert handshake(server, Origin=origin) == 403
    error_of(server.http.get("/v1/sessions/planted"), 404)


def test_another_sites_name_for_loopback_is_refused(server):
    rebound = {"Host": "other.example", "Origin": "http://other.example"}
    error_of(server.http.get("/v1/sessions", headers=rebound), 403)
    for host in ("localhost:8000", "[::1]:8000", "app.example"):
        assert server.http.get("/v1/sessions", headers={"Host": host}).is_success


def test_its_own_pages_and_allowed_ones_get_through(server):
    assert server.http.post("/v1/sessions", headers={"Origin": server.url}).is_success
    allowed = {"Origin": "https://app.example"}
    asking = allowed | {"Access-Control-Request-Method": "POST"}
    for answer in (
        server.http.options("/v1/sessions", headers=asking),
        server.http.post("/v1/sessions", headers=allowed),
    ):
        assert answer.raise_for_status().headers["access-control-allow-origin"] == allowed["Origin"]


def test_pages_may_load_nothing_from_elsewhere(server):
    for path in ("/", "/docs"):
        page = server.http.get(path)
        assert "default-src 'none'; script-src 'self';" in page.headers["content-security-policy"]
    for name in ("swagger-ui-bundle.js", "swagger-ui.css", "start.js"):
        assert f"docs/{name}" in page.text and server.http.get(f"/docs/{name}").is_success
    error_of(server.http.get("/static/..%2Fapp.py"), 404)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_keys_file_is_read_as_people_save_it(tmp_path, encoding):
    text = "# The team\r\n\r\n  zoë: sk-one \t# Zoë\r\ndHdv+/==\rthree"
    (tmp_path / "keys").write_bytes(text.encode(encoding))
    assert read_keys(tmp_path / "keys") == ["zoë: sk-one", "dHdv+/==", "three"]


@pytest.mark.parametrize(
    "text", ["", "# none\n", "ok\nada secret", "a,secret", "a:secret", '"secret"']
)
def test_a_doubtful_keys_file_is_refused_without_repeating_it(tmp_path, text):
    (tmp_path / "keys").write_text(text)
    with pytest.raises(InvalidInput, match="one key a line") as refused:
        read_keys(tmp_path / "keys")
    assert "secret" not in str(refused.value)
