"""A robot's predictions as a video file."""

from functools import partial

from tenuto.models.wan import mp4

FPS = 5
"""A call predicts 8 frames over 24 actions, and DROID takes 15 actions a second."""

write_mp4 = partial(mp4.write_mp4, fps=FPS)
