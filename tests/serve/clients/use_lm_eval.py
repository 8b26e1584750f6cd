"""Scores three small tasks through the server and through transformers, and compares each item."""

import os
import sys
from math import isclose

from target import URL

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}

import datasets
import lm_eval
from lm_eval.tasks import TaskManager

FOLDER = sys.argv[2]
ROWS = [
    {"question": f"What follows {word}?", "choices": [word[::-1], "café", "a", word], "answer": 3}
    for word in ("one", "naïve", "three", "four score", "5", "sechs")
]
COMMON = {
    "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(ROWS)},
    "test_split": "test",
    "doc_to_text": "Q: {{question}}\nA:",
}
TASKS = {
    "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": "answer"},
    "loglikelihood_rolling": {"doc_to_target": "{{question * 9}}"},
    "generate_until": {
        "doc_to_target": "{{choices[answer]}}",
        "generation_kwargs": {"until": ["\n", "e"], "max_gen_toks": 8, "do_sample": False},
    },
}


def evaluate(model, arguments):
    tasks = [COMMON | own | {"task": kind, "output_type": kind} for kind, own in TASKS.items()]
    return lm_eval.simple_evaluate(
        model,
        {"max_length": 4096, **arguments},
        tasks,
        batch_size=4,
        device="cpu",
        bootstrap_iters=0,
        task_manager=TaskManager(include_defaults=False),
    )


def assert_same(ours, theirs):
    if isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(ours, str):  # The server ends no text with part of a character.
        assert ours.rstrip("\ufffd") == theirs.rstrip("\ufffd"), (ours, theirs)
    else:  # By default it holds keys and values in float16.
        assert isclose(ours, theirs, rel_tol=1e-3), (ours, theirs)


served = evaluate("local-completions", {"model": "tiny", "base_url": f"{URL}/v1/completions"})
local = evaluate("hf", {"pretrained": FOLDER, "dtype": "float32"})
for kind in TASKS:
    answers = [[each["resps"] for each in run["samples"][kind]] for run in (served, local)]
    assert len(answers[0]) == len(ROWS)
    assert_same(*answers)
    assert_same(*(list(run["results"][kind].values()) for run in (served, local)))
