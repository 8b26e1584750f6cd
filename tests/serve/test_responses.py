import asyncio
import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import openai
import pytest

import tenuto
from tenuto.serve.openai.responses.store import ResponseStore
from tests.serve.support import CALL, WEATHER, error_of, user

TOOL = {"type": "function", "strict": False, **WEATHER["function"]}
LOGPROBS = ["message.output_text.logprobs"]


def respond(server, input, **options):
    options = {"temperature": 0, "max_output_tokens": 200} | options
    return server.client.responses.create(model="tiny", input=input, **options)


def assert_continues_as(server, messages, input, tools=(), **options):
    """The response has the prompt of a chat completion with these messages, to the bit."""
    flat = [TOOL] * len(tools)
    response = respond(server, input, tools=flat, include=LOGPROBS, max_output_tokens=8, **options)
    chat = server.chat(messages, tools=list(tools), logprobs=True, max_tokens=8)
    assert response.usage.input_tokens == chat.usage.prompt_tokens
    scores = response.output[0].content[0].logprobs, chat.choices[0].logprobs.content
    assert [each.logprob for each in scores[0]] == [each.logprob for each in scores[1]]
    return response


def test_a_chain_keeps_every_item_but_only_the_current_instructions(server):
    server.direct(say="One")
    first = respond(server, "First", instructions="Rule A")
    history = [*user("First"), {"role": "assistant", "content": "One"}, *user("Second")]
    rule = [{"role": "system", "content": "Rule B"}]
    chained = {"previous_response_id": first.id}
    second = assert_continues_as(server, rule + history, "Second", instructions="Rule B", **chained)
    history += [{"role": "assistant", "content": second.output_text}, *user("Third")]
    assert_continues_as(server, history, "Third", previous_response_id=second.id)


def test_children_of_one_response_are_independent_and_outlive_it(server):
    server.direct(say="Root")
    root = respond(server, "Begin")
    history = [*user("Begin"), {"role": "assistant", "content": "Root"}]
    for text in ("Left", "Right"):
        child = assert_continues_as(
            server, history + user(text), text, previous_response_id=root.id
        )
        assert child.usage.input_tokens_details.cached_tokens >= root.usage.total_tokens - 1
    server.client.responses.delete(root.id)
    with pytest.raises(openai.NotFoundError, match=root.id):
        server.client.responses.retrieve(root.id)
    assert server.client.responses.retrieve(child.id) == child
    assert respond(server, "On", previous_response_id=child.id).previous_response_id == child.id


def test_function_calls_and_outputs_survive_chaining_and_replay(server):
    server.direct(say=CALL)
    first = respond(server, "Weather?", tools=[TOOL])
    (call,) = first.output
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})
    made = {"id": call.call_id, "function": {"name": call.name, "arguments": call.arguments}}
    messages = [
        *user("Weather?"),
        {"role": "assistant", "tool_calls": [made]},
        {"role": "tool", "tool_call_id": call.call_id, "content": "Snow"},
    ]
    output = {"type": "function_call_output", "call_id": call.call_id, "output": "Snow"}
    assert_continues_as(server, messages, [output], [WEATHER], previous_response_id=first.id)
    question = user([{"type": "input_text", "text": "Weather?"}])
    assert_continues_as(server, messages, [*question, call, output], [WEATHER])


@pytest.mark.parametrize(
    ("said", "text", "kinds"),
    [
        ("Hello", "Hello", ["message"]),
        ("", "", ["message"]),
        (CALL, "", ["function_call"]),
        (f"Wait{CALL}", "Wait", ["message", "function_call"]),
    ],
)
def test_a_streamed_response_adds_up_to_the_stored_one(server, said, text, kinds):
    server.direct(say=said)
    with server.client.responses.stream(model="tiny", input="hi", tools=[TOOL]) as stream:
        events = list(stream)
        final = stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == text
    stored = server.client.responses.retrieve(final.id)
    assert (stored.output_text, [item.type for item in stored.output]) == (text, kinds)
    assert (final.output_text, final.usage) == (text, stored.usage)


def test_a_reply_cut_by_its_cap_is_incomplete(server):
    server.direct(say="Too long")
    *_, last = respond(server, "hi", max_output_tokens=3, stream=True)
    assert (last.type, last.response.output_text) == ("response.incomplete", "Too")
    assert last.response.incomplete_details.reason == "max_output_tokens"


def test_a_format_and_a_forced_call_bind_the_reply(server):
    schema = WEATHER["function"]["parameters"] | {"additionalProperties": False}
    text = {"format": {"type": "json_schema", "name": "place", "schema": schema}}
    assert json.loads(respond(server, "hi", text=text).output_text)["city"] in ("Paris", "Oslo")
    forced = respond(
        server, "hi", tools=[TOOL], tool_choice={"type": "function", "name": "weather"}
    )
    assert [item.type for item in forced.output] == ["function_call"]


@pytest.mark.parametrize("reasoning", [{}, {"effort": "none", "summary": None}])
def test_settings_that_ask_for_what_is_done_anyway_change_nothing(server, reasoning):
    usual = {"reasoning": reasoning, "text": {"verbosity": "medium"}, "truncation": "disabled"}
    assert_continues_as(server, user("hi"), "hi", **usual)


def test_an_unstored_response_holds_nothing(server):
    before = server.get("/v1/stats")["resident_bytes"]
    response = respond(server, "hi", store=False)
    assert server.get("/v1/stats")["resident_bytes"] == before
    with pytest.raises(openai.NotFoundError):
        respond(server, "more", previous_response_id=response.id, stream=True)


