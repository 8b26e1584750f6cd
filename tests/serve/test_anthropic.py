import base64

import anthropic
import pytest

from tests.serve.support import (
    CALL,
    CONTEXT,
    WEATHER,
    data_url,
    error_of,
    image_part,
    picture,
    user,
)

TOOL = {"name": "weather", "description": "The weather in a city"} | {
    "input_schema": WEATHER["function"]["parameters"]
}


def messages_of(server, key="unused"):
    return anthropic.Anthropic(
        base_url=server.url,
        api_key=key,
        max_retries=0,
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=True,
    ).messages


def ask(server, messages, say=None, *, stream=False, key="unused", **options):
    options = {"model": "tiny", "max_tokens": 200, "extra_body": {"temperature": 0}} | options
    server.direct(say=say)
    if not stream:
        return messages_of(server, key).create(messages=messages, **options)
    with messages_of(server, key).stream(messages=messages, **options) as events:
        return events.get_final_message()


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_a_message_is_the_chat_completion_of_the_same_prompt(server, stream):
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    message = ask(server, user("Hi"), system=system, max_tokens=12, stream=stream)
    same = server.chat([{"role": "system", "content": "Be brief."}, *user("Hi")])
    assert [block.text for block in message.content] == [same.choices[0].message.content]
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 12)
    counted = messages_of(server).count_tokens(model="tiny", messages=user("Hi"), system=system)
    assert counted.input_tokens == prompt_tokens(message) == same.usage.prompt_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_calls_come_as_blocks_and_go_back_with_their_results(server, stream):
    first = ask(server, user("Weather?"), f"Looking.\n{CALL}\n{CALL}", tools=[TOOL], stream=stream)
    text, *calls = first.content
    assert (text.text, first.stop_reason) == ("Looking.", "tool_use")
    assert [(each.name, each.input) for each in calls] == [("weather", {"city": "Oslo"})] * 2
    results = [{"type": "tool_result", "tool_use_id": each.id, "content": "Sun"} for each in calls]
    history = [*user("Weather?"), {"role": "assistant", "content": first.content}, *user(results)]
    second = ask(server, history, "Sunny.", tools=[TOOL], stream=stream)
    assert (second.content[0].text, second.stop_reason) == ("Sunny.", "end_turn")
    assert second.usage.cache_read_input_tokens >= prompt_tokens(first) + len(CALL)


def test_forced_calls_formats_stops_and_prefills(server):
    choice = {"type": "tool", "name": "weather"}
    assert ask(server, user("Hi"), tools=[TOOL], tool_choice=choice).content[0].input["city"]
    form = {"format": {"type": "json_schema", "schema": {"const": "only"}}}
    assert ask(server, user("Hi"), output_config=form).content[0].text == '"only"'
    stopped = ask(server, user("Hi"), "One. Two; three", stop_sequences=["!", "; t"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "; t")
    plain = ask(server, user("Hi"), "", stop_sequences=["!"], stream=True)
    assert (plain.content, plain.stop_reason) == ([], "end_turn")
    begun = ask(server, [*user("Hi"), {"role": "assistant", "content": "Well"}], ".")
    assert prompt_tokens(begun) == prompt_tokens(plain) + len("Well")


def test_an_image_block_is_seen(seeing):
    data = picture("red")
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    message = ask(seeing, user([{"type": "image", "source": source}]), max_tokens=12)
    same = seeing.chat(user([image_part(data_url(data))]))
    assert prompt_tokens(message) == same.usage.prompt_tokens
    assert "".join(each.text for each in message.content) == same.choices[0].message.content


def test_failures_are_the_clients_own_errors(server, keyed):
    assert ask(keyed, user("Hi"), "Hi.", key="bob-key").content[0].text == "Hi."
    with pytest.raises(anthropic.AuthenticationError):
        ask(keyed, user("Hi"), key="wrong")
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        ask(server, user("x" * CONTEXT), stream=True)
    with pytest.raises(anthropic.BadRequestError, match="web_search"):
        ask(server, user("Hi"), tools=[{"type": "web_search_20250305", "name": "web_search"}])
    server.direct(say="Hello there", fail_after=4)
    stream = messages_of(server).create(model="tiny", max_tokens=9, messages=user("?"), stream=True)
    with pytest.raises(anthropic.APIStatusError, match="server's log"):
        list(stream)


def test_claude_codes_blocks_and_deferred_tools_make_the_plain_prompt(server):
    def count(messages, **options):
        return server.post("/v1/messages/count_tokens?beta=true", messages=messages, **options)

    def system(*texts):
        return [{"type": "text", "text": text} for text in texts]

    billed = system("x-anthropic-billing-header: cc_version=2.1.358.79a;", "Be brief.")
    assert count(user("Hi"), system=billed) == count(user("Hi"), system="Be brief.")
    passing = {"role": "system", "content": "For now", "clear_at": "next_user_message"}
    assert count([*user("Hi"), passing, *user("So?")]) == count(user("Hi") + user("So?"))
    assert count([*user("Hi"), passing]) != count(user("Hi"))

    deferred = [TOOL | {"defer_loading": True}]
    assert count(user("Hi"), tools=deferred) == count(user("Hi"))
    change = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "weather"}}
    added = [*user("Hi"), {"role": "system", "content": [change]}]
    assert count(added, tools=deferred) == count(user("Hi"), tools=[TOOL])
    removed = [*added, {"role": "system", "content": [change | {"type": "tool_removal"}]}]
    assert count(removed, tools=[TOOL]) == count(user("Hi"))
    found = [{"type": "tool_reference", "tool_name": "weather"}]
    searched = user([{"type": "tool_result", "tool_use_id": "a", "content": found}])
    assert ask(server, searched, CALL, tools=deferred).stop_reason == "tool_use"

    source = {"type": "text", "media_type": "text/plain", "data": "Body"}
    document = {"type": "document", "title": "Title", "source": source}
    assert count(user([document])) == count(user("Title\nBody"))


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("citations", {"messages": user([{"type": "document", "citations": {"enabled": True}}])}),
        ("context_management", {"context_management": {"edits": [{"type": "compact_20260112"}]}}),
        ("container", {"container": "a"}),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, name, body):
    answer = server.http.post("/v1/messages", json={"messages": user("Hi"), "max_tokens": 1} | body)
    assert name in error_of(answer, 400)["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_no_tokens_only_fills_the_cache(server, stream):
    question = user(f"{stream} " * 20)
    warm = ask(server, question, "Hi", max_tokens=0, stream=stream)
    assert (warm.content, warm.stop_reason, warm.usage.output_tokens) == ([], "max_tokens", 0)
    assert ask(server, question, "Hi").usage.input_tokens <= 1


def test_the_model_is_listed_with_its_context(server):
    client = messages_of(server)._client
    assert {model.max_input_tokens for model in client.models.list()} == {CONTEXT}
