"""What resuming saves and what durability costs, for a chat of 2,048 tokens.

    python benchmarks/storage.py [resume] [durable] [growth] [bucket] [--folder DIR]

`--folder` puts the stores on the disk that you care about. Each figure is a median, and each
comparison alternates its two sides. `bucket` starts SeaweedFS, as the tests do.
"""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import mean, median
from typing import Any

import tenuto
from tenuto.api import load_model
from tenuto.engine.sessions.session import Session
from tenuto.memory.layout import PAGE_TOKENS
from tenuto.ops.model import Model
from tenuto.store import Store

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 2048
WORDS = ["river", "stone", "light", "paper", "green", "house", "music", "water", "cloud", "night"]
REPLY = {"max_tokens": 32, "ignore_eos": True, "temperature": 0}
PAGES = 256
LATENCY = 0.03


def words(count: int, seed: int) -> str:
    """One token each."""
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def seconds(call: Callable[..., object], *arguments: Any, **options: Any) -> float:
    began = time.perf_counter()
    call(*arguments, **options)
    return time.perf_counter() - began


def chat_of(engine: tenuto.Engine, id: str, tokens: int) -> Session:
    """About that long, in exchanges of 64 tokens, with its rewind history full."""
    messages = [
        {"role": role, "content": words(27, 2 * exchange + i)}
        for exchange in range(tokens // 64 - 5)
        for i, role in enumerate(("user", "assistant"))
    ]
    chat = engine.session(id, messages=messages)
    for turn in range(17):
        chat.send(words(6, turn), max_tokens=2, ignore_eos=True, temperature=0)
    return chat


def wake(engine: tenuto.Engine, id: str) -> None:
    """All that a resumed chat does before its turn can run: read, verify, copy into pages."""
    chat = engine.session(id, create=False)
    engine._runtime.residency.wake(chat._history)
    assert chat.resident


def drop_page_cache(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def resume(model: Model, folder: Path) -> None:
    with tenuto.Engine(model, store=folder, prefix_cache=False) as engine:
        chat = chat_of(engine, "a", TOKENS)
        messages, tokens = chat.messages, len(chat.view("tokens"))
    warm, cold, recompute, answer = [], [], [], []
    for _ in range(5):
        with tenuto.Engine(model, prefix_cache=False) as engine:
            recompute.append(seconds(engine.session(messages=messages).send, max_tokens=1))
        for times in (warm, warm, warm, cold):
            if times is cold:
                drop_page_cache(folder)
            # A new engine each time, so that its pages are touched for the first time.
            with tenuto.Engine(model, store=folder, prefix_cache=False) as engine:
                times.append(seconds(wake, engine, "a"))
        with tenuto.Engine(model, store=folder, prefix_cache=False) as engine:
            answer.append(seconds(lambda: engine.session("a").fork().send(max_tokens=1)))
    print(f"Resuming {tokens:,} tokens, checksums included")
    print(f"  {'recomputing, to the first token':46}{median(recompute) * 1e3:8.1f} ms")
    for name, times in (
        ("resuming, files in the page cache", warm),
        ("resuming, files dropped from the page cache", cold),
        ("resuming, to the first token", answer),
    ):
        ratio = median(recompute) / median(times)
        print(f"  {name:46}{median(times) * 1e3:8.1f} ms {ratio:6.0f}x")


def time_writes(engine: tenuto.Engine) -> list[float]:
    """Collects the seconds that each of the engine's turns spends on becoming durable."""
    residency, times = engine._runtime.residency, []
    replace = residency.replace
    residency.replace = lambda *arguments: times.append(seconds(replace, *arguments))  # type: ignore
    return times


def durable(model: Model, folder: Path) -> None:
    with tenuto.Engine(model) as plain, tenuto.Engine(model, store=folder) as stored:
        chats = [chat_of(engine, "a", TOKENS) for engine in (plain, stored)]
        writes, turns = time_writes(stored), ([], [])
        # Forks, so that the chat stays near its length.
        for round in range(4):
            forks = [chat.fork(f"round {round}") for chat in chats]
            writes.pop()
            for turn in range(8):
                for side in (turn % 2, 1 - turn % 2):
                    text = words(22, 100 * round + turn)
                    turns[side].append(seconds(forks[side].send, text, **REPLY))
    extra = median(b - a for a, b in zip(*turns, strict=True))
    plain_turn = median(turns[0])
    print(f"A turn of 32 tokens in and 32 out, from {TOKENS:,} tokens on")
    print(f"  {'plain':46}{plain_turn * 1e3:8.1f} ms")
    for name, cost in (("extra when durable", extra), ("of which in the write", median(writes))):
        print(f"  {name:46}{cost * 1e3:8.1f} ms {cost / plain_turn:6.1%}")


def crowd(folder: Path, source: str, count: int) -> None:
    """Add forks of a session, unsynced since they are only scenery."""
    store = Store(folder, sync=False)
    head = store.read("", source)
    assert head
    manifest = head.manifest._replace(savepoints=head.manifest.savepoints[-1:])
    for number in range(count):
        with store.writing("", f"other {number}", None) as writer:
            writer.commit(manifest)
    os.sync()


def growth(model: Model, folder: Path) -> None:
    with (
        tenuto.Engine(model, store=folder / "few") as few,
        tenuto.Engine(model, store=folder / "many") as many,
    ):
        cases = {
            "512 tokens": (few, chat_of(few, "short", 512)),
            "2,048 tokens": (few, chat_of(few, "middle", 2048)),
            "4,096 tokens": (few, chat_of(few, "long", 4096)),
            "512 tokens, beside 10,000 sessions": (many, chat_of(many, "short", 512)),
        }
        crowd(folder / "many", "short", 10_000)
        writes = {engine: time_writes(engine) for engine in (few, many)}
        times: dict[str, list[float]] = {name: [] for name in cases}
        for turn in range(12):
            for name, (engine, chat) in cases.items():
                chat.send(words(50, turn), max_tokens=4, ignore_eos=True, temperature=0)
                times[name].append(writes[engine][-1])
    print("The write of a turn of 64 tokens, in a chat of (median, mean)")
    for name, each in times.items():
        print(f"  {name:46}{median(each) * 1e3:8.1f} ms {mean(each) * 1e3:6.1f} ms")
    collecting = seconds(Store(folder / "many").gc)
    print(f"  {'one collection of those 10,000 sessions':46}{collecting * 1e3:8.1f} ms")


def transfer(bucket: str, names: list[str]) -> list[object]:
    """Only bring the chunks into memory, with obstore alone: no head, checksum or decoding."""
    from obstore.store import S3Store

    store = S3Store(bucket, client_options={"allow_http": True})
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(lambda name: store.get(f"chunks/{name}").bytes(), names))


def run_relays(server: str, pipe: Any) -> None:
    from tests.store.relay import relay_to

    with relay_to(server) as prompt, relay_to(server) as late:
        late.delay = LATENCY
        pipe.send((prompt.url, late.url))
        pipe.recv()


@contextmanager
def relays_to(server: str) -> Iterator[tuple[str, str]]:
    """One that adds nothing and one that adds the latency, in a process of their own."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=run_relays, args=(server, theirs))
    process.start()
    try:
        yield ours.recv()
    finally:
        ours.send(None)
        process.join()


def bucket(model: Model, folder: Path) -> None:
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests.store.s3_server import BUCKET, find_weed, s3_server

    if not (weed := find_weed()):
        print("SeaweedFS (weed) is not installed; docs/architecture.md says how to get it")
        return
    url = f"s3://{BUCKET}"
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    with s3_server(weed) as variables, relays_to(variables["AWS_ENDPOINT_URL"]) as (prompt, late):
        os.environ.update(variables, AWS_ENDPOINT_URL=late)
        with tenuto.Engine(model, store=url, prefix_cache=False, durability="suspend") as engine:
            chat = engine.session("a")
            chat.send(words(PAGES * PAGE_TOKENS - 40, 0), max_tokens=1)
            writing = seconds(chat.suspend)
        head = Store(url).read("", "a")
        assert head
        pages = head.manifest.savepoints[-1].objects["kv"].chunks
        fetching, waking = [], {prompt: [], late: []}
        for _ in range(5):
            for endpoint, times in waking.items():
                os.environ["AWS_ENDPOINT_URL"] = endpoint
                if endpoint == prompt:
                    fetching.append(seconds(transfer, BUCKET, [ref.name for ref in pages]))
                with tenuto.Engine(model, store=url, prefix_cache=False) as engine:
                    times.append(seconds(wake, engine, "a"))
    print(f"{len(pages)} pages ({sum(ref.size for ref in pages) / 1e6:.0f} MB) in SeaweedFS")
    added = f"{LATENCY * 1e3:.0f} ms added to each request"
    for name, cost in (
        ("the transfer alone", median(fetching)),
        ("waking", median(waking[prompt])),
        (f"waking, {added}", median(waking[late])),
        (f"writing, {added}", writing),
    ):
        print(f"  {name:46}{cost * 1e3:8.1f} ms")
    for name, base in (
        ("the transfer alone", fetching),
        ("waking with no latency", waking[prompt]),
    ):
        trips = (median(waking[late]) - median(base)) / LATENCY
        print(f"  {f'round trips more than {name}':46}{trips:8.1f}    (at most 10)")


def main() -> None:
    parts = {part.__name__: part for part in (resume, durable, growth, bucket)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    parser.add_argument("--folder", type=Path)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"there is no part named {unknown.pop()}")
    model = load_model(MODEL)
    for name in arguments.parts or parts:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            parts[name](model, Path(folder))


if __name__ == "__main__":
    main()
