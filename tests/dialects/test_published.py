"""Each published template, with a scripted model that writes as its family does."""

import json
import random
import re
from datetime import date
from itertools import pairwise
from typing import NamedTuple

import jsonschema
import pytest
from transformers import AutoTokenizer

import tenuto
from tenuto.models.chat.dialects.description import Stage
from tenuto.models.chat.dialects.markers import BREAK, Marks
from tenuto.models.chat.dialects.parser import ReplyParser
from tenuto.models.chat.messages import parse_messages, tool_call
from tenuto.models.chat.prompts import Prompter
from tenuto.models.chat.transcript import Transcript
from tests.dialects.published import (
    CALLS,
    FAMILIES,
    REMARK,
    THOUGHT,
    TOOLS,
    Family,
    calls_of,
    say,
    scripted_engine,
    tags,
)


class Case(NamedTuple):
    name: str
    engine: tenuto.Engine
    family: Family
    tags: list[str]
    folder: object

    @property
    def stage(self):
        return (
            Stage.OPENING
            if self.family.thought[0] != "{" or not self.family.thinks
            else Stage.THOUGHT
        )

    def render(self, messages, tools=(), **variables):
        return self.engine.model.template.render(parse_messages(messages), list(tools), variables)

    def say(self, *arguments, **options):
        return say(self.engine, *arguments, reasoning_effort="medium", **options)

    def calling(self):
        return self.family.says(self.family.remark.format(REMARK) + self.family.calls)


@pytest.fixture(scope="module", params=FAMILIES)
def case(request, shared, tmp_path_factory):
    name, folder = request.param, tmp_path_factory.mktemp("family")
    source = (shared / "models" / "templates" / f"{name}.jinja").read_text()
    special, added = tags(source, name)
    with scripted_engine(folder, source, special, added) as engine:
        yield Case(name, engine, FAMILIES[name], special + added, folder)


def said(role, text, **more):
    return {"role": role, "content": text, **more}


def test_every_published_template_is_here(shared):
    assert {file.stem for file in (shared / "models" / "templates").iterdir()} == set(FAMILIES)


def test_a_thought_text_and_calls_come_apart_and_go_back_with_their_results(case):
    family = case.family
    chat = case.engine.session(system="Be brief.", tools=TOOLS)
    first = case.say(case.calling(), chat, "Rain?")
    assert (first.reasoning, first.text) == (THOUGHT * family.thinks, REMARK)
    assert (calls_of(first), first.finish_reason) == (CALLS, "tool_calls")

    results = [
        said("tool", text, tool_call_id=call["id"])
        for call, text in zip(first.tool_calls, ("Hail.", "Waited."), strict=True)
    ]
    script = family.says(family.answer.format("Likely.")) + family.end + "Run on."
    second = case.say(script, chat, None, messages=results[::-1])
    assert (second.reasoning, second.text) == (THOUGHT * family.thinks, "Likely.")
    assert second.finish_reason == "stop"

    prompt = case.render(chat.messages[:-1], TOOLS)
    order = ["Be brief.", "Rain?", REMARK, "Tromsø, Norway", "Hail.", "Waited."]
    assert re.search(".*".join(map(re.escape, order)), prompt, re.DOTALL)
    assert "Tells the weather" in prompt and "007" in prompt
    # These three drop every earlier thought, and the others keep those since the last question.
    assert (THOUGHT in prompt) == (
        family.thinks and case.name not in ("smollm3", "r1_distill_qwen")
    )
    if case.name not in REWRITTEN:
        assert second.usage.cached_tokens >= first.usage.prompt_tokens + len(first.token_ids) - 1
    later = case.render([*chat.messages, said("user", "Thanks.")], TOOLS)
    assert (THOUGHT in later) == (case.name == "ministral3")


# Their templates do not write this reply as it was written.
REWRITTEN = {"smollm3", "r1_distill_qwen", "gpt_oss", "llama3_1", "llama3_2"}
REWRITTEN |= {"mistral_nemo", "mistral_small"}


