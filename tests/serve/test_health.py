from concurrent.futures import ThreadPoolExecutor

from tests.serve.support import ENDLESS, user
from tests.serve.test_limits import assert_becomes_unhealthy


def test_a_store_that_hangs_fails_the_health_check_while_other_turns_go_on(server):
    session = f"/v1/sessions/{server.post('/v1/sessions')['id']}"
    server.direct(hold_store=True, delay=0.02)
    chat = server.unread_request("/v1/chat/completions", messages=user("hi"), **ENDLESS)
    with ThreadPoolExecutor() as pool, chat:
        steps = server.wait_for(running=1)["steps"]
        suspended = pool.submit(server.post, f"{session}/suspend")
        try:
            assert_becomes_unhealthy(server)
            assert server.wait_for(running=1)["steps"] > steps
        finally:
            server.direct()
    assert not suspended.result()["resident"]
    server.wait_for(running=0)
    assert server.http.get("/healthz").is_success
