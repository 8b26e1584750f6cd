"""Questions about scenes that have left the window, answered with retrieval and without.

Each question is put to a fork of the stream, so that no answer helps with a later one.
"""

import argparse
import re
import time

from scenes import scenes

import tenuto


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    parser.add_argument("--window", type=int, default=512)
    parser.add_argument("--frames", type=int, default=2, help="of each of the 16 scenes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="print every answer")
    arguments = parser.parse_args()

    clip = scenes(arguments.seed, arguments.frames)
    with tenuto.Engine(arguments.model) as engine:
        streams = {
            "with retrieval": engine.session(window=arguments.window),
            "without": engine.session(window=arguments.window, recall=0),
        }
        for scene in clip:
            for stream in streams.values():
                stream.observe(scene.frames)
        held = len(streams["without"].messages[-1]["content"])
        evicted = len(clip) - -(-held // arguments.frames)
        groups = {"evicted scenes": clip[:evicted], "scenes in the window": clip[evicted:]}

        for name, stream in streams.items():
            began, scores = time.perf_counter(), []
            for group, asked in groups.items():
                right = sum(is_answered(stream, scene, arguments.verbose) for scene in asked)
                scores.append(f"{right} of {len(asked)} {group}")
            seconds = (time.perf_counter() - began) / len(clip)
            print(f"{name:15} {', '.join(scores)}; {seconds:.2f} s a question", flush=True)


def is_answered(stream, scene, verbose):
    with stream.fork() as fork:
        text = fork.send(scene.question, temperature=0, max_tokens=20).text
    if verbose:
        print(f"  {scene.question} ({scene.answer}) {text!r}", flush=True)
    return scene.answer in re.findall(r"\w+", text.lower())


if __name__ == "__main__":
    main()