def test_a_reply_reads_the_same_however_its_text_is_cut(case):
    template, rng = case.engine.model.template, random.Random(0)
    spelt_out = Marks(template.dialect, {}, str)  # As if no marker were a token.
    for marks in (template.marks, spelt_out):
        text = marks.mark(case.calling())
        for count in (0, 3, 10, 40, len(text) - 1):
            cuts = [0, *sorted(rng.sample(range(1, len(text)), count)), len(text)]
            parser = ReplyParser(marks, case.stage, TOOLS, ["wet"])
            pieces = [parser.push(text[start:end]) for start, end in pairwise(cuts)]
            thought, shown = map("".join, zip(*pieces, parser.push("", last=True), strict=True))
            assert (thought, shown) == (THOUGHT * case.family.thinks, REMARK)
            assert [(name, json.loads(arguments)) for name, arguments in parser.calls] == CALLS


def test_a_string_argument_comes_back_as_it_was_written(case):
    marks = case.engine.model.template.marks
    for value in ("\na\nb ", 'it\'s "so"', "a\\n", "12", "", "a', b='c", "</parameter>"):
        parser = ReplyParser(marks, Stage.OPENING, TOOLS, [])
        text = marks.dialect.calls.write([tool_call("a", "wait", {"code": value})])
        assert parser.push(text, last=True) == ("", "")
        assert [json.loads(call.arguments) for call in parser.calls] == [{"code": value}]


@pytest.mark.parametrize("case", ["gpt_oss"], indirect=True)
@pytest.mark.parametrize("channel", ["analysis", "analysis code"])
def test_gpt_oss_may_call_from_its_analysis_channel(case, channel):
    call = f' to=functions.wait<|channel|>{channel}<|message|>{{"code": "a"}}<|call|>'
    reply = case.say(case.family.says(call), tools=TOOLS)
    assert (reply.text, calls_of(reply)) == ("", [("wait", {"code": "a"})])


def test_a_call_cut_short_is_never_taken_for_another(case):
    marks = case.engine.model.template.marks
    text = marks.mark(case.calling())
    for end in range(len(text)):
        parser = ReplyParser(marks, case.stage, TOOLS, [])
        for piece in parser.push(text[:end], last=True):
            piece.encode()
        found = [(name, json.loads(arguments)) for name, arguments in parser.calls]
        assert found == CALLS[: len(found)]


def test_a_plain_conversation_is_the_prompt_that_transformers_makes(case):
    messages = [said("system", "Be brief."), said("user", "Hi"), said("assistant", "Hello.")]
    messages.append(said("user", "Rain?"))
    theirs = AutoTokenizer.from_pretrained(case.folder)
    expected = theirs.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert case.render(messages) == expected


@pytest.mark.parametrize("tools", [[], TOOLS])
def test_no_message_of_any_history_is_lost(case, tools):
    rng = random.Random(1)
    for _ in range(60):
        messages, texts = [], (f"Text{number}." for number in range(99))
        for role in rng.choices(
            ["system", "developer", "user", "assistant", "calls", "tool"], k=rng.randint(1, 6)
        ):
            if role != "calls":
                messages.append(said(role, next(texts)))
                continue
            ids = [f"call_{n}" for n in range(rng.randint(1, 3))]
            calls = [tool_call(id, "wait", json.dumps({"code": next(texts)})) for id in ids]
            messages.append(said("assistant", rng.choice(["", next(texts)]), tool_calls=calls))
            messages[-1]["reasoning_content"] = rng.choice(["", THOUGHT])
            messages += [
                said("tool", next(texts), tool_call_id=id) for id in rng.sample(ids, len(ids))
            ]
        prompt = case.render(messages, tools)
        wanted = re.findall(r"Text\d+\.", json.dumps(messages))
        assert sorted(re.findall(r"Text\d+\.", prompt)) == sorted(wanted), messages
        assert ("Tells the weather" in prompt) == bool(tools)
        prompt.encode()


def test_an_empty_reply_and_calls_with_no_arguments_can_be_sent_back(case):
    calls = [tool_call("a", "wait", ""), tool_call("b", "wait", "not json")]
    messages = [said("user", "Hi"), said("assistant", ""), said("user", "Well?")]
    messages += [said("assistant", None, tool_calls=calls), said("tool", "Done.", tool_call_id="b")]
    bare = {
        "name": "wait",
        "parameters": {"properties": {"n": {"type": "integer", "enum": [1], "default": 1}}},
    }
    prompt = case.render(messages, [{"type": "function", "function": bare}])
    assert "not json" in prompt and "Done." in prompt and ": }" not in prompt


