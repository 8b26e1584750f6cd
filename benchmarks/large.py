"""Memory and speed of models with published widths and random weights.

python benchmarks/large.py [NAME ...] [--weights int8] [--keep FOLDER]

It writes up to 7 GB at a time to a temporary folder, and fails if a figure misses its target.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import torch
from limits import decode_bytes, rate, read_probe
from published import CONFIGS, describe, write_checkpoint

import tenuto
from tenuto.api import load_model
from tenuto.models.fused import Weights

BUDGET, PROMPT, REPLY_TOKENS, ROUNDS = 128 << 20, " word" * 470, 16, 15
CHATS, CHAT_TOKENS = 16, 16
MOST_MEMORY, LEAST_BANDWIDTH, LEAST_GAIN = 1.3, 0.8, 4


def peak_bytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def one_chat(model):
    """Peak bytes, GB/s of a plain read, and tokens a second."""
    options = {"max_tokens": REPLY_TOKENS + 1, "temperature": 1, "ignore_eos": True}
    with tenuto.Engine(model, memory=BUDGET) as engine:

        def tokens_a_second():
            """From the first token on, so that each takes one decode step."""
            with engine.session(raw=True) as session:
                session.send(PROMPT, max_tokens=0)
                with session.stream([5], **options) as stream:
                    next(stream)
                    start, before = time.perf_counter(), engine.stats().computed
                    list(stream)
                    return (engine.stats().computed - before) / (time.perf_counter() - start)

        tokens_a_second()
        peak, read = peak_bytes(), read_probe()
        rounds = [(rate(*read), tokens_a_second()) for _ in range(ROUNDS)]
    return peak, *map(median, zip(*rounds, strict=True))


def many_chats(model):
    """Reply tokens a second, with the time to read the prompts."""
    with tenuto.Engine(model, memory="2GiB") as engine:
        engine.session().send("Hello.", max_tokens=2)
        options = {"max_tokens": CHAT_TOKENS, "temperature": 1, "ignore_eos": True}
        turns = [
            (engine.session(), f"Tell me story number {i}.", options | {"seed": i})
            for i in range(CHATS)
        ]
        return 1e9 * rate(CHATS * CHAT_TOKENS, lambda: engine.send_all(turns), 1)


def on_fused_path(folder, weights):
    model = load_model(folder, weights=weights, device="cpu")
    return *one_chat(model), many_chats(model)


def on_general_path(folder):
    from tenuto.models import general

    return many_chats(general.load(folder))


def apart(function, *arguments):
    """In a process of its own, so that its peak is its own and its memory goes with it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure(name, folder, weights):
    """Prints the figures, and gives the names of those that miss their targets."""
    if not (folder / "config.json").exists():
        print(f"Writing {name} to {folder}", file=sys.stderr)
        folder.mkdir(parents=True, exist_ok=True)
        apart(write_checkpoint, name, folder)
    size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    peak, bandwidth, tokens, fused = apart(on_fused_path, folder, weights)
    decode = tokens * decode_bytes(Weights(folder), weights, PROMPT.count(" ")) / 1e9
    memory, share, layers = (peak - BUDGET) / size, decode / bandwidth, describe(name)[1].layers
    print(f"{name}, {layers} layers, weights={weights}, {torch.get_num_threads()} threads")
    print(f"checkpoint  {size / 1e9:6.2f} GB, with a budget of {BUDGET / 1e9:.2f} GB")
    print(f"peak memory {peak / 1e9:6.2f} GB: the budget and {memory:.2f}x the checkpoint")
    print(f"read        {bandwidth:6.1f} GB/s")
    print(f"decode      {decode:6.1f} GB/s: {share:.0%} of it, {tokens:.1f} tokens/s", flush=True)
    general = apart(on_general_path, folder)
    gain = fused / general
    print(f"{CHATS} chats    {fused:6.1f} tokens/s: {gain:.1f}x the general path's {general:.1f}")
    met = {
        "peak memory": memory <= MOST_MEMORY,
        "decode": share >= LEAST_BANDWIDTH,
        f"{CHATS} chats": gain >= LEAST_GAIN,
    }
    return [f"{figure} of {name}" for figure in met if not met[figure]]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CONFIGS))
    parser.add_argument("--weights", choices=["auto", "int8", "int4"], default="auto")
    parser.add_argument("--keep", type=Path, help="keep the checkpoints here, and use them again")
    given, missed = parser.parse_args(), []
    if unknown := set(given.names) - set(CONFIGS):
        parser.error(f"{min(unknown)} is not one of {', '.join(CONFIGS)}")
    for name in given.names or CONFIGS:
        with tempfile.TemporaryDirectory() as scratch:
            missed += measure(name, Path(given.keep or scratch) / name, given.weights)
    if missed:
        sys.exit(f"Short of the target: {', '.join(missed)}")


if __name__ == "__main__":
    main()
