"""tenuto against transformers' `generate` on one GPU. `python -m tests.gpu` runs it."""

import random
import string
import tempfile
import time
from functools import partial
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tenuto
from tests.tiny_models import tiny_checkpoint


class Workload(NamedTuple):
    sessions: int
    prompt: int
    """Characters, which are a token each."""
    reply: int


class Size(NamedTuple):
    config: dict
    workloads: list[Workload]
    warm_ups: int
    repeats: int


QWEN3_1_7B = {
    "num_hidden_layers": 28,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
}
FULL = Size(QWEN3_1_7B, [Workload(1, 128, 128), Workload(32, 128, 128), Workload(1, 4096, 1)], 1, 3)
TINY = Size({"num_hidden_layers": 1, "vocab_size": 512}, [Workload(2, 4, 2)], 0, 1)


def race(size):
    with tempfile.TemporaryDirectory() as folder:
        tiny_checkpoint(folder, "qwen3", **size.config)
        seconds = {
            "transformers": time_transformers(folder, size),
            "tenuto": time_tenuto(folder, size, cuda_graphs=False),
            "tenuto, graphs": time_tenuto(folder, size, cuda_graphs=True),
        }
    print("Random bfloat16 weights, greedy, no prefix cache; seconds and speed over transformers")
    print(f"{'sessions x (prompt + reply)':30}", *(f"{name:>18}" for name in seconds))
    for (sessions, prompt, reply), *row in zip(size.workloads, *seconds.values(), strict=True):
        cells = (f"{each:10.3f} {row[0] / each:6.2f}x" for each in row)
        print(f"{f'{sessions} x ({prompt} + {reply})':30}", *cells)


def time_transformers(folder, size):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to("cuda")
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def run(texts, reply):
        chats = [[{"role": "user", "content": text}] for text in texts]
        inputs = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        ).to("cuda")
        tokens = model.generate(
            **inputs, do_sample=False, min_new_tokens=reply, max_new_tokens=reply
        ).tolist()
        tokenizer.batch_decode([row[-reply:] for row in tokens])
        return sum(map(len, tokens))

    return [best_time(run, workload, size) for workload in size.workloads]


def time_tenuto(folder, size, **options):
    def run(engine, texts, reply):
        turns = [(engine.session(), text) for text in texts]
        replies = engine.send_all(turns, max_tokens=reply, temperature=0, ignore_eos=True)
        for session, _ in turns:
            session.delete()
        return sum(each.usage.prompt_tokens + each.usage.completion_tokens for each in replies)

    with tenuto.Engine(folder, device="cuda", prefix_cache=False, **options) as engine:
        return [best_time(partial(run, engine), workload, size) for workload in size.workloads]


def best_time(run, workload, size):
    letters = partial(random.Random(0).choices, string.ascii_letters, k=workload.prompt)
    texts, times = ["".join(letters()) for _ in range(workload.sessions)], []
    template = 19  # The tokens that ChatML adds, which both sides must have computed too.
    for _ in range(size.warm_ups + size.repeats):
        start = time.perf_counter()
        tokens = run(texts, workload.reply)
        times.append(time.perf_counter() - start)
        assert tokens == workload.sessions * (template + workload.prompt + workload.reply)
    return min(times[size.warm_ups :])
