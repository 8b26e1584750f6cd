"""Spoken answers in OpenAI's shapes."""

import asyncio
import base64
from typing import Any, Literal

from pydantic import Field

from tenuto.media.audio import Audio
from tenuto.serve.http.bodies import Body
from tenuto.serve.http.errors import invalid

# An answer's id spells out its text, so it never expires, and any server can read it back.
_PREFIX = "audio_text_"
_NEVER = 2**31 - 1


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


def reference_to(text: str) -> dict[str, Any]:
    """The fields by which a client sends this answer back as history."""
    return {"id": _PREFIX + base64.urlsafe_b64encode(text.encode()).decode(), "expires_at": _NEVER}


def as_text(message: dict[str, Any]) -> dict[str, Any]:
    """An earlier spoken answer, as the text that was spoken. Any other message, as it is."""
    if message.get("role") != "assistant" or not (audio := message.get("audio")):
        return message
    return message | {"audio": None, "content": message.get("content") or _transcript(audio)}


def _transcript(audio: object) -> str:
    match audio:
        case {"transcript": str(text)}:
            return text
        case {"id": str(id)} if id.startswith(_PREFIX):
            try:
                return base64.b64decode(id.removeprefix(_PREFIX), b"-_", validate=True).decode()
            except ValueError:
                pass
    cause = "an assistant message's audio has no id that this server gave"
    raise invalid(f"{cause}; send its transcript as the content instead", "messages")
