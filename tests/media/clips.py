"""Small videos whose frames show their own numbers."""

import io
from fractions import Fraction

import av
import numpy as np


def numbered(number):
    """Grey that tells the number, with a white corner at the top left."""
    pixels = np.full((32, 64, 3), 20 + 4 * number, np.uint8)
    pixels[:8, :16] = 255
    return pixels


def number_of(pixels):
    return round((np.median(pixels) - 19) / 4)


def clip(
    times, format="mp4", codec="libx264", turn=None, spoil=(), options=None, draw=numbered, **tags
):
    """`turn` is a display rotation's arguments; the packets in `spoil` become nonsense.

    `tags` are set on the encoder.
    """
    file = io.BytesIO()
    with av.open(file, "w", format, options=options) as container:
        stream = container.add_stream(codec, rate=10)
        stream.height, stream.width = draw(0).shape[:2]
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        stream.codec_context.time_base, stream.codec_context.gop_size = Fraction(1, 30), 8
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        if turn:
            stream.set_display_rotation(*turn)
        packets = []
        for number, time in enumerate(times):
            frame = av.VideoFrame.from_ndarray(draw(number))
            frame.pts, frame.time_base = round(time * 30), Fraction(1, 30)
            packets += stream.encode(frame)
        for number, packet in enumerate([*packets, *stream.encode()]):
            if number in spoil:
                packet.update(b"\x55" * packet.size)
            container.mux(packet)
    return file.getvalue()
