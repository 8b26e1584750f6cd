"""A model that thinks, through each protocol's stock client."""

import pytest

from tests.serve.support import CALL, WEATHER, PuppetServer, events, user
from tests.serve.test_anthropic import ask, prompt_tokens
from tests.tiny_models import tiny_llama

TEMPLATE = """\
{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>
{{ m.reasoning_content }}
</think>

{% endif %}{{ m.content }}<|im_end|>
{% endfor %}{{ note }}<|im_start|>assistant
{% if enable_thinking is false %}<think>

</think>

{% endif %}"""
THOUGHT, THINKS = "Hm, é.", "<think>\nHm, é.\n</think>\n\n"
CLOSED = len("<think>\n\n</think>\n\n")


@pytest.fixture(scope="module")
def thinking(tmp_path_factory):
    folder = tiny_llama(tmp_path_factory.mktemp("thinking") / "tiny", max_position_embeddings=4096)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with PuppetServer(folder, "--memory", "64MiB") as server:
        yield server


def test_a_chat_completion_has_its_thought_apart_and_takes_it_back(thinking):
    thinking.direct(say=THINKS + "Yes.")
    first = thinking.chat("Hi", max_tokens=99)
    message = first.choices[0].message
    assert (message.reasoning_content, message.content) == (THOUGHT, "Yes.")
    second = thinking.chat([*user("Hi"), message, *user("So?")])
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1

    thinking.direct(say=THINKS + "Yes.")
    stream = thinking.client.chat.completions.stream
    with stream(model="tiny", messages=user("Hi"), logprobs=True) as chunks:
        choice = chunks.get_final_completion().choices[0]
    assert (choice.message.reasoning_content, choice.message.content) == (THOUGHT, "Yes.")
    assert len(choice.logprobs.content) == first.usage.completion_tokens


def test_effort_and_a_templates_variables_shape_the_prompt(thinking):
    def length(**options):
        return thinking.chat("Hi", max_tokens=1, **options).usage.prompt_tokens

    plain = length()
    assert length(reasoning_effort="none") == plain + CLOSED
    assert length(extra_body={"chat_template_kwargs": {"note": "abc"}}) == plain + 3
    count = thinking.client.responses.input_tokens.count
    assert count(input="Hi", reasoning={"effort": "none"}).input_tokens == plain + CLOSED


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("said", "kinds"),
    [
        ("Yes.", ["message"]),
        (CALL, ["function_call"]),
        (f"So.\n{CALL}", ["message", "function_call"]),
    ],
    ids=["text", "call", "both"],
)
def test_a_response_has_a_reasoning_item_that_can_be_sent_back(thinking, stream, said, kinds):
    responses = thinking.client.responses
    tools = [{"type": "function", "strict": False, **WEATHER["function"]}]
    request = {"model": "tiny", "input": "Hi", "tools": tools}
    thinking.direct(say=THINKS + said)
    if stream:
        with responses.stream(**request) as live:
            seen, response = list(live), live.get_final_response()
        deltas = [each.delta for each in seen if each.type == "response.reasoning_text.delta"]
        assert "".join(deltas) == THOUGHT
        steps = [(each.output_index, each.type) for each in seen if ".output_item." in each.type]
        assert steps == [
            (index, f"response.output_item.{step}")
            for index in range(len(kinds) + 1)
            for step in ("added", "done")
        ]
    else:
        response = responses.create(**request)
    assert [each.type for each in response.output] == ["reasoning", *kinds]
    assert response.output[0].content[0].text == THOUGHT
    assert response.usage.output_tokens_details.reasoning_tokens == len(THOUGHT.encode())

    count = responses.input_tokens.count
    chained = count(input="So?", previous_response_id=response.id, tools=tools)
    foreign = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "opaque"}
    assert (
        count(input=[*user("Hi"), *response.output, foreign, *user("So?")], tools=tools) == chained
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_message_has_a_thinking_block_only_if_it_was_asked_for(thinking, stream):
    options = {"thinking": {"type": "enabled", "budget_tokens": 1024}, "stream": stream}
    first = ask(thinking, user("Hi"), THINKS + "Yes.", **options)
    assert (first.content[0].thinking, first.content[1].text) == (THOUGHT, "Yes.")
    history = [*user("Hi"), {"role": "assistant", "content": first.content}, *user("So?")]
    second = ask(thinking, history, "No.", **options)
    assert second.usage.cache_read_input_tokens >= prompt_tokens(first) + len(THINKS)
    plain = ask(thinking, user("Hi"), "Yes.", stream=stream)
    assert ([each.type for each in plain.content], prompt_tokens(plain)) == (
        ["text"],
        prompt_tokens(first) + CLOSED,
    )


def test_a_sessions_turn_streams_its_thought(thinking):
    path = f"/v1/sessions/{thinking.post('/v1/sessions')['id']}"
    thinking.direct(say=THINKS + "Yes.")
    *pieces, last, _ = events(
        thinking.http.post(f"{path}/turns", json={"content": "Hi", "stream": True})
    )
    assert "".join(each.get("reasoning", "") for each in pieces) == THOUGHT
    assert last["reply"]["reasoning"] == thinking.get(path)["messages"][1]["reasoning_content"]


def test_an_edit_clears_the_thoughts_of_all_but_the_latest_turns(thinking):
    def count(*thoughts, **edit):
        messages = user("Hi")
        for thought in thoughts:
            blocks = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": "Yes."}]
            messages += [{"role": "assistant", "content": blocks}, *user("So?")]
        edits = {"edits": [{"type": "clear_thinking_20251015", **edit}]}
        return thinking.post(
            "/v1/messages/count_tokens", messages=messages, context_management=edits
        )

    two = {"type": "thinking_turns", "value": 2}
    assert count("a", "bb", "ccc") == count("", "", "ccc", keep="all")
    assert count("a", "bb", "ccc", keep=two) == count("", "bb", "ccc", keep="all")


def test_a_message_that_reaches_the_end_of_the_context_says_so(thinking):
    message = ask(thinking, user("x" * 4040), "y" * 99, max_tokens=99)
    assert message.stop_reason == "model_context_window_exceeded"
