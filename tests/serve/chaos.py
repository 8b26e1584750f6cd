"""64 clients chat, fork and hang up at random under a small budget.

For the full minute: python -m tests.serve.chaos
"""

import asyncio
import random
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import httpx

from tests.serve.support import PuppetServer, user
from tests.tiny_models import tiny_llama

CLIENTS = 64
ARGUMENTS = ["--memory", "1MiB", "--max-queue", 48, "--max-responses", 20, "--keep-turns", 3]


class Crowd:
    """Clients draw on one list of sessions and responses, so they also get in each other's way."""

    def __init__(self, http):
        self.http, self.outcomes, self.failures = http, Counter(), []
        self.sessions, self.responses = [], []

    async def client(self, seed, deadline):
        rng = random.Random(seed)
        actions = [self.complete, self.respond, self.turn, self.turn, self.fork, self.manage]
        while time.monotonic() < deadline:
            patience = rng.choice([None, None, None, rng.random() / 20, rng.random()])
            try:
                await asyncio.wait_for(rng.choice(actions)(rng), patience)
            except TimeoutError:
                self.outcomes["hung up"] += 1

    async def ask(self, method, path, **request):
        answer = await self.http.request(method, path, **request)
        self.outcomes[answer.json()["error"]["code"] if answer.is_error else "ok"] += 1
        if answer.is_server_error or b'"type":"server_error"' in answer.content:
            self.failures.append(f"{method} {path}: {answer.text[-300:]}")
        if answer.status_code == 429:
            await asyncio.sleep(0.1)
        return answer

    async def complete(self, rng):
        body = {"messages": user(_text(rng)), "n": rng.randint(1, 3), "max_tokens": 40}
        await self.ask("POST", "/v1/chat/completions", json=body | _manner(rng))

    async def respond(self, rng):
        previous = rng.choice([None, *self.responses[-3:]])
        body = {"input": _text(rng), "previous_response_id": previous, "max_output_tokens": 30}
        body |= _manner(rng)
        answer = await self.ask("POST", "/v1/responses", json=body)
        if answer.is_success and not body["stream"]:
            self.responses.append(answer.json()["id"])

    async def turn(self, rng):
        body = {"content": _text(rng), "max_tokens": rng.randint(1, 80)} | _manner(rng)
        await self.ask("POST", f"{await self.session(rng)}/turns", json=body)

    async def fork(self, rng):
        self.remember(await self.ask("POST", f"{await self.session(rng)}/fork"))

    async def manage(self, rng):
        path = await self.session(rng)
        match rng.randrange(5):
            case 0:
                await self.ask("POST", f"{path}/rewind", json={"to": rng.randrange(3)})
            case 1:
                await self.ask("POST", f"{path}/suspend")
            case 2:
                with suppress(ValueError):
                    self.sessions.remove(path)
                await self.ask("DELETE", path)
            case 3:
                await self.ask("GET", path)
            case 4 if (file := await self.ask("GET", f"{path}/snapshot")).is_success:
                target = f"/v1/sessions/moved-{rng.getrandbits(40)}/snapshot"
                self.remember(await self.ask("PUT", target, content=file.content))

    async def session(self, rng):
        while not self.sessions or rng.random() < 0.15:
            self.remember(await self.ask("POST", "/v1/sessions"))
        return rng.choice(self.sessions[-CLIENTS:])

    def remember(self, answer):
        if answer.is_success:
            self.sessions.append(f"/v1/sessions/{answer.json()['id']}")


def _text(rng):
    return rng.choice("abc") * rng.randrange(200) + str(rng.random())


def _manner(rng):
    return {"stream": rng.random() < 0.5, "ignore_eos": True, "seed": rng.randrange(99)}


async def _riot(url, seconds):
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx.AsyncClient(base_url=url, timeout=120, limits=limits, trust_env=False) as http:
        crowd, deadline = Crowd(http), time.monotonic() + seconds
        await asyncio.gather(*[crowd.client(seed, deadline) for seed in range(CLIENTS)])
    return crowd


def run(model, store, seconds):
    with PuppetServer(model, "--store", store, "--durability", "suspend", *ARGUMENTS) as server:
        crowd = asyncio.run(_riot(server.url, seconds))
        stats = server.wait_for(running=0, queued=0)
        assert not crowd.failures and "Traceback" not in server.log, (crowd.failures, server.log)
        assert stats["turns"] and stats["rollbacks"] and stats["spills"]

        # Clients that hung up never learnt their responses' ids, so those are pushed off the shelf.
        for id in [
            server.post("/v1/responses", input="", max_output_tokens=1)["id"] for _ in range(20)
        ]:
            server.http.delete(f"/v1/responses/{id}").raise_for_status()
        while sessions := server.get("/v1/sessions?limit=1000")["data"]:
            for session in sessions:
                server.http.delete(f"/v1/sessions/{session['id']}").raise_for_status()
        server.wait_for(resident_bytes=0, resident_sessions=0)
        assert server.get("/puppet/pages") == 0
    return dict(crowd.outcomes), stats


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(f"{CLIENTS} clients for 60 s...", flush=True)
        print(*run(tiny_llama(Path(folder, "model")), Path(folder, "store"), 60), sep="\n")
        print("No 5xx, and no page leaked.")
