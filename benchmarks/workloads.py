"""The race's workloads, and the client that times them."""

import asyncio
import json
import math
import random
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median
from time import perf_counter
from typing import Any

import httpx
from prompts import Messages, source_file, system, user


class RaceError(Exception):
    """A server did not do the work that it was asked to do."""


@dataclass
class Reply:
    sent: float
    done: float
    prompt: int
    cached: int
    arrivals: list[float]


@dataclass
class Run:
    """The timed replies of one server to one workload."""

    client: httpx.AsyncClient
    model: str
    replies: list[Reply] = field(default_factory=list)
    speaking: int = 0
    """How many replies have begun."""

    async def ask(self, messages: Messages, tokens: int, *, timed: bool = True) -> Messages:
        """Stream one reply of exactly `tokens` tokens; return the history that ends with it."""
        body = {
            "model": self.model,
            "messages": messages,
            "temperature": 0,
            "max_tokens": tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        usage: dict[str, Any] = {}
        text, arrivals, sent = "", [], perf_counter()
        async with self.client.stream("POST", "/v1/chat/completions", json=body) as response:
            if response.is_error:
                raise RaceError(f"HTTP {response.status_code}: {await response.aread()!r}")
            async for line in response.aiter_lines():
                if not line.startswith("data:") or line[5:].strip() == "[DONE]":
                    continue
                chunk = json.loads(line[5:])
                if chunk.get("error"):
                    raise RaceError(chunk["error"])
                usage = chunk.get("usage") or usage
                for choice in chunk.get("choices") or ():
                    if piece := choice.get("delta", {}).get("content"):
                        self.speaking += not text
                        text += piece
                        arrivals.append(perf_counter())
        done = perf_counter()
        if usage.get("completion_tokens") != tokens or not text:
            raise RaceError(f"wanted {tokens} tokens, got {text!r} with usage {usage}")
        if timed:
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
            self.replies.append(Reply(sent, done, usage["prompt_tokens"], cached, arrivals))
        return [*messages, {"role": "assistant", "content": text}]

    def figures(self) -> dict[str, float]:
        replies = self.replies
        return {
            "seconds": max(r.done for r in replies) - min(r.sent for r in replies),
            "first_token_seconds": median(r.arrivals[0] - r.sent for r in replies),
            "prompt_tokens_computed": sum(r.prompt - r.cached for r in replies),
        }


# Each workload draws all its prompts before it sends any, so every server gets the same ones.
async def solo(run: Run, rng: random.Random) -> None:
    await run.ask(system(rng) + user(rng, 496), 128)


async def crowd(run: Run, rng: random.Random) -> None:
    await asyncio.gather(*[run.ask(system(rng) + user(rng, 240), 64) for _ in range(16)])


async def chat(run: Run, rng: random.Random) -> None:
    async def talk(history: Messages, turns: list[Messages]) -> None:
        for turn in turns:
            history = await run.ask(history + turn, 32)

    shared = system(rng, 600)
    await asyncio.gather(*[talk(shared, [user(rng, 32) for _ in range(4)]) for _ in range(16)])


async def branch(run: Run, rng: random.Random) -> None:
    opening = system(rng) + user(rng, 1450)
    questions = [user(rng, 32) for _ in range(8)]
    history = await run.ask(opening, 32, timed=False)
    await asyncio.gather(*[run.ask(history + question, 32) for question in questions])


async def come_back(run: Run, rng: random.Random) -> None:
    seats = asyncio.Semaphore(4)

    async def visit(messages: Messages, *, timed: bool) -> Messages:
        async with seats:
            return await run.ask(messages, 16, timed=timed)

    openings = [system(rng) + user(rng, 268) for _ in range(32)]
    turns = [user(rng, 32) for _ in openings]
    histories = await asyncio.gather(*[visit(opening, timed=False) for opening in openings])
    await asyncio.gather(*[visit(h + t, timed=True) for h, t in zip(histories, turns, strict=True)])


async def edit(run: Run, rng: random.Random) -> None:
    file = source_file(rng)
    ask = "Add type hints to every function in this file. Keep all the rest."
    question = {"role": "user", "content": f"```python\n{file}```\n\n{ask}"}
    *_, reply = await run.ask([*system(rng), question], 576)
    kept = [line in file for line in reply["content"].splitlines() if line.strip()]
    if not 0.5 < sum(kept) / len(kept) < 0.9:
        raise RaceError(f"the model did not edit the file, but wrote {reply['content']!r}")


async def gap(run: Run, rng: random.Random) -> dict[str, float]:
    """Its `seconds` are the 95th-percentile gap in four chats while a long prompt is read."""
    openings, long = [system(rng) + user(rng, 64) for _ in range(4)], system(rng) + user(rng, 4080)
    begun = run.speaking
    chats = asyncio.gather(*[run.ask(opening, 160) for opening in openings])
    while run.speaking < begun + len(openings) and not chats.done():
        await asyncio.sleep(0.01)
    await asyncio.gather(chats, run.ask(long, 4))
    *running, reader = sorted(run.replies, key=lambda reply: reply.prompt)
    start, end = reader.sent, reader.arrivals[0]
    spans = [span for reply in running for span in pairwise(reply.arrivals)]
    gaps = sorted(b - a for a, b in spans if b > start and a < end)
    return {"seconds": gaps[math.ceil(0.95 * len(gaps)) - 1], "first_token_seconds": end - start}


WORKLOADS = {
    "solo": solo,
    "crowd": crowd,
    "chat": chat,
    "branch": branch,
    "return": come_back,
    "edit": edit,
    "gap": gap,
}


async def measure(url: str, workload: str, seed: str) -> dict[str, float]:
    """Warm a server up (its weights may have gone cold while it waited), then time it."""
    base = url.rstrip("/").removesuffix("/v1")
    limits = httpx.Limits(max_keepalive_connections=0)
    async with httpx.AsyncClient(base_url=base, timeout=900, limits=limits, trust_env=False) as c:
        models = (await c.get("/v1/models")).raise_for_status().json()
        run, rng = Run(c, models["data"][0]["id"]), random.Random(seed)
        await run.ask(system(rng) + user(rng, 32), 8, timed=False)
        own_figures = await WORKLOADS[workload](run, rng)
    return run.figures() | (own_figures or {})
