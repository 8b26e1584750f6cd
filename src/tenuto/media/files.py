"""Opens a path or bytes alike, and reads how long a container says that it is."""

import io
import os
from functools import partial
from pathlib import Path
from typing import BinaryIO

from tenuto.errors import InvalidInput, NotFound

File = os.PathLike[str] | bytes | bytearray | memoryview

_MP4_BOXES = (b"ftyp", b"moov", b"mdat", b"moof", b"free", b"wide", b"sidx")
_TS_PACKETS = ((0, 188), (4, 192))
"""Where a packet has its "G", and its length: as broadcast, and as camcorders write it."""
_MATROSKA = b"\x1a\x45\xdf\xa3"


def name_of(source: File | str, kind: str) -> str:
    """What to call it in a message."""
    return repr(os.fspath(source)) if isinstance(source, os.PathLike | str) else f"the {kind}"


def open_file(source: File) -> BinaryIO:
    if not isinstance(source, os.PathLike):
        return io.BytesIO(source)
    name = os.fspath(source)
    try:
        return Path(name).expanduser().open("rb")
    except FileNotFoundError:
        raise NotFound(f"there is no file {name!r}; check the path") from None
    except (OSError, RuntimeError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidInput(f"cannot read {name!r:.200} ({cause}); name a file") from error


def size_of(file: BinaryIO) -> int | None:
    """None for a pipe."""
    if not file.seekable():
        return None
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    return size


def read_at(file: BinaryIO, offset: int, count: int) -> bytes:
    file.seek(offset)
    return file.read(count)


def declared_size(file: BinaryIO) -> int | None:
    """The least size that an MP4, Matroska, AVI or MPEG-TS file's framing needs, or None.

    Decoders play a truncated file as far as it goes and say nothing. This finds it at once.
    """
    read = partial(read_at, file)
    try:
        start, end = read(0, 12), 0
        if start[4:8] in _MP4_BOXES:
            limit = size_of(file) or 0
            while end < limit and (box := read(end, 16))[4:8] in _MP4_BOXES:
                size = int.from_bytes(box[8:] if box[:4] == b"\0\0\0\1" else box[:4])
                if size < 8:  # The box runs to the end of the file.
                    break
                end += size
            return end
        if start[:4] == _MATROSKA:
            for _element in ("header", "segment"):
                field = read(end + 4, 8) or b"\xff"
                width = min(9 - field[0].bit_length(), 8)
                unknown = (1 << 7 * width) - 1  # All ones, as a live recording leaves it.
                size = int.from_bytes(field[:width]) & unknown
                if size == unknown or size > 1 << 48:
                    break
                end += 4 + width + size
            return end
        if (start[:4], start[8:]) == (b"RIFF", b"AVI "):
            size = int.from_bytes(start[4:8], "little")
            return 0 if size == 0xFFFFFFFF else size
        for first, step in _TS_PACKETS:
            if read(first, 4 * step)[::step] == b"GGGG":
                size = size_of(file) or 0
                is_cut = size % step > first and read(size - size % step + first, 1) == b"G"
                return size + -size % step if is_cut else size
        return None
    finally:
        file.seek(0)
