"""A request for a response, as a chat turn."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from tenuto.serve.http.bodies import Body, ListOf, example, hint
from tenuto.serve.http.errors import invalid
from tenuto.serve.openai.bodies import ChatBody
from tenuto.serve.openai.responses.custom_tools import as_custom_call, as_function
from tenuto.serve.openai.responses.items import Item, as_messages, full_name
from tenuto.serve.openai.responses.listing import labelled

# OpenAI runs these itself. Here the model is not told of them, and so never calls them.
_HOSTED = (
    "web_search",
    "file_search",
    "code_interpreter",
    "image_generation",
    "mcp",
    "tool_search",
)
_REPLY_SHARE = 4
"""A truncated prompt leaves the reply its limit, or else the context over this."""


class Text(Body):
    format: dict[str, Any] = Field(default={"type": "text"})
    verbosity: str | None = hint()


class ReasoningOptions(Body):
    effort: str | None = None
    summary: str | None = hint()
    generate_summary: str | None = hint()
    context: str | None = hint()
    mode: Literal["standard"] = "standard"


class Conversation(Body):
    id: str


class Compaction(Body):
    type: Literal["compaction"]
    compact_threshold: int | None = Field(None, ge=1)


class NewResponse(ChatBody):
    model_config = example(input="Name a river.", max_output_tokens=32)

    input: str | ListOf[Item] = ""
    instructions: str | None = None
    previous_response_id: str | None = None
    conversation: str | Conversation | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    text: Text = Text()
    reasoning: ReasoningOptions = ReasoningOptions()
    store: bool = True
    include: ListOf[str] = Field([])
    background: Literal[False] = False
    truncation: Literal["auto", "disabled"] = "disabled"
    context_management: ListOf[Compaction] = Field([], description="Truncates; writes no summary")
    max_tool_calls: int | None = Field(None, description="Limits hosted tools, which never run")
    client_metadata: dict[str, Any] | None = hint()
    storage_routing: dict[str, Any] | None = hint()

    @property
    def conversation_id(self) -> str | None:
        given = self.conversation
        return given.id if isinstance(given, Conversation) else given

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include

    @property
    def offered_tools(self) -> list[Item]:
        offered = [tool for tool in self.tools or () if not _is_hosted(tool)]
        if self.tools and not offered:
            raise invalid("this server runs no hosted tools; give functions instead", "tools")
        return offered

    def arguments(self, max_context: int) -> dict[str, Any]:
        if None not in (self.conversation, self.previous_response_id):
            raise invalid("give either conversation or previous_response_id", "conversation")
        messages = as_messages(self.input) if "input" in self.model_fields_set else []
        tools = [as_chat_tool(as_function(tool)) for tool in _flattened(self.offered_tools)]
        return self.chat_options(tools, _choice(self.tool_choice)) | {
            "messages": labelled(messages),
            "truncate_to": self._prompt_limit(max_context),
            "instructions": self.instructions,
            "max_tokens": self.max_output_tokens,
            "top_logprobs": (self.top_logprobs or 0) if self.wants_logprobs else None,
            "response_format": _nested(self.text.format, "json_schema"),
            "reasoning_effort": self.reasoning.effort or self.reasoning_effort,
        }

    def _prompt_limit(self, max_context: int) -> int | None:
        if self.truncation == "disabled" and not self.context_management:
            return None
        reply = min(self.max_output_tokens or max_context, max_context // _REPLY_SHARE)
        thresholds = (each.compact_threshold for each in self.context_management)
        return min([max_context - reply, *filter(None, thresholds)])

    def as_offered(self, call: Item) -> Item:
        """A function's call as one of the tool that the client gave, in its namespace."""
        offered = _flattened(self.offered_tools)
        tool = next((each for each in offered if full_name(each) == call["name"]), {})
        if tool.get("namespace"):
            call = call | {"namespace": tool["namespace"], "name": tool["name"]}
        return as_custom_call(call) if tool.get("type") == "custom" else call


def _is_hosted(tool: object) -> bool:
    return isinstance(tool, dict) and str(tool.get("type")).startswith(_HOSTED)


def _flattened(tools: list[Item]) -> Iterator[Item]:
    for tool in tools:
        match tool:
            case {"type": "namespace", "name": str(name), "tools": list(inner)} if all(
                isinstance(each, dict) for each in inner
            ):
                yield from (each | {"namespace": name} for each in inner)
            case _:
                yield tool


def as_chat_tool(tool: Any) -> Any:
    if not isinstance(tool, dict):
        return tool
    fields = {name: value for name, value in tool.items() if name != "namespace"}
    return _nested(fields | {"name": full_name(tool)}, "function")


def _choice(given: object) -> object:
    match given:
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            functions = [as_chat_tool(as_function(tool)) for tool in tools if not _is_hosted(tool)]
            return {"allowed_tools": {"mode": mode, "tools": functions}}
    return as_chat_tool(as_function(given))


def _nested(flat: dict[str, Any], kind: str) -> dict[str, Any]:
    """Chat completions keep under a key of their own what this API has beside `type`."""
    if flat.get("type") != kind or kind in flat:
        return flat
    return {"type": kind, kind: {name: value for name, value in flat.items() if name != "type"}}
