"""The definitions of tools."""

import json
import re
from typing import Any

from tenuto.errors import InvalidInput

Tool = dict[str, Any]

MAX_TOOLS = 128


def as_json(value: object, name: str) -> Any:
    try:
        return json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(f"{name} must be JSON data: {error}") from error


def parse_tools(given: object) -> list[Tool]:
    tools = as_json(given, "tools")
    if not isinstance(tools, list) or len(tools) > MAX_TOOLS:
        raise InvalidInput(f"tools must be a list of up to {MAX_TOOLS} tools")
    names = set()
    for index, tool in enumerate(tools):
        match tool:
            case {"type": "function", "function": {"name": str(name)} as function}:
                function = {key: value for key, value in function.items() if value is not None}
                tools[index] = {"type": "function", "function": function}
            case _:
                shape = '{"type": "function", "function": {"name": ...}}'
                raise InvalidInput(f"tools[{index}] must be {shape}; no other kind is supported")
        if not re.fullmatch(r"[\w.:/-]{1,128}", name, re.ASCII) or name in names:
            raise InvalidInput(f"tools[{index}] needs a name of its own, of letters, digits and _-")
        if not isinstance(function.get("parameters", {}), dict):
            raise InvalidInput(f"the parameters of tools[{index}] must be a JSON schema")
        names.add(name)
    return tools
