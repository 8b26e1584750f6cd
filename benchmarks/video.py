"""Video chat against transformers, on the same threads in the same run.

    python benchmarks/video.py [--frames N] [--only tower questions stream]

tower      one frame through the vision tower
questions  a question after each frame; the peer that rereads the clip takes most of the run
stream     memory and time a frame, on a stream ten times the window long

The exit status is 1 if an answer differs from transformers'.
"""

import argparse
import itertools
import sys
import time
from pathlib import Path
from statistics import median

import psutil
import torch
from PIL import Image
from transformers import AutoTokenizer, DynamicCache, SmolVLMForConditionalGeneration
from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil

import tenuto
from tenuto.media.video import Video
from tenuto.memory.prefix import common_prefix
from tenuto.models.hub import find_folder
from tenuto.models.video.tower import Tower

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
CLIP = Path(__file__).resolve().parents[2] / "shared/footage/exterior_image_1_left.mp4"
PARTS = ["tower", "questions", "stream"]
QUESTIONS = [
    "What is the robot doing?",
    "What is on the table?",
    "What colour is the table?",
    "Is anything moving?",
]
ANSWER_TOKENS, WINDOWS, PAIRS = 16, 10, 7


def timed(call, *arguments, **options):
    start = time.perf_counter()
    result = call(*arguments, **options)
    return time.perf_counter() - start, result


def frames_of(clip, count, fps):
    with Video(clip) as video:
        frames = [frame.pixels for frame in itertools.islice(video.frames(fps), count)]
    if len(frames) < count:
        raise SystemExit(f"{clip} has only {len(frames)} of the {count} frames needed")
    return frames


class Peer:
    """Bare greedy forward passes, which are faster than `generate`."""

    def __init__(self, folder):
        self.model = SmolVLMForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
        self.processor = SmolVLMImageProcessorPil.from_pretrained(folder, do_image_splitting=False)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        image, edge = "<image>" * self.model.model.image_seq_len, "<fake_token_around_image>"
        self.image_text = f"{edge}<global-img>{image}{edge}"

    def pixels(self, frame):
        return self.processor([Image.fromarray(frame)], return_tensors="pt")["pixel_values"]

    def prompt(self, messages):
        text = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
        text = text.replace("<image>", self.image_text)
        return self.tokenizer.encode(text, add_special_tokens=False)

    def answer(self, new_tokens, pixels, cache):
        said, inputs = [], {"input_ids": torch.tensor([new_tokens]), "pixel_values": pixels}
        while len(said) < ANSWER_TOKENS and self.tokenizer.eos_token_id not in said:
            output = self.model(**inputs, cache=cache, use_cache=True, logits_to_keep=1)
            said.append(int(output.logits[0, -1].argmax()))
            inputs = {"input_ids": torch.tensor([said[-1:]])}
        return said


class Rereading:
    """Runs the model on the whole clip for each question, but preprocesses a frame only once."""

    def __init__(self, peer):
        self.peer, self.pixels = peer, []

    def ask(self, messages, frame):
        self.pixels.append(self.peer.pixels(frame))
        prompt = self.peer.prompt(messages)
        return prompt, self.peer.answer(prompt, torch.cat(self.pixels, 1), DynamicCache())


class Caching:
    """Keeps its cache by hand, up to the first token that differs."""

    def __init__(self, peer):
        self.peer, self.cache, self.held = peer, DynamicCache(), []

    def ask(self, messages, frame):
        prompt = self.peer.prompt(messages)
        kept = common_prefix(self.held, prompt)
        if kept < len(self.held):
            self.cache.crop(kept - len(self.held))
        said = self.peer.answer(prompt[kept:], self.peer.pixels(frame), self.cache)
        self.held = prompt + said[:-1]
        return prompt, said


def tower(folder, peer, clip):
    ours, runs = Tower(folder), []
    for frame in frames_of(clip, 4, fps=1):
        mine, (features,) = timed(ours.encode, [ours.fit(frame)])
        theirs, wanted = timed(peer.model.get_image_features, peer.pixels(frame))
        wanted = wanted.pooler_output[0]
        runs.append((mine, theirs, float((features - wanted).abs().max() / wanted.abs().max())))
    mine, theirs, errors = zip(*runs[1:], strict=True)  # The first run warms both up.
    mine, theirs = median(mine), median(theirs)
    print(f"\nThe tower, one frame: {mine:.2f} s against {theirs:.2f} s, {theirs / mine:.2f}x")
    print(f"Its features differ by at most {max(errors):.0e} of the largest")


