"""DreamZero's calls on one GPU, at its real size and default options, with random weights.

`python -m tests.gpu` runs it.
"""

import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch

import tenuto
from tenuto.memory.devices import free_bytes
from tests.dreamzero.checkpoints import REAL, drawn_as_read, observe

WINDOW_CALLS, WINDOWS, STEPS = 4, 2, 8
PROMPT = "Put the brush into the pan"


def dit_flops(size, call):
    """Of the matrix products and attention in the DiT's blocks, at this call of a window."""
    width, hidden, _, layers = size.dit
    frame = size.view[0] * size.view[1] // 64

    def one_pass(tokens, kept):
        keys = kept + tokens + size.text_tokens + 257
        return 2 * layers * tokens * (12 * width**2 + 4 * width * hidden + 4 * width * keys)

    held, observed = (2 * call + 1) * frame, (2 if call else 1) * frame
    return one_pass(observed, held - observed) + STEPS * one_pass(2 * frame + 25, held)


def matmul_rate(side, repeats):
    """cuBLAS's FLOP/s over about as long as a call takes, since a hot card slows its clock."""
    a, b = torch.randn(2, side, side, device="cuda", dtype=torch.bfloat16)
    for _ in range(2):  # The first warms up.
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            a @ b
        torch.cuda.synchronize()
    return 2 * side**3 * repeats / (time.perf_counter() - start)


def timed(session, call):
    observation = observe(call, prompt=PROMPT)
    start = time.perf_counter()
    actions = session.send(observation).actions
    return time.perf_counter() - start, actions


def measure(engine, size=REAL):
    robot = engine.session()
    seconds = [timed(robot, call)[0] for call in range((1 + WINDOWS) * WINDOW_CALLS)]
    peak, rate = torch.cuda.max_memory_allocated(), matmul_rate(8192, 600)
    print(f"DreamZero: the first window, cold, takes {sum(seconds[:WINDOW_CALLS]):.1f} s")
    for call in range(WINDOW_CALLS):
        warm, flops = median(seconds[WINDOW_CALLS + call :: WINDOW_CALLS]), dit_flops(size, call)
        print(
            f"  call {call + 1} of a window: {warm:.2f} s for {flops / 1e12:.0f} TFLOP, "
            f"{flops / warm / rate:.0%} of cuBLAS's {rate / 1e12:.0f} TFLOP/s"
        )

    for call in range(WINDOW_CALLS - 1):
        timed(robot, call)
    _, expected = timed(robot, WINDOW_CALLS)
    robot.rewind()
    start = time.perf_counter()
    robot.suspend()
    suspending = time.perf_counter() - start
    waking, actions = timed(robot, WINDOW_CALLS)
    same = "the same" if np.array_equal(actions, expected) else "OTHER"
    print(f"  suspend: {suspending:.2f} s; then call 4: {waking:.2f} s, with {same} actions")
    print(f"  the most memory allocated: {peak / 2**30:.1f} GiB", flush=True)


def run():
    if free_bytes(torch.device("cuda")) < 70 * 2**30:
        print("DreamZero: skipped, since its real size needs 70 GiB free")
        return
    torch.cuda.reset_peak_memory_stats()
    with (
        tempfile.TemporaryDirectory() as folder,
        drawn_as_read(Path(folder), REAL, "cuda") as checkpoint,
        tenuto.Engine(checkpoint, device="cuda") as engine,
    ):
        measure(engine)
