"""Fork a robot's session to imagine several futures from one moment, and play them side by side.

    python examples/imagine.py CHECKPOINT --cameras left.mp4 right.mp4 wrist.mp4 \\
        --instruction "open the drawer" --instruction "pick up the cup" --seeds 2
"""

import argparse
import sys
from itertools import islice, product
from pathlib import Path

import av
import numpy as np

import tenuto
from tenuto.models.dreamzero import write_mp4

CAMERAS = ("exterior_image_0_left", "exterior_image_1_left", "wrist_image_left")
FRAMES_A_CALL = 8


def read_frames(path, count):
    with path.open("rb") as file, av.open(file) as video:
        frames = islice(video.decode(video=0), count)
        return np.stack([f.to_ndarray(width=320, height=180, format="rgb24") for f in frames])


def imagine(engine, clips, instructions, seeds):
    # A call comes every 24 frames. The recording has no joint positions, so zeros stand in.
    def observe(frames, prompt):
        fields = {name: clip[frames] for name, clip in zip(CAMERAS, clips, strict=True)}
        fields |= {"joint_position": np.zeros(7), "gripper_position": np.zeros(1)}
        return {f"observation/{name}": value for name, value in fields.items()} | {"prompt": prompt}

    last = min(map(len, clips)) - 1
    robot = engine.session()
    robot.send(observe(0, instructions[0]))

    # Each fork shares all that the robot has seen; one with a new instruction starts a new window.
    now = np.linspace(0, last, 4, dtype=int)
    futures = list(product(instructions, range(seeds)))
    forks = [robot.fork() for _ in futures]
    replies = engine.send_all(
        (fork, observe(now, instruction), {"seed": seed})
        for fork, (instruction, seed) in zip(forks, futures, strict=True)
    )
    for (instruction, seed), reply in zip(futures, replies, strict=True):
        print(f"{instruction!r}, seed {seed}: ends at {reply.actions[-1].round(2)}")
    return np.concatenate([fork.video()[-FRAMES_A_CALL:] for fork in forks], axis=2)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint")
    parser.add_argument("--prompts", help="the default is the checkpoint's prompts.json")
    parser.add_argument("--cameras", nargs=3, type=Path, required=True, help="left, right, wrist")
    parser.add_argument("--instruction", action="append", required=True, help="repeatable")
    parser.add_argument("--seeds", type=int, default=1, help="futures for each instruction")
    parser.add_argument("--out", default="imagined.mp4")
    args = parser.parse_args(arguments)
    if args.seeds < 1:
        parser.error("--seeds must be at least 1")
    try:
        clips = [read_frames(path, 24) for path in args.cameras]
        with tenuto.Engine(args.checkpoint, prompts=args.prompts) as engine:
            write_mp4(args.out, imagine(engine, clips, args.instruction, args.seeds))
    except (OSError, av.FFmpegError, tenuto.TenutoError) as error:
        sys.exit(f"error: {error}")
    print(f"wrote {args.out}, with those futures from left to right")


if __name__ == "__main__":
    main()
