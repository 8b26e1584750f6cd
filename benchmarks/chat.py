"""Prefill, decode and fork, against transformers on the same threads in the same run.

python benchmarks/chat.py [MODEL]
"""

import copy
import sys
import time
from statistics import median

import torch
from transformers import AutoModelForCausalLM

import tenuto

CONTEXT, NEW_TOKENS, CROWD, REPEATS = 512, 16, 16, 3
GREEDY = {"temperature": 0, "ignore_eos": True}


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def prompt_of(engine, tokens, number):
    """A message that makes a prompt of exactly `tokens`, sharing next to nothing with others."""
    opening = f"{number:02}"
    base = engine.session(system=opening).send("a", max_tokens=1).usage.prompt_tokens
    return engine.session(system=opening), "a" + " word" * (tokens - base)


def ours(engine):
    """Whole turns through the public interface: template, sampling and commit included."""
    chat, text = prompt_of(engine, CONTEXT, 0)
    rates = {"prefill": CONTEXT / seconds(lambda: chat.send(text, max_tokens=1, **GREEDY))}
    for name, count in (("decode, 1 chat", 1), (f"decode, {CROWD} chats", CROWD)):
        turns = [prompt_of(engine, CONTEXT, number) for number in range(count)]
        replies = engine.send_all(turns, max_tokens=1, **GREEDY)
        assert {reply.usage.prompt_tokens for reply in replies} == {CONTEXT}
        # A second turn reads a few new tokens first; the same turn with one token times that.
        again = [(chat, "On.") for chat, _ in turns]
        reading = timed_turns(engine, again, 1)
        rates[name] = count * NEW_TOKENS / (timed_turns(engine, again, NEW_TOKENS + 1) - reading)
    return rates


def timed_turns(engine, turns, max_tokens):
    elapsed = seconds(lambda: engine.send_all(turns, max_tokens=max_tokens, **GREEDY))
    for chat, _ in turns:
        chat.rewind()
    return elapsed


@torch.inference_mode()
def theirs(model):
    """Bare forward passes with a KV cache, which is faster than `generate`."""
    ids, outputs = torch.randint(100, model.config.vocab_size, (1, CONTEXT)), []
    rates = {"prefill": CONTEXT / seconds(lambda: outputs.append(model(ids, logits_to_keep=1)))}
    for name, count in (("decode, 1 chat", 1), (f"decode, {CROWD} chats", CROWD)):
        cache = copy.deepcopy(outputs[0].past_key_values)
        cache.batch_repeat_interleave(count)
        tokens, start = ids[:, :1].repeat(count, 1), time.perf_counter()
        for _ in range(NEW_TOKENS):
            tokens = model(tokens, past_key_values=cache).logits.argmax(-1)
        rates[name] = count * NEW_TOKENS / (time.perf_counter() - start)
    return rates


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    peer = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with tenuto.Engine(name, prefix_cache=False) as engine:
        runs = []
        for repeat in range(REPEATS):
            print(f"run {repeat + 1} of {REPEATS}", file=sys.stderr)
            runs.append((ours(engine), theirs(peer)))
        print(f"{name}, {CONTEXT} tokens of context, {torch.get_num_threads()} threads")
        print(f"{'tokens a second':20}{'tenuto':>8}{'transformers':>14}{'ratio':>8}")
        for row in runs[0][0]:
            mine, peers = (median(run[side][row] for run in runs) for side in (0, 1))
            print(f"{row:20}{mine:8.0f}{peers:14.0f}{mine / peers:7.1f}x")

        chat, text = prompt_of(engine, 2048, 0)
        chat.send(text, max_tokens=1)
        before, forks = engine.stats().resident_bytes, []
        fork = median(seconds(lambda: forks.append(chat.fork())) for _ in range(100))
        copied = engine.stats().resident_bytes - before
        print(f"fork of 2,048 tokens: {fork * 1000:.3f} ms; 100 forks took {copied} more bytes")


if __name__ == "__main__":
    main(*sys.argv[1:])
