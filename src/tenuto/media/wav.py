"""Where the sound is in a WAV file, whose header may be wrong about that."""

import io
import re
import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from tenuto.media.files import read_at

# A program that writes to a pipe cannot go back to fill in a size, and leaves one above this.
_UNKNOWN_SIZE = 0x7FFF_0000
_MOST_CHUNKS = 100
_HEADER = re.compile(rb"RIFF....WAVE", re.DOTALL)
_CHUNK = re.compile(rb"(\0?[A-Za-z_][\w ]{3})(....)", re.DOTALL)
_TAGS = (b"ID3", b"TAG", b"APETAGEX")


class Wav(NamedTuple):
    start: int
    is_cut: bool = False
    runs_on: bool = False
    """Whether sound follows what its header counts."""


def find_wavs(file: BinaryIO) -> Iterator[Wav]:
    """Several, if files were joined end to end. None, if it is of another format."""
    size, start = file.seek(0, io.SEEK_END), 0
    while _HEADER.match(read_at(file, start, 12)):
        at, length = _find_data(file, start + 12, size)
        if at + length > size:
            # Some programs count the header too.
            yield Wav(start, is_cut=size - start < length < _UNKNOWN_SIZE)
            return
        end = _skip_chunks(file, at + length, size)
        rest = read_at(file, end, 13)
        joined = _HEADER.search(rest)
        yield Wav(start, runs_on=len(rest) > 1 and not (joined or rest.startswith(_TAGS)))
        if not joined:
            return
        start = end + joined.start()


def _find_data(file: BinaryIO, at: int, size: int) -> tuple[int, int]:
    for _ in range(_MOST_CHUNKS):
        if at + 8 > size:
            break
        name, length = struct.unpack("<4sI", read_at(file, at, 8))
        if name == b"data":
            return at + 8, length
        at += 8 + length + length % 2
    return size, 0


def _skip_chunks(file: BinaryIO, at: int, size: int) -> int:
    """Past the titles and markers that may follow the sound. Each may have a byte of padding."""
    for _ in range(_MOST_CHUNKS):
        chunk = _CHUNK.match(read_at(file, at, 9))
        if not chunk or chunk[1].endswith(b"RIFF"):
            break
        if (end := at + chunk.end() + int.from_bytes(chunk[2], "little")) > size + 1:
            break
        at = end
    return at
