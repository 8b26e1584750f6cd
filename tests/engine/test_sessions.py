import copy
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from signal import SIGINT, raise_signal
from unittest.mock import patch

import pytest

from tenuto import Conflict, ContextOverflow, Engine, InvalidInput, NotFound
from tenuto.engine.sessions import settings
from tenuto.store import Store
from tests.engine.support import GREEDY, assert_empty, bits, cold, watched

LETTERS = {"logit_bias": dict.fromkeys(range(67, 93), 50)}


@pytest.fixture
def engine(tiny_model):
    with Engine(tiny_model) as engine:
        yield engine


def test_an_id_resumes_its_session_and_another_system_is_a_conflict(engine):
    engine.session("ada", system="Be brief.").send("Hi", **GREEDY)
    assert engine.session("ada").turns == engine.session("ada", system="Be brief.").turns == 1
    with pytest.raises(Conflict, match="another system"):
        engine.session("ada", system="Be long.")
    with pytest.raises(NotFound):
        engine.session("bob", create=False)
    with pytest.raises(NotFound):
        engine.session("ada", tenant="other", create=False)


def test_sessions_are_listed_with_their_parents_but_temporary_ones_are_not(engine):
    ada, temporary = engine.session("ada"), engine.session()
    ada.send("Hi", **GREEDY)
    ada.fork("bob", at=0).suspend()
    temporary.suspend()
    listed = [(s.id, s.turns, s.resident, s.parent, s.forked_at) for s in engine.sessions()]
    assert listed == [("ada", 1, True, None, None), ("bob", 0, False, "ada", 0)]
    with pytest.raises(Conflict, match="already exists"):
        ada.fork("bob")


def test_a_guarded_creation_or_rewind_does_not_apply_twice(engine):
    ada = engine.session("ada", exist_ok=False)
    for _ in range(2):
        ada.send("Hi", **GREEDY)
    with pytest.raises(Conflict, match="already exists"):
        engine.session("ada", exist_ok=False)
    ada.rewind(if_turns=2)
    with pytest.raises(Conflict, match="at turn 1, not 2"):
        ada.rewind(if_turns=2)
    assert ada.turns == 1


def test_ancestors_are_the_nearest_with_ids_and_outlast_a_restart(tiny_model, tmp_path):
    with Engine(tiny_model, store=tmp_path) as engine:
        chain = [engine.session("0")]
        for number in range(1, 10):
            chain.append(chain[-1].fork().fork(str(number)))
        expected = tuple((each.id, each.info.created) for each in chain[8:0:-1])
    with Engine(tiny_model, store=tmp_path) as engine:
        assert engine.sessions()[-1].ancestors == expected


@pytest.mark.parametrize("settings", [{}, {"window": 128}])
def test_a_timeline_says_which_turn_wrote_each_message(tiny_model, settings):
    with Engine(tiny_model, keep_turns=4) as engine:
        chat = engine.session("ada", system="Hi", **settings)
        for turn in range(1, 9):
            chat.append(
                [{"role": "user", "content": str(turn)}, {"role": "assistant", "content": "Yes."}]
            )
            if turn == 6:
                chat.suspend()
        timeline = chat.timeline("messages")
        asked = [int(each["content"]) for each in timeline.items[1::2]]
        assert (asked[0] > 1) == bool(settings)
        assert timeline.item_turns == [4, *(max(turn, 4) for turn in asked for _ in range(2))]
        assert (timeline.oldest_turn, timeline.busy) == (4, False)
        with chat.stream("More", **GREEDY):
            assert chat.timeline().busy


def test_temporary_sessions_go_on_exit_or_garbage_collection(engine):
    with engine.session() as chat:
        chat.send("Hi", **GREEDY)
        chat.fork().send("More", **GREEDY)
    assert_empty(engine)
    with pytest.raises(NotFound):
        chat.send("Hi")


