"""What the engine adds to a stream of 80 ms frames through `Receive` and `Commit`.

python benchmarks/streams.py [FOLDER]

The sessions are durable, in a store under FOLDER. Frames come in real time, since a processor that
has slept is slower. The model's own code, which updates two state objects, is timed apart.
"""

import asyncio
import sys
import tempfile
import time
from statistics import mean

import numpy as np
import psutil

import tenuto
from tenuto.ops import Call, Commit, Model, Receive
from tenuto.state import FixedState, LatentBuffer, State

FRAME_SECONDS, FRAMES, PARKED, LONG = 0.08, 100, 100, 20_000
FRAME = np.zeros(1920, np.float32)  # At 24 kHz.


class Echo(Model):
    seconds = 0.0

    @property
    def identity(self):
        return {"model": "echo"}

    def new_state(self, pool):
        return State(recent=LatentBuffer(maxlen=25), carry=FixedState())

    def turn(self, state, request):
        while (frame := (yield Receive())) is not None:
            frame = yield Call(list, frame)
            start = time.perf_counter()
            state.recent.append(frame[:512])
            state.carry.commit(frame[:256])
            self.seconds += time.perf_counter() - start
            yield Commit(frame)


def frames():
    for number in range(FRAMES):
        yield FRAME + number


def report(engine, seconds, cpu_seconds):
    inside, cpu = engine.model.seconds / FRAMES, cpu_seconds / FRAMES
    outside = mean(seconds) - inside
    print(
        f"{type(engine).__name__:12} send to output: {outside * 1000:.2f} ms outside the model "
        f"({outside / FRAME_SECONDS:.1%} of a frame), {inside * 1000:.2f} inside, "
        f"{max(seconds) * 1000:.1f} at worst; all CPU, with writes: {cpu * 1000:.2f} ms"
    )


def in_real_time(store):
    with tenuto.Engine(Echo(), store=store) as engine, engine.session("a").stream() as stream:
        seconds, began = [], time.process_time()
        for frame in frames():
            start = time.perf_counter()
            stream.send(frame)
            next(stream)
            seconds.append(time.perf_counter() - start)
            time.sleep(FRAME_SECONDS)
        report(engine, seconds, time.process_time() - began)


async def awaited_in_real_time(store):
    async with tenuto.AsyncEngine(Echo(), store=store) as engine:
        async with (await engine.session("b")).stream() as stream:
            seconds, began = [], time.process_time()
            for frame in frames():
                start = time.perf_counter()
                await stream.send(frame)
                await anext(stream)
                seconds.append(time.perf_counter() - start)
                await asyncio.sleep(FRAME_SECONDS)
            report(engine, seconds, time.process_time() - began)

        streams = [await (await engine.session()).stream() for _ in range(PARKED)]
        readers = [asyncio.ensure_future(anext(stream, None)) for stream in streams]
        await asyncio.sleep(1)
        began = time.process_time()
        await asyncio.sleep(3)
        print(
            f"{PARKED} parked streams: {(time.process_time() - began) * 1000:.1f} ms of CPU in 3 s"
        )
        await asyncio.gather(*(stream.stop() for stream in streams), *readers)


def at_full_speed(store):
    with tenuto.Engine(Echo(), store=store) as engine, engine.session("c").stream() as stream:
        quarters = []
        for _ in range(4):
            start = time.perf_counter()
            for number in range(LONG // 4):
                stream.send(FRAME + number)
                next(stream)
            quarters.append((time.perf_counter() - start, psutil.Process().memory_info().rss))
    (early, early_bytes), (late, late_bytes) = quarters[1], quarters[3]
    print(
        f"{LONG:,} frames at full speed: {late / (LONG // 4) * 1000:.2f} ms each. The last quarter "
        f"takes {late / early:.2f} times the time of the second, "
        f"and {late_bytes / early_bytes:.2f} times the memory"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if len(sys.argv) > 1 else ".") as folder:
        in_real_time(folder)
        asyncio.run(awaited_in_real_time(folder))
        at_full_speed(folder)