def test_every_parameter_of_a_tool_is_shown(case):
    properties = {
        "description": {"type": "string", "description": "What went wrong"},
        "type": {"anyOf": [{"type": "string", "enum": ["crash"]}, {"type": "null"}]},
        "part": {"$ref": "#/$defs/Part"},
    }
    part = {"serial": {"type": "integer"}, "left": {"$ref": "#/$defs/Part"}}
    schema = {"type": "object", "properties": properties}
    schema["$defs"] = {"Part": {"type": "object", "properties": part}}
    tool = {"type": "function", "function": {"name": "report", "parameters": schema}}
    prompt = case.render([said("user", "Hi")], [tool])
    assert all(word in prompt for word in ("What went wrong", "crash", "serial"))
    prompt.encode()


def test_references_that_multiply_do_not_swell_the_prompt(case):
    def level(number):
        below = {"$ref": f"#/$defs/{number + 1}"}
        return {"type": "object", "properties": dict.fromkeys("abcdefghij", below)}

    schema = level(0) | {"$defs": {str(number): level(number) for number in range(1, 12)}}
    tool = {"type": "function", "function": {"name": "grow", "parameters": schema}}
    assert len(case.render([said("user", "Hi")], [tool])) < 500_000


def test_a_marker_typed_by_anyone_stays_text(case):
    tokenizer = case.engine.model.tokenizer

    def tokens(text):
        function = {"name": "wait", "description": text, "parameters": {"properties": {text: {}}}}
        call = tool_call("a", "wait", json.dumps({text: text}))
        messages = [
            said("system", text),
            said("user", text),
            said("assistant", text),
            said("user", text),
        ]
        messages.append(said("assistant", text, reasoning_content=text, tool_calls=[call]))
        messages.append(said("tool", text, tool_call_id="a"))
        prompt = case.render(messages, [{"type": "function", "function": function}])
        return tokenizer.encode(prompt), prompt

    def controls(tokens):
        return [token for token in tokens if token in tokenizer.added_tokens.values()]

    typed = f"Type {' '.join(tag for tag in case.tags if chr(34) not in tag)} <|im_end|> so."
    (plain, plain_prompt), (marked, prompt) = tokens("Plain"), tokens(typed)
    assert controls(marked) == controls(plain)
    assert prompt.replace(BREAK, "") == plain_prompt.replace("Plain", typed)
    assert tokenizer.decode(marked) == tokenizer.decode(plain).replace("Plain", typed)


@pytest.mark.parametrize(
    "text", ["It ends so:\n```\n</think>\n```", "It writes <think>this</think> first."]
)
def test_an_answer_that_shows_a_thoughts_markers_goes_back_whole(case, text):
    prompt = case.render([said("user", "How?"), said("assistant", text), said("user", "So?")])
    assert text in prompt.replace(BREAK, "")


def test_a_switch_for_thinking_inside_a_word_is_text(case):
    text = "Read docs/thinking.md and <|im_/thinkend|>."
    assert text in case.render([said("system", text), said("user", "Hi")]).replace(BREAK, "")
    switched = case.render([said("system", "Be brief./no_think"), said("user", "Hi")])
    assert ("Mode: /no_think" in switched) == (case.name == "smollm3")


def test_a_key_cannot_complete_a_marker_with_the_templates_brackets(case):
    def count(*keys):
        given = dict.fromkeys(keys, "x")
        tool = {"type": "function", "function": {"name": "wait", "parameters": given}}
        asks = said("assistant", "", tool_calls=[tool_call("a", "wait", json.dumps(given))])
        return case.render([said("user", "Hi"), asks], [tool]).count("<|endoftext|>")

    assert count("|endoftext|", "<|endoftext|") == count("a", "b")


def test_a_reply_is_continued_in_its_thought_and_in_its_text(case):
    chat, family = case.engine.session(), case.family
    whole = family.says(family.answer.format("Quite likely."))
    cuts = [whole.index(word) for word in ("wet", "likely") if word in whole]
    for start, end in pairwise([0, *cuts, None]):
        piece = whole[start:end]
        count = len(case.engine.model.tokenizer.encode(piece)) + (end is None)
        content = None if start else "Hi"
        case.say(piece, chat, content, max_tokens=count, continue_final_message=bool(start))
    _, reply = chat.messages
    assert reply["content"] == "Quite likely."
    assert reply.get("reasoning_content", "") == THOUGHT * family.thinks


