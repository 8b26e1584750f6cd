"""Every kind of model in the project, as the shared suite takes turns with it.

To add one, write a function of `folder` that returns a `Kind`, and list it in `KINDS`. A second
process calls the function again with the same folder, so it must make the same model each time.
"""

import runpy
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from tenuto.api import load_model
from tests.families.checkpoints import save_adapter, tiny_general
from tests.kernels.extended import EXTENDED, tiny_extended
from tests.speech.support import VOICE, WHISPER, recorded
from tests.tiny_models import FAMILIES, tiny_checkpoint
from tests.video.tiny import tiny_smolvlm

# Replies of ASCII letters come back from the template as the tokens that were generated.
LETTERS = {"logit_bias": dict.fromkeys(range(67, 93), 50)}
OPTIONS = {"temperature": 0.9, "seed": 7, "max_tokens": 4, "ignore_eos": True, **LETTERS}


def question(index):
    return f"Question {index}, which is longer than a page.", OPTIONS | {"seed": index}


def short_question(index):
    return str(index), OPTIONS


@dataclass
class Kind:
    model: object
    turn: Callable = question
    """The content and options of each turn, from 0 to 3. All differ."""
    numbers: Callable = lambda reply: [*reply.token_ids, *reply.logprobs]
    """A reply as a list of numbers. They must depend on the earlier turns."""
    settings: dict = field(default_factory=dict)
    tolerance: float = 0
    """How far the company in a batch, or another slicing of a prompt, may move those numbers."""
    reuses: Callable | None = lambda usage: usage.prompt_tokens + usage.completion_tokens - 1
    """For a chat, the fewest tokens that the turn after one with this usage finds cached."""
    least_memory: int = 0
    """A budget in which one turn runs, if that is far more than a session's state."""
    crowd: int = 3
    """How many sessions do not fit in it together."""


def _once(write, folder, *arguments, **options):
    if not folder.exists():
        write(folder, *arguments, **options)
    return folder


def fused(family, folder, **settings):
    return Kind(load_model(_once(tiny_checkpoint, folder, family), device="cpu"), settings=settings)


def extended(kind, folder):
    return Kind(load_model(_once(tiny_extended, folder, kind), device="cpu"))


def general(architecture, folder, **options):
    model = load_model(_once(tiny_general, folder, architecture), device="cpu")
    # Mamba takes a forward pass for each token.
    turn = short_question if architecture == "mamba" else question
    return Kind(model, turn, tolerance=2e-4, **options)


def adapted(write, name, folder, tolerance=0):
    base = _once(write, folder, name)
    adapter = _once(partial(save_adapter, base), folder / "adapter")
    model = load_model(folder, device="cpu", adapters={"tuned": adapter})
    return Kind(model, settings={"adapter": "tuned", "adapter_scale": 0.5}, tolerance=tolerance)


def video(folder, **settings):
    def turn(index):
        frames = np.random.default_rng(index).integers(0, 256, (2, 24, 32, 3), np.uint8)
        return [*frames, "What moved?"], OPTIONS

    model = load_model(_once(tiny_smolvlm, folder), device="cpu")
    # The template puts a space before a reply, which random weights do not generate.
    return Kind(model, turn, settings=settings, reuses=lambda usage: usage.prompt_tokens)


def speech(folder):
    from tenuto.models.speech.model import load

    if not shutil.which("espeak-ng"):
        pytest.skip("the espeak-ng program is absent")
    # Listening is slow, so only the first question is spoken. Every answer is.
    spoken = recorded("What is the capital of France?"), OPTIONS
    return Kind(
        load(lambda: fused("llama", folder).model, listen=WHISPER, voice=VOICE),
        turn=lambda index: question(index) if index else spoken,
        numbers=lambda reply: [*reply.logprobs, *reply.audio.samples[::500].tolist()],
        least_memory=220_000,
    )


def dreamzero(folder):
    from tests.dreamzero.checkpoints import observe, tiny_checkpoint

    _once(tiny_checkpoint, folder)
    return Kind(
        load_model(folder, device="cpu", schedule="mask5", streaming_vae=True),
        turn=lambda index: (observe(index), {}),
        numbers=lambda reply: reply.actions.ravel().tolist(),
        reuses=None,
    )


def own_model(folder):
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "own_model.py")
    tracker = example["Tracker"]()
    tracker.turn_bytes = lambda readings: 100  # So that turns wait for room, as the docs advise.
    return Kind(
        tracker,
        turn=lambda index: ([index, -1, 2], {}),
        numbers=lambda total: [total],
        tolerance=1e-5,
        least_memory=300,
        crowd=9,
        reuses=None,
    )


KINDS = {
    **{family: partial(fused, family) for family in FAMILIES},
    **{kind: partial(extended, kind) for kind in EXTENDED},
    "llama-window": partial(fused, "llama", window=96),
    "llama-adapter": partial(adapted, tiny_checkpoint, "llama"),
    **{name: partial(general, name) for name in ("gpt2", "gemma2", "mamba", "lfm2")},
    "recomputed": partial(general, "openai-gpt", reuses=None),
    "lfm2-adapter": partial(adapted, tiny_general, "lfm2", tolerance=2e-4),
    "video": video,
    "video-window": partial(video, window=160),
    "speech": speech,
    "dreamzero": dreamzero,
    "own-model": own_model,
}
