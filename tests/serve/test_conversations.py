import openai
import pytest

from tests.serve.support import CALL, CONTEXT, WEATHER, data_url, error_of, picture, user
from tests.serve.test_responses import TOOL, assert_continues_as, respond

THOUGHT = {
    "type": "reasoning",
    "summary": [],
    "content": [{"type": "reasoning_text", "text": "Hm"}],
}


def assistant(text):
    return [{"role": "assistant", "content": text}]


def call(id):
    return {"type": "function_call", "call_id": id, "name": "weather", "arguments": "{}"}


def items_of(server, id):
    return list(server.client.conversations.items.list(id, order="asc", limit=2))


def texts_of(server, id):
    return [each.content[0].text for each in items_of(server, id)]


def test_a_conversation_is_made_read_updated_and_deleted(server):
    conversations = server.client.conversations
    made = conversations.create(items=user("Hi"), metadata={"topic": "rivers"})
    assert conversations.retrieve(made.id) == made and made.metadata == {"topic": "rivers"}
    updated = conversations.update(made.id, metadata={"topic": "seas"})
    assert (updated.metadata, updated.created_at) == ({"topic": "seas"}, made.created_at)
    assert conversations.update(made.id, metadata=None).metadata == {}
    assert texts_of(server, made.id) == ["Hi"]
    assert conversations.delete(made.id).deleted
    with pytest.raises(openai.NotFoundError, match=made.id):
        respond(server, "Hi", conversation=made.id, stream=True)


def test_a_response_reads_its_conversation_and_adds_to_it(server):
    id = server.client.conversations.create(items=user("I am Ada.")).id
    server.direct(say=f"Wait{CALL}")
    first = respond(server, "Weather?", conversation=id, tools=[TOOL], instructions="Be brief.")
    text, made = first.output
    assert [each.id for each in items_of(server, id)[2:]] == [text.id, made.id]
    assert server.client.responses.retrieve(first.id).conversation.id == id

    function = {"name": made.name, "arguments": made.arguments}
    messages = [
        *user("I am Ada."),
        *user("Weather?"),
        {"role": "assistant", "content": "Wait", "tool_calls": [{"id": "a", "function": function}]},
        {"role": "tool", "tool_call_id": "a", "content": "Snow"},
    ]
    output = [{"type": "function_call_output", "call_id": made.call_id, "output": "Snow"}]
    counted = server.client.responses.input_tokens.count(
        conversation=id, input=output, tools=[TOOL]
    )
    second = assert_continues_as(server, messages, output, [WEATHER], conversation={"id": id})
    assert counted.input_tokens == second.usage.input_tokens
    answered = server.client.responses.input_items.list(second.id, order="asc")
    assert [each.id for each in answered] == [each.id for each in items_of(server, id)[:-1]]
    with pytest.raises(openai.BadRequestError, match=id):
        respond(server, "On", previous_response_id=second.id)
    with pytest.raises(openai.BadRequestError, match="either conversation or"):
        respond(server, "On", previous_response_id=second.id, conversation=id)


def test_a_conversation_is_a_session_and_a_session_a_conversation(server):
    id = server.client.conversations.create().id
    server.direct(say=["One", "Two", "Three"])
    first = respond(server, "First", conversation=id)
    second = server.post(f"/v1/sessions/{id}/turns", content="Second")
    assert second["usage"]["cached_tokens"] >= first.usage.total_tokens - 1
    twin = server.post(f"/v1/sessions/{id}/fork", id=f"twin of/{id}")["id"]
    respond(server, "Third", conversation=twin, store=False)
    server.post(f"/v1/sessions/{id}/rewind", to=1)
    assert texts_of(server, id) == ["First", "One"]
    assert texts_of(server, twin) == ["First", "One", "Second", "Two", "Third", "Three"]


def test_items_that_come_one_by_one_make_one_reply_and_go_one_by_one(server):
    items, id = server.client.conversations.items, server.client.conversations.create().id
    given = [*user("Hi"), THOUGHT, *assistant("Wait"), call("a"), call("b")]
    steps = server.get("/v1/stats")["computed"]
    added = [item for each in given for item in items.create(id, items=[each]).data]
    assert server.get("/v1/stats")["computed"] == steps
    assert items_of(server, id) == added and len(added) == len(given)
    assert len(server.get(f"/v1/sessions/{id}")["messages"]) == 2
    for index in (3, 2, 0, 0, 0):
        gone = added.pop(index)
        assert items.retrieve(gone.id, conversation_id=id) == gone
        items.delete(gone.id, conversation_id=id)
        assert items_of(server, id) == added
    with pytest.raises(openai.NotFoundError, match=gone.id):
        items.delete(gone.id, conversation_id=id)


