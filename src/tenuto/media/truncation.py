"""Tells a sound file that was cut short, which FFmpeg would decode without complaint."""

import io
import re
from typing import BinaryIO

from tenuto.media.files import declared_size, read_at

_LONGEST_OGG_PAGE = 27 + 255 + 255 * 255
# In an MP3's first frame: a tag, flags, and the counts of its frames and of its bytes.
_XING = re.compile(rb"^\xff.*(?:Xing|Info).{8}(.{4})", re.DOTALL)


def ends_early(file: BinaryIO) -> bool:
    """Whether the file has fewer bytes than its own framing says."""
    size, head = file.seek(0, io.SEEK_END), read_at(file, 0, 12)
    if head.startswith(b"OggS"):
        tail = read_at(file, max(size - _LONGEST_OGG_PAGE, 0), _LONGEST_OGG_PAGE)
        page = tail[tail.rfind(b"OggS\0") :]
        return len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
    return (declared_size(file) or 0) > size


def states_its_length(file: BinaryIO) -> bool:
    """Whether FFmpeg reads the duration from a header. Otherwise it may guess, and badly."""
    head = read_at(file, 0, 12)
    if head.startswith((b"fLaC", b"FORM")):
        return True
    start = 0
    if head.startswith(b"ID3"):  # The tag's size has seven bits to a byte.
        start = 10 + sum(byte << 7 * place for place, byte in enumerate(head[9:5:-1]))
    frame = read_at(file, start, 56)
    if counts := _XING.search(frame):  # FFmpeg doubts this header if more bytes follow, as tags do.
        return file.seek(0, io.SEEK_END) - start <= int.from_bytes(counts[1])
    return frame.startswith(b"\xff") and b"VBRI" in frame
