"""What quantised weights cost in perplexity, and what a GGUF file takes in memory.

python benchmarks/quantised.py FILE.gguf [FILE.gguf ...] [--checkpoint MODEL]

Each file runs on the integer kernels, and with the same weights dequantised. The checkpoint that
the files were made from runs with each value of `weights`.
"""

import argparse
import math
import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean

import psutil
import torch
from limits import open_checkpoint

import tenuto
from tenuto.kernels.batch import Segment
from tenuto.kernels.cpu.decoder import FusedDecoder
from tenuto.memory.layout import PAGE_TOKENS, Arena
from tenuto.models.chat import load

TOPICS = ["objects", "execmodel", "exceptions", "debugger", "customization", "formatstrings"]
TOKENS, BUDGET = 512, 256 * 2**20


def passages(file):
    """Prose from Python's language reference, which comes with the interpreter."""
    with tenuto.Engine(file, device="cpu") as engine:
        sessions = [engine.session(raw=True) for _ in TOPICS]
        for session, name in zip(sessions, TOPICS, strict=True):
            session.send(" ".join(topics[name].split()[:TOKENS]), max_tokens=0)
        return [session.token_ids[:TOKENS] for session in sessions]


def perplexity(checkpoint, texts, *, weights="auto", dequantised=False):
    shape, read = checkpoint.architecture, checkpoint.read
    stored = read if dequantised else checkpoint.read_stored
    decoder = FusedDecoder(shape, read, torch.float16, stored=stored, weights=weights)
    tables = [list(range(TOKENS // PAGE_TOKENS))] * len(decoder.cache_groups)
    arenas, losses = [Arena(group, len(tables[0])) for group in decoder.cache_groups], []
    for tokens in texts:
        rows = decoder.step(arenas, [Segment(tokens[:-1], 0, tables, len(tokens) - 1)])
        losses += [r.log_total - float(r.values[t]) for r, t in zip(rows, tokens[1:], strict=True)]
    return math.exp(mean(losses))


def peak_memory(file):
    """Above the imports and the budget, which 16 chats fill."""
    imports = psutil.Process().memory_info().rss
    with tenuto.Engine(load(Path(file)), memory=BUDGET) as engine:
        words = topics["objects"].split()
        turns = [(engine.session(), " ".join(words[i : i + 100])) for i in range(16)]
        engine.send_all(turns, max_tokens=8)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - imports - BUDGET


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--checkpoint")
    parser.add_argument("--memory", action="store_true", help="measure that, not perplexity")
    given = parser.parse_args()
    if given.memory:
        for file in given.files:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
                peak = apart.submit(peak_memory, file).result()
            print(f"{file.name}: {peak / 1e6:.0f} MB, {peak / file.stat().st_size:.2f}x the file")
        return
    texts = passages(given.files[0])
    for file in given.files:
        ours = perplexity(open_checkpoint(file), texts)
        exact = perplexity(open_checkpoint(file), texts, dequantised=True)
        print(f"{file.name}: {ours:.3f}, dequantised {exact:.3f}, {ours / exact - 1:+.2%}")
    for weights in ("auto", "int8", "int4") if given.checkpoint else ():
        found = perplexity(open_checkpoint(given.checkpoint), texts, weights=weights)
        print(f"{given.checkpoint}, weights={weights}: {found:.3f}")


if __name__ == "__main__":
    main()
