"""A request for one of Anthropic's messages, as a chat turn."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from tenuto.models.chat.messages import Message, tool_call
from tenuto.serve.http.bodies import Adapted, Body, ListOf, Modelled, Sampling, example, hint
from tenuto.serve.http.errors import invalid

Block = dict[str, Any]


class Thinking(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = hint()
    display: str | None = hint()


class OutputConfig(Body):
    effort: str | None = None
    format: dict[str, Any] | None = None


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Prompt(Modelled):
    model_config = example(messages=[{"role": "user", "content": "Name a river."}])

    messages: ListOf[Block] = Field(min_length=1)
    system: str | ListOf[Block] | None = None
    tools: ListOf[Block] = Field([])
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: dict[str, Any] | None = None
    cache_control: dict[str, Any] | None = hint()
    context_management: dict[str, Any] | None = hint()
    speed: str | None = hint()

    @property
    def thinks(self) -> bool:
        return self.thinking.type != "disabled"

    def arguments(self) -> dict[str, Any]:
        system = [{"role": "system", "content": self.system}] if self.system else []
        messages = [each for message in self.messages for each in _messages(message)]
        choice, form = self.tool_choice, self.output_config.format
        named = {"type": "function", "function": {"name": choice.name}}
        return self.given(Adapted) | {
            "messages": system + messages,
            "continue_final_message": self.messages[-1].get("role") == "assistant",
            "tools": list(map(_tool, self.tools)),
            "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "response_format": form and {"type": form.get("type"), "json_schema": form},
            "reasoning_effort": (self.output_config.effort or "medium") if self.thinks else "none",
            "chat_template_kwargs": self.chat_template_kwargs,
        }


class NewMessage(Prompt, Sampling):
    model_config = example(messages=[{"role": "user", "content": "Name a river."}], max_tokens=32)

    max_tokens: int = Field(ge=1)
    stop_sequences: ListOf[str] = Field([])
    stream: bool = False
    metadata: dict[str, Any] | None = hint()
    service_tier: str | None = hint()

    def arguments(self) -> dict[str, Any]:
        limits = {"max_tokens": self.max_tokens, "stop": self.stop_sequences or self.stop}
        return super().arguments() | self.given(Sampling) | limits


def _tool(tool: Block) -> dict[str, Any]:
    if tool.get("type") not in (None, "custom"):
        kind = f"{tool['type']!r:.80}"
        raise invalid(f"this server has no tool of type {kind}; give an input_schema", "tools")
    function = {name: tool.get(name) for name in ("name", "description", "strict")}
    return {"type": "function", "function": function | {"parameters": tool.get("input_schema")}}


def _messages(given: Block) -> Iterator[Message]:
    """Each tool's result is a message of its own, before the rest."""
    role, content = given.get("role"), given.get("content")
    if not isinstance(content, list):
        yield {"role": role, "content": content}
        return
    parts, thoughts, calls, results = [], [], [], 0
    for block in content:
        match block:
            case {"type": "tool_result", "tool_use_id": id}:
                results += 1
                yield {"role": "tool", "tool_call_id": id, "content": _result(block)}
            case {"type": "tool_use", "id": id, "name": name, "input": arguments}:
                calls.append(tool_call(id, name, arguments))
            case {"type": "thinking", "thinking": thought}:
                thoughts.append(thought)
            case {"type": "redacted_thinking"}:
                pass
            case _:
                parts.append(_part(block))
    if parts or calls or not results:
        thought = thoughts or None
        yield {"role": role, "content": parts, "tool_calls": calls, "reasoning_content": thought}


def _result(block: Block) -> list[object]:
    content = block.get("content") or []
    parts = list(map(_part, content)) if isinstance(content, list) else [content]
    return ["Error:", *parts] if block.get("is_error") else parts


def _part(block: object) -> object:
    """What this does not know, the model refuses by its type."""
    match block:
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return {"type": "image_url", "image_url": {"url": f"data:;base64,{data}"}}
        case {"type": "image", "source": {"type": "url", "url": url}}:
            return {"type": "image_url", "image_url": {"url": url}}
        case {"type": "document", "source": {"type": "text", "data": text}}:
            return {"type": "text", "text": text}
    return block
