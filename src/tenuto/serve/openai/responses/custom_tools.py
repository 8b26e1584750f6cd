"""A custom tool takes free text. Templates know only functions, so it is one with an `input`."""

import json
from typing import Any

from tenuto.serve.http.errors import invalid


def as_function(tool: Any) -> Any:
    """Of a tool, or of a `tool_choice` that names one. Any other stays as it is."""
    if not (isinstance(tool, dict) and tool.get("type") == "custom"):
        return tool
    text = {"type": "string"}
    match tool.get("format"):
        case None | {"type": "text"}:
            pass
        case {"type": "grammar", "syntax": "lark" | "regex" as syntax, "definition": str(grammar)}:
            text["description"] = f"Text that matches this {syntax} grammar:\n{grammar}"
        case _:
            raise invalid("a custom tool's format is text, or a lark or regex grammar", "tools")
    parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    kept = {name: tool[name] for name in ("name", "namespace", "description") if name in tool}
    return {"type": "function", **kept, "parameters": parameters}


def as_function_item(item: dict[str, Any]) -> dict[str, Any]:
    match item:
        case {"type": "custom_tool_call", "input": str(text)}:
            return item | {"type": "function_call", "arguments": {"input": text}}
        case {"type": "custom_tool_call_output"}:
            return item | {"type": "function_call_output"}
    return item


def as_custom_call(call: dict[str, Any]) -> dict[str, Any]:
    """Arguments that are not as asked go to the tool whole, which can tell the model so."""
    rest = dict(call)
    text = rest.pop("arguments")
    try:
        arguments = json.loads(text)
    except (ValueError, RecursionError):
        arguments = None
    match arguments:
        case {"input": str(given), **others} if not others:
            text = given
    return rest | {"type": "custom_tool_call", "input": text}
