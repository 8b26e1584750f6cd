import pytest

import tenuto
from tenuto.serve.openai.logprobs import LogprobWriter
from tests.serve.support import CONTEXT, WEATHER, error_of, user

PROMPT = "Once upon é"


@pytest.fixture
def complete(server):
    usual = {"model": "tiny", "prompt": PROMPT, "temperature": 0, "max_tokens": 6}
    # The SDK's types leave out the nulls that OpenAI itself sends.
    client = server.client_for("unused", strict=False)
    return lambda **options: client.completions.create(**usual | options)


def test_text_or_its_tokens_go_on_as_a_raw_session_does(server, complete, tiny_folder):
    with tenuto.Engine(tiny_folder) as engine:
        reply = engine.session(raw=True).send(PROMPT, temperature=0, max_tokens=6)
    tokens = server.post("/tokenize", prompt=PROMPT)["tokens"]
    assert server.post("/detokenize", tokens=tokens) == {"prompt": PROMPT}
    for prompt in (PROMPT, tokens, [PROMPT], [tokens]):
        answer = complete(prompt=prompt, logprobs=0, extra_body={"return_token_ids": True})
        (choice,) = answer.choices
        assert (choice.text, choice.finish_reason) == (reply.text, "length")
        assert (choice.token_ids, choice.prompt_token_ids) == (reply.token_ids, tokens)
        assert choice.logprobs.token_logprobs == reply.logprobs
        assert answer.usage.total_tokens == len(tokens) + 6


def test_each_prompt_has_its_n_choices_in_order(complete):
    options = {"temperature": 1, "seed": 4, "n": 2}
    both = complete(prompt=["a", "bc"], **options)
    apart = [
        each.text for prompt in ("a", "bc") for each in complete(prompt=prompt, **options).choices
    ]
    assert [(each.index, each.text) for each in both.choices] == list(enumerate(apart))
    assert (len(set(apart)), both.usage.prompt_tokens) == (4, 3)


def test_an_echo_scores_a_prompt_as_its_tokens_were_scored_when_sampled(complete):
    (first,) = complete(logprobs=2, extra_body={"return_token_ids": True}).choices
    whole = first.prompt_token_ids + first.token_ids
    (echoed,) = complete(prompt=whole, echo=True, logprobs=2, max_tokens=0).choices
    scores = echoed.logprobs
    assert len(scores.tokens) == len(whole) and echoed.text.startswith(PROMPT)
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    assert scores.token_logprobs[-6:] == first.logprobs.token_logprobs
    assert scores.top_logprobs[-6:] == first.logprobs.top_logprobs
    assert scores.text_offset[9:13] == [9, 10, 10, 11]  # "é" is two tokens.
    assert complete(prompt="a", echo=True, logprobs=0, max_tokens=0).choices[0].text == "a"


def test_offsets_pass_over_an_opening_token_that_the_text_lacks():
    spelt = {1: b"<s>", 2: b" A", 3: b"b", 4: b" c"}
    writer = LogprobWriter(lambda tokens: spelt[tokens[0]])
    assert writer.in_columns([1, 2, 3], [4], [None] * 4, len("Ab"))["text_offset"] == [0, 0, 1, 2]


def test_a_stream_adds_up_to_the_whole(server, complete):
    def said(**options):
        server.direct(say=" a time. End")
        return complete(echo=True, stop="End", max_tokens=-1, **options)

    (whole,) = said().choices
    assert (whole.text, whole.finish_reason) == (f"{PROMPT} a time. ", "stop")
    assert "".join(each.choices[0].text for each in said(stream=True)) == whole.text
    server.direct()
    (whole,) = complete(echo=True, logprobs=1).choices
    chunks = [each.choices[0] for each in complete(echo=True, logprobs=1, stream=True)]
    scores = [score for each in chunks for score in each.logprobs.token_logprobs]
    assert (scores, chunks[-1].finish_reason) == (whole.logprobs.token_logprobs, "length")


def test_tokenize_gives_the_prompt_of_a_chat(server):
    found = server.post("/tokenize", messages=user("Hi"), tools=[WEATHER])
    assert found["count"] == server.chat("Hi", tools=[WEATHER]).usage.prompt_tokens
    assert found["max_model_len"] == CONTEXT
    text = server.post("/detokenize", tokens=found["tokens"])["prompt"]
    assert text.endswith("Hi<|im_end|>\n<|im_start|>assistant\n")


def test_a_text_past_the_context_is_tokenised_for_its_client_to_cut(server):
    text = "x" * 7 * CONTEXT
    tokens = server.post("/tokenize", prompt=text)["tokens"]
    assert server.post("/detokenize", tokens=tokens) == {"prompt": text}


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/completions", {"prompt": []}, "empty"),
        ("/v1/completions", {"prompt": [99999]}, "token ids"),
        ("/v1/completions", {"prompt": "a", "suffix": "b"}, "suffix"),
        ("/v1/completions", {"prompt": ["a"] * 300}, "queue"),
        ("/v1/completions", {"prompt": "a", "best_of": 2}, "best_of"),
        ("/tokenize", {"prompt": "x" * 2**21}, "too long"),
        ("/tokenize", {}, "prompt or messages"),
        ("/detokenize", {"tokens": [-1]}, "token ids"),
    ],
)
def test_bad_input_is_refused(server, path, body, cause):
    assert cause in error_of(server.http.post(path, json=body), 400)["message"]
