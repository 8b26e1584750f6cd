"""Two one-core replicas against one, the pause of a move, and what a session costs a store.

scale   32 clients stream 64 chats, on one replica, on two, and on one core with no Ray
move    a turn's first token at home, after a move, and after its replica was killed
proxy   processor time outside the replicas, through Ray's own proxy as under `serve deploy`
sizes   bytes and objects for a chat of 2,048 tokens
"""

import argparse
import asyncio
import os
import random
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from statistics import median
from unittest import mock

import httpx
import psutil
from prompts import prose, system, user
from serving import MODEL, serving
from workloads import Run

CLIENTS, CHATS, TOKENS = 32, 64, 48
ONE_CORE = ("--replica-cores", "1", "--memory", "1GiB")


async def crowd(url, seed, chats=CHATS):
    """Seconds for the chats, each with about as many tokens in as out."""
    rng = random.Random(seed)
    waiting = [system(rng) + user(rng, TOKENS - 16) for _ in range(chats)]
    async with httpx.AsyncClient(base_url=url, timeout=900, trust_env=False) as http:
        run = Run(http, "any")

        async def client():
            while waiting:
                await run.ask(waiting.pop(), TOKENS)

        await asyncio.gather(*[client() for _ in range(CLIENTS)])
    return run.figures()["seconds"]


def processor_seconds(pid):
    """Of a command and all that it started, by what each process is for."""
    top, seconds = psutil.Process(pid), Counter()
    roles = {":Replica": "replicas", ":Front": "front", "ProxyActor": "Ray's proxy"}
    for each in (top, *top.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):  # Ray ends idle workers.
            title = " ".join(each.cmdline())
            role = next((roles[mark] for mark in roles if mark in title), "the rest of Ray")
            seconds["command" if each is top else role] += sum(each.cpu_times()[:2])
    return seconds


def report_costs(seconds, tokens):
    for role, spent in seconds.most_common():
        share = spent / seconds.total()
        print(f"  {role}: {spent / tokens * 1e6:,.0f} us a streamed token, {share:.1%}")


def scale(options, store):
    with ExitStack() as stack:

        def start(*flags):
            return stack.enter_context(serving(options.model, "--store", store, *flags))

        servers = {"two": start("--replicas", "2", *ONE_CORE)}
        servers["one"] = start("--replicas", "1", *ONE_CORE)
        with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"):
            servers["no Ray"] = start("--memory", "1GiB")
        for url, _ in servers.values():
            asyncio.run(crowd(url, "warm", chats=6))
        times, costs = {name: [] for name in servers}, Counter()
        for repeat in range(options.repeats):
            for name in reversed(servers) if repeat % 2 else servers:
                url, process = servers[name]
                before = processor_seconds(process.pid)
                times[name].append(asyncio.run(crowd(url, repeat)))
                print(f"{name}: {times[name][-1]:.2f} s", flush=True)
                if name == "two":
                    costs += processor_seconds(process.pid) - before
    for name, title in (("one", "one replica"), ("no Ray", "one core with no Ray")):
        ratios = [theirs / ours for theirs, ours in zip(times[name], times["two"], strict=True)]
        print(f"two replicas against {title}: {median(ratios):.2f}x")
    print("processor time with two replicas; the command is the front:")
    report_costs(costs, options.repeats * CHATS * TOKENS)