def test_the_handle_of_a_deleted_session_does_not_reach_its_successor(engine):
    old = engine.session("ada")
    old.delete()
    new = engine.session("ada")
    for use in (lambda: old.send("Hi", **GREEDY), old.delete, old.suspend, old.fork):
        with pytest.raises(NotFound):
            use()
    assert new.turns == 0


def test_reset_keeps_the_settings_and_frees_the_rest(engine):
    chat = engine.session("ada", system="Be brief.")
    first = chat.send("Hi", **GREEDY)
    chat.reset()
    assert (chat.turns, engine.stats().resident_bytes < 100) == (0, True)
    assert bits(chat.send("Hi", **GREEDY)) == bits(first)


def test_a_busy_session_refuses_changes_but_can_be_read_and_forked(engine, tiny_model):
    chat = engine.session("ada")
    chat.send("One", **GREEDY)
    with chat.stream("Two", **GREEDY) as stream:
        for change in (lambda: chat.send("x"), chat.rewind, chat.suspend, chat.delete, chat.reset):
            with pytest.raises(Conflict, match="middle of a turn"):
                change()
        assert (len(chat.messages), chat.fork().turns) == (2, 1)
        list(stream)
    assert bits(stream.reply) == cold(tiny_model, ["One", "Two"])[1]


def test_stop_keeps_just_what_was_read_even_if_more_was_generated(engine):
    chat = engine.session()
    with chat.stream("Hi", **GREEDY, **LETTERS) as stream:
        read = next(stream) + next(stream)
        engine.session().send("Others move the stream on.", **GREEDY | {"max_tokens": 30})
        with pytest.raises(Conflict, match="has not ended"):
            stream.reply  # noqa: B018
        reply = stream.stop()
    assert (reply.text, len(reply.token_ids), len(reply.logprobs)) == (read, 2, 2)
    assert chat.messages[-1]["content"] == read
    with engine.session(messages=chat.messages) as twin:
        assert bits(chat.send("More", **GREEDY)) == bits(twin.send("More", **GREEDY))


def test_a_dropped_stream_rolls_back(engine):
    chat = engine.session()
    for _ in chat.stream("Hi", **GREEDY):
        break
    assert_empty(engine)
    chat.send("Hello", **GREEDY)
    assert [message["content"] for message in chat.messages][::2] == ["Hello"]


def test_the_context_limit_is_exact(engine):
    template = engine.session().send("", **GREEDY).usage.prompt_tokens
    chat = engine.session()
    for tokens in (4096, 4097):
        with pytest.raises(ContextOverflow, match=rf"{tokens} tokens.*4096"):
            chat.send("x" * (tokens - template), **GREEDY)
    with pytest.raises(ContextOverflow):
        chat.send("x" * 10**8)
    assert chat.messages == []
    reply = chat.send("x" * (4095 - template), **GREEDY)
    assert (reply.usage.completion_tokens, reply.finish_reason) == (1, "length")


@pytest.mark.parametrize(
    "option",
    [
        *[{"max_tokens": bad} for bad in (0, -1, 1.5, "3", True)],
        *[{"temperature": bad} for bad in (-1, float("nan"), float("inf"), "hot")],
        *[{"stop": bad} for bad in ("", [1], 5, ["a"] * 100)],
        *[{"logit_bias": bad} for bad in ({10**6: 1}, {"a": 1}, {1: 101}, [1])],
        *[{"messages": bad} for bad in ("Hi", [{"role": "wizard", "content": "x"}], [{}])],
        *[{"top_p": 2}, {"top_k": 0.5}, {"seed": "x"}, {"ignore_eos": 1}, {"max_token": 3}],
    ],
    ids=lambda option: f"{option!r:.30}",
)
def test_a_bad_option_is_named(engine, option):
    chat = engine.session()
    with pytest.raises(InvalidInput, match=next(iter(option))):
        chat.send("Hi", **option)
    assert chat.turns == 0


