"""Clients that chat, fork, rewind, move sessions and hang up at random. See soak.py."""

import asyncio
import random
import time
from collections import Counter
from contextlib import suppress

import httpx


class Crowd:
    """Clients draw on one list of sessions and responses, so they also get in each other's way."""

    def __init__(self, url, clients):
        self.url, self.outcomes, self.failures = url, Counter(), []
        self.sessions, self.responses = [], []
        self.generators = [random.Random(seed) for seed in range(clients)]

    async def run(self, seconds):
        """Returns with no request or connection left open. The next run goes on from there."""
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        deadline = time.monotonic() + seconds
        self.http = httpx.AsyncClient(
            base_url=self.url, timeout=120, limits=limits, trust_env=False
        )
        async with self.http:
            await asyncio.gather(*[self.client(rng, deadline) for rng in self.generators])

    async def client(self, rng, deadline):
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
        messages = [{"role": "user", "content": _text(rng)}]
        body = {"messages": messages, "n": rng.randint(1, 3), "max_tokens": 40}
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
        return rng.choice(self.sessions[-len(self.generators) :])

    def remember(self, answer):
        if answer.is_success:
            self.sessions.append(f"/v1/sessions/{answer.json()['id']}")


def _text(rng):
    return rng.choice("abc") * rng.randrange(200) + str(rng.random())


def _manner(rng):
    return {"stream": rng.random() < 0.5, "ignore_eos": True, "seed": rng.randrange(99)}
