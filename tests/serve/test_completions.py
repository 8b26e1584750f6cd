import json
import math
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.serve.support import CALL, CONTEXT, WEATHER, error_of, user

PATH = "/v1/chat/completions"
ON = {"ignore_eos": True}


def text_of(completion):
    return completion.choices[0].message.content


def pieces(stream):
    return [c.choices[0].delta.content for c in stream if c.choices and c.choices[0].delta.content]


def cached(completion):
    return completion.usage.prompt_tokens_details.cached_tokens


def bits(completion):
    return text_of(completion), [each.logprob for each in completion.choices[0].logprobs.content]


def test_the_model_is_listed_under_its_folders_name(server):
    assert next(iter(server.client.models.list())).id == "tiny"
    assert server.client.models.retrieve("tiny").id == server.chat("hi").model
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("other")


def test_a_greedy_reply_is_the_same_alone_in_a_crowd_cached_cold_and_streamed(server):
    def ask(salt, text="The same question. " * 9, **options):
        extra = ON | {"cache_salt": salt}
        return server.chat(text, logprobs=True, max_tokens=24, extra_body=extra, **options)

    cold, warm = ask("alone"), ask("alone")
    assert (cached(cold), cached(warm)) == (0, cold.usage.prompt_tokens - 1)

    server.direct(hold=True)
    with ThreadPoolExecutor(33) as pool:
        others = [pool.submit(ask, "crowd", "x" * 7 * size) for size in range(1, 33)]
        among = pool.submit(ask, "among")
        while (stats := server.get("/v1/stats"))["running"] + stats["queued"] < 33:
            assert not among.done()
        server.direct()
    assert all(other.result().usage.completion_tokens == 24 for other in others)

    choices = [chunk.choices[0] for chunk in ask("streamed", stream=True)]
    text = "".join(choice.delta.content or "" for choice in choices)
    scores = [each.logprob for c in choices if c.logprobs for each in c.logprobs.content]
    assert bits(cold) == bits(warm) == bits(among.result()) == (text, scores)


def test_a_conversation_sent_back_reuses_its_prefix(server):
    server.direct(say="Hello there")
    first = server.chat("A conversation that goes on")
    second = server.chat(
        [*user("A conversation that goes on"), first.choices[0].message, *user("?")]
    )
    assert cached(second) >= first.usage.total_tokens - 1


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
def test_either_cap_ends_the_reply_with_the_same_usage_streamed_or_not(server, name):
    def ask(salt, **options):
        extra = ON | {"cache_salt": name + salt}
        return server.chat("Count", **{"max_tokens": None, name: 5}, extra_body=extra, **options)

    whole = ask("whole")
    *_, ending, last = ask("streamed", stream=True, stream_options={"include_usage": True})
    assert whole.usage == last.usage and whole.usage.completion_tokens == 5
    assert whole.choices[0].finish_reason == ending.choices[0].finish_reason == "length"


def test_developer_and_content_parts_make_the_same_prompt_as_plain_messages(server):
    roles = ["system", "user", "assistant", "user", "assistant"]
    plain = [{"role": role, "content": f"Said by the {role}"} for role in roles]
    parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in plain]
    expected = server.chat(plain, logprobs=True)
    for messages in (parts, [plain[0] | {"role": "developer"}, *plain[1:]]):
        reply = server.chat(messages, logprobs=True)
        assert bits(reply) == bits(expected)
        assert cached(reply) == expected.usage.prompt_tokens - 1


def test_null_fields_and_labels_change_nothing(server):
    nulls = dict.fromkeys(["n", "stop", "tools", "tool_choice", "stream", "audio", "logit_bias"])
    labels = {"user": "ada", "metadata": {"a": "b"}, "store": False, "modalities": ["text"]}
    labels |= {"verbosity": "medium", "prompt_cache_retention": "in_memory"}
    messages = [{"role": "user", "content": "hi", "name": None, "tool_calls": None}]
    assert text_of(server.chat(messages, extra_body=nulls | labels)) == text_of(server.chat("hi"))