def test_bad_arguments_are_refused(engine, tiny_folder):
    chat = engine.session()
    calls = [lambda: chat.send(5), lambda: chat.send("\ud800"), chat.send, chat.rewind]
    calls += [lambda: chat.rewind(-1), lambda: chat.fork(at=1), lambda: chat.view("nothing")]
    calls += [lambda: engine.session(""), lambda: engine.session(7), lambda: engine.send_all(["x"])]
    calls += [lambda: engine.session(sytem="x"), lambda: engine.session(system=object())]
    calls += [lambda: engine.send_all(chat), lambda: chat.view([])]
    calls += [lambda: Engine(tiny_folder, memory="9" * 400)]
    for call in calls:
        with pytest.raises(InvalidInput):
            call()
    options = {"memory": "x", "keep_turns": -1, "kv_dtype": "int3", "device": "tpu", "hue": 1}
    for name, bad in options.items():
        with pytest.raises(InvalidInput, match=name):
            Engine(tiny_folder, **{name: bad})


@pytest.mark.parametrize("name", ["./no/such/folder", "not a valid name!", ".", "~no-one/x"])
def test_an_unknown_model_is_named(name):
    with pytest.raises(NotFound) as caught:
        Engine(name)
    assert name in str(caught.value)


def test_an_engine_starts_no_thread_and_closing_rolls_back(tiny_model):
    threads = threading.active_count()
    with Engine(tiny_model) as engine:
        chat = engine.session("ada")
        stream = chat.stream("Hi", **GREEDY)
        next(stream)
        assert threading.active_count() == threads
    with pytest.raises(Conflict, match="rolled back"):
        list(stream)
    with pytest.raises(Conflict, match="closed"):
        chat.send("Hi")
    assert_empty(engine)


def test_another_thread_can_stop_a_stream_that_is_being_read(tiny_model):
    with Engine(watched(tiny_model)) as engine, ThreadPoolExecutor(1) as pool:
        chat, decoder, stops = engine.session(), engine.model.decoder, []
        stream = chat.stream("Hi", **GREEDY, **LETTERS)

        def stop_during_the_third_step(segments):
            if len(decoder.batches) == 3:
                stops.append(pool.submit(stream.stop))
                while stream._outbox.kept is None:
                    time.sleep(0.001)

        decoder.before_step = stop_during_the_third_step
        assert "".join(stream) == stops[0].result().text == stream.reply.text
        assert (chat.turns, engine.stats().rollbacks) == (1, 0)


def test_ctrl_c_as_a_stream_begins_leaves_the_session_idle(engine, monkeypatch):
    chat = engine.session()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as kept:
        patch.setattr(engine._runtime.residency, "touch", lambda _: raise_signal(SIGINT))
        chat.stream("Never mind.", **GREEDY)
    chat.send("Hi", **GREEDY)
    assert (chat.turns, kept.type) == (1, KeyboardInterrupt)


def test_a_manifest_that_has_a_large_setting_whole_resumes_and_resets(tiny_model, tmp_path):
    system = "rule " * 1000
    with patch.object(settings, "LARGE_BYTES", 2**30), Engine(tiny_model, store=tmp_path) as engine:
        engine.session("a", system=system)
    assert settings.LARGE not in Store(tmp_path).read("", "a").manifest.savepoints[0].objects
    with Engine(tiny_model, store=tmp_path) as engine:
        with pytest.raises(Conflict, match="another system"):
            engine.session("a", system=system + "!")
        chat = engine.session("a", system=system)
        chat.reset()
        assert chat.messages == [{"role": "system", "content": system}]


def test_any_setting_may_be_a_path_but_a_path_is_not_text(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = copy.copy(tiny_model)
    model.start = lambda state, atlas: state.note.commit(atlas)
    with Engine(model) as engine:
        assert engine.session("a", atlas=Path("maps")).view("note") == str(tmp_path / "maps")
        assert engine.session("a", atlas=tmp_path / "maps").turns == 0
    with Engine(tiny_model) as engine, pytest.raises(InvalidInput, match="not a path"):
        engine.session(system=Path("prompt.txt"))
