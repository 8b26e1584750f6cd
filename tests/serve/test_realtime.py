"""/v1/realtime with a chat model that has no voice."""

import json

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.cluster.support import eventually
from tests.serve.call import calling, held, typed
from tests.serve.support import CALL, WEATHER, user

GREEDY = {"temperature": 0, "max_output_tokens": 8}
ENDLESS = {"max_output_tokens": 10_000, "ignore_eos": True, "logit_bias": {"70": 100}}


def text_of(response):
    return response.output[0].content[0].text


def as_chat(server, messages):
    return server.chat(messages, max_tokens=8).choices[0].message.content


@pytest.fixture(autouse=True)
def _forget_the_call(server):
    yield
    server.http.delete("/v1/sessions/call")


def test_a_typed_conversation_is_the_chat_of_the_same_messages(server):
    with calling(server.client) as call:
        assert call.settings.output_modalities == ["text"]
        call.update(instructions="Be brief.", **GREEDY)
        messages = [{"role": "system", "content": "Be brief."}]
        for question in ("Hello", "And then?"):
            call.write(question)
            response, messages = call.respond(), messages + user(question)
            deltas = [each.delta for each in call.of("response.output_text.delta")]
            assert "".join(deltas) == text_of(response) == as_chat(server, messages)
            messages.append({"role": "assistant", "content": text_of(response)})
        assert call.kinds == [
            "response.created",
            "response.output_item.added",
            "conversation.item.added",
            "response.content_part.added",
            "response.output_text.delta",
            "response.output_text.done",
            "response.content_part.done",
            "response.output_item.done",
            "conversation.item.done",
            "response.done",
        ]
        assert response.status_details.reason == "max_output_tokens"
        assert response.usage.output_tokens == 8
        assert response.usage.input_token_details.cached_tokens > 0


def test_the_model_may_speak_first_and_call_a_function(server):
    with calling(server.client, session="call") as call:
        call.update(instructions="Greet.", tools=[{"type": "function", **WEATHER["function"]}])
        server.direct(say="Hi.")
        assert text_of(call.respond()) == "Hi."
        call.write("Is it cold?")
        server.direct(say=CALL)
        call.connection.response.create()
        called = call.until("response.function_call_arguments.done")
        assert (called.name, json.loads(called.arguments)) == ("weather", {"city": "Oslo"})
        # Clients answer here, and do not wait for the response's end.
        server.direct(say="Yes.")
        call.send(
            "conversation.item.create",
            item={"type": "function_call_output", "call_id": called.call_id, "output": "-3"},
        )
        assert call.respond().output[0].type == "function_call"
        assert text_of(call.until("response.done").response) == "Yes."
        *_, asked, result, answer = server.get("/v1/sessions/call")["messages"]
    assert asked["tool_calls"][0]["id"] == result["tool_call_id"] == called.call_id
    assert (result["content"], answer["content"]) == ("-3", "Yes.")


def test_edits_reach_a_named_session_however_far_back_they_are(server):
    server.post("/v1/sessions", id="call", system="Before.")
    with calling(server.client, session="call") as call:
        first, said = call.write("first"), []
        for number in range(20):
            server.direct(say=f"a{number}")
            said.append(text_of(call.respond()))
        assert server.http.post("/v1/sessions/call/fork", json={"at": 0}).is_client_error
        call.write("second", previous_item_id=first)
        assert held(server) == ["Before.", "first", "second", *said]
        call.connection.conversation.item.delete(item_id=first)
        call.until("conversation.item.deleted")
        assert held(server) == ["Before.", "second", *said]

        server.post("/v1/sessions/call/turns", content="a rival", max_tokens=1)
        assert "another client" in call.respond().status_details.error.message
    assert "a rival" in held(server)


def test_a_cancel_keeps_what_was_sent_and_a_hang_up_too(server):
    server.direct(delay=0.005)
    with calling(server.client, session="call") as call:
        call.write("Go on.")
        call.connection.response.create(response=ENDLESS)
        sent = call.until("response.output_text.delta").delta
        call.send("response.create")
        assert call.until("error").error.code == "conversation_already_has_active_response"
        sent += "".join(each.delta for each in call.of("response.output_text.delta"))
        call.connection.response.cancel()
        response = call.until("response.done").response
        sent += "".join(each.delta for each in call.of("response.output_text.delta"))
        assert (response.status, response.status_details.reason) == (
            "cancelled",
            "client_cancelled",
        )
        assert held(server) == ["Go on.", sent] and text_of(response) == sent

        call.write("Again.")
        call.connection.response.create(response=ENDLESS)
        first = call.until("response.output_text.delta").delta
    eventually(lambda: len(held(server)) == 4)
    *_, again, answer = held(server)
    assert again == "Again." and answer.startswith(first)


def test_an_unnamed_conversation_leaves_nothing(server):
    before = server.wait_for(running=0)["resident_sessions"]
    with calling(server.client) as call:
        call.write("Go on.")
        call.connection.response.create(response=ENDLESS)
        call.until("response.output_text.delta")
    server.wait_for(running=0)
    eventually(lambda: server.get("/v1/stats")["resident_sessions"] <= before)


def test_a_client_that_reads_nothing_is_dropped(server):
    server.direct(delay=0.05, patience=0.3)
    url = f"{server.url.replace('http', 'ws')}/v1/realtime"
    with connect(url, proxy=None, max_queue=1, close_timeout=0) as socket:
        socket.send(json.dumps({"type": "conversation.item.create", "item": typed("Go on.")}))
        socket.send(json.dumps({"type": "response.create", "response": ENDLESS}))
        server.wait_for(running=1)
        echoed = json.dumps({"type": "session.update", "session": {"tracing": "x" * 2**20}})
        socket.send(echoed)
        for _ in range(40):
            socket.send(json.dumps({"type": "session.update", "session": {}}))
        server.wait_for(running=0)


