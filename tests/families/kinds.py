"""Every kind of model in the project, as the shared suite takes turns with it.

To add one, write a function of `(folder, shared)` that returns a `Kind`, and list it in `KINDS`.
`shared()` gives the folder of reference data. A second process calls the function
again with the same folder, so it must make the same model each time.
"""

import runpy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from tenuto.api import load_model
from tests.families.checkpoints import save_adapter, tiny_general
from tests.tiny_models import FAMILIES, tiny_checkpoint

# Replies of ASCII letters come back from the template as the tokens that were generated.
LETTERS = {"logit_bias": dict.fromkeys(range(67, 93), 50)}
OPTIONS = {"temperature": 0.9, "seed": 7, "max_tokens": 4, "ignore_eos": True, **LETTERS}


def question(index):
    return f"Question {index}, which is longer than a page.", OPTIONS


@dataclass
class Kind:
    model: object
    turn: Callable = question
    """The content and options of each turn, from 0 to 5. All differ."""
    numbers: Callable = lambda reply: [*reply.token_ids, *reply.logprobs]
    """A reply as a list of numbers. They must depend on the earlier turns."""
    settings: dict = field(default_factory=dict)
    tolerance: float = 0
    """How far the company in a batch, or another slicing of a prompt, may move those numbers."""
    reuses_tokens: bool = True
    """Whether it is a chat whose `cached_tokens` covers all of the earlier turns."""


def _once(write, folder, *arguments, **options):
    if not folder.exists():
        write(folder, *arguments, **options)
    return folder


def fused(family, folder, shared, **settings):
    return Kind(load_model(_once(tiny_checkpoint, folder, family), device="cpu"), settings=settings)


def general(architecture, folder, shared):
    model = load_model(_once(tiny_general, folder, architecture), device="cpu")
    return Kind(model, tolerance=2e-4, reuses_tokens=architecture != "openai-gpt")


def adapted(write, name, folder, shared, tolerance=0):
    adapter = _once(partial(save_adapter, _once(write, folder, name)), folder / "adapter")
    model = load_model(folder, device="cpu", adapters={"tuned": adapter})
    return Kind(model, settings={"adapter": "tuned", "adapter_scale": 0.5}, tolerance=tolerance)


def dreamzero(folder, shared):
    from tests.dreamzero.vectors import Vectors

    vectors = Vectors(shared() / "dreamzero" / "vectors")
    # Large enough for the attention cache to span pages.
    _once(vectors.shrunk_checkpoint, folder, 16, 32)
    return Kind(
        load_model(folder, device="cpu", schedule="mask5", streaming_vae=True),
        turn=lambda index: (vectors.observation(index), {}),
        numbers=lambda reply: reply.actions.ravel().tolist(),
        tolerance=2e-4,
        reuses_tokens=False,
    )


def own_model(folder, shared):
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "own_model.py")
    return Kind(
        example["Tracker"](),
        turn=lambda index: ([index, -1, 2], {}),
        numbers=lambda total: [total],
        tolerance=1e-5,
        reuses_tokens=False,
    )


KINDS = {
    **{family: partial(fused, family) for family in FAMILIES},
    "llama-window": partial(fused, "llama", window=128),
    "llama-adapter": partial(adapted, tiny_checkpoint, "llama"),
    **{name: partial(general, name) for name in ("gpt2", "gemma2", "mamba", "lfm2")},
    "recomputed": partial(general, "openai-gpt"),
    "lfm2-adapter": partial(adapted, tiny_general, "lfm2", tolerance=2e-4),
    "dreamzero": dreamzero,
    "own-model": own_model,
}
