"""Images on their way in: counted, decoded, named by their content, and fitted to the tower."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeGuard

from tenuto.errors import InvalidInput, TenutoError
from tenuto.identity import digest
from tenuto.media.files import File
from tenuto.media.image import Pixels, count_pixels, read_images
from tenuto.media.video import Video, is_video
from tenuto.models.chat.messages import Part

# In one turn.
MAX_IMAGES = 512
"""Each takes most of a megabyte until it is encoded."""
MAX_IMAGE_PIXELS = 2 * 10**9
MAX_VIDEO_PIXELS = 64 * 10**9
"""Every frame must be decoded, though one a second is kept. This is 512 s of 1080p at 60 fps."""

_ADVICE = "observe them in several turns, in a session with a window, or use `tenuto watch`"


@dataclass(frozen=True)
class HeldImage:
    """Content that is an item of `images` in another session of the same model."""

    image: dict[str, Any]


class _Limit:
    def __init__(self, most: int, what: str) -> None:
        self._most, self._what, self._spent = most, what, 0

    def spend(self, amount: int) -> None:
        self._spent += amount
        if self._spent > self._most:
            raise InvalidInput(f"a turn takes up to {self._most:,} {self._what}; {_ADVICE}")


class _Reader:
    def __init__(self) -> None:
        self._images = _Limit(MAX_IMAGES, "images, or seconds of video")
        self._image_pixels = _Limit(MAX_IMAGE_PIXELS, "pixels of images")
        self._video_pixels = _Limit(MAX_VIDEO_PIXELS, "pixels of video, in all its frames")
        self.held: dict[str, dict[str, Any]] = {}

    def __call__(self, media: object, where: str) -> list[Part]:
        source: object
        match media:
            case HeldImage(image):
                self._images.spend(1)
                self.held[image["id"]] = image
                return [{"type": "image", "id": image["id"]}]
            case {"type": "image", "id": str(id)} if len(id) == 64 and id.isascii():
                self._images.spend(1)
                return [{"type": "image", "id": id}]
            case {"type": "image_url", "image_url": {"url": str(source)} | str(source)}:
                pass
            case Mapping():
                raise InvalidInput(
                    f'{where} must be text, an image or {{"type": "image_url", "image_url": '
                    '{"url": "data:..."}}: this model takes no other kind of content'
                )
            case _:
                source = media
        try:
            return self._read(source)
        except TenutoError as error:
            raise type(error)(f"{where}: {error}") from error

    def _read(self, source: object) -> list[Part]:
        raise NotImplementedError


class Survey(_Reader):
    """Reads only headers, so that a request past a limit is refused before any is decoded."""

    def _read(self, source: object) -> list[Part]:
        if not _is_video(source):
            self._images.spend(1)
            self._image_pixels.spend(count_pixels(source))
            return []
        with Video(source) as video:
            if (seconds := video.duration or 0) > MAX_IMAGES:
                raise InvalidInput(
                    f"{video.name} lasts {seconds:.0f} seconds, and a turn takes up to "
                    f"{MAX_IMAGES}; use `tenuto watch`, or observe its frames in several turns"
                )
            self._images.spend(max(math.floor(seconds), 1))
            self._video_pixels.spend(video.total_pixels)
        return []


class Album(_Reader):
    """Keeps the pixels of one request by id. It counts again, since a header may understate."""

    def __init__(self, fit: Callable[[Pixels], Pixels]) -> None:
        super().__init__()
        self._fit = fit
        self.pixels: dict[str, Pixels] = {}

    def _read(self, source: object) -> list[Part]:
        if _is_video(source):
            return list(map(self._add, self._frames(source)))
        return list(map(self._add, read_images(source, self._image_pixels.spend)))

    def _frames(self, source: File) -> Iterator[Pixels]:
        with Video(source, spend=self._video_pixels.spend) as video:
            yield from (frame.pixels for frame in video.frames(fps=1))
        if video.skipped:
            raise InvalidInput(
                f"{video.name} is damaged: {video.skipped} of its frames cannot be decoded; copy "
                "it again, or use `tenuto watch`, which skips them"
            )

    def _add(self, pixels: Pixels) -> Part:
        self._images.spend(1)
        if (id := digest(pixels).hex()) not in self.pixels:
            self.pixels[id] = self._fit(pixels)
        return {"type": "image", "id": id}


def _is_video(source: object) -> TypeGuard[File]:
    return isinstance(source, os.PathLike | bytes | bytearray | memoryview) and is_video(source)
