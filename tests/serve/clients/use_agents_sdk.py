import asyncio
import os

from target import CALL, KEY, URL, say

os.environ |= {"OPENAI_BASE_URL": f"{URL}/v1", "OPENAI_API_KEY": KEY}
os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"

from agents import (
    Agent,
    OpenAIChatCompletionsModel,
    OpenAIConversationsSession,
    Runner,
    function_tool,
)
from openai import AsyncOpenAI
from pydantic import BaseModel

ASKS_WEATHER = CALL.format("get_weather", '{"city": "Oslo"}')
asked = []


@function_tool
def get_weather(city: str) -> str:
    asked.append(city)
    return f"Snow in {city}."


class Verdict(BaseModel):
    is_cold: bool


def assistant(**options):
    return Agent(name="Assistant", instructions="You are a helpful assistant", **options)


def prompt_tokens(result):
    return result.raw_responses[-1].usage.input_tokens


async def first_example():
    say("Code within the code.")
    result = await Runner.run(assistant(), "Write a haiku about recursion in programming.")
    assert result.final_output == "Code within the code."


async def tools_and_streams(model):
    agent = assistant(model=model, tools=[get_weather])
    say(ASKS_WEATHER, "It snows.")
    whole = await Runner.run(agent, "Weather in Oslo?")
    assert (whole.final_output, asked.pop()) == ("It snows.", "Oslo")

    say(ASKS_WEATHER, "It snows.")
    streamed = Runner.run_streamed(agent, "Weather in Oslo?")
    events = [event async for event in streamed.stream_events()]
    raw = [event.data for event in events if event.type == "raw_response_event"]
    assert "".join(e.delta for e in raw if e.type == "response.output_text.delta") == "It snows."
    steps = [event.name for event in events if event.type == "run_item_stream_event"]
    assert (steps, asked.pop()) == (
        ["tool_called", "tool_output", "message_output_created"],
        "Oslo",
    )


async def handoff_to_a_typed_answer():
    expert = Agent(name="Expert", model="tiny", output_type=Verdict)
    say(CALL.format("transfer_to_expert", "{}"), '{"is_cold": true}')
    result = await Runner.run(assistant(model="tiny", handoffs=[expert]), "Is Oslo cold?")
    assert result.last_agent is expert
    assert result.final_output == Verdict(is_cold=True)


async def memory(client):
    """However the history is kept, the model is shown the same."""
    agent = assistant(model="tiny", tools=[get_weather])

    async def two_questions(**options):
        say(ASKS_WEATHER, "It snows.", "Yes.")
        first = await Runner.run(agent, "Weather in Oslo?", **options)
        history = [] if options else first.to_input_list()
        second = await Runner.run(agent, [*history, {"role": "user", "content": "So?"}], **options)
        assert second.final_output == "Yes."
        return prompt_tokens(second)

    session, conversation = OpenAIConversationsSession(), await client.conversations.create()
    by_hand = await two_questions()
    assert await two_questions(session=session) == by_hand
    assert await two_questions(conversation_id=conversation.id) == by_hand

    kinds = ["message", "function_call", "function_call_output", *["message"] * 3]
    assert [item["type"] for item in await session.get_items()] == kinds
    assert (await session.pop_item())["content"][0]["text"] == "Yes."
    assert len(await session.get_items()) == 5
    await session.clear_session()
    assert await session.get_items() == []


async def main():
    client = AsyncOpenAI()
    await first_example()
    await tools_and_streams("tiny")
    await tools_and_streams(OpenAIChatCompletionsModel("tiny", client))
    await handoff_to_a_typed_answer()
    await memory(client)


asyncio.run(main())
