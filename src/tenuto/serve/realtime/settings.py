"""What a client may set, for its connection or for one response, as a turn's arguments."""

from typing import Annotated, Any, Literal

from pydantic import Field

from tenuto.models.speech.microphone import Detection
from tenuto.serve.http.bodies import Body, DictOf, ListOf, Sampling, hint
from tenuto.serve.openai.responses.request import as_chat_tool
from tenuto.serve.realtime.items import MAX_ITEMS

_FORMATS = {"audio/pcm": "pcm16", "audio/pcmu": "g711_ulaw", "audio/pcma": "g711_alaw"}
_SILENCE_MS = {"low": 1500, "medium": 800, "auto": 800, "high": 400}
_MERGED = ("audio", "input", "output")
"""An update changes only the fields that it names in these. It replaces any other whole."""


class Format(Body):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: Literal[24000] | None = None

    @property
    def name(self) -> str:
        return _FORMATS[self.type]


class Transcription(Body):
    language: str | None = None
    model: str | None = hint()
    prompt: str | None = hint()
    keywords: ListOf[str] | None = hint()
    languages: ListOf[str] | None = hint()
    delay: str | None = hint()


class TurnDetection(Body):
    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    create_response: bool = True
    interrupt_response: bool = True
    threshold: float = Field(0.5, ge=0, le=1)
    prefix_padding_ms: int = Field(300, ge=0, le=10_000)
    silence_duration_ms: int = Field(500, ge=0, le=60_000)
    eagerness: Literal["low", "medium", "high", "auto"] | None = None

    def model_post_init(self, context: Any, /) -> None:
        """Only pauses end a turn here, and `session.updated` tells the client so."""
        if self.type == "semantic_vad":
            self.silence_duration_ms = _SILENCE_MS[self.eagerness or "auto"]
        self.type, self.eagerness = "server_vad", None

    @property
    def detection(self) -> Detection:
        padding, silence = self.prefix_padding_ms / 1000, self.silence_duration_ms / 1000
        return Detection(self.threshold, padding, silence)


class AudioInput(Body):
    format: Format = Format(rate=24000)
    transcription: Transcription | None = None
    turn_detection: TurnDetection | None = None
    noise_reduction: dict[str, Any] | None = hint()


class AudioOutput(Body):
    format: Format = Format(rate=24000)
    speed: float = 1.0
    voice: str | dict[str, Any] | None = hint()


class AudioSettings(Body):
    input: AudioInput = AudioInput()
    output: AudioOutput = AudioOutput()


class Reasoning(Body):
    effort: str | None = None


class Settings(Sampling):
    type: Literal["realtime"] = "realtime"
    model: str | None = None
    instructions: str | None = None
    output_modalities: ListOf[Literal["text", "audio"]] = Field(["text"], min_length=1)
    audio: AudioSettings = AudioSettings()
    max_output_tokens: Annotated[int, Field(ge=1)] | Literal["inf"] = "inf"
    tools: ListOf[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool | None = None
    reasoning: Reasoning | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    include: Annotated[list[str], Field(max_length=0)] | None = None
    tracing: str | dict[str, Any] | None = hint()
    id: str | None = hint()
    object: str | None = hint()

    @property
    def speaks(self) -> bool:
        return "audio" in self.output_modalities

    @property
    def language(self) -> str | None:
        transcription = self.audio.input.transcription
        return transcription.language if transcription else None

    def changed(self, changes: dict[str, Any]) -> dict[str, Any]:
        """Its fields after an update, in which null turns a setting off."""
        return _merged(self.model_dump(exclude_none=True), changes)

    def describe(self) -> dict[str, Any]:
        fields = self.model_dump(exclude_none=True)
        fields["audio"]["input"].setdefault("turn_detection", None)
        return fields

    def prompt_options(self) -> dict[str, Any]:
        """Those that decide how messages become a prompt."""
        return {
            "instructions": self.instructions,
            "tools": None if self.tools is None else list(map(as_chat_tool, self.tools)),
            "reasoning_effort": self.reasoning.effort if self.reasoning else None,
            "chat_template_kwargs": self.chat_template_kwargs,
            "adapter": self.adapter,
            "adapter_scale": self.adapter_scale,
            "cache_salt": self.cache_salt,
        }

    def arguments(self) -> dict[str, Any]:
        own = {
            "max_tokens": None if self.max_output_tokens == "inf" else self.max_output_tokens,
            "tool_choice": as_chat_tool(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
        }
        speech = {"speed": self.audio.output.speed} if self.speaks else {}
        return self.given(Sampling) | self.prompt_options() | own | speech


class ResponseSettings(Settings):
    conversation: Literal["auto", "none"] = "auto"
    input: ListOf[dict[str, Any]] | None = Field(None, max_length=MAX_ITEMS)
    metadata: DictOf[str] | None = None


def _merged(fields: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = fields | changes
    for name in _MERGED:
        if isinstance(fields.get(name), dict) and isinstance(changes.get(name), dict):
            merged[name] = _merged(fields[name], changes[name])
    return merged