def test_choices_share_one_prefill_and_follow_the_seed(server):
    options = {"n": 4, "temperature": 1, "seed": 3, "extra_body": ON | {"cache_salt": "choices"}}
    before = server.get("/v1/stats")["computed"]
    whole = server.chat("Many ways. " * 40, **options)
    assert server.get("/v1/stats")["computed"] - before < whole.usage.prompt_tokens + 4 * 13
    assert (whole.usage.completion_tokens, cached(whole)) == (48, 0)
    texts = [""] * 4
    for chunk in server.chat("Many ways. " * 40, stream=True, **options):
        texts[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert texts == [choice.message.content for choice in whole.choices]
    assert len(set(texts)) == 4


def test_bias_and_penalties_reach_the_sampler(server):
    assert text_of(server.chat("hi", logit_bias={"35": 100})) == "A" * 12
    plain = text_of(server.chat("hi", logit_bias={"35": 12}))
    penalised = text_of(server.chat("hi", logit_bias={"35": 12}, frequency_penalty=2))
    assert plain.count("A") > penalised.count("A") > 0


def test_logprobs_spell_out_each_token_and_its_rivals(server):
    reply = server.chat("hi", logprobs=True, top_logprobs=3, extra_body=ON)
    scores = reply.choices[0].logprobs.content
    assert len(scores) == 12
    for score in scores:
        rivals = [each.logprob for each in score.top_logprobs]
        assert rivals == sorted(rivals, reverse=True) and len(rivals) == 3
        assert (score.bytes, score.logprob) == (score.top_logprobs[0].bytes, rivals[0])
        assert sum(map(math.exp, rivals)) <= 1
    server.direct(say="é!")
    scores = server.chat("hi", logprobs=True).choices[0].logprobs.content
    assert b"".join(bytes(score.bytes) for score in scores).decode() == "é!<|im_end|>"


def test_a_character_of_many_tokens_is_streamed_whole(server):
    server.direct(say="a🎻b")
    assert pieces(server.chat("hi", stream=True)) == ["a", "🎻", "b"]


@pytest.mark.parametrize(("said", "sent"), [("one END two", "one "), ("one EN", "one EN")])
def test_no_part_of_a_stop_string_is_sent_but_a_near_match_is(server, said, sent):
    server.direct(say=said)
    assert "".join(pieces(server.chat("hi", stream=True, stop=["END"]))) == sent


def test_the_context_limit_is_exact_and_nothing_is_dropped(server):
    overhead = server.chat("x").usage.prompt_tokens - 1
    last = server.chat("x" * (CONTEXT - 1 - overhead), extra_body=ON)
    assert (last.usage.total_tokens, last.choices[0].finish_reason) == (CONTEXT, "length")
    for size in (CONTEXT, CONTEXT + 1):
        with pytest.raises(openai.BadRequestError, match=f"{size} tokens.*{CONTEXT}") as refused:
            server.chat("x" * (size - overhead), stream=True)
        assert refused.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("audio", {"voice": "alloy"}),
        ("best_of", 2),
        ("functions", [{"name": "f"}]),
        ("logit_bias", {"99999": 1}),
        ("max_completion_tokens", 0),
        ("max_tokens", "5"),
        ("messages", []),
        ("messages", [{"role": "wizard", "content": "hi"}]),
        ("messages", user([{"type": "image_url", "image_url": {"url": "data:,"}}])),
        ("modalities", ["audio"]),
        ("n", 129),
        ("reasoning_effort", "extreme"),
        ("add_generation_prompt", False),
        ("min_p", 2),
        ("stop_token_ids", [99999]),
        ("response_format", {"type": "yaml"}),
        ("response_format", {"type": "json_schema", "json_schema": {"schema": {"type": "cat"}}}),
        ("temperature", -1),
        ("tool_choice", "required"),
        ("tools", [{"type": "web_search"}]),
        ("top_logprobs", 2),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_an_option_that_cannot_be_honoured_is_refused_by_name(server, name, value, stream):
    body = {"messages": user("hi"), "stream": stream, name: value}
    assert name in error_of(server.http.post(PATH, json=body), 400)["message"]


def test_hints_are_accepted_and_change_nothing(server):
    hints = {
        "store": True,
        "verbosity": "low",
        "service_tier": "flex",
        "prediction": {"type": "content", "content": "Hi"},
        "prompt_cache_retention": "24h",
        "prompt_cache_options": {"mode": "implicit"},
        "extra_body": {"priority": 3},
        "reasoning_effort": "high",
    }
    assert server.chat("hi", **hints).choices == server.chat("hi").choices
    server.direct(say="Longer than twelve tokens.")
    assert server.chat("hi", max_tokens=-1).choices[0].finish_reason == "stop"


def test_vllms_options_reach_the_model(server):
    def answer(messages="hi", temperature=0, **options):
        return server.chat(messages, temperature=temperature, logprobs=True, extra_body=options)

    greedy = answer().choices[0].message.content
    assert answer(temperature=1, min_p=1).choices[0].message.content == greedy
    (token,) = server.post("/tokenize", prompt="x")["tokens"]
    ending = {"logit_bias": {token: 100}, "stop_token_ids": [token]}
    assert answer(**ending).usage.completion_tokens == 1
    assert answer(**ending, min_tokens=3).usage.completion_tokens == 4
    begun = [*user("hi"), {"role": "assistant", "content": "Well"}]
    continued = answer(begun, continue_final_message=True, add_generation_prompt=False)
    assert continued.usage.prompt_tokens == answer().usage.prompt_tokens + len("Well")


def test_allowed_tools_are_the_only_ones_offered(server):
    other = {"type": "function", "function": {"name": "other"}}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [WEATHER]}}
    options = {"max_tokens": 200}
    limited = server.chat("Weather?", tools=[other, WEATHER], tool_choice=choice, **options)
    alone = server.chat("Weather?", tools=[WEATHER], tool_choice="required", **options)
    assert limited.choices == alone.choices and limited.choices[0].message.tool_calls


