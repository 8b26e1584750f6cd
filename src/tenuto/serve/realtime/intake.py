"""What a client sends, made ready for a turn. What would fail one is refused on arrival."""

import asyncio
from functools import partial
from typing import Any

from tenuto.media.audio import Audio, read_raw
from tenuto.media.text import from_base64
from tenuto.serve.http.context import RequestContext
from tenuto.serve.http.errors import invalid
from tenuto.serve.realtime.items import Item, messages_of
from tenuto.serve.realtime.settings import Settings
from tenuto.serve.service import Service


class Intake:
    def __init__(self, service: Service, context: RequestContext) -> None:
        self._service, self._context = service, context

    async def check(self, settings: Settings) -> None:
        hearing = {"language": settings.language} if self._service.listens else {}
        await self._try(settings.arguments() | hearing, speak=settings.speaks)

    async def decode(self, audio: str) -> bytes:
        if not self._service.listens:
            raise invalid("this server takes no audio; start it with --listen", "audio")
        try:
            return await self._context.off_loop(from_base64, audio)
        except ValueError:
            raise invalid("audio must be samples in base64", "audio") from None

    async def transcribe(self, audio: Audio, settings: Settings) -> str:
        with self._service.queue_slots():
            async with await self._service.engine.session(tenant=self._context.tenant) as session:
                return str(await session.transcribe(audio, language=settings.language))

    async def read(self, item: Item, settings: Settings) -> dict[int, float]:
        """Transcribe its sounds and fetch its images. Gives each sound's seconds by its index."""
        heard, format = {}, settings.audio.input.format.name
        for index, part in enumerate(item.parts):
            sound = part.pop("audio", None)
            if sound and part["type"] == "input_audio":
                audio = await self._context.off_loop(read_raw, await self.decode(sound), format)
                part["transcript"] = await self.transcribe(audio, settings)
                heard[index] = audio.seconds
            elif sound and not part.get("transcript"):
                raise invalid(f"content[{index}] needs the transcript of its audio", "item")
        await self._fetch([part for part in item.parts if "image_url" in part])
        await self._try({"messages": messages_of([item])})
        return heard

    async def _fetch(self, pictures: list[dict[str, Any]]) -> None:
        links = [{"url": each["image_url"]} for each in pictures]
        content = [{"type": "image_url", "image_url": link} for link in links]
        await self._service.fetch_images(self._context, [content])
        for picture, link in zip(pictures, links, strict=True):
            picture["image_url"] = link["url"]

    async def _try(self, given: dict[str, Any], *, speak: bool = False) -> None:
        arguments = await self._service.prepare(self._context, given, speak=speak)
        await asyncio.to_thread(partial(self._service.engine.model.prepare, None, **arguments))
