"""The Responses API's own shapes: its request as a chat turn, and a reply as items and events."""

import time
from typing import Any, Literal

from pydantic import Field

from tenuto.models.chat.messages import Message, tool_call
from tenuto.ops.reply import Reply
from tenuto.serve.http.bodies import Body, ListOf, OpenAIBody, Sampling, example
from tenuto.serve.http.errors import Refusal, invalid, to_json

Item = dict[str, Any]
# A reply has no reasoning items, so including their content adds nothing.
_Includable = Literal["message.output_text.logprobs", "reasoning.encrypted_content"]


class Text(Body):
    format: dict[str, Any] = Field(default={"type": "text"})
    verbosity: Literal["medium"] = "medium"


class Reasoning(Body):
    effort: Literal["none"] = "none"


class NewResponse(OpenAIBody):
    model_config = example(input="Name a river.", max_output_tokens=32)

    input: str | ListOf[dict[str, Any]] = ""
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    store: bool = True
    include: ListOf[_Includable] = Field([])
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include

    def arguments(self) -> dict[str, Any]:
        choice, form = self.tool_choice, self.text.format
        return self.given(Sampling) | {
            "messages": _messages(self.input) if "input" in self.model_fields_set else [],
            "instructions": self.instructions,
            "max_tokens": self.max_output_tokens,
            "top_logprobs": (self.top_logprobs or 0) if self.wants_logprobs else None,
            "tools": [_nested(tool, "function") for tool in self.tools or ()],
            "tool_choice": _nested(choice, "function") if isinstance(choice, dict) else choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": _nested(form, "json_schema"),
        }


def _nested(flat: dict[str, Any], kind: str) -> dict[str, Any]:
    """Chat completions keep under a key of their own what this API has beside `type`."""
    if flat.get("type") != kind or kind in flat:
        return flat
    return {"type": kind, kind: {name: value for name, value in flat.items() if name != "type"}}


def _messages(given: str | list[Item]) -> list[Message]:
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    messages: list[Message] = []
    for index, item in enumerate(given):
        match item:
            case {"type": "function_call", "call_id": id, "name": name, "arguments": arguments}:
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": ""})
                messages[-1].setdefault("tool_calls", []).append(tool_call(id, name, arguments))
            case {"type": "function_call_output", "call_id": id, "output": output}:
                messages.append({"role": "tool", "tool_call_id": id, "content": _parts(output)})
            case {"role": role, "content": content} if item.get("type") in ("message", None):
                messages.append({"role": role, "content": _parts(content)})
            case _:
                kinds = "a message, a function_call or a function_call_output"
                raise invalid(f"input[{index}] must be {kinds}, with all its fields", "input")
    return messages


def _parts(content: object) -> object:
    return list(map(_part, content)) if isinstance(content, list) else content


def _part(part: object) -> object:
    match part:
        case {"type": "input_text" | "output_text", "text": text}:
            return {"type": "text", "text": text}
        case {"type": "input_image", "image_url": str(url)}:
            return {"type": "image_url", "image_url": {"url": url}}
        case {"type": "input_image"}:
            raise invalid("an input_image needs an image_url; this server keeps no files", "input")
    return part


def begun(id: str, body: NewResponse, model: str) -> dict[str, Any]:
    """The response object before it has any output."""
    return {
        "id": id,
        "object": "response",
        "created_at": int(time.time()),
        "status": "in_progress",
        "model": model,
        "output": [],
        "error": None,
        "incomplete_details": None,
        "usage": None,
        "instructions": body.instructions,
        "previous_response_id": body.previous_response_id,
        "max_output_tokens": body.max_output_tokens,
        "temperature": 1.0 if body.temperature is None else body.temperature,
        "top_p": 1.0 if body.top_p is None else body.top_p,
        "tools": body.tools or [],
        "tool_choice": body.tool_choice or "auto",
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "text": {"format": body.text.format},
        "truncation": body.truncation,
        "store": body.store,
        "metadata": body.metadata or {},
    }


def finished(response: dict[str, Any], reply: Reply, logprobs: list[Any]) -> dict[str, Any]:
    ran_out, usage = reply.finish_reason == "length", reply.usage
    status = "incomplete" if ran_out else "completed"
    output = [
        {
            "type": "function_call",
            "id": call["id"].replace("call_", "fc_"),
            "call_id": call["id"],
            "status": "completed",
            **call["function"],
        }
        for call in reply.tool_calls
    ]
    if reply.text or not output:
        output.insert(0, _message(response, status, [_text_part(reply.text, logprobs)]))
    return response | {
        "status": status,
        "output": output,
        "incomplete_details": {"reason": "max_output_tokens"} if ran_out else None,
        "usage": {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        },
    }


def _message(response: dict[str, Any], status: str, content: list[Item]) -> Item:
    id = response["id"].replace("resp_", "msg_")
    return {"type": "message", "id": id, "role": "assistant", "status": status, "content": content}


def _text_part(text: str, logprobs: list[Any]) -> Item:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}


class Events:
    """A streamed response's events, in order. Each method gives the text to send."""

    def __init__(self, response: dict[str, Any]) -> None:
        self._response = response
        self._message = _message(response, "in_progress", [])
        self._place = {"item_id": self._message["id"], "output_index": 0, "content_index": 0}
        self._count = 0

    def text(self, piece: str, logprobs: list[Any]) -> str:
        return self._opening(with_message=True) + self._event(
            "response.output_text.delta", **self._place, delta=piece, logprobs=logprobs
        )

    def ending(self, response: dict[str, Any]) -> str:
        event = self._event
        events = [self._opening(with_message=response["output"][0]["type"] == "message")]
        for index, item in enumerate(response["output"]):
            if item["type"] == "message":
                (part,) = item["content"]
                said = {"text": part["text"], "logprobs": part["logprobs"]}
                events += [
                    event("response.output_text.done", **self._place, **said),
                    event("response.content_part.done", **self._place, part=part),
                ]
            else:
                place, arguments = {"item_id": item["id"], "output_index": index}, item["arguments"]
                empty = item | {"arguments": "", "status": "in_progress"}
                events += [
                    event("response.output_item.added", output_index=index, item=empty),
                    event("response.function_call_arguments.delta", **place, delta=arguments),
                    event("response.function_call_arguments.done", **place, arguments=arguments),
                ]
            events.append(event("response.output_item.done", output_index=index, item=item))
        return "".join(events) + event(f"response.{response['status']}", response=response)

    def failure(self, refusal: Refusal) -> str:
        # The `error` beside the event's own fields is what makes OpenAI's clients raise.
        fields = {"code": refusal.code, "message": refusal.detail, "param": refusal.param}
        return self._event("error", **fields, **refusal.body)

    def _opening(self, *, with_message: bool) -> str:
        if self._count:
            return ""
        text = self._event("response.created", response=self._response)
        text += self._event("response.in_progress", response=self._response)
        if with_message:
            text += self._event("response.output_item.added", output_index=0, item=self._message)
            part = _text_part("", [])
            text += self._event("response.content_part.added", **self._place, part=part)
        return text

    def _event(self, kind: str, **fields: Any) -> str:
        data = to_json({"type": kind, "sequence_number": self._count, **fields})
        self._count += 1
        return f"event: {kind}\ndata: {data}\n\n"