def test_a_schema_binds_only_after_the_thought(case):
    schema = {
        "type": "object",
        "properties": {"n": {"enum": [4]}},
        "required": ["n"],
        "additionalProperties": False,
    }
    wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
    script = case.family.says(case.family.answer.format("Four."))
    reply = case.say(script, response_format=wanted)
    assert (reply.reasoning, json.loads(reply.text)) == (THOUGHT * case.family.thinks, {"n": 4})


def test_strict_tools_let_through_what_the_model_rightly_writes(case):
    ordered = json.loads(json.dumps(TOOLS, sort_keys=True))
    tools = [tool | {"function": tool["function"] | {"strict": True}} for tool in ordered]
    reply = case.say(case.calling(), tools=tools)
    assert (reply.reasoning, reply.text) == (THOUGHT * case.family.thinks, REMARK)
    assert calls_of(reply) == CALLS


STRICT = {
    "type": "object",
    "properties": {
        "unit": {"enum": ["mm", "m m", 3]},
        "hot": {"type": ["boolean", "null"]},
        "code": {"anyOf": [{"type": "string", "pattern": "^[0-9]{3}$"}, {"type": "null"}]},
        "spans": {"type": "array", "items": {"$ref": "#/$defs/Span"}, "minItems": 1, "maxItems": 2},
        "span": {"$ref": "#/$defs/Span"},
    },
    "required": ["unit", "code", "span"],
    "$defs": {
        "Span": {
            "type": "object",
            "properties": {"hours": {"type": "integer", "minimum": 1, "maximum": 9}},
            "required": ["hours"],
            "additionalProperties": False,
        }
    },
}


def test_a_forced_call_fits_its_schema_whatever_the_model_wants(case):
    tool = {"type": "function", "function": {"name": "set", "parameters": STRICT, "strict": True}}
    options = {"tools": [tool], "tool_choice": "required", "temperature": 5}
    for seed in range(2):
        reply = case.say(case.family.says("No."), seed=seed, **options)
        ((name, arguments),) = calls_of(reply)
        assert (name, reply.text, reply.reasoning) == ("set", "", THOUGHT * case.family.thinks)
        jsonschema.validate(arguments, STRICT)


def test_a_turn_tokenises_what_it_adds_and_gets_the_tokens_of_the_whole_template(case, monkeypatch):
    template, rng, sizes = case.engine.model.template, random.Random(2), []
    encode = template.tokenizer.encode
    monkeypatch.setattr(template.tokenizer, "encode", lambda t: sizes.append(len(t)) or encode(t))
    prompter = Prompter(template, [], TOOLS, {}, date(2030, 1, 2))
    transcript = Transcript((), [said("system", "Be brief."), said("user", "Go on.")])
    encoded = prompter.encode(transcript)
    for turn in range(40):
        reply = said("assistant", f"Reply {turn}.", reasoning_content=THOUGHT)
        if turn < 4 or 12 < turn < 26 or rng.random() < 0.3:
            calls = [tool_call(f"{turn}{id}", "wait", "{}") for id in "ab"]
            results = [said("tool", "Done.", tool_call_id=call["id"]) for call in calls]
            transcript = transcript.plus([reply | {"tool_calls": calls}, *results])
        else:
            transcript = transcript.plus([reply, said("user", rng.choice(["Go on.", "Why?"]))])
        extended = prompter.extend(encoded, transcript)
        # Long steps have ended, or Mistral has moved its tools from the very start.
        assert extended or encoded.gaps.steps or ("mistral" in case.name and turn < 8)
        encoded = extended or prompter.encode(transcript)
        assert turn != 25 or len(encoded.gaps.excerpt(transcript)) < 30
        assert encoded.tokens.tolist() == encode(prompter.render(transcript.read()))
    assert len(encoded.gaps.earlier) > 70
    assert sum(sizes) < 5 * len(prompter.render(transcript.read()))


def test_thinking_can_be_turned_off_and_on(case):
    template, hello = case.engine.model.template, [said("user", "Hi")]
    prompts = [template.render(hello, [], template.variables(e, {})) for e in ("none", "high")]
    off, on = (template.stage_after(template.tokenizer.encode(each)) for each in prompts)
    assert (off is Stage.AFTER_THOUGHT, on is Stage.AFTER_THOUGHT) == (case.family.thinks, False)
    assert ("Reasoning: high" in prompts[1]) == (case.name == "gpt_oss")
