"""Whether an endless video stays level, and whether eight share the engine equally.

python -m benchmarks.video_generation [CHUNKS]

The weights are tiny and random, so that the engine's part of the cost shows. Time is the process's
CPU time, and every quarter's chunks lie in the same places in the cycle of prompts.
"""

import asyncio
import sys
import tempfile
import time
from pathlib import Path

import psutil

import tenuto
from tenuto.models.video_generation import load
from tests.video_generation import tiny

CHUNKS_A_PROMPT, STREAMS, SHARED_CHUNKS = 50, 8, 400


def one_long_video(model, store, chunks):
    quarter = chunks // 4
    with tenuto.Engine(model, store=store) as engine, engine.session("a").stream("a") as stream:
        for first in range(0, chunks, quarter):
            began, state = time.process_time(), 0
            for number in range(first, first + quarter):
                stream.send(f"scene {number // CHUNKS_A_PROMPT % 10}")
                next(stream)
                state = max(state, engine.stats().resident_bytes)
            print(
                f"chunks to {first + quarter:5}: "
                f"{(time.process_time() - began) / quarter * 1000:.1f} ms each, "
                f"at most {state / 2**20:.2f} MiB of state, "
                f"a process of {psutil.Process().memory_info().rss / 2**20:.0f} MiB"
            )


async def shares(model):
    counts = [0] * STREAMS

    async def watch(index):
        async with (await engine.session()).stream(f"scene {index}") as stream:
            async for _ in stream:
                if sum(counts) == SHARED_CHUNKS:
                    return
                counts[index] += 1

    async with tenuto.AsyncEngine(model) as engine:
        await asyncio.gather(*map(watch, range(STREAMS)))
    print(f"{STREAMS} streams' shares of {SHARED_CHUNKS} chunks: {counts}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=".") as name:
        folder = tiny.write_wan(Path(name) / "wan", "WanCausalDMDPipeline")
        generator = load(folder, size="48x32", recipe="longlive")
        one_long_video(generator, Path(name) / "store", int(sys.argv[1]) if sys.argv[1:] else 2000)
        asyncio.run(shares(generator))
