"""What tenuto costs outside its kernels: in a decode step, in a turn, at start, and while idle.

python benchmarks/overhead.py [steps] [crowd] [turns] [start]
"""

import asyncio
import subprocess
import sys
import tempfile
import time
from itertools import accumulate
from statistics import median

import httpx
import psutil
from no_work import no_work_model
from serving import MODEL, serving

import tenuto
from tenuto.models.hub import find_folder
from tenuto.startup import uncollected

ROUNDS, STARTS, IDLE_SECONDS = 3, 5, 5
STEPS = 256
"""Several pages' worth, so that a mean has its share of what happens once a page."""
REPLY = {"temperature": 0, "ignore_eos": True}


def verdict(value, limit):
    return "ok" if value <= limit else "MISSED"


def mean_decode_step(steps, sequences):
    """Microseconds for a token of every sequence. A stream whose reader lags misses a step."""
    decoded = accumulate(count for _, count in steps)
    last = next(index for index, total in enumerate(decoded) if total >= STEPS * sequences)
    return (steps[last + 1][0] - steps[0][0]) / STEPS * 1e6


async def time_steps(model, sequences, context):
    """For replies that are awaited whole, and with a task that reads each token of each."""

    async def read(chat, question, options):
        async with chat.stream(question, **options) as stream:
            async for _ in stream:
                pass

    options, whole, streamed = REPLY | {"max_tokens": STEPS + 64 + sequences}, [], []
    async with tenuto.AsyncEngine(model, memory="1GiB") as engine:
        chat = await engine.session()
        await chat.send("a" + " word" * (context - 50), max_tokens=1)
        for _ in range(ROUNDS):
            turns = [(await chat.fork(), f"Story {number}.") for number in range(sequences)]
            model.decoder.watch(sequences)
            await engine.send_all(turns, **options)
            whole.append(mean_decode_step(model.decoder.steps, sequences))
            model.decoder.watch(sequences)
            await asyncio.gather(*(read(*turn, options) for turn in turns))
            streamed.append(mean_decode_step(model.decoder.steps, sequences))
    return median(whole), median(streamed)


def report_steps(model):
    print("a decode step, in µs    awaited   limit        with readers")
    for context in (512, 32_000):
        for sequences in (1, 16, 256):
            whole, streamed = asyncio.run(time_steps(model, sequences, context))
            limit = 100 + 10 * sequences
            print(
                f"{sequences:4} at {context:6,} tokens {whole:8.0f} {limit:7}   "
                f"{verdict(whole, limit):6}{streamed:13.0f}"
            )


def time_crowd(model, count):
    with tenuto.Engine(model, memory="1GiB") as engine:
        turns = [(engine.session(), f"Tell story {number}.") for number in range(count)]
        start = time.perf_counter()
        engine.send_all(turns, max_tokens=32, **REPLY)
        return (time.perf_counter() - start) / count * 1000


def report_crowd(model):
    # In turn, since the machine's speed drifts.
    rounds = [[time_crowd(model, count) for count in (64, 4000)] for _ in range(ROUNDS)]
    few, many = map(median, zip(*rounds, strict=True))
    print(
        f"a turn of 32 tokens takes {few:.2f} ms among 64, and {many:.2f} ms among 4,000: "
        f"{many / few:.2f} times, limit 1.5   {verdict(many / few, 1.5)}"
    )


def written():
    return psutil.Process().io_counters().write_chars


def report_turns(model):
    """Means, so that what a store rewrites now and then is counted."""
    question, turns = "Tell me" + " more" * 16, 32
    seconds, nbytes = {}, {}
    with tempfile.TemporaryDirectory() as store, tenuto.Engine(model, store=store) as engine:
        chats = {}
        for tokens in (2000, 100_000):
            said = [f"Message {n % 10}:" + " word" * 41 for n in range(tokens // 50)]
            roles = ("user", "assistant")
            messages = [{"role": roles[n % 2], "content": text} for n, text in enumerate(said)]
            chats[tokens] = chat = engine.session(f"at {tokens}", messages=messages)
            reply = chat.send(question, max_tokens=16, **REPLY)
            assert reply.usage.prompt_tokens > tokens
            seconds[tokens] = nbytes[tokens] = 0
        for _ in range(turns):
            for tokens, chat in chats.items():
                start, before = time.perf_counter(), written()
                chat.send(question, max_tokens=16, **REPLY)
                seconds[tokens] += (time.perf_counter() - start) / turns
                nbytes[tokens] += (written() - before) / turns
    for tokens in chats:
        print(
            f"a stored turn from {tokens:7,} tokens takes {seconds[tokens] * 1000:.1f} ms, "
            f"and writes {nbytes[tokens] / 1000:.1f} KB"
        )
    slower, larger = seconds[100_000] / seconds[2000], nbytes[100_000] / nbytes[2000]
    print(f"{slower:.2f} times the time, limit 3   {verdict(slower, 3)}")
    print(f"{larger:.2f} times the bytes, limit 2   {verdict(larger, 2)}")


def report_start(model):
    imports = [sys.executable, "-c", "import torch; from transformers import AutoTokenizer"]
    request = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    ours, theirs, client = [], [], httpx.Client(trust_env=False)
    for attempt in range(STARTS):
        start = time.perf_counter()
        subprocess.run(imports, check=True)
        theirs.append(time.perf_counter() - start)
        start = time.perf_counter()
        with serving(model) as (url, process):
            answer = client.post(f"{url}/v1/chat/completions", json=request)
            ours.append(time.perf_counter() - start)
            answer.raise_for_status()
            if attempt == 0:
                time.sleep(1)
                server = psutil.Process(process.pid)
                before = sum(server.cpu_times()[:2])
                time.sleep(IDLE_SECONDS)
                used = sum(server.cpu_times()[:2]) - before
                print(f"idle for {IDLE_SECONDS} s: {used:.2f} s of CPU")
    print(f"first answer {median(ours):.1f} s after starting;", end=" ")
    print(f"importing torch and transformers alone takes {median(theirs):.1f} s")


if __name__ == "__main__":
    reports = {"steps": report_steps, "crowd": report_crowd, "turns": report_turns}
    for name in sys.argv[1:] or [*reports, "start"]:
        if name == "start":
            report_start(MODEL)
        else:
            with uncollected():  # As the server loads its model.
                model = no_work_model(find_folder(MODEL))
            reports[name](model)
