"""DreamZero's calls a second, batched against one at a time, and a long episode's bytes.

python benchmarks/robots.py CHECKPOINT [--prompts FILE] [--schedule NAME] [--episode CALLS]
"""

import argparse
import time
from statistics import median

import numpy as np
import psutil
import torch

import tenuto

CAMERAS = ("exterior_image_0_left", "exterior_image_1_left", "wrist_image_left")
CROWD, WINDOW_CALLS, REPEATS = 8, 4, 3


def observe(random, robot):
    """No two robots have the same frames or instruction, so they share only the negative prompt."""
    views = random.integers(0, 256, (len(CAMERAS), 4, 180, 320, 3), np.uint8)
    return {
        **{f"observation/{name}": view for name, view in zip(CAMERAS, views, strict=True)},
        "observation/joint_position": random.uniform(-1, 1, 7),
        "observation/gripper_position": random.uniform(0, 1, 1),
        "prompt": f"put cup {robot} in the sink",
    }


def calls_a_second(engine, rounds, batched):
    """Over one whole window, from new sessions."""
    robots = [engine.session() for _ in rounds[0]]
    start, actions = time.perf_counter(), []
    for observations in rounds:
        turns = list(zip(robots, observations, strict=True))
        replies = engine.send_all(turns) if batched else [r.send(seen) for r, seen in turns]
        actions += [reply.actions for reply in replies]
    elapsed = time.perf_counter() - start
    for robot in robots:
        robot.delete()
    return len(actions) / elapsed, np.stack(actions)


def throughput(engine, random):
    rounds = [[observe(random, robot) for robot in range(CROWD)] for _ in range(WINDOW_CALLS)]
    single = [observations[:1] for observations in rounds]
    calls_a_second(engine, single, False)  # Warms up.
    rates, gap = [], 0.0
    for _ in range(REPEATS):
        one, _ = calls_a_second(engine, single, False)
        in_turn, expected = calls_a_second(engine, rounds, False)
        batched, actions = calls_a_second(engine, rounds, True)
        rates.append((one, in_turn, batched, batched / in_turn))
        gap = max(gap, np.abs(actions - expected).max())
    one, in_turn, batched, ratio = map(median, zip(*rates, strict=True))
    print(f"calls a second on {torch.get_num_threads()} threads, median of {REPEATS}")
    print(f"1 robot                  {one:6.2f}")
    print(f"{CROWD} robots, one at a time  {in_turn:6.2f}")
    print(
        f"{CROWD} robots, batched        {batched:6.2f}  ({ratio:.2f}x; actions within {gap:.0e})"
    )


def episode(engine, random, calls):
    robot = engine.session()
    print("call  state bytes  process MiB")
    for call in range(1, calls + 1):
        robot.send(observe(random, 0))
        if call % 100 == 0 or call == calls:
            process = psutil.Process().memory_info().rss / 2**20
            print(f"{call:4}  {engine.stats().resident_bytes:11,}  {process:11.0f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint")
    parser.add_argument("--prompts")
    parser.add_argument("--schedule", default="mask8")
    parser.add_argument("--episode", type=int, metavar="CALLS", help="measure bytes instead")
    args = parser.parse_args()
    with tenuto.Engine(args.checkpoint, prompts=args.prompts, schedule=args.schedule) as engine:
        random = np.random.default_rng(0)
        if args.episode:
            episode(engine, random, args.episode)
        else:
            throughput(engine, random)


if __name__ == "__main__":
    main()
