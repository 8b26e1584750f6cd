import runpy
from pathlib import Path

import numpy as np

from tests.dreamzero.test_mp4 import read_mp4

ROOT = Path(__file__).parents[2]


def test_imagine_writes_different_futures_side_by_side(shared, vectors, tmp_path, capsys):
    names = ("exterior_image_1_left", "exterior_image_2_left", "wrist_image_left")
    arguments = [vectors.checkpoint, "--prompts", vectors.prompts, "--out", tmp_path / "out.mp4"]
    arguments += ["--cameras", *(shared / "footage" / f"{name}.mp4" for name in names)]
    arguments += ["--instruction", "lift the pan", "--instruction", "open the drawer", "--seeds", 2]
    runpy.run_path(f"{ROOT}/examples/imagine.py")["main"](list(map(str, arguments)))

    video = read_mp4(tmp_path / "out.mp4").astype(int)
    assert video.shape == (8, 64, 4 * 96, 3)
    steps = np.abs(np.diff(video, axis=0)).reshape(7, 64, 4, 96, 3).mean((1, 3, 4))
    assert steps.min() > steps.max() / 4  # No future repeats a frame to keep up with the others.
    first, *others = np.split(video, 4, axis=2)
    assert all(np.abs(first - other).mean() > 1 for other in others)
    assert len({line.partition("ends at")[2] for line in capsys.readouterr().out.split("\n")}) == 5


def test_a_model_of_ones_own_gets_rollback_fork_and_rewind(capsys):
    runpy.run_path(f"{ROOT}/examples/own_model.py", run_name="__main__")
    failed, futures, rewound = capsys.readouterr().out.splitlines()
    assert failed == "after a failed turn: [1, 2, 3]"
    assert len(set(futures.partition("[")[2].strip("]").split(", "))) == 2
    assert rewound == "after a rewind: [1, 2, 3] and the fork: [2, 3, -4, -5]"


def test_the_manual_shows_the_example_as_it_is():
    code = (ROOT / "examples" / "own_model.py").read_text().partition('"""\n\n')[2]
    assert code
    assert code in (ROOT / "docs" / "models.md").read_text()