def test_a_response_out_of_band_leaves_the_conversation_alone(server):
    with calling(server.client, session="call") as call:
        call.update(**GREEDY)
        id = call.write("Hello")
        aside = call.respond(conversation="none", metadata={"topic": "aside"})
        assert (text_of(aside), aside.metadata) == (as_chat(server, "Hello"), {"topic": "aside"})
        own = [typed("Other"), {"type": "item_reference", "id": id}]
        other = call.respond(conversation="none", input=own)
        assert text_of(other) == as_chat(server, user("Other") + user("Hello"))
        joined = call.respond(input=[typed("Other")])
        assert held(server) == ["Hello", text_of(joined)]


def test_a_full_context_drops_the_oldest_items_unless_that_would_not_help(server):
    with calling(server.client) as call:
        call.update(**GREEDY)
        oldest, _ = call.write("x" * 16_370), call.write("Hello")
        assert call.respond().status == "incomplete"
        assert [each.item_id for each in call.of("conversation.item.deleted")] == [oldest]
        call.write("x" * 16_380)
        assert call.respond().status_details.error.code == "context_length_exceeded"
        assert not call.of("conversation.item.deleted")


def test_room_is_made_before_an_answer_would_be_cut_short(server):
    with calling(server.client) as call:
        oldest = call.write("x" * 16_300)
        server.direct(say="Yes.")
        answer = call.respond().output[0].id
        call.write("Hello")
        call.write("")  # As a cough is. It must not take the question's place.
        server.direct(say="A long answer. " * 8)
        assert call.respond().status == "completed"
        assert [each.item_id for each in call.of("conversation.item.deleted")] == [oldest, answer]


def test_what_cannot_be_done_is_refused_by_name_and_changes_nothing(server):
    vad = {"input": {"turn_detection": {"type": "server_vad", "idle_timeout_ms": 9000}}}
    picture = {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}
    with calling(server.client) as call:
        call.update(tracing="auto", audio={"output": {"voice": "marin"}}, **GREEDY)
        id = call.write("Hello")
        for type, fields, cause in [
            ("session.update", {"session": {"audio": vad}}, "turn_detection.idle_timeout_ms"),
            ("session.update", {"session": {"prompt": {"id": "p"}}}, "session.prompt"),
            ("session.update", {"session": {"type": "transcription"}}, "session.type"),
            ("session.update", {"session": {"tools": [{"type": "mcp"}]}}, "tools[0]"),
            ("session.update", {"session": {"temperature": -1}}, "temperature"),
            ("response.create", {"response": {"output_modalities": ["audio"]}}, "--voice"),
            ("response.cancel", {}, "no response"),
            ("input_audio_buffer.append", {"audio": "AAAA"}, "--listen"),
            ("input_audio_buffer.commit", {}, "append audio"),
            ("output_audio_buffer.clear", {}, "output_audio_buffer.clear"),
            ("conversation.item.create", {"item": picture}, "must be text"),
            ("conversation.item.create", {"item": {"type": "function_call"}}, "needs name"),
            ("conversation.item.create", {"item": typed("a") | {"id": id}}, "already"),
            ("conversation.item.create", {"item": typed("a"), "previous_item_id": "x"}, "no item"),
            ("conversation.item.truncate", {"item_id": id, "audio_end_ms": 0}, "spoken"),
        ]:
            assert cause in call.refused(type, **fields).message
        for frame, cause in [("{", "not JSON"), ("[]", "object"), (" " * 2**23 + "{}", "8 MiB")]:
            call.connection.send_raw(frame)
            assert cause in call.until("error").error.message
        assert text_of(call.respond()) == as_chat(server, "Hello")


def refusal(server, query="", **options):
    with pytest.raises(InvalidStatus) as refused:
        connect(f"{server.url.replace('http', 'ws')}/v1/realtime{query}", proxy=None, **options)
    response = refused.value.response
    return response.status_code, json.loads(response.body)["error"]["code"]


def test_the_handshake_checks_the_site_the_model_and_the_protocol(server):
    assert refusal(server, origin="https://other.example") == (403, "forbidden_origin")
    assert refusal(server, "?model=absent") == (404, "model_not_found")
    assert refusal(server, additional_headers={"OpenAI-Beta": "realtime=v1"})[0] == 400
    with calling(server.client, model="poet") as call:
        call.write("Hello")
        by_poet = server.client.responses.create(model="poet", input="Hello", **GREEDY)
        assert text_of(call.respond(**GREEDY)) == by_poet.output_text != as_chat(server, "Hello")


def test_tenants_are_apart_and_connections_are_limited(keyed):
    assert refusal(keyed) == (401, "invalid_api_key")
    bob, url = keyed.client_for("bob-key"), f"{keyed.url.replace('http', 'ws')}/v1/realtime"
    as_browser = {"subprotocols": ["realtime", "openai-insecure-api-key.ada-key"]}
    with (
        calling(keyed.client, session="call") as ada,
        calling(bob, session="call") as other,
        calling(bob),
        connect(url, proxy=None, **as_browser) as page,
    ):
        assert page.subprotocol == "realtime"
        assert refusal(keyed, **as_browser) == (429, "queue_full")
        for call, text in ((ada, "Ada's"), (other, "Bob's")):
            call.write(text)
            call.respond(**GREEDY)
        assert held(keyed)[::2] == ["Ada's"]
    for key in ("ada-key", "bob-key"):
        keyed.http.delete("/v1/sessions/call", headers={"Authorization": f"Bearer {key}"})
