"""DreamZero's calls a second, for one robot and for several at once, and a long episode's bytes.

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


def calls_a_second(engine, rounds):
    """Over one whole window, from new sessions. Also gives the first robot's actions."""
    robots = [engine.session() for _ in rounds[0]]
    start = time.perf_counter()
    replies = [engine.send_all(zip(robots, each, strict=True)) for each in rounds]
    elapsed = time.perf_counter() - start
    for robot in robots:
        robot.delete()
    return len(robots) * len(rounds) / elapsed, [first.actions for first, *_ in replies]


def throughput(engine, random):
    rounds = [[observe(random, robot) for robot in range(CROWD)] for _ in range(WINDOW_CALLS)]
    _, alone = calls_a_second(engine, [each[:1] for each in rounds])  # This also warms up.
    print(f"calls a second on {torch.get_num_threads()} threads, median of {REPEATS}")
    for count in (1, CROWD):
        runs = [calls_a_second(engine, [each[:count] for each in rounds]) for _ in range(REPEATS)]
        same = all(np.array_equal(actions, alone) for _, actions in runs)
        rate = median(rate for rate, _ in runs)
        print(f"{count} at once  {rate:6.2f}  {'the same' if same else 'OTHER'} actions as alone")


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
