import io
import struct
import wave

import av
import numpy as np
import pytest
import torch

from tenuto import InvalidInput, NotFound
from tenuto.media.audio import FORMATS, MAX_SECONDS, RAW_BYTES_A_SECOND, Audio, read_audio, read_raw

KINDS = {
    "wav 8-bit": ("wav", "pcm_u8"),
    "wav 16-bit": ("wav", "pcm_s16le"),
    "wav 24-bit": ("wav", "pcm_s24le"),
    "wav float": ("wav", "pcm_f32le"),
    "mp3": ("mp3", "libmp3lame"),
    "flac": ("flac", "flac"),
    "m4a": ("ipod", "aac"),
    "ogg opus": ("ogg", "libopus"),
    "ogg vorbis": ("ogg", "vorbis"),
    "webm": ("webm", "libopus"),
}


def tone(rate, seconds=1.0):
    return (0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)).astype("f4")


def saved(kind, rate=48_000, channels=2, seconds=1.0, **options):
    file, layout = io.BytesIO(), {1: "mono", 2: "stereo", 6: "5.1"}[channels]
    with av.open(file, "w", format=KINDS[kind][0], container_options=options) as container:
        stream = container.add_stream(KINDS[kind][1], rate, {"strict": "-2"}, layout=layout)
        samples = np.tile(tone(rate, seconds), (channels, 1))
        frame = av.AudioFrame.from_ndarray(samples, "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def assert_is_the_tone(audio, slack=0.0, seconds=1):
    assert (audio.rate, audio.samples.dtype, audio.samples.ndim) == (16_000, np.float32, 1)
    assert audio.seconds == pytest.approx(seconds, abs=slack)
    middle = audio.samples[4_000:12_000]
    assert np.abs(np.fft.rfft(middle)).argmax() * 2 == 440
    assert middle.std() * 2**0.5 == pytest.approx(0.5, rel=0.08 if slack else 0.02)


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_tone_keeps_its_length_pitch_and_level(kind):
    rates = (8_000, 48_000) if KINDS[kind][1] == "libopus" else (8_000, 44_100, 48_000)
    for rate in rates:
        for channels in (2,) if "vorbis" in kind else (1, 2):
            slack = 0 if kind.startswith(("wav", "flac")) else 0.2
            assert_is_the_tone(read_audio(saved(kind, rate, channels)), slack)


def test_surround_sound_and_a_path_with_any_name(tmp_path):
    path = tmp_path / "http: naïve %d.mp3"
    path.write_bytes(saved("wav 24-bit", channels=6))
    assert_is_the_tone(read_audio(path))


@pytest.mark.parametrize("rate", [8_000, 16_000, 44_100, 48_000])
def test_arrays_in_any_layout_and_scale(rate):
    mono = tone(rate)
    stereo = np.stack([mono, mono])
    for samples in (
        mono.astype(np.float64),
        stereo,
        stereo.T,
        (stereo.T * 2**15).astype(np.int16),
        (mono * 2**31).astype(np.int32),
        (mono * 128 + 128).astype(np.uint8),
        torch.tensor(stereo, dtype=torch.bfloat16, requires_grad=True),
    ):
        assert_is_the_tone(read_audio((samples, rate)))
    assert not np.shares_memory(read_audio(Audio(mono, rate)).samples, mono)


def test_files_that_state_no_length_are_whole():
    piped = bytearray(saved("wav 16-bit"))
    struct.pack_into("<I", piped, piped.index(b"data") + 4, 0xFFFF_FFFF)
    assert_is_the_tone(read_audio(piped))
    bare = {"write_xing": "0", "id3v2_version": "0"}
    joined = saved("mp3", 48_000, 2, **bare) + saved("mp3", 32_000, 1, **bare)
    assert_is_the_tone(read_audio(joined), 0.2, seconds=2)


@pytest.mark.parametrize("kind", KINDS)
def test_a_truncated_file_is_refused(kind):
    whole = saved(kind, seconds=3)
    for length in (10, 50, len(whole) // 2, len(whole) * 4 // 5):
        with pytest.raises(InvalidInput, match=r"truncated|no samples"):
            read_audio(whole[:length])


def with_size(wav, change):
    data = bytearray(wav)
    at = data.index(b"data") + 4
    struct.pack_into("<I", data, at, change(struct.unpack_from("<I", data, at)[0]))
    return data


def test_a_wav_is_read_whole_whatever_its_header_says():
    wav = saved("wav 16-bit")
    title = b"LIST" + struct.pack("<I", 4000) + b"\x7f" * 4000
    for data in (
        with_size(wav, lambda size: size // 4),
        with_size(wav, lambda size: 0),
        with_size(wav, lambda size: size + 44),
        wav[:-2],
        wav + title,
    ):
        assert_is_the_tone(read_audio(data), 0.001)
    assert_is_the_tone(read_audio(wav + title + saved("wav 8-bit", 8_000, 1) + wav), 0.001, 3)


def test_a_damaged_packet_is_skipped_and_measured():
    whole = saved("m4a", seconds=3)
    with av.open(io.BytesIO(whole)) as container:
        packets = [(each.pos, each.size) for each in container.demux() if each.size]

    def zeroed(count):
        data = bytearray(whole)
        for at, size in packets[60 : 60 + count]:
            data[at : at + size] = bytes(size)
        return data

    audio = read_audio(zeroed(1))
    assert_is_the_tone(audio, 0.1, seconds=3)
    assert (read_audio(whole).lost_seconds, audio.lost_seconds) == (0, 1024 / 48_000)
    with pytest.raises(InvalidInput, match=r"1\.1 s cannot be decoded"):
        read_audio(zeroed(50))


def test_channels_that_cancel_out_are_heard():
    stereo = (np.stack([tone(8_000), -tone(8_000)], 1) * 2**15).astype("<i2")
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((2, 2, 8_000, 0, "NONE", ""))
        writer.writeframes(stereo.tobytes())
    for source in ((stereo, 8_000), file.getvalue()):
        assert_is_the_tone(read_audio(source))


def test_oversized_audio_is_refused():
    silence = np.zeros(1_000 * (MAX_SECONDS + 1), np.float32)
    for source in ((silence, 1_000), *map(Audio(silence, 1_000).encode, ("wav", "flac"))):
        with pytest.raises(InvalidInput, match="over 600 seconds"):
            read_audio(source)


@pytest.mark.parametrize(
    "source",
    [
        b"",
        b"not audio at all" * 100,
        "question.wav",
        tone(8_000),
        (tone(8_000), 0),
        (tone(8_000), 8e3),
        (np.zeros(0), 8_000),
        (np.zeros((0, 2)), 8_000),
        (np.zeros((100, 100)), 8_000),
        (np.zeros(100, np.int64), 8_000),
        (np.full(100, np.nan), 8_000),
        ("text", 8_000),
    ],
    ids=lambda source: type(source).__name__,
)
def test_what_is_not_audio_is_refused(source):
    with pytest.raises(InvalidInput):
        read_audio(source)


def test_a_missing_file_is_not_found(tmp_path):
    with pytest.raises(NotFound, match=r"absent\.wav"):
        read_audio(tmp_path / "absent.wav")


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.wav").write_bytes(saved("wav 16-bit"))
    with pytest.raises(InvalidInput):
        read_audio(b"ffconcat version 1.0\nfile other.wav\n")


@pytest.mark.parametrize("format", FORMATS)
def test_encoded_audio_reads_back(format):
    data = Audio(tone(22_050), 22_050).encode(format)
    source = read_raw(data, format) if format in RAW_BYTES_A_SECOND else data
    assert_is_the_tone(read_audio(source), 0.1)


def test_no_sound_still_makes_a_file():
    nothing = Audio(np.zeros(0, np.float32), 22_050)
    assert nothing.encode("pcm16") == b""
    with wave.open(io.BytesIO(nothing.encode("wav"))) as file:
        assert (file.getnframes(), file.getframerate()) == (0, 22_050)
    for format in ("mp3", "flac", "opus", "aac"):
        assert not read_audio(nothing.encode(format)).samples.round(3).any()


def test_saving_goes_by_the_suffix(tmp_path):
    audio = Audio(tone(22_050), 22_050)
    audio.save(tmp_path / "answer.OGG")
    assert (tmp_path / "answer.OGG").read_bytes().startswith(b"OggS")
    for path in (tmp_path / "answer.txt", tmp_path / "absent" / "answer.wav"):
        with pytest.raises(InvalidInput):
            audio.save(path)


def test_mp3_files_that_are_padded_or_joined_are_read_whole():
    mp3 = Audio(np.full(16_000, 0.1, np.float32), 16_000).encode("mp3")
    assert read_audio(mp3 + bytes(3000)).seconds == pytest.approx(1, abs=0.1)
    assert read_audio(mp3 + mp3).seconds == pytest.approx(2, abs=0.2)
