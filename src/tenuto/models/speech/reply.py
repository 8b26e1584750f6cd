"""What a spoken turn gives beyond a chat's."""

from dataclasses import dataclass

from tenuto.media.audio import Audio
from tenuto.ops.reply import Reply


@dataclass(frozen=True)
class Transcript:
    """The event that says what was heard."""

    text: str


@dataclass(frozen=True, kw_only=True)
class SpokenReply(Reply):
    transcript: str | None
    """What was heard in the last message that had audio."""
    audio: Audio | None
    """The answer, if it was to be spoken."""
    lost_seconds: float = 0.0
    """How much of the turn's recordings was damaged, and so was not heard."""
