"""How long one client's stream waits while the server handles another's outsized request.

python -m benchmarks.stalls

The model has random weights and one narrow layer, so that the waits are the server's and not the
arithmetic's. It has SmolLM2's tokenizer, and a context of 262,144 tokens.
"""

import json
import random
import shutil
import string
import sys
import tempfile
import threading
import time
from itertools import pairwise

import httpx
import psutil

from benchmarks.serving import MODEL, serving
from tenuto.models.hub import find_folder
from tests.tiny_models import tiny_llama

LIMIT_SECONDS = 0.5
CHAT = "/v1/chat/completions"


def write_model(folder):
    narrow = {"hidden_size": 64, "num_hidden_layers": 1, "vocab_size": 49152}
    tiny_llama(folder, max_position_embeddings=2**18, **narrow)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(find_folder(MODEL) / name, f"{folder}/{name}")


def cases():
    rng = random.Random(0)

    def text(characters):
        return "".join(rng.choices(string.ascii_lowercase + " " * 5, k=characters))

    def chat(content, **options):
        return {"messages": [{"role": "user", "content": content}], "max_tokens": 4, **options}

    def messages(count):
        return [
            {"role": ("user", "assistant")[n % 2], "content": text(4)} for n in range(count + 1)
        ]

    fields = {text(12): {"type": "string", "maxLength": 40} for _ in range(200)}
    schema = {"type": "json_schema", "json_schema": {"schema": {"properties": fields}}}
    return {
        "a new schema": (CHAT, chat("Hi", response_format=schema)),
        "a 7 MB prompt": (CHAT, chat(text(7_000_000))),
        "a 7 MB system prompt": ("/v1/sessions", {"system": text(7_000_000)}),
        "90,000 messages": (CHAT, {"messages": messages(90_000), "max_tokens": 4}),
        "a session of 90,000 messages": ("/v1/sessions", {"messages": messages(90_000)}),
        "counting 30,000 messages": ("/tokenize", {"messages": messages(30_000)}),
        "n=128 on 5,000 tokens": (CHAT, chat(text(9_000), n=128)),
        "2,000,000 numbers as messages": (CHAT, {"messages": [0] * 2_000_000}),
        "500,000 unknown fields": (CHAT, dict.fromkeys(map(str, range(500_000)), 0)),
    }


class Bystander(threading.Thread):
    """Reads replies with no pause, and notes when each piece came."""

    def __init__(self, url):
        super().__init__(daemon=True)
        self.url, self.arrivals, self.finished = url, [], False

    def run(self):
        messages = [{"role": "user", "content": "Go on."}]
        body = {"messages": messages, "stream": True, "ignore_eos": True, "max_tokens": 20_000}
        with httpx.Client(base_url=self.url, timeout=None, trust_env=False) as http:
            while not self.finished:
                with http.stream("POST", CHAT, json=body) as answer:
                    for line in answer.raise_for_status().iter_lines():
                        if line.startswith("data:"):
                            self.arrivals.append(time.perf_counter())
                        if self.finished:
                            break

    def longest_wait(self, since):
        return max(b - a for a, b in pairwise([*self.arrivals, time.perf_counter()]) if b > since)


def main():
    bodies = {name: (path, json.dumps(body)) for name, (path, body) in cases().items()}
    waits = []
    with tempfile.TemporaryDirectory() as folder:
        write_model(folder)
        with serving(folder, "--memory", "2GiB") as (url, process):
            (bystander := Bystander(url)).start()
            while len(bystander.arrivals) < 100:
                time.sleep(0.05)
            print(f"{'':32}status    takes   the stream waits   memory")
            for name, (path, body) in bodies.items():
                began = time.perf_counter()
                answer = httpx.post(url + path, content=body, timeout=None, trust_env=False)
                seconds = time.perf_counter() - began
                time.sleep(0.5)  # Freeing what it held counts too.
                waits.append(bystander.longest_wait(began))
                memory = psutil.Process(process.pid).memory_info().rss / 2**20
                figures = f"{seconds:7.2f} s{waits[-1]:17.2f} s{memory:5.0f} MiB"
                print(f"{name:32}{answer.status_code:6}{figures}", flush=True)
            bystander.finished = True
            bystander.join()
    print(f"the longest wait is {max(waits):.2f} s; the target is under {LIMIT_SECONDS} s")
    return max(waits) >= LIMIT_SECONDS


if __name__ == "__main__":
    sys.exit(main())
