"""A request for one of Anthropic's messages, as a chat turn."""

import json
from typing import Any, Literal

from pydantic import Field

from tenuto.serve.anthropic.history import Block, as_messages, forget_thoughts, tool_changes
from tenuto.serve.http.bodies import Adapted, Body, ListOf, Modelled, Sampling, example, hint
from tenuto.serve.http.errors import invalid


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


class ThinkingTurns(Body):
    type: Literal["thinking_turns", "all"] = "thinking_turns"
    value: int = Field(default=1, ge=1)


class ClearThinking(Body):
    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | ThinkingTurns = ThinkingTurns()


class ContextManagement(Body):
    edits: ListOf[ClearThinking] = Field(default=[], max_length=1)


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
    context_management: ContextManagement = ContextManagement()
    speed: str | None = hint()

    @property
    def thinks(self) -> bool:
        return self.thinking.type != "disabled"

    def arguments(self) -> dict[str, Any]:
        messages = as_messages(self.system, self.messages)
        for edit in self.context_management.edits:
            if isinstance(edit.keep, ThinkingTurns) and edit.keep.type != "all":
                forget_thoughts(messages, edit.keep.value)
        efforts = [self.output_config.effort, *map(_effort_of, self.messages)]
        effort = next(filter(None, reversed(efforts)), "medium")
        choice, form = self.tool_choice, self.output_config.format
        named = {"type": "function", "function": {"name": choice.name}}
        return self.given(Adapted) | {
            "messages": messages,
            "continue_final_message": self.messages[-1].get("role") == "assistant",
            "tools": self._offered_tools(),
            "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "response_format": form and {"type": form.get("type"), "json_schema": form},
            "reasoning_effort": effort if self.thinks else "none",
            "chat_template_kwargs": self.chat_template_kwargs,
        }

    def _offered_tools(self) -> list[dict[str, Any]]:
        """A deferred tool stays out of the prompt until a message brings it in."""
        changes = {str(name): is_added for name, is_added in tool_changes(self.messages)}
        changes[str(self.tool_choice.name)] = True
        return [
            _tool(tool)
            for tool in self.tools
            if changes.get(str(tool.get("name")), not tool.get("defer_loading"))
        ]


class NewMessage(Prompt, Sampling):
    model_config = example(messages=[{"role": "user", "content": "Name a river."}], max_tokens=32)

    max_tokens: int = Field(ge=0, description="0 only fills the cache")
    stop_sequences: ListOf[str] = Field([])
    stream: bool = False
    metadata: dict[str, Any] | None = hint()
    service_tier: str | None = hint()
    inference_geo: str | None = hint()
    diagnostics: dict[str, Any] | None = hint()

    def arguments(self) -> dict[str, Any]:
        limits = {"max_tokens": max(self.max_tokens, 1), "stop": self.stop_sequences or self.stop}
        return super().arguments() | self.given(Sampling) | limits


def _effort_of(message: Block) -> object:
    match message:
        case {"role": "system", "output_config": {"effort": effort}}:
            return effort
    return None


def _tool(tool: Block) -> dict[str, Any]:
    if tool.get("type") not in (None, "custom"):
        kind = f"{tool['type']!r:.80}"
        raise invalid(f"this server has no tool of type {kind}; give an input_schema", "tools")
    function = {name: tool.get(name) for name in ("name", "description", "strict")}
    if examples := tool.get("input_examples"):
        shown = json.dumps(examples, ensure_ascii=False)
        function["description"] = f"{function['description'] or ''}\nExample inputs: {shown}"
    return {"type": "function", "function": function | {"parameters": tool.get("input_schema")}}
