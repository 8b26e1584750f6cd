import random
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import tenuto
from tenuto.api import load_model
from tenuto.kernels.batch import Segment
from tenuto.memory.layout import Arena
from tenuto.memory.sequence import pages_for
from tenuto.memory.window import Window
from tests.engine.support import GREEDY, PAGE, assert_empty, bits, cold, watched
from tests.tiny_models import CHATML, tiny_checkpoint

SYSTEM = {"role": "system", "content": "Be brief."}
WINDOW = {"system": "Be brief.", "window": 128}
# As Qwen's does, this hides how a reply began once the user has spoken again.
FORGETFUL = CHATML.replace(
    "message['content']", "(message['content'][3:] if message.role[0] == 'a' else message.content)"
)


def texts(count, longest=40, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices("abcdefg ", k=rng.randint(1, longest))) for _ in range(count)]


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    folder = tmp_path_factory.mktemp("short")
    return load_model(tiny_checkpoint(folder, "llama", max_position_embeddings=256))


@pytest.fixture(scope="module", params=["gemma3", "mistral"])
def sliding(request, tmp_path_factory):
    return load_model(tiny_checkpoint(tmp_path_factory.mktemp("sliding"), request.param))


def first_logprob(model, messages, token, window):
    """From one pass over the whole conversation, with no page freed and no message dropped."""
    tokens = model.tokenizer.encode(model.tokenizer.render(messages))
    pages = range(pages_for(len(tokens)))
    arenas = [Arena(group, len(pages)) for group in model.cache_groups]
    segment = Segment(tokens, 0, [pages] * len(arenas), True, window=window)
    (logits,) = model.decoder.step(arenas, [segment])
    return len(tokens), float(logits.values[token]) - logits.log_total


def check_against_one_pass(model, turns, **settings):
    with tenuto.Engine(model, memory="64MiB") as engine:
        chat, history = engine.session(**settings), [SYSTEM]
        window = Window(32, settings["window"]) if "window" in settings else None
        for text, length in turns:
            reply = chat.send(text, **GREEDY | {"max_tokens": length})
            history.append({"role": "user", "content": text})
            expected = first_logprob(model, history, reply.token_ids[0], window)
            assert (reply.usage.prompt_tokens, reply.logprobs[0]) == expected
            history.append({"role": "assistant", "content": reply.text})
            assert chat.messages[0] == SYSTEM
            assert chat.messages[1:] == history[1 - len(chat.messages) :]
        chat.delete()
        assert_empty(engine)
    return reply


# Messages and replies, short ones and ones longer than the window and than the context.
TURNS = [(text, 12) for text in texts(6)] + [("long " * 130, 5), ("?", 300), ("a", 1), ("b", 9)]


def test_a_window_changes_nothing_until_it_is_full(short):
    options = GREEDY | {"max_tokens": 4}
    assert cold(short, ["ab", "c"], options, window=128) == cold(short, ["ab", "c"], options)


def test_far_past_the_context_a_stream_equals_one_pass_over_all_that_was_said(short):
    last = check_against_one_pass(short, TURNS, **WINDOW)
    assert last.usage.prompt_tokens > 5 * short.max_context
    assert 0 < last.usage.prompt_tokens - last.dropped_tokens <= 128
    assert last.usage.prompt_tokens - last.usage.cached_tokens < 40


def test_a_template_that_rewrites_a_reply_longer_than_the_window_keeps_the_stream(tmp_path):
    (tiny_checkpoint(tmp_path, "llama") / "chat_template.jinja").write_text(FORGETFUL)
    check_against_one_pass(load_model(tmp_path), TURNS, **WINDOW)


@pytest.mark.parametrize("settings", [WINDOW, {"system": "Be brief."}])
def test_sliding_layers_equal_one_pass_too(sliding, settings):
    check_against_one_pass(sliding, TURNS, **settings)


def test_sliding_layers_compute_no_earlier_turn_again_and_share_prefixes(sliding):
    with tenuto.Engine(sliding, prefix_cache=False) as engine:
        chat, before = engine.session(), 0
        for text in ["long " * 100, "a", "b"]:
            usage = chat.send(text, **GREEDY | {"max_tokens": 150}).usage
            assert usage.cached_tokens >= before
            before = usage.prompt_tokens
    with tenuto.Engine(sliding) as engine:
        engine.session().send("long " * 100 + "a", **GREEDY)
        second = engine.session().send("long " * 100 + "b", **GREEDY)
        assert second.usage.cached_tokens > 500
        assert [bits(second)] == cold(sliding, ["long " * 100 + "b"])


def test_a_prompt_needs_no_more_memory_than_its_window(short, tmp_path):
    mistral = load_model(tiny_checkpoint(tmp_path, "mistral"))
    for model, settings in ((short, WINDOW), (mistral, {})):
        with tenuto.Engine(model, memory=24 * PAGE) as engine:
            reply = engine.session(**settings).send("long " * 600, **GREEDY)
        assert [bits(reply)] == cold(model, ["long " * 600], **settings)


