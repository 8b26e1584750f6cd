"""Images on their way in: decoded, named by their content, and fitted to the vision tower."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping

from tenuto.errors import InvalidInput, TenutoError
from tenuto.identity import digest
from tenuto.media.image import Pixels, read_image
from tenuto.media.video import Video, is_video
from tenuto.models.chat.messages import Part

MAX_IMAGES = 512
"""In one turn. Each takes most of a megabyte until it is encoded."""

_log = logging.getLogger("tenuto.models")


class Album:
    """Reads the media of one request, and keeps its pixels by id."""

    def __init__(self, fit: Callable[[Pixels], Pixels]) -> None:
        self._fit = fit
        self.pixels: dict[str, Pixels] = {}
        self.count = 0

    def __call__(self, media: object, where: str) -> list[Part]:
        source: object
        match media:
            case {"type": "image", "id": str(id)} if len(id) == 64 and id.isascii():
                return [self._part(id)]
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
            return [self._add(pixels) for pixels in _pictures(source)]
        except TenutoError as error:
            raise type(error)(f"{where}: {error}") from error

    def _add(self, pixels: Pixels) -> Part:
        part = self._part(id := digest(pixels).hex())
        if id not in self.pixels:
            self.pixels[id] = self._fit(pixels)
        return part

    def _part(self, id: str) -> Part:
        self.count += 1
        if self.count > MAX_IMAGES:
            raise InvalidInput(
                f"a turn takes up to {MAX_IMAGES} images, or seconds of video; observe them in "
                "several turns, in a session with a window"
            )
        return {"type": "image", "id": id}


def _pictures(source: object) -> Iterator[Pixels]:
    if isinstance(source, os.PathLike | bytes | bytearray | memoryview) and is_video(source):
        with Video(source) as video:
            if (video.duration or 0) > MAX_IMAGES:
                raise InvalidInput(
                    f"{video.name} lasts {video.duration:.0f} seconds, and a turn takes up to "
                    f"{MAX_IMAGES}; use `tenuto watch`, or observe its frames in several turns"
                )
            yield from (frame.pixels for frame in video.frames(fps=1))
        if video.skipped:
            _log.warning("Skipped %d damaged frames of %s", video.skipped, video.name)
    else:
        yield read_image(source)
