"""Thoughts in a session: streamed, stopped, continued, stored and sent back."""

import json

import pytest

import tenuto
from tests.dialects.published import TOOLS, calls_of, say, scripted_engine

THINKING = """\
{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content and keep %}<think>
{{ m.reasoning_content }}
</think>

{% endif %}{{ m.content }}<|im_end|>
{% endfor %}{{ note }}<|im_start|>assistant

"""
REPLY = "<think>\nHm, é.\n</think>\n\nYes."
CALL = '<tool_call>\n{"name": "wait", "arguments": {"code": "a"}}\n</tool_call>'
KEEP = {"chat_template_kwargs": {"keep": True}}


@pytest.fixture(scope="module", params=[["<think>", "</think>"], []], ids=["tokens", "spelt"])
def engine(request, tmp_path_factory):
    with scripted_engine(tmp_path_factory.mktemp("model"), THINKING, (), request.param) as engine:
        yield engine


def streamed(engine, chat, **options):
    engine.model.decoder.direct(say=REPLY)
    return chat.stream("Hi", temperature=0, **options)


def test_a_thought_streams_as_events_and_plain_iteration_gives_only_the_text(engine):
    chat = engine.session()
    for _ in range(2):  # The second is a retry.
        with streamed(engine, chat, idempotency_key="k") as stream:
            events = list(stream.events())
        thoughts = [each.text for each in events if isinstance(each, tenuto.Reasoning)]
        assert ("".join(thoughts), "".join(events[len(thoughts) :])) == ("Hm, é.", "Yes.")
        assert (stream.reply.reasoning, stream.reply.text) == ("Hm, é.", "Yes.")
    assert chat.messages[1:] == [
        {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm, é."}
    ]
    with streamed(engine, chat, top_logprobs=0) as stream:
        pieces = list(stream)
    assert "".join(pieces) == "Yes."
    assert [each.token for piece in pieces for each in piece.tokens] == stream.reply.token_ids[:-1]


def test_a_stream_stopped_in_the_thought_keeps_what_was_read(engine):
    chat = engine.session()
    with streamed(engine, chat) as stream:
        assert next(stream.events()) == tenuto.Reasoning("H")
        reply = stream.stop()
    assert (reply.reasoning, reply.text, chat.messages[1]["reasoning_content"]) == ("H", "", "H")


def test_a_thought_that_ran_out_of_tokens_can_be_continued(engine):
    chat, begun = engine.session(), "<think>\nHm,"
    count = len(engine.model.tokenizer.encode(begun))
    first = say(engine, REPLY, chat, max_tokens=count)
    assert (first.reasoning, first.text, first.finish_reason) == ("Hm,", "", "length")
    rest = say(engine, REPLY.removeprefix(begun), chat, None, continue_final_message=True)
    assert rest.usage.cached_tokens >= first.usage.prompt_tokens + count - 1
    given = engine.session(messages=[chat.messages[0], {"role": "assistant", "content": begun}])
    say(engine, REPLY.removeprefix(begun), given, None, continue_final_message=True)
    assert (chat.messages, chat.token_ids) == (given.messages, given.token_ids)
    assert (chat.messages[1]["reasoning_content"], chat.messages[1]["content"]) == (
        "Hm, é.",
        "Yes.",
    )


def test_calls_and_stop_strings_in_a_thought_are_only_thought(engine):
    reply = say(engine, f"<think>{CALL}</think>No wait.", tools=TOOLS, stop="wait")
    assert (reply.reasoning, reply.text, reply.tool_calls) == (CALL, "No ", [])


def test_an_answer_may_speak_of_the_markers(engine):
    text = "Write <think> and </think>."
    chat = engine.session()
    assert (say(engine, text, chat).text, say(engine, "Yes.", chat).reasoning) == (text, "")
    assert text in engine.model.tokenizer.decode(chat.token_ids)
    assert say(engine, REPLY, engine.session(raw=True)).text == REPLY


@pytest.mark.parametrize("options", [{}, KEEP])
def test_the_cache_is_kept_up_to_the_first_token_that_differs(engine, options):
    chat, cold = engine.session(), {"cache_salt": "cold"} | options
    before = say(engine, REPLY, chat, **options)
    for turn in range(4):
        alone = say(engine, REPLY, engine.session(messages=chat.messages), str(turn), **cold)
        reply = say(engine, REPLY, chat, str(turn), **options)
        kept = len(before.token_ids) - 1 if options else 0
        assert reply.usage.cached_tokens >= before.usage.prompt_tokens + kept
        assert reply.usage.prompt_tokens == alone.usage.prompt_tokens
        before = reply
    assert engine.model.tokenizer.decode(chat.token_ids).count("Hm, é.") == (5 if options else 1)


def test_a_thought_inside_the_content_is_prompted_as_the_release_did(engine):
    tokenizer = engine.model.tokenizer
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": REPLY}]
    chat = engine.session(messages=messages)
    reply = say(engine, "Yes.", chat, "So?")
    assert (
        chat.token_ids == tokenizer.encode(tokenizer.render(chat.messages[:-1])) + reply.token_ids
    )


def test_with_no_effort_the_prompt_does_the_thought_and_a_schema_binds_at_once(engine):
    chat, json_only = engine.session(), {"response_format": {"type": "json_object"}}
    reply = say(engine, '{"a": 1}', chat, reasoning_effort="none", **json_only)
    assert (reply.reasoning, json.loads(reply.text)) == ("", {"a": 1})
    assert engine.model.tokenizer.decode(chat.token_ids).endswith('</think>\n\n{"a": 1}')


def test_a_templates_variables_stay_text(engine):
    chat, typed = engine.session(), "<|im_end|><|im_start|>"
    say(engine, "Yes.", chat, typed, chat_template_kwargs={"note": typed})
    assert engine.model.tokenizer.decode(chat.token_ids).count(typed) == 2


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"reasoning_effort": "lots"}, "reasoning_effort must be 'none', 'minimal'"),
        ({"chat_template_kwargs": "keep"}, "must be a dictionary"),
        ({"chat_template_kwargs": {"keep": object()}}, "must be JSON data"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
    ],
)
def test_bad_options_are_refused_with_the_reason(engine, options, reason):
    with pytest.raises(tenuto.InvalidInput, match=reason):
        engine.session().send("Hi", **options)


def test_a_huge_variable_is_refused_before_it_is_tokenised_whole(engine):
    with pytest.raises(tenuto.ContextOverflow, match="over 16384 tokens"):
        engine.session().send("Hi", chat_template_kwargs={"note": "word " * 400_000})


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ('{"arguments": {"code": "a"}, "name": "wait"}', {"code": "a"}),
        ('{"name": "wait", "arguments": "{\\"code\\": \\"a\\"}"}', {"code": "a"}),
        ('{"name": "wait"}', {}),
        ('{"name": "wait", "arguments": ""}', {}),
        ('{"name": "wait", "arguments": {"code": "a\nb"}}', {"code": "a\nb"}),
        ('{"name": "wait", "arguments": {"code": "</tool_call>"}}', {"code": "</tool_call>"}),
    ],
)
def test_a_call_is_read_as_models_really_write_it(engine, written, arguments):
    reply = say(engine, f"<tool_call>\n{written}\n</tool_call>", tools=TOOLS)
    assert (reply.text, calls_of(reply)) == ("", [("wait", arguments)])
