"""Tools, formats and keys in the library, which every route builds on."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

import tenuto
from tenuto.models.chat.dialects.calls import CallParser
from tenuto.models.chat.dialects.families import dialect_of
from tenuto.models.chat.state import KEPT_RECEIPTS
from tests.serve.puppet import Puppet
from tests.serve.support import CALL, WEATHER, user
from tests.tiny_models import CHATML, tiny_llama

NATIVE = """\
{% if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}
{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}{% for call in message.tool_calls %}CALL{% endfor %}<|im_end|>{% endfor %}
<|im_start|>assistant{{ "\\n" }}"""
OBJECT = '{"name": "{{ call.function.name }}", "KEY": {{ call.function.arguments | tojson }}}'
TAGS = f"<tool_call>\n{OBJECT.replace('KEY', 'arguments')}\n</tool_call>"
BARE_CALL = '{"name": "weather", "parameters": {"city": "Oslo"}}'
FAMILIES = {
    "no tools": (CHATML, [], CALL),
    "unknown syntax": (NATIVE.replace("CALL", "<fn={{ call.function.name }}>"), [], CALL),
    "tags": (NATIVE.replace("CALL", TAGS), [], CALL),
    "tags as tokens": (NATIVE.replace("CALL", TAGS), ["<tool_call>", "</tool_call>"], CALL),
    "bare": (NATIVE.replace("CALL", OBJECT.replace("KEY", "parameters")), [], BARE_CALL),
}
STRICT = WEATHER | {"function": WEATHER["function"] | {"strict": True}}
CITIES = ('{"city": "Paris"}', '{"city": "Oslo"}')


def engine_with(folder, template=CHATML, added_tokens=()):
    tiny_llama(folder, vocab_size=264)
    (folder / "chat_template.jinja").write_text(template)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(list(added_tokens))
    tokenizer.save(str(folder / "tokenizer.json"))
    engine = tenuto.Engine(folder, memory="64MiB")
    engine.model.decoder = Puppet(engine.model)
    return engine


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    template, added_tokens, call = FAMILIES[request.param]
    with engine_with(tmp_path_factory.mktemp("family"), template, added_tokens) as engine:
        yield engine, call, request.param not in ("no tools", "unknown syntax")


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with engine_with(tmp_path_factory.mktemp("plain")) as engine:
        yield engine


def say(engine, text, **options):
    engine.model.decoder.direct(say=text)
    try:
        return engine.session().send("hi", **{"max_tokens": 300, "temperature": 0} | options)
    finally:
        engine.model.decoder.direct()


def arguments(reply):
    return [call["function"]["arguments"] for call in reply.tool_calls]


def test_a_call_and_its_result_go_back_into_the_prompt_as_they_were_said(family):
    engine, call, is_native = family
    chat = engine.session(tools=[WEATHER])
    engine.model.decoder.direct(say=call)
    with chat.stream("Weather?") as stream:
        assert list(stream) == []
    reply = stream.reply
    assert (reply.finish_reason, arguments(reply)) == ("tool_calls", [CITIES[1]])

    result = {"role": "tool", "tool_call_id": reply.tool_calls[0]["id"], "content": "Hail"}
    usage = chat.send(messages=[result], max_tokens=1).usage
    assert usage.cached_tokens >= reply.usage.prompt_tokens + reply.usage.completion_tokens - 1
    prompt = engine.model.template.render(chat.messages, [WEATHER])
    assert all(text in prompt for text in ("The weather in a city", call, "Hail"))
    assert ("<|im_start|>tools" in prompt) == is_native


@pytest.mark.parametrize("seed", range(3))
def test_a_forced_call_fits_its_schema_whatever_the_model_wants(family, seed):
    other = {"type": "function", "function": {"name": "time"}}
    for name, expected in (("weather", CITIES), ("time", ["{}"])):
        choice = {"type": "function", "function": {"name": name}}
        reply = (
            family[0].session().send("hi", tools=[other, WEATHER], tool_choice=choice, seed=seed)
        )
        assert (reply.text, reply.tool_calls[0]["function"]["name"]) == ("", name)
        assert arguments(reply)[0] in expected


def test_a_strict_tool_leaves_text_free_but_binds_a_call(family):
    engine, call, _ = family
    assert say(engine, "Just <text> {too}", tools=[STRICT]).text == "Just <text> {too}"
    wrong = "So: " + call.replace("Oslo", "Rome")
    assert arguments(say(engine, wrong, tools=[WEATHER])) == ['{"city": "Rome"}']
    reply = say(engine, wrong, tools=[STRICT], parallel_tool_calls=False)
    assert reply.text == "So: " and arguments(reply)[0] in CITIES


def test_with_tools_and_a_format_the_reply_is_one_or_the_other(family):
    engine, call, _ = family
    both = {"tools": [WEATHER], "response_format": {"type": "json_object"}}
    assert arguments(say(engine, call, **both)) == [CITIES[1]]
    for answer in ('{"name": "Ada"}', '{"names": 2}', '{"name": "weather", "p": 1}'):
        assert say(engine, answer, **both).text == answer


@pytest.mark.parametrize(
    "text",
    [CALL[:-20], CALL.replace("weather", "other"), CALL.replace('"Oslo"', "NaN"), "a <tool_c"],
)
def test_what_is_not_a_whole_call_of_a_known_tool_stays_text(engine, text):
    reply = say(engine, text, tools=[WEATHER])
    assert (reply.text, reply.tool_calls, reply.finish_reason) == (text, [], "stop")


def test_calls_can_be_turned_off_or_limited_to_one(engine):
    assert say(engine, CALL, tools=[WEATHER], tool_choice="none").text == CALL
    assert len(say(engine, CALL * 2, tools=[WEATHER]).tool_calls) == 2
    assert len(say(engine, CALL * 2, tools=[WEATHER], parallel_tool_calls=False).tool_calls) == 1


@given(st.lists(st.sampled_from([CALL, "<", "<tool_call>", "a", "\n", "{"])), st.integers(1, 9))
def test_calls_are_read_the_same_however_the_text_is_cut(parts, size):
    def read(pieces):
        reader = CallParser(dialect_of("", None), [WEATHER], str)
        return "".join(map(reader.push, pieces)) + reader.flush(), reader.calls

    text = "".join(parts)
    rest, calls = read(text[at : at + size] for at in range(0, len(text), size))
    assert (rest, calls) == read([text])
    assert len(calls) == parts.count(CALL)


def test_tools_reach_a_model_whose_template_drops_system_messages(tmp_path):
    deaf = CHATML.replace("in messages", "in messages if message.role != 'system'")
    with engine_with(tmp_path, deaf) as engine:
        chat = engine.session(tools=[WEATHER])
        chat.send("hi", max_tokens=1)
        assert "The weather in a city" in engine.model.tokenizer.decode(chat.token_ids)


def test_a_formatted_reply_fits_its_schema_and_ignores_the_batch(engine):
    schema = {"type": "array", "items": {"type": "integer", "minimum": 3, "maximum": 99}}
    schema |= {"minItems": 2, "maxItems": 4}
    options = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    turns = [(engine.session(), "hi", {"seed": seed, "top_k": 200}) for seed in range(8)]
    replies = engine.send_all(turns, **options)
    for numbers in (json.loads(reply.text) for reply in replies):
        assert 2 <= len(numbers) <= 4 and all(3 <= n <= 99 for n in numbers)
    alone = engine.session().send("hi", seed=5, top_k=200, **options)
    assert (alone.token_ids, alone.logprobs) == (replies[5].token_ids, replies[5].logprobs)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"tools": [WEATHER, WEATHER]}, "name of its own"),
        ({"tools": [WEATHER], "tool_choice": "required", "ignore_eos": True}, "ignore_eos"),
        ({"tools": [WEATHER], "tool_choice": WEATHER | {"function": {"name": "x"}}}, "names 'x'"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "needs an id"),
        ({"messages": [user("hi")[0] | {"function_call": {"name": "f"}}]}, "function_call"),
        ({"idempotency_key": ""}, "at least 1 character"),
    ],
)
def test_bad_options_are_refused_with_the_reason(engine, options, reason):
    with pytest.raises(tenuto.InvalidInput, match=reason):
        engine.session().send("hi", **options)


def test_only_the_latest_keys_are_kept_and_a_rewind_forgets_its_turns_key(engine):
    chat = engine.session()

    def send(key):
        return chat.send("", max_tokens=1, top_logprobs=2, idempotency_key=str(key))

    replies = [send(key) for key in range(KEPT_RECEIPTS + 1)]
    assert (send(1), chat.turns) == (replies[1], KEPT_RECEIPTS + 1)
    with pytest.raises(tenuto.Conflict, match="has run"):
        send(0)
    chat.rewind(1)
    send(KEPT_RECEIPTS)
    assert chat.turns == KEPT_RECEIPTS + 1
