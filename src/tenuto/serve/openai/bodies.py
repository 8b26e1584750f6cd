"""What OpenAI's routes take in common."""

from typing import Any, Literal

from pydantic import Field

from tenuto.serve.http.bodies import (
    Body,
    DictOf,
    ListOf,
    Modelled,
    Sampling,
    Templating,
    Tool,
    hint,
)
from tenuto.serve.http.errors import invalid


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: bool | None = hint()


class CacheOptions(Body):
    mode: str | None = hint()
    ttl: str | None = hint()
    comparison_response_id: str | None = hint()
    prewarm: Literal[False] = False


class OpenAIBody(Sampling, Modelled):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = hint()


class Prompted(Templating):
    """A whole prompt, in the shapes of chat completions."""

    tools: ListOf[Tool] | None = None
    add_generation_prompt: bool | None = Field(None, description="False when continuing a message")

    def check_ending(self) -> None:
        if self.add_generation_prompt == bool(self.continue_final_message):
            message = "add_generation_prompt must be the opposite of continue_final_message"
            raise invalid(message, "add_generation_prompt")


class ChatBody(OpenAIBody, Templating):
    tools: ListOf[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    top_logprobs: int | None = None
    service_tier: str | None = hint()
    metadata: DictOf[str] | None = hint()
    safety_identifier: str | None = hint()
    prompt_cache_key: str | None = hint()
    prompt_cache_retention: str | None = hint()
    prompt_cache_options: CacheOptions | None = hint()

    def chat_options(self, tools: list[dict[str, Any]] | None, choice: object) -> dict[str, Any]:
        """Takes the tools and the choice in the shapes of chat completions."""
        match choice:
            case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)}}:
                names = set(map(name_of, allowed))
                tools, choice = [each for each in tools or () if name_of(each) in names], mode
                if len(tools) < len(names):
                    raise invalid("tool_choice allows a tool that is not in tools", "tool_choice")
        given = self.given(Sampling) | self.given(Templating) | {"tools": tools}
        return given | {"tool_choice": choice, "parallel_tool_calls": self.parallel_tool_calls}


def name_of(tool: object) -> str | None:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    return None