def test_choices_open_in_order_whichever_speaks_first(server):
    (token,) = server.post("/tokenize", prompt="x")["tokens"]
    # A choice that draws this stop string has no text, and so ends before any other speaks.
    options = {"n": 8, "seed": 1, "max_tokens": 4, "logit_bias": {token: 5}, "stop": "x"}
    stream = server.client.chat.completions.stream
    with stream(model="tiny", messages=user("hi"), **options) as events:
        chunks = [each.chunk.choices[0] for each in events if each.type == "chunk"]
    assert [(each.index, each.delta.role) for each in chunks[:8]] == [
        (index, "assistant") for index in range(8)
    ]


def test_clients_can_learn_the_context_and_recognise_its_overflow(server):
    assert server.client.models.retrieve("tiny").max_model_len == CONTEXT
    assert server.get("/health") == {"status": "ok"}
    with pytest.raises(openai.BadRequestError, match="prompt is too long"):
        server.chat("x" * CONTEXT)


def test_a_tool_call_is_returned_and_can_be_sent_back_with_its_result(server):
    server.direct(say=CALL)
    first = server.chat("Weather?", tools=[WEATHER], max_tokens=200)
    choice = first.choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert (call.function.name, call.function.arguments) == ("weather", '{"city": "Oslo"}')

    def follow_up(result):
        answer = {"role": "tool", "tool_call_id": call.id, "content": result}
        return server.chat([*user("Weather?"), choice.message, answer], tools=[WEATHER])

    short, longer = follow_up("Sun"), follow_up("Sunny")
    assert cached(short) >= first.usage.total_tokens - 1
    assert longer.usage.prompt_tokens == short.usage.prompt_tokens + 2


def test_the_clients_stream_helper_assembles_text_and_parallel_calls(server):
    server.direct(say=f"Looking.{CALL}\n{CALL}")
    strict = WEATHER | {"function": WEATHER["function"] | {"strict": True}}
    stream = server.client.chat.completions.stream
    with stream(model="tiny", messages=user("Weather?"), tools=[strict]) as events:
        message = events.get_final_completion().choices[0].message
    assert message.content == "Looking."
    assert [json.loads(c.function.arguments) for c in message.tool_calls] == [{"city": "Oslo"}] * 2
    assert len({call.id for call in message.tool_calls}) == 2


def test_a_failure_in_mid_stream_is_raised_by_the_client(server):
    server.direct(say="abcdef", fail_after=3)
    heard = []
    with pytest.raises(openai.APIError, match="server's log"):
        for chunk in server.chat("hi", stream=True):
            heard.append(chunk.choices[0].delta.content)
    assert "".join(heard) == "abc"


def test_a_prediction_saves_steps_and_is_counted(server):
    def answer(**options):
        before = server.get("/v1/stats")["steps"]
        letters = dict.fromkeys(server.post("/tokenize", prompt="abcdefghijkl")["tokens"], 100)
        reply = server.chat(
            "hi", temperature=1, seed=1, max_tokens=60, logit_bias=letters, **options
        )
        return reply, server.get("/v1/stats")["steps"] - before

    server.direct(speculates=True)
    plain, steps = answer()
    text = plain.choices[0].message.content
    predicted, fewer = answer(prediction={"type": "content", "content": text[:40] + "!" * 20})
    assert predicted.choices == plain.choices
    details = predicted.usage.completion_tokens_details
    assert details.rejected_prediction_tokens > 0 and 25 < details.accepted_prediction_tokens < 50
    assert fewer < steps - 20
