import io
import os
import socket
import threading
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from tenuto import InvalidInput, NotFound
from tenuto.media import video
from tenuto.media.video import Video, is_video
from tests.media.clips import clip, number_of, numbered

STEADY = [i / 10 for i in range(40)]


def watch(source, *arguments):
    with Video(source) as opened:
        return [(round(time, 2), number_of(pixels)) for time, pixels in opened.frames(*arguments)]


@pytest.mark.parametrize("format", ["mp4", "matroska", "mpegts"])
def test_frames_are_chosen_by_their_own_timestamps(format):
    data = clip([i / 30 for i in range(30)] + [1 + i / 5 for i in range(15)], format)
    assert watch(data) == [(0, 0), (1, 30), (2, 35), (3, 40)]
    assert watch(data, 3)[:4] == [(0, 0), (0.33, 10), (0.67, 20), (1, 30)]
    assert [number for _, number in watch(data, 1000)] == list(range(45))
    assert watch(data, 1, 1.4, 3.4) == [(1.4, 32), (2.4, 37)]
    assert watch(data, 1, 0.1, 1) == [(0.1, 3)]
    assert watch(data, 1, 99) == []


def test_a_pause_repeats_no_frame():
    assert watch(clip([0, 0.1, 5.5, 5.6, 6])) == [(0, 0), (5.5, 2), (6, 4)]


def test_frames_with_no_timestamps_follow_the_stated_rate():
    assert watch(clip([i / 30 for i in range(40)], "h264")) == [(0, 0), (1, 30)]


def test_time_goes_on_when_the_clock_is_set_back():
    frames = watch(clip([i / 30 for i in range(45)], "mpegts") * 2)
    assert frames == [(0, 0), (1, 30), (2, 15)]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_a_phone_video_is_upright(quarters, mirrored):
    with Video(clip([0], turn=(90 * quarters, mirrored))) as opened:
        (frame,) = opened.frames()
    wanted = np.rot90(numbered(0), quarters)[:, :: -1 if mirrored else 1]
    assert np.array_equal(frame.pixels > 128, wanted > 128)


def test_a_bad_frame_is_skipped_and_counted():
    with Video(clip(STEADY, codec="mjpeg", spoil={0, 11})) as opened:
        assert [number_of(frame.pixels) for frame in opened.frames()] == [1, 12, 21, 31]
        assert opened.skipped == 2
    with pytest.raises(InvalidInput, match="no frame"):
        watch(clip(STEADY, codec="mjpeg", spoil=range(40)))