def test_everything_that_a_stream_holds_levels_off(short):
    with tenuto.Engine(short, keep_turns=2) as engine:
        chat, sizes = engine.session(**WINDOW), []
        for text in texts(120):
            chat.send(text, **GREEDY)
            stats = engine.stats()
            held = stats.resident_bytes + stats.cached_bytes
            sizes.append((held, len(chat.messages), len(chat.view("tokens"))))
    for early, late in zip(
        zip(*sizes[:60], strict=True), zip(*sizes[60:], strict=True), strict=True
    ):
        assert max(late) <= 1.15 * max(early)


def test_fork_rewind_spill_and_snapshot_go_on_with_the_same_bits(short, tmp_path):
    said = texts(12)
    expected = cold(short, said, **WINDOW)
    with tenuto.Engine(short, store=tmp_path / "store") as engine:
        chat = engine.session("a", **WINDOW)
        assert [bits(chat.send(text, **GREEDY)) for text in said[:9]] == expected[:9]
        chat.save(tmp_path / "file")
        assert bits(chat.fork(at=6).send(said[6], **GREEDY)) == expected[6]
        with chat.stream("interrupted", **GREEDY | {"max_tokens": 300}) as stream:
            next(stream)
        chat.suspend()
        assert bits(chat.send(said[9], **GREEDY)) == expected[9]
        chat.rewind(2)
    with tenuto.Engine(short, store=tmp_path / "store") as engine:
        for chat, at in ((engine.session("a"), 8), (engine.load(tmp_path / "file"), 9)):
            assert [bits(chat.send(text, **GREEDY)) for text in said[at:]] == expected[at:]


def test_preemption_never_takes_rows_that_cannot_be_computed_again(short):
    scripts = [texts(8, 150, seed) for seed in range(4)]
    options = GREEDY | {"max_tokens": 60}
    expected = [cold(short, script, options, **WINDOW) for script in scripts]
    model = watched(short, step_tokens=48)
    # Admit them all, so that they must fight for pages.
    model.turn_bytes = model.headroom_bytes = lambda *_: 0
    with tenuto.Engine(model, memory=38 * PAGE, keep_turns=0) as engine:
        chats = [engine.session(**WINDOW) for _ in scripts]
        rounds = [zip(chats, each, strict=True) for each in zip(*scripts, strict=True)]
        replies = [list(map(bits, engine.send_all(turns, **options))) for turns in rounds]
        assert engine.stats().preemptions
    assert list(map(list, zip(*replies, strict=True))) == expected


def full_window(engine, letter):
    """Its first message has gone, so its rows cannot be computed again."""
    chat = engine.session(window=512)
    for length in (40, 512):
        chat.send(letter * length, **GREEDY | {"max_tokens": 1})
    return chat


def test_full_windows_take_turns_in_a_budget_that_holds_one_turn(tiny_model):
    def replies(pages):
        with tenuto.Engine(tiny_model, memory=pages * PAGE, keep_turns=0) as engine:
            turns = [(full_window(engine, letter), letter * 600) for letter in "abc"]
            return list(map(bits, engine.send_all(turns, **GREEDY | {"max_tokens": 1})))

    expected = replies(1000)
    for pages in (38, 52, 54):
        assert replies(pages) == expected


def test_a_turn_that_needs_what_a_younger_window_holds_waits_for_it(tiny_model):
    with tenuto.Engine(tiny_model, memory=66 * PAGE, keep_turns=0) as engine:
        turns = [
            (engine.session(), "Go." * 600),
            (full_window(engine, "a"), "?", {"max_tokens": 60}),
        ]
        reply, _ = engine.send_all(turns, **GREEDY)
    assert [bits(reply)] == cold(tiny_model, ["Go." * 600])


def test_a_stream_with_a_large_window_waits_for_one_that_joined_while_it_was_unread(tiny_model):
    options = GREEDY | {"max_tokens": 900, "logit_bias": dict.fromkeys(range(67, 93), 50)}
    model, reading = watched(tiny_model), []
    with tenuto.Engine(model, memory=44 * PAGE, keep_turns=0) as engine:
        younger = full_window(engine, "a")
        with (
            engine.session(window=1024).stream("Go." * 200, **options) as stream,
            ThreadPoolExecutor(1) as elsewhere,
        ):
            next(stream)

            def read_on(segments):
                model.decoder.heal()
                reading.append(elsewhere.submit(list, stream))

            engine.session().send("Hi", **GREEDY)  # It is admitted only once the stream has paused.
            model.decoder.before_step = read_on
            younger.send("?", **options | {"max_tokens": 400})
            reading[0].result()
    assert stream.reply.usage.completion_tokens == 900