def move(options, store):
    rng, flags = random.Random(0), ("--store", store, "--replicas", "2", *ONE_CORE)
    with serving(options.model, *flags) as (url, process):
        http = httpx.Client(base_url=f"{url}/v1", timeout=900, trust_env=False)

        def turn(id, text="And then?"):
            """Milliseconds to the first token."""
            began, body = time.perf_counter(), {"content": text, "max_tokens": 4, "stream": True}
            with http.stream("POST", f"/sessions/{id}/turns", json=body) as answer:
                times = [time.perf_counter() for _ in answer.raise_for_status().iter_lines()]
            return (times[0] - began) * 1000

        def new(path, **body):
            return http.post(path, json=body).raise_for_status().json()["id"]

        def wakes():
            return http.get("/stats").json()["wakes"]

        pauses = {"recomputing it": [], "at home": [], "after a move": []}
        for _ in range(options.repeats):
            pauses["recomputing it"].append(turn(id := new("/sessions"), prose(rng, 2048)))
            pauses["at home"].append(turn(id))
            # A fork is made beside its parent, and moves if its name belongs to the other replica.
            for number in count():
                twin, before = new(f"/sessions/{id}/fork", id=f"{id}-{number}"), wakes()
                pause = turn(twin)
                if wakes() > before:
                    pauses["after a move"].append(pause)
                    break

        # One of these two is on the replica that dies, and waits until Ray has seen that.
        family = psutil.Process(process.pid).children(recursive=True)
        next(each for each in family if ":Replica" in " ".join(each.cmdline())).kill()
        pauses["after its replica was killed"] = [max(turn(id), turn(twin))]
    print("first token of a turn in a chat of 2,048 tokens:")
    for name, each in pauses.items():
        print(f"  {name}: {median(each):,.0f} ms, {median(each) / median(pauses['at home']):.1f}x")


def proxy(options, store):
    from tenuto.serve.cluster.local import local_ray
    from tenuto.serve.process import bind
    from tenuto.serve.recipe import Recipe

    with bind("127.0.0.1", 0) as listener:
        port = listener.getsockname()[1]
    with local_ray(1, log_to_driver=False):
        from ray import serve

        from tenuto.serve.cluster.deployments import behind_proxy

        serve.start(http_options={"host": "127.0.0.1", "port": port})
        serve.run(behind_proxy(Recipe(options.model, {"store": store, "memory": "1GiB"}, {})))
        asyncio.run(crowd(url := f"http://127.0.0.1:{port}", "warm", chats=2))
        before = processor_seconds(os.getpid())
        asyncio.run(crowd(url, 0, chats=CLIENTS))
        costs = processor_seconds(os.getpid()) - before
    del costs["command"]  # Here that is the client.
    print("processor time with one replica behind Ray's proxy:")
    report_costs(costs, CLIENTS * TOKENS)


def sizes(options, store):
    import tenuto
    from tenuto.store import Store
    from tenuto.store.backend import CHUNKS, HEADS

    rng, backend = random.Random(0), Store(store).backend

    def stored():
        return {each.name: each.size for each in backend.entries(CHUNKS)}

    with tenuto.Engine(options.model, store=store) as engine:
        chat, tokens, written = engine.session("ada"), 0, []
        while tokens < 2048:
            before = stored()
            usage = chat.send(prose(rng, 90), max_tokens=32, ignore_eos=True).usage
            written.append([size for name, size in stored().items() if name not in before])
            tokens = usage.prompt_tokens + usage.completion_tokens
        print(f"a chat of {tokens:,} tokens in {chat.turns} turns:")
        print(f"  in memory, with its history: {chat.nbytes / 1e6:.1f} MB")
    Store(store).gc()
    (head,), chunks = backend.entries(HEADS), stored()
    print(f"  stored: {sum(chunks.values()) / 1e6:.1f} MB in {len(chunks)} chunks")
    print(f"  its head: {head.size / 1e3:.1f} kB")
    size, number = median(map(sum, written)), median(map(len, written))
    print(f"  a turn writes {size / 1e6:.1f} MB in {number:.0f} chunks")


def main():
    parts = {each.__name__: each for each in (scale, move, proxy, sizes)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="|".join(parts), help="default: scale move")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--bucket", help="s3://bucket/prefix to write under, in place of a folder")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part named {unknown.pop()}")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    for name in options.parts or ("scale", "move"):
        with tempfile.TemporaryDirectory() as folder:
            parts[name](
                options, f"{options.bucket}/{Path(folder).name}" if options.bucket else folder
            )


if __name__ == "__main__":
    main()