def questions(engine, peer, clip, count):
    """The three take each frame in turn, so that a busy spell slows them alike."""
    session, messages, equal = engine.session(), [], 0
    peers = {"keeping its cache by hand": Caching(peer), "rereading the clip": Rereading(peer)}
    totals = dict.fromkeys(["observe", "answer", *peers], 0.0)
    for number, frame in enumerate(frames_of(clip, count, fps=1)):
        question = QUESTIONS[number % len(QUESTIONS)]
        totals["observe"] += timed(session.observe, frame)[0]
        seconds, reply = timed(session.send, question, max_tokens=ANSWER_TOKENS, temperature=0)
        totals["answer"] += seconds
        content = [{"type": "image"}, {"type": "text", "text": question}]
        messages.append({"role": "user", "content": content})
        answers = []
        for name, other in peers.items():
            seconds, (prompt, said) = timed(other.ask, messages, frame)
            totals[name] += seconds
            answers.append((len(prompt), said))
        same = answers == [(reply.usage.prompt_tokens, list(reply.token_ids))] * len(peers)
        equal += same
        verdict = "" if same else f" DIFFERS from {[peer.tokenizer.decode(a) for _, a in answers]}"
        print(f"[{number + 1}/{count}] {reply.text!r}{verdict}", file=sys.stderr)
        messages.append({"role": "assistant", "content": reply.text})
    session.delete()
    ours = totals["observe"] + totals["answer"]
    print(f"\nA question after each of {count} frames, with up to {ANSWER_TOKENS} tokens an answer")
    print(f"{'tenuto':40}{ours:7.1f} s  ({totals['observe']:.1f} s of it observing)")
    for name in peers:
        print(f"{'transformers, ' + name:40}{totals[name]:7.1f} s  {totals[name] / ours:.2f}x")
    print(f"{equal} of {count} answers equal both peers', token for token")
    return equal == count


def stream(engine, clip, window):
    """Every frame of the clip differs, so none is found in a cache.

    With the default settings, the frames kept for recall and the rewind history reach their
    bounds in the first seven windows.
    """
    session, rows = engine.session(window=window), [[] for _ in range(WINDOWS)]
    print(f"\nA stream {WINDOWS} times a window of {window} tokens")
    print(f"{'windows':>8}{'frames':>8}{'s a frame':>11}{'session MiB':>13}{'process MiB':>13}")
    with Video(clip) as video:
        frames, seen = video.frames(fps=1000), 0
        for number, row in enumerate(rows, 1):
            while not row or seen < number * window:
                if (frame := next(frames, None)) is None:
                    raise SystemExit(f"{clip} is too short; give a smaller --window")
                seconds, usage = timed(session.observe, frame.pixels)
                seen = usage.prompt_tokens
                row.append((seconds, session.nbytes, psutil.Process().memory_info().rss))
            pace, held, process = summary(row)
            print(f"{number:8}{len(row):8}{pace:11.2f}{held:13.1f}{process:13.0f}", flush=True)
            if number == 2:
                young = session.fork()
        # The machine's speed drifts over the minutes above, so two ages take frames in turn.
        ratios = [
            timed(session.observe, next(frames).pixels)[0]
            / timed(young.observe, next(frames).pixels)[0]
            for _ in range(PAIRS)
        ]
    print(f"Time a frame after window {WINDOWS}, over that after window 2: {median(ratios):.2f}x")
    for earlier in (2, 7):
        pairs = zip(summary(rows[earlier - 1]), summary(rows[-1]), strict=True)
        _, held, process = (f"{late / early:.2f}x" for early, late in pairs)
        print(f"Memory in window {WINDOWS} over {earlier}: session {held}, process {process}")


def summary(row):
    seconds, held, process = zip(*row, strict=True)
    return median(seconds), max(held) / 2**20, max(process) / 2**20


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=MODEL, help="default: %(default)s")
    parser.add_argument("--clip", type=Path, default=CLIP, help="default: %(default)s")
    parser.add_argument("--frames", type=int, default=16, help="default: %(default)s")
    parser.add_argument("--window", type=int, default=512, help="default: %(default)s")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    if not args.clip.is_file():
        parser.error(f"there is no {args.clip}; name a video with --clip")
    if args.frames < 1:
        parser.error("--frames must be at least 1")
    folder, equal = find_folder(args.model), True
    print(f"{args.model}, {torch.get_num_threads()} threads")
    peer = Peer(folder) if args.only != ["stream"] else None
    if "tower" in args.only:
        tower(folder, peer, args.clip)
    if "questions" in args.only:
        with tenuto.Engine(folder, prefix_cache=False) as engine:
            equal = questions(engine, peer, args.clip, args.frames)
    if "stream" in args.only:
        with tenuto.Engine(folder, prefix_cache=False) as engine:
            stream(engine, args.clip, args.window)
    return 0 if equal else 1


if __name__ == "__main__":
    sys.exit(main())