@pytest.mark.parametrize("stored", [False, True])
def test_a_short_turn_writes_nothing_out_for_its_windows_worst_case(tiny_model, tmp_path, stored):
    store = {"store": tmp_path} if stored else {}
    with tenuto.Engine(tiny_model, memory=32 * PAGE, **store) as engine:
        with engine.session() as gone:
            gone.send("Go." * 50, **GREEDY)
        idle, cached = engine.session(), engine.stats().cached_bytes
        idle.send("Hi", **GREEDY)
        engine.session(window=1024).send("Hello", **GREEDY)
        assert engine.stats().cached_bytes >= cached > 0
        assert idle._history.head is None


def test_a_reply_that_is_stopped_long_after_it_ran_ahead_keeps_only_what_was_read(short):
    with tenuto.Engine(short) as engine:
        chat = engine.session(**WINDOW)
        for text in texts(5):
            chat.send(text, **GREEDY)
        twin = chat.fork()
        stream = chat.stream("go", **GREEDY | {"max_tokens": 400})
        next(stream)
        engine.session(window=64).send("Meanwhile it runs ahead.", **GREEDY | {"max_tokens": 200})
        heard = stream.stop()
        assert twin.send("go", **GREEDY | {"max_tokens": len(heard.token_ids)}).text == heard.text
        assert bits(chat.send("and?", **GREEDY)) == bits(twin.send("and?", **GREEDY))


def test_other_instructions_begin_afresh_from_the_messages_that_are_kept(short):
    with tenuto.Engine(short) as engine:
        chat = engine.session(**WINDOW)
        dropped = [chat.send(text, **GREEDY).dropped_tokens for text in texts(8)]
        afresh = engine.session(messages=chat.messages, window=128)
        replies = [each.send("?", instructions="Shout.", **GREEDY) for each in (chat, afresh)]
    assert bits(replies[0]) == bits(replies[1])
    assert dropped[0] == 0 < dropped[-1] < replies[0].dropped_tokens


def test_a_long_run_of_tool_calls_is_bounded_too(short):
    call = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
    step = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "done"},
    ]
    with tenuto.Engine(short) as engine:
        chat = engine.session(window=256)
        chat.send(messages=[{"role": "user", "content": "Work."}, *step * 20], **GREEDY)
        assert [each["role"] for each in chat.messages[:3]] == ["user", "assistant", "tool"]
        assert len(chat.messages) < 10


def test_sessions_with_other_windows_share_no_prefix(short):
    with tenuto.Engine(short) as engine:
        sessions = [engine.session(window=size) for size in (None, 128, 64, 128)]
        replies = [each.send("word " * 40, **GREEDY) for each in sessions]
    assert [reply.usage.cached_tokens > 0 for reply in replies] == [False, False, False, True]
    assert bits(replies[1]) == bits(replies[3])


@pytest.mark.parametrize("size", [0, -128, 63, 257, 128.0, "128", True])
def test_a_window_that_cannot_work_is_refused(short, size):
    with tenuto.Engine(short) as engine, pytest.raises(tenuto.InvalidInput, match="64 to"):
        engine.session(window=size)


def test_a_window_must_have_room_for_the_system_message(short):
    with tenuto.Engine(short) as engine, pytest.raises(tenuto.InvalidInput, match="well over 160"):
        engine.session(system="rule " * 26, window=128)


def test_a_snapshot_cannot_claim_a_window_or_a_gap_that_its_pages_lack(short):
    with tenuto.Engine(short) as engine:
        chat = engine.session(**WINDOW)
        chat.send("word " * 60, **GREEDY)
        kv = chat._runtime.working_copy(chat._history.live[-1].values).kv
        meta, spans = value = kv.freeze()
        assert kv.is_valid(value)
        for window in ([32, 256], [33, 128], [128, 128], None):
            assert not kv.is_valid(value._replace(meta=meta | {"window": window}))
        assert not kv.is_valid(type(value)(meta | {"pages": [3]}, spans[-3:]))


@pytest.mark.parametrize("ahead", [1, 64])
def test_a_turn_waits_for_a_stream_that_is_being_read(tiny_model, monkeypatch, ahead):
    """A window's rows cannot be preempted, and the budget has no room for two."""
    monkeypatch.setattr("tenuto.engine.scheduling.admission.READER_SECONDS", 60)
    options = {"max_tokens": 4, "logit_bias": {70: 100}}
    with tenuto.Engine(tiny_model, memory=23 * PAGE // 2) as engine, ThreadPoolExecutor() as pool:
        first, second = (engine.session(window=128) for _ in range(2))
        for chat, letter in ((first, "a"), (second, "b")):
            for _ in range(4):
                chat.send(letter * 40, **options)
        with first.stream("More.", ahead=ahead, **options) as stream:
            next(stream)
            waiting = pool.submit(second.send, "c" * 40, **options)
            assert not wait([waiting], timeout=0.3).done
            assert list(stream) == ["d"] * 3
        assert waiting.result().text == "dddd"