def test_responses_are_out_of_the_sessions_routes_reach(server):
    id = respond(server, "hi").id
    error_of(server.http.get(f"/v1/sessions/{id}"), 404)
    error_of(server.http.get(f"/v1/responses/{server.post('/v1/sessions')['id']}"), 404)


@pytest.mark.parametrize("id", ["", "x" * 600], ids=["empty", "long"])
def test_an_id_that_no_response_could_have_is_not_found(server, id):
    with pytest.raises(openai.NotFoundError, match="there is no response"):
        respond(server, "more", previous_response_id=id)


def test_only_the_latest_responses_are_kept(keyed):
    def store(count):
        options = {"max_output_tokens": 2, "extra_body": {"ignore_eos": True}}
        ids = [respond(keyed, f"{n:04}", **options).id for n in range(count)]
        return ids, keyed.get("/v1/stats")["resident_sessions"]

    (_, sessions), (ids, later) = store(15), store(30)
    assert later <= sessions
    assert [keyed.http.get(f"/v1/responses/{id}").is_success for id in ids] == [0] * 20 + [1] * 10
    with pytest.raises(openai.NotFoundError, match="older than the latest 10"):
        respond(keyed, "more", previous_response_id=ids[19])


def test_memory_and_disk_level_off_as_responses_are_stored(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr("tenuto.store.store.GC_BYTES", 2**18)
    size, count = 40_000, 200

    def disk_bytes():
        total = 0
        for folder, _, names in os.walk(tmp_path):
            for name in names:
                with suppress(FileNotFoundError):  # It has just been collected.
                    total += Path(folder, name).stat().st_size
        return total

    async def main():
        async with tenuto.AsyncEngine(tiny_model, memory=4 * size) as engine:
            store = ResponseStore(engine, 10)
            for number in range(count):
                async with await store.working_copy("", None) as session:
                    await store.keep("", session, {"id": str(number), "text": "x" * size})
                if number % 50 == 49:
                    assert (await engine.stats()).resident_sessions <= 4
                    assert size < disk_bytes() < 50 * size
            assert (await store.read("", str(count - 10)))["id"] == str(count - 10)
            with pytest.raises(tenuto.NotFound, match="older than the latest 10"):
                await store.working_copy("", str(count - 11))

    asyncio.run(main())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("background", True),
        ("context_management", [{"type": "summary"}]),
        ("prompt_cache_options", {"prewarm": True}),
        ("input", [{"type": "item_reference", "id": "x"}]),
        ("reasoning", {"effort": "extreme"}),
        ("tools", [{"type": "web_search"}]),
        ("tools", [{"type": "local_shell"}]),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(server, name, value):
    answer = server.http.post("/v1/responses", json={"input": "hi", name: value})
    assert name in error_of(answer, 400)["message"]


def test_a_custom_tool_is_a_function_of_one_text_to_the_model(server):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    tools, text = [{"type": "custom", "name": "patch", "format": grammar}], '+ "é"\n'
    written = json.dumps({"name": "patch", "arguments": {"input": text}}, ensure_ascii=False)
    server.direct(say=f"<tool_call>\n{written}\n</tool_call>")
    choice = {"type": "custom", "name": "patch"}
    *events, last = respond(server, "Fix it", tools=tools, tool_choice=choice, stream=True)
    [call] = last.response.output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", text)
    assert [each.input for each in events if each.type.endswith("call_input.done")] == [text]

    result = [{"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done"}]
    count = server.client.responses.input_tokens.count
    kept = count(input=result, tools=tools, previous_response_id=last.response.id)
    assert count(input=[*user("Fix it"), call.to_dict(), *result], tools=tools) == kept


def test_an_agents_hints_hosted_tools_and_namespaces_are_taken(server):
    function = {"type": "function", **WEATHER["function"]}
    tools = [{"type": "web_search"}, {"type": "namespace", "name": "met", "tools": [function]}]
    hints = {
        "text": {"verbosity": "low"},
        "truncation": "auto",
        "max_tool_calls": 1,
        "extra_body": {"client_metadata": {"thread_id": "as Codex sends it"}},
        "context_management": [{"type": "compaction"}],
        "reasoning": {"effort": "low", "summary": "auto"},
    }
    tools[1]["description"] = "Forecasts"
    server.direct(say=CALL.replace("weather", "met.weather"))
    create = server.client.responses.with_raw_response.create
    answer = create(model="tiny", input="Weather?", tools=tools, **hints).http_response.json()
    (call,) = answer["output"]
    assert (call["namespace"], call["name"], len(answer["tools"])) == ("met", "weather", 1)

    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "Sun"}
    reference, count = (
        {"type": "item_reference", "id": call["id"]},
        server.client.responses.input_tokens.count,
    )
    counts = {
        count(input=[*user("Weather?"), call, result], tools=tools).input_tokens,
        count(input=[*user("Weather?"), reference, result], tools=tools).input_tokens,
        count(input=[result], previous_response_id=answer["id"], tools=tools).input_tokens,
    }
    options = {"previous_response_id": answer["id"], "max_output_tokens": 1}
    later = server.post("/v1/responses", input=[result], tools=tools, **options)
    assert counts == {later["usage"]["input_tokens"]}

    listed = list(server.client.responses.input_items.list(later["id"], limit=2, order="asc"))
    assert [each.type for each in listed] == ["message", "function_call", "function_call_output"]
    with pytest.raises(openai.BadRequestError, match="has finished"):
        server.client.responses.cancel(later["id"])
