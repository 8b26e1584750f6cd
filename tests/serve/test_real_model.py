import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest

from tests.serve.process import Server
from tests.serve.support import user

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Weather(pydantic.BaseModel):
    """The weather in a city."""

    city: str


class Place(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=20)
    kind: Literal["city", "river"]


class Answer(pydantic.BaseModel):
    capital: Place


@pytest.fixture(scope="module")
def client():
    with Server(MODEL, "--memory", "512MiB") as server:
        yield openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


def test_a_reply_is_the_same_alone_cached_streamed_and_among_32_others(client):
    def ask(text, salt, **options):
        options |= {"temperature": 0, "max_tokens": 12, "extra_body": {"cache_salt": salt}}
        return client.chat.completions.create(
            model=MODEL, messages=user(text), logprobs=True, **options
        )

    question = "What is the capital of France?"
    cold, warm = ask(question, "alone").choices, ask(question, "alone").choices
    with ThreadPoolExecutor(33) as pool:
        texts = [f"Count from {n}." for n in range(32)]
        replies = list(pool.map(ask, [*texts[:16], question, *texts[16:]], ["crowd"] * 33))
    assert cold == warm == replies[16].choices and "Paris" in cold[0].message.content
    chunks = [chunk.choices[0] for chunk in ask(question, "streamed", stream=True)]
    assert [s for c in chunks if c.logprobs for s in c.logprobs.content] == cold[0].logprobs.content


def test_a_chained_response_remembers(client):
    ask = {"model": MODEL, "temperature": 0, "max_output_tokens": 16}
    first = client.responses.create(input="My cat is called Biscuit.", **ask)
    second = client.responses.create(
        input="What is my cat called?", previous_response_id=first.id, **ask
    )
    assert "Biscuit" in second.output_text


def test_the_clients_parse_helpers_get_their_types(client):
    ask, question = {"model": MODEL, "temperature": 0}, "What is the capital of France?"
    chat = client.chat.completions.parse(messages=user(question), response_format=Answer, **ask)
    response = client.responses.parse(input=question, text_format=Answer, **ask)
    assert chat.choices[0].message.parsed == response.output_parsed
    assert response.output_parsed.capital.name == "Paris"


def test_a_template_that_knows_no_tools_still_calls_one_and_reads_its_result(client):
    tools = [openai.pydantic_function_tool(Weather)]
    ask = {"model": MODEL, "temperature": 0, "tools": tools, "max_tokens": 50}
    messages = user("What is the weather in Paris?")
    choice = client.chat.completions.create(messages=messages, tool_choice="required", **ask)
    (call,) = (message := choice.choices[0].message).tool_calls
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "Foggy, 13 degrees"}]
    reply = client.chat.completions.create(messages=messages, **ask | {"tool_choice": "none"})
    assert "fog" in reply.choices[0].message.content.lower()