@pytest.mark.parametrize(
    "settings",
    [{}, {"options": {"movflags": "frag_keyframe"}}, {"format": "matroska"}, {"format": "avi"}],
)
def test_a_truncated_video_is_refused_before_any_frame(settings, tmp_path):
    data = clip(STEADY, **settings)
    assert len(watch(data)) == len(watch(data + b"a phone's trailer")) == 4
    (tmp_path / "cut").write_bytes(data[: len(data) * 2 // 3])
    assert is_video(tmp_path / "cut")
    with pytest.raises(InvalidInput, match="cut short"):
        Video(tmp_path / "cut")


def test_a_cut_broadcast_is_refused_and_one_joined_late_is_not():
    data = clip(STEADY, "mpegts")
    with pytest.raises(InvalidInput, match="cut short"):
        Video(data[: 188 * 50 + 90])
    with Video(data[188 * 12 :]) as opened:
        assert len(list(opened.frames())) == 4 and not opened.skipped


@pytest.mark.parametrize("format", ["mp4", "mpegts", "matroska"])
def test_a_zeroed_stretch_is_noticed(format):
    def noisy(number):
        return np.random.default_rng(number).integers(0, 256, (64, 64, 3), np.uint8)

    data = bytearray(clip(STEADY, format, draw=noisy))
    data[len(data) // 2 : len(data) // 2 + 8192] = bytes(8192)
    with Video(data) as opened:
        assert list(opened.frames()) and opened.skipped


@pytest.mark.parametrize(("transfer", "grey", "paper"), [(16, 97, 148), (18, 97, 191)])
def test_hdr_is_tone_mapped(transfer, grey, paper):
    """BT.2408's levels for a grey card and for white paper, in PQ and in HLG."""
    levels = np.array([0, grey, paper, 255], np.uint8).repeat(16)
    picture = np.ascontiguousarray(np.broadcast_to(levels[:, None], (32, 64, 3)))
    with Video(clip([0], draw=lambda _: picture, color_trc=transfer, color_primaries=9)) as opened:
        (frame,) = opened.frames()
    assert frame.pixels[16, 8::16, 1].tolist() == pytest.approx([0, 101, 225, 252], abs=6)


def test_pixels_that_are_not_square_are_made_so():
    with Video(clip([0], sample_aspect_ratio=Fraction(3, 2))) as opened:
        assert next(opened.frames()).pixels.shape == (32, 96, 3)


def test_oversized_frames_are_refused(monkeypatch):
    monkeypatch.setattr(video, "MAX_FRAME_PIXELS", 2000)
    with pytest.raises(InvalidInput, match=r"64 x 32.*2,000 pixels"):
        Video(clip([0]))


def test_a_live_source_has_no_duration(tmp_path):
    data = clip(STEADY, "matroska", options={"live": "1"})
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=pipe.write_bytes, args=[data], daemon=True)
    writer.start()
    with Video(pipe) as opened:
        assert (opened.duration, len(list(opened.frames()))) == (None, 4)
    assert len(watch(data)) == 4
    with Video(clip(STEADY)) as opened:
        assert opened.duration == pytest.approx(4, abs=0.2)


def test_a_stream_that_falls_silent_is_an_error(monkeypatch):
    monkeypatch.setattr(video, "TIMEOUT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"tcp://127.0.0.1:{server.getsockname()[1]}"
        with pytest.raises(InvalidInput, match=r"nothing came for 0\.2 s"):
            Video(url)


def test_only_a_string_may_open_other_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.mp4").write_bytes(clip(STEADY))
    (playlist := tmp_path / "list").write_bytes(b"ffconcat version 1.0\nfile private.mp4\n")
    assert len(watch(str(playlist))) == 4
    for source in (playlist, playlist.read_bytes()):
        with pytest.raises(InvalidInput, match="cannot open"):
            Video(source)


def test_a_tile_of_a_heic_photo_is_not_taken_for_a_video():
    assert not is_video(clip([0], options={"brand": "heic"}))


def test_what_is_not_video_is_told_apart(tmp_path):
    sound, still = io.BytesIO(), io.BytesIO()
    with av.open(sound, "w", "mp4") as container:
        stream = container.add_stream("aac", rate=8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 1024), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        container.mux([*stream.encode(frame), *stream.encode()])
    Image.fromarray(numbered(3)).save(still, "PNG")
    assert is_video(clip([0]))
    (notes := tmp_path / "notes.txt").write_text("A line of text.\n" * 200)
    assert not any(map(is_video, [sound.getvalue(), still.getvalue(), b"", b"words", notes]))
    assert watch(still.getvalue()) == [(0, 3)]
    for source, message in ((sound.getvalue(), "no video"), (b"", "empty"), (b"words", "open")):
        with pytest.raises(InvalidInput, match=message):
            Video(source)
    for missing in (tmp_path / "gone.mp4", str(tmp_path / "gone.mp4")):
        with pytest.raises(NotFound, match=r"gone\.mp4"):
            Video(missing)


@pytest.mark.parametrize("arguments", [(0,), (float("nan"),), (1, -1), (1, 2, 2)])
def test_impossible_sampling_is_refused(arguments):
    with pytest.raises(InvalidInput, match="must be"):
        watch(clip([0]), *arguments)
