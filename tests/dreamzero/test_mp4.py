import threading
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest

import tenuto
from tenuto.errors import InvalidInput
from tenuto.models.dreamzero.mp4 import write_mp4
from tests.dreamzero.checkpoints import LEFT, observe


def read_mp4(path):
    with path.open("rb") as file, av.open(file) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def test_the_file_plays_back_the_frames(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frames = np.concatenate([observe(1)[LEFT], observe(2)[LEFT]])
    write_mp4("take:1", frames)
    played = read_mp4(tmp_path / "take:1")
    assert played.shape == frames.shape
    assert np.abs(played.astype(int) - frames).mean() < 4


@pytest.mark.parametrize("shape", [(0, 8, 8, 3), (1, 7, 8, 3), (8, 8, 3)])
def test_frames_that_cannot_be_encoded_leave_the_old_file(tmp_path, shape):
    (path := tmp_path / "out.mp4").write_text("old")
    with pytest.raises(InvalidInput, match="even height"):
        write_mp4(path, np.zeros(shape, np.uint8))
    assert path.read_text() == "old"


def test_other_robots_go_on_while_a_video_is_written(quick_model, tmp_path, monkeypatch):
    began, may_end = threading.Event(), threading.Event()

    def write_slowly(*arguments):
        began.set()
        assert may_end.wait(30)
        write_mp4(*arguments)

    monkeypatch.setattr("tenuto.models.dreamzero.policy.write_mp4", write_slowly)
    with tenuto.Engine(quick_model) as engine, ThreadPoolExecutor() as threads:
        (robot := engine.session()).send(observe(0))
        video = threads.submit(robot.video, tmp_path / "out.mp4")
        assert began.wait(30)
        engine.session().send(observe(0))
        may_end.set()
        assert video.result().shape == read_mp4(tmp_path / "out.mp4").shape
        with pytest.raises(InvalidInput, match="cannot write"):
            robot.video(tmp_path / "absent" / "out.mp4")
