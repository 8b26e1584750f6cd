"""Spoken answers in OpenAI's shapes."""

import asyncio
import base64
from typing import Any, Literal

from pydantic import Field

from tenuto.media.audio import Audio
from tenuto.serve.http.bodies import Body
from tenuto.serve.http.errors import invalid


class AudioOptions(Body):
    format: Literal["wav", "mp3", "flac", "opus", "aac", "pcm16"]
    voice: str | dict[str, Any] | None = Field(None, description="Any means the server's one voice")

    def check(self, *, stream: bool) -> None:
        if stream and self.format != "pcm16":
            raise invalid("streamed audio has no file around it; use the format pcm16", "audio")

    async def encode(self, audio: Audio) -> str:
        data = await asyncio.to_thread(audio.encode, self.format)
        if self.format == "pcm16":
            # Clients join a stream's pieces before they decode them, so none may end in "=".
            data += bytes(-len(data) % 6)
        return base64.b64encode(data).decode()
