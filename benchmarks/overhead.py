"""What tenuto costs outside its kernels: in a decode step, at start, and while idle.

python benchmarks/overhead.py [MODEL]
"""

import subprocess
import sys
import time
from itertools import pairwise
from statistics import median

import httpx
import psutil
from serving import MODEL, serving

import tenuto

CHATS, IDLE_SESSIONS, STEPS, ROUNDS, STARTS, IDLE_SECONDS = 16, 10_000, 32, 5, 5, 5


def decode_step(engine, context):
    """Median milliseconds inside and outside the kernels. The chats are forks of one context."""
    decoder, spans = engine.model.decoder, []
    step = decoder.step

    def timed_step(arenas, segments):
        start = time.perf_counter()
        results = step(arenas, segments)
        if [len(segment.tokens) for segment in segments] == [1] * CHATS:
            spans.append((start, time.perf_counter()))
        return results

    chat = engine.session()
    chat.send("a" + " word" * (context - 50), max_tokens=1)
    turns = [(chat.fork(), f"Tell story {number}.") for number in range(CHATS)]
    decoder.step = timed_step
    engine.send_all(turns, max_tokens=STEPS, temperature=0, ignore_eos=True)
    del decoder.step
    inside = median(end - start for start, end in spans)
    outside = median(following[0] - span[1] for span, following in pairwise(spans))
    return inside * 1000, outside * 1000


def report_steps(model):
    with tenuto.Engine(model) as empty, tenuto.Engine(empty.model) as crowded:
        for number in range(IDLE_SESSIONS):
            crowded.session(f"idle {number}", system="Be brief.")
        cases = {
            "512 tokens": (empty, 512),
            "8,000 tokens": (empty, 8000),
            f"512 tokens, {IDLE_SESSIONS:,} idle sessions": (crowded, 512),
        }
        # In turn, since the machine's speed drifts.
        rounds = [[decode_step(*case) for case in cases.values()] for _ in range(ROUNDS)]
    print(f"a decode step of {CHATS} chats")
    for label, times in zip(cases, zip(*rounds, strict=True), strict=True):
        inside, outside = map(median, zip(*times, strict=True))
        share = outside / (inside + outside)
        print(f"{label:36}{inside:6.1f} ms in kernels, {outside:.2f} ms outside ({share:.1%})")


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
    name = sys.argv[1] if len(sys.argv) > 1 else MODEL
    report_steps(name)
    report_start(name)
