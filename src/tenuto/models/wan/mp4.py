"""Frames to a video file that browsers and players open."""

import io
from os import PathLike
from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray

from tenuto.errors import InvalidInput

FPS = 16
"""What Wan was trained on."""


def write_mp4(path: str | PathLike[str], frames: NDArray[np.uint8], *, fps: int = FPS) -> None:
    """Write uint8 RGB frames, [frames, height, width, 3] with even sides, as H.264."""
    try:
        frames = np.asarray(frames)
    except ValueError:
        raise InvalidInput("the frames differ in shape; join chunks with np.concatenate") from None
    shaped = frames.ndim == 4 and frames.shape[3] == 3 and frames.size
    if frames.dtype != np.uint8 or not shaped or frames.shape[1] % 2 or frames.shape[2] % 2:
        raise InvalidInput(
            f"the frames are {frames.dtype} of shape {list(frames.shape)}; give uint8 of shape "
            "[frames, height, width, 3], with at least one frame and an even height and width"
        )
    if type(fps) is not int or not 1 <= fps <= 1000:
        raise InvalidInput(f"fps must be a positive integer up to 1,000, not {fps!r}")
    # Encoded in memory, because FFmpeg would read a name like "a:b.mp4" as a protocol.
    encoded = io.BytesIO()
    with av.open(encoded, "w", format="mp4") as container:
        stream = container.add_stream("h264", rate=fps)
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "yuv420p"
        for frame in frames:
            picture = av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="rgb24")
            container.mux(stream.encode(picture))
        container.mux(stream.encode(None))
    try:
        Path(path).write_bytes(encoded.getbuffer())
    except OSError as error:
        raise InvalidInput(f"cannot write {path}: {error.strerror}; choose another path") from error
