"""Do a server's memory, descriptors and store level off under chats, forks, hang-ups and spills?

    python benchmarks/soak.py [MODEL] [--minutes 20]

The crowd runs in rounds. Between them the server is idle, the oldest sessions are deleted as an
application would delete them, and each figure is read. The first third of the rounds warms up. A
figure has levelled off if its peak in the last third is within its slack of that in the second.
Exits with 1 if one has not, on any 5xx, or if nothing was spilled, woken or rolled back.
"""

import argparse
import asyncio
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
from crowd import Crowd
from serving import MODEL, serving

from tenuto.store import Store

ROUNDS = 60
CLIENTS = 16
KEPT_SESSIONS = 64
MIB = 2**20
# Garbage waits for the next collection, so the store's size is a sawtooth whose tips are missed.
SLACK = {"memory MiB": 0.03, "descriptors": 0, "sessions MiB": 0.25}
PREFIXES = "prefixes MiB"
PREFIX_LIMIT = Store.__init__.__kwdefaults__["prefix_bytes"] / MIB


def settle(http):
    """Wait for the turns of clients that hung up to end, then delete the oldest sessions."""
    deadline = time.monotonic() + 60
    while (stats := http.get("/v1/stats").json())["running"] or stats["queued"]:
        if time.monotonic() > deadline:
            raise SystemExit(f"turns are still going a minute after their clients left: {stats}")
        time.sleep(0.05)
    sessions = http.get("/v1/sessions?limit=1000").json()["data"]
    for session in sorted(sessions, key=lambda each: each["updated"])[:-KEPT_SESSIONS]:
        http.delete(f"/v1/sessions/{session['id']}").raise_for_status()
    return stats


def mebibytes_under(folder):
    total = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):  # A collection may be running.
            total += path.stat().st_size
    return total / MIB


def measure(process, store):
    descriptors = []
    for _ in range(5):  # What a collection or a closing socket holds for a moment is no leak.
        time.sleep(0.1)
        descriptors.append(process.num_fds())
    memory = process.memory_info()
    return {
        # Without mapped files, whose pages the system takes back in amounts that would hide a leak.
        "memory MiB": (memory.rss - getattr(memory, "shared", 0)) / MIB,
        "descriptors": min(descriptors),
        "sessions MiB": sum(
            mebibytes_under(each) for each in store.iterdir() if each.name != "prefixes"
        ),
        PREFIXES: mebibytes_under(store / "prefixes"),
    }


def judge(readings):
    """Prints each figure's peaks, and returns the names of those that still grow."""
    third, growing = len(readings) // 3, []
    print(f"\n{'peak in each third':<20}{'first':>10}{'second':>10}{'last':>10}")
    for name in readings[0]:
        values = [reading[name] for reading in readings]
        first, second, last = map(max, (values[:third], values[third:-third], values[-third:]))
        if name == PREFIXES:  # A cache is meant to fill, so it is held to its limit.
            is_good = last <= 1.01 * PREFIX_LIMIT
            verdict = f"{'within' if is_good else 'OVER'} its limit of {PREFIX_LIMIT:.0f}"
        else:
            is_good = last <= second * (1 + SLACK[name])
            verdict = f"{'level' if is_good else 'GROWING'}, at {last / second:.2f} times"
        print(f"{name:<20}{first:>10.0f}{second:>10.0f}{last:>10.0f}  {verdict}")
        growing += [] if is_good else [name]
    return growing


def soak(model, memory, minutes, store):
    flags = ["--store", store, "--memory", memory, "--max-responses", "20", "--keep-turns", "3"]
    with (
        serving(model, *flags) as (url, server),
        httpx.Client(base_url=url, timeout=120, trust_env=False) as http,
    ):
        crowd, readings, start = Crowd(url, CLIENTS), [], time.monotonic()
        for number in range(1, ROUNDS + 1):
            left = start + minutes * 60 * number / ROUNDS - time.monotonic()
            asyncio.run(crowd.run(max(left, 1)))
            stats = settle(http)
            readings.append(measure(psutil.Process(server.pid), store))
            figures = ", ".join(f"{name} {value:.0f}" for name, value in readings[-1].items())
            print(f"{(time.monotonic() - start) / 60:4.1f} min: {figures}", flush=True)

    totals = {name: stats[name] for name in ("turns", "rollbacks", "spills", "wakes")}
    print(f"\nrequests: {dict(crowd.outcomes)}\nengine: {totals}")
    faults = [f"{name} did not level off" for name in judge(readings)]
    faults += [f"the run had no {name}" for name, total in totals.items() if not total]
    return faults + crowd.failures[:10]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--memory", default="128MiB", help="small enough that sessions spill")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="tenuto-soak-") as folder:
        faults = soak(options.model, options.memory, options.minutes, Path(folder))
    raise SystemExit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
