import json
import os

from target import CALL, URL, say

os.environ |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_MODE": "PRODUCTION"}
os.environ["LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS"] = "True"

import litellm

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
QUESTION = [{"role": "user", "content": "Weather?"}]

for provider, base in (("openai", f"{URL}/v1"), ("hosted_vllm", f"{URL}/v1"), ("anthropic", URL)):
    where = {"model": f"{provider}/tiny", "api_base": base, "api_key": "unused", "max_tokens": 99}

    say(CALL.format("weather", '{"city": "Oslo"}'), "It snows.")
    message = litellm.completion(messages=QUESTION, tools=TOOLS, **where).choices[0].message
    (call,) = message.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Oslo"}

    history = [*QUESTION, message, {"role": "tool", "tool_call_id": call.id, "content": "Snow"}]
    chunks = litellm.completion(messages=history, tools=TOOLS, stream=True, **where)
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == "It snows."

    for stream in (False, True):
        too_long = [{"role": "user", "content": "x" * 20_000}]
        try:
            list(litellm.completion(messages=too_long, stream=stream, **where))
        except litellm.ContextWindowExceededError:
            continue
        raise AssertionError(f"{provider} took a prompt past the context")