def test_a_deleted_item_leaves_the_prompt_and_renames_no_other(server):
    messages = (user("Yes") + assistant("No")) * 20
    id = server.post("/v1/sessions", messages=messages)["id"]
    server.direct(say="No")
    respond(server, "Yes", conversation=id)
    ids = [each.id for each in items_of(server, id)]
    for _ in range(2):
        server.client.conversations.items.delete(ids.pop(10), conversation_id=id)
    assert [each.id for each in items_of(server, id)] == ids and len(set(ids)) == 40
    assert_continues_as(server, messages + user("So?"), "So?", conversation=id)


def test_an_image_among_the_items_is_seen(seeing):
    items = user([{"type": "input_image", "image_url": data_url(picture("red")), "detail": "low"}])
    items += assistant("Red.")
    id = seeing.client.conversations.create(items=items).id
    kept = respond(seeing, "Sure?", conversation=id, max_output_tokens=6)
    whole = respond(seeing, items + user("Sure?"), max_output_tokens=6)
    assert (kept.output_text, kept.usage.total_tokens) == (
        whole.output_text,
        whole.usage.total_tokens,
    )


def test_a_listed_image_can_be_sent_again_while_its_owner_has_it(seeing):
    """As the Agents SDK's sessions do."""
    client, options = seeing.client, {"max_output_tokens": 4, "top_logprobs": 1}
    items = user([{"type": "input_image", "image_url": data_url(picture("blue"))}])
    first, id = respond(seeing, items, **options), client.conversations.create(items=items).id
    for listed in (client.responses.input_items.list(first.id), items_of(seeing, id)):
        again = [each.to_dict() for each in listed]
        # With a new salt, nothing comes from the cache.
        salt = {"cache_salt": again[0]["id"]}
        second = respond(seeing, again, extra_body=salt, **options)
        assert second.output[0].content == first.output[0].content
    copy = client.conversations.create(items=again).id
    client.conversations.delete(id)
    with pytest.raises(openai.BadRequestError, match="no image has the file_id"):
        respond(seeing, again)
    assert respond(seeing, [], conversation=copy, **options).output_text == first.output_text


def test_a_conversation_may_hold_more_images_than_a_prompt_can(seeing):
    [model] = seeing.get("/v1/models")["data"]
    items = user([{"type": "input_image", "image_url": data_url(picture("red"))}])
    id = seeing.client.conversations.create(items=items + assistant("Red.")).id
    listed = [each.to_dict() for each in items_of(seeing, id)]
    seeing.client.conversations.items.create(id, items=listed * 500)
    response = respond(seeing, "So?", conversation=id, truncation="auto", max_output_tokens=1)
    assert response.usage.input_tokens < model["max_model_len"]


def test_a_failure_adds_nothing_and_a_tenant_sees_only_its_own(keyed):
    before = keyed.get("/v1/sessions?limit=1000")["data"]
    bad = {"items": [*user("Hi"), {"type": "computer_call"}]}
    refusal = error_of(keyed.http.post("/v1/conversations", json=bad), 400)
    assert "items[1] (type 'computer_call')" in refusal["message"]
    assert len(keyed.get("/v1/sessions?limit=1000")["data"]) == len(before)

    id = keyed.client.conversations.create(items=user("Mine")).id
    with pytest.raises(openai.BadRequestError, match="too long"):
        respond(keyed, "x" * CONTEXT, conversation=id)
    bob = keyed.client_for("bob-key")
    for attempt in (bob.conversations.items.list, bob.conversations.delete):
        with pytest.raises(openai.NotFoundError):
            attempt(id)
    with pytest.raises(openai.NotFoundError):
        bob.responses.create(input="Whose?", conversation=id)
    assert texts_of(keyed, id) == ["Mine"]
    for file_id in ("file-abc", f"conversations/{id}/{'0' * 64}"):
        with pytest.raises(openai.BadRequestError, match="no image has the file_id"):
            respond(keyed, user([{"type": "input_image", "file_id": file_id}]))
    keyed.client.conversations.delete(id)


def test_truncation_leaves_the_oldest_items_out_of_the_prompt_alone(server):
    old = user("x" * 6 * CONTEXT) + assistant("Long.")
    id = server.client.conversations.create(items=old + user("Hi") + assistant("Hello")).id
    with pytest.raises(openai.BadRequestError, match="too long"):
        respond(server, "So?", conversation=id)
    recent = user("Hi") + assistant("Hello") + user("So?")
    assert_continues_as(server, recent, "So?", conversation=id, truncation="auto")
    assert len(items_of(server, id)) == 6

    compaction = [{"type": "compaction", "compact_threshold": 40}]
    last = assert_continues_as(server, recent[2:], recent, context_management=compaction)
    assert last.truncation == "auto"
