import shutil
import tempfile
import time
from pathlib import Path

import pytest

import tenuto
from tenuto.api import load_model
from tenuto.errors import Conflict, CorruptSnapshot, NotFound
from tenuto.state import FixedState, State
from tenuto.state.state import objects_of
from tenuto.store import Store
from tests.store import elsewhere
from tests.store.chats import OPTIONS, TEXTS, Hybrid, say, store_of
from tests.store.support import IDS, chunk_names, watch
from tests.tiny_models import tiny_llama


@pytest.fixture(scope="module")
def unbroken(tiny_model):
    with tenuto.Engine(tiny_model, prefix_cache=False) as engine:
        chat = engine.session()
        return [say(chat, text) for text in TEXTS]


@pytest.mark.parametrize("durability", ["turn", "suspend"])
def test_a_chat_goes_on_with_the_same_bits_however_it_stopped(
    tiny_model, location, durability, unbroken, tmp_path
):
    options = {"store": location, "durability": durability, "prefix_cache": False}
    with tenuto.Engine(tiny_model, **options) as engine:
        chat = engine.session("a")
        assert say(chat, TEXTS[0]) == unbroken[0]
        chat.suspend()
        assert (chat.resident, engine.stats().resident_bytes) == (False, 0)
        assert say(chat, TEXTS[1]) == unbroken[1]
    with tenuto.Engine(tiny_model, **options) as engine:
        chat = engine.session("a", create=False)
        chat.save(tmp_path / "before waking")
        assert say(chat, TEXTS[2]) == unbroken[2]
        chat.save(tmp_path / "half in memory")
    with tenuto.Engine(tiny_model, prefix_cache=False) as engine:
        assert say(engine.load(tmp_path / "before waking"), TEXTS[2]) == unbroken[2]
        twin = engine.load(tmp_path / "half in memory", id="twin")
        assert say(twin, TEXTS[3]) == unbroken[3]
        twin.rewind(to=1)
        assert say(twin, TEXTS[1]) == unbroken[1]


def test_an_empty_session_round_trips(tiny_model, folder, unbroken, tmp_path):
    with tenuto.Engine(tiny_model, store=folder) as engine:
        engine.session("a").save(tmp_path / "a")
    with tenuto.Engine(tiny_model, store=folder) as engine:
        for chat in (engine.session("a", create=False), engine.load(tmp_path / "a")):
            assert (chat.turns, say(chat, TEXTS[0])) == (0, unbroken[0])


def test_history_is_read_only_by_a_rewind(tiny_model, folder, unbroken):
    with tenuto.Engine(tiny_model, store=folder) as engine:
        chat = engine.session("a")
        for text in TEXTS[:3]:
            say(chat, text)
    first, *_, last = Store(folder).read("", "a").manifest.savepoints[1:]
    with tenuto.Engine(tiny_model, store=folder, prefix_cache=False) as engine:
        store, read = store_of(engine), set()
        store.get = lambda ref, get=store.get: read.add(ref) or get(ref)
        store.backend.fill = lambda refs, fill=store.backend.fill: read.update(refs) or fill(refs)
        chat = engine.session("a")
        assert not read
        say(chat, TEXTS[3])
        assert read == set(last.refs())
        chat.rewind(to=1)
        assert read == {*last.refs(), *first.refs()}
        assert say(chat, TEXTS[1]) == unbroken[1]


def test_forks_share_their_chunks_on_disk_and_again_in_memory(tiny_model, location, tmp_path):
    with tenuto.Engine(tiny_model, store=location, prefix_cache=False) as engine:
        chat = engine.session("parent")
        say(chat, "word " * 100)
        names = chunk_names(store_of(engine))
        chat.save(tmp_path / "saving must not make it forget where its chunks are")
        chat.fork("resident")
        chat.suspend()
        chat.fork("spilled")
        assert chunk_names(store_of(engine)) == names
        chat.delete()
        store_of(engine).gc()
    with tenuto.Engine(tiny_model, store=location, prefix_cache=False) as engine:
        first = say(engine.session("resident"), "Go on.")
        one = engine.stats().resident_bytes
        assert say(engine.session("spilled"), "Go on.") == first
        assert engine.stats().resident_bytes < 1.25 * one


def test_a_fork_outlives_the_chunks_of_its_parent(tiny_model, folder, unbroken):
    with tenuto.Engine(tiny_model, store=folder, prefix_cache=False) as engine:
        chat = engine.session("a")
        say(chat, TEXTS[0])
        resident = chat.fork()
        chat.delete()
        assert store_of(engine).gc().bytes_kept == 0
        resident.suspend()
        spilled = resident.fork()
        assert say(resident, TEXTS[1]) == unbroken[1]
        resident.delete()
        store_of(engine).gc()
        assert say(spilled, TEXTS[1]) == unbroken[1]
        assert engine.sessions() == []
    assert Store(folder).gc().bytes_kept == 0


def test_a_turn_takes_the_same_operations_in_a_long_chat_as_in_a_short(tiny_model, folder):
    with tenuto.Engine(tiny_model, store=folder, keep_turns=2) as engine:
        chat, costs, operations = engine.session("a"), [], []
        watch(store_of(engine), lambda *call: operations.append(call[:2]) or call[2]())
        for _ in range(30):
            operations.clear()
            chat.send("x" * 41, max_tokens=4, temperature=0, logit_bias={70: 100})
            chunks = sum(len(arguments[1]) for name, arguments in operations if name == "put")
            costs.append((len(operations), chunks))
        assert len(chat.view("tokens")) > 1900
    assert {count for count, _ in costs[1:]} == {5}
    # Three pages, the tokens, and now and then a compacted manifest.
    assert max(chunks for _, chunks in costs) <= 5


def test_with_suspend_durability_only_suspending_and_closing_write(tiny_model, folder):
    with tenuto.Engine(tiny_model, store=folder, durability="suspend") as engine:
        chat = engine.session("a")
        say(chat, TEXTS[0])
        assert Store(folder).sessions() == []
        assert [each.turns for each in engine.sessions()] == [1]
        chat.suspend()
        say(chat, TEXTS[1])
        assert Store(folder).sessions()[0].turns == 1
    assert Store(folder).sessions()[0].turns == 2


def test_a_client_that_resends_its_history_resumes_from_the_store(tiny_model, location):
    def ask(engine, tenant="", **options):
        with engine.session(tenant=tenant) as chat:
            return chat.send("word " * 60, **OPTIONS, **options)

    with tenuto.Engine(tiny_model, store=location) as engine:
        first = ask(engine)
    with tenuto.Engine(tiny_model, store=location) as engine:
        assert ask(engine, tenant="other").usage.cached_tokens == 0
        assert ask(engine, cache_salt="other").usage.cached_tokens == 0
        again = ask(engine)
        assert again.usage.cached_tokens == first.usage.prompt_tokens // 32 * 32
        assert (again.token_ids, again.logprobs) == (first.token_ids, first.logprobs)


def test_prefixes_pushed_out_of_memory_come_back_unless_damaged(tiny_model, folder):
    with tenuto.Engine(tiny_model, store=folder, memory=16 * 8192) as engine:

        def ask(word):
            with engine.session() as chat:
                return chat.send(word * 300, **OPTIONS)

        first, _, _, again = map(ask, "abca")
        assert (again.usage.cached_tokens, again.logprobs) == (288, first.logprobs)
        ask("b"), ask("c")
        for path in (folder / "prefixes").iterdir():
            path.write_bytes(path.read_bytes()[:-1] + b"?")
        again = ask("a")
        assert again.usage.cached_tokens < 32
        assert again.logprobs == first.logprobs


def test_of_two_engines_one_wins_and_the_other_catches_up(tiny_model, location, unbroken):
    with (
        tenuto.Engine(tiny_model, store=location) as one,
        tenuto.Engine(tiny_model, store=location) as two,
    ):
        ours, theirs = one.session("a"), two.session("a")
        say(ours, TEXTS[0])
        with pytest.raises(Conflict, match="another writer"):
            say(theirs, "A turn on a stale copy.")
        assert say(theirs, TEXTS[1]) == unbroken[1]
        assert say(one.session("a"), TEXTS[2]) == unbroken[2]
        ours.delete()
        say(one.session("a"), TEXTS[0])
        with pytest.raises(Conflict):
            theirs.delete()
        assert say(two.session("a"), TEXTS[1]) == unbroken[1]


@pytest.mark.parametrize("use", [lambda chat: chat, lambda chat: chat.fork()], ids=["send", "fork"])
def test_chunks_that_another_writer_let_go_are_a_conflict_not_damage(
    tiny_model, folder, unbroken, use
):
    with (
        tenuto.Engine(tiny_model, store=folder, keep_turns=0) as one,
        tenuto.Engine(tiny_model, store=folder) as two,
    ):
        say(one.session("a"), TEXTS[0])
        stale = two.session("a")
        say(one.session("a"), TEXTS[1])
        assert store_of(one).gc().chunks_removed
        with pytest.raises(Conflict):
            say(use(stale), TEXTS[2])
        assert say(use(stale), TEXTS[2]) == unbroken[2]


def test_a_turn_begun_on_a_stale_copy_never_replaces_the_winners(tiny_model, folder, tmp_path):
    with (
        tenuto.Engine(tiny_model, store=folder, keep_turns=1) as one,
        tenuto.Engine(tiny_model, store=folder) as two,
    ):
        winner = one.session("a")
        say(winner, TEXTS[0]), say(winner, TEXTS[1])
        stale = two.session("a")
        with stale.stream("A turn on a stale copy.", **OPTIONS) as stream:
            next(stream)
            say(winner, TEXTS[2]), say(winner, TEXTS[3])
            store_of(one).gc()
            with pytest.raises(Conflict):  # This makes the copy follow the store.
                stale.save(tmp_path / "a")
            with pytest.raises(Conflict, match="another writer"):
                list(stream)
        assert [message["content"] for message in one.session("a").messages[::2]] == TEXTS
        assert stale.messages == winner.messages


def test_unwritten_turns_that_lose_a_race_can_be_kept_in_a_fork(tiny_model, folder, unbroken):
    with (
        tenuto.Engine(tiny_model, store=folder) as winner,
        tenuto.Engine(tiny_model, store=folder, durability="suspend") as loser,
    ):
        say(winner.session("a"), TEXTS[0])
        chat = loser.session("a")
        say(chat, TEXTS[1])
        say(winner.session("a"), "Something else.")
        with pytest.raises(Conflict, match="fork or save"):
            loser.close()
        assert say(chat.fork("rescued"), TEXTS[2]) == unbroken[2]
        with pytest.raises(Conflict):
            chat.delete()
        assert chat.messages == winner.session("a").messages
    assert [(each.id, each.turns) for each in Store(folder).sessions()] == [
        ("a", 2),
        ("rescued", 3),
    ]


@pytest.mark.parametrize("way", ["fork", "save"])
def test_unwritten_turns_can_be_kept_once_their_history_is_collected(
    tiny_model, folder, unbroken, tmp_path, way
):
    with tenuto.Engine(tiny_model, store=folder, durability="suspend") as engine:

        def rescue():
            if way == "fork":
                return chat.fork("rescued")
            chat.save(tmp_path / "a")
            return engine.load(tmp_path / "a", id="rescued")

        chat = engine.session("a")
        say(chat, TEXTS[0]), say(chat, TEXTS[1])
        chat.suspend()
        say(chat, TEXTS[2])
        assert Store(folder).gc(expire_after=0).sessions_expired == 1
        with pytest.raises(Conflict, match="older history"):
            rescue()
        assert say(rescue(), TEXTS[3]) == unbroken[3]
        chat.delete()
    assert [(each.id, each.turns) for each in Store(folder).sessions()] == [("rescued", 4)]


@pytest.mark.parametrize("stored", [True, False])
def test_idle_sessions_expire_only_when_asked(tiny_model, folder, stored, monkeypatch):
    store, clocks = folder if stored else None, {"time": time.time, "monotonic": time.monotonic}

    def skip_to(seconds):
        for name, clock in clocks.items():
            monkeypatch.setattr(time, name, lambda clock=clock: clock() + seconds)

    with (
        tenuto.Engine(tiny_model, store=store, expire_after=100) as engine,
        tenuto.Engine(tiny_model) as patient,
    ):
        idle, spilled, busy = map(engine.session, ("idle", "spilled", "busy"))
        spilled.suspend()
        patient.session("idle")
        for now in (0, 60, 120, 121):
            skip_to(now)
            say(busy, "Still here.")
        assert [each.id for each in engine.sessions()] == ["busy"]
        assert {each.id for each in store_of(engine).sessions()} <= {"busy"}
        for gone in (lambda: say(idle, "Hello?"), lambda: engine.session("spilled", create=False)):
            with pytest.raises(NotFound):
                gone()
        assert [each.id for each in patient.sessions()] == ["idle"]


def test_a_long_run_levels_off_on_disk(folder, monkeypatch):
    monkeypatch.setattr("tenuto.store.store.GC_BYTES", 2**17)
    with tenuto.Engine(Hybrid(), store=folder, keep_turns=1) as engine:
        sizes = []
        for number in range(30):
            session = engine.session(str(number))
            for seed in range(3):
                session.send(3 * number + seed)
            session.delete()
            engine._runtime.scheduler.jobs.store.join()  # A collection may be under way.
            sizes.append(sum(path.stat().st_size for path in folder.glob("*/*")))
    assert max(sizes) < 2**18 < sizes[0] * len(sizes) / 2


def test_any_id_is_just_a_name(tiny_model, tmp_path):
    ids = [*IDS, "\ud800"]
    with tenuto.Engine(tiny_model, store=tmp_path / "in" / "store") as engine:
        for number, id in enumerate(ids):
            engine.session(id, system=str(number))
        engine.session("a", tenant="other", system="theirs")
    with tenuto.Engine(tiny_model, store=tmp_path / "in" / "store") as engine:
        assert [each.id for each in engine.sessions()] == sorted(ids)
        for number, id in enumerate(ids):
            assert engine.session(id).messages[0]["content"] == str(number)
    assert [*tmp_path.iterdir(), *tmp_path.glob("in/*")] == [tmp_path / "in", tmp_path / "in/store"]


def test_a_temporary_sessions_id_does_not_open_it_once_spilled(tiny_model, folder, unbroken):
    with tenuto.Engine(tiny_model, store=folder) as engine, engine.session() as chat:
        say(chat, TEXTS[0])
        chat.suspend()
        assert engine.session(chat.id).turns == 0
        assert say(chat, TEXTS[1]) == unbroken[1]
        chat.suspend()


def other_vocabulary(folder):
    path = tiny_llama(folder) / "tokenizer.json"
    path.write_text(
        path.read_text().replace('"!"', '"_swap"').replace('"#"', '"!"').replace('"_swap"', '"#"')
    )
    return load_model(folder)


def one_other_weight(folder):
    path = tiny_llama(folder) / "model.safetensors"
    data = path.read_bytes()
    path.write_bytes(data[:-2] + bytes([data[-2] ^ 1]) + data[-1:])
    return load_model(folder)


OTHER_MODELS = {
    "weights": one_other_weight,
    "config": lambda folder: load_model(tiny_llama(folder, rope_theta=500.0)),
    "dtype": lambda folder: load_model(tiny_llama(folder), kv_dtype="float32"),
    "tokenizer": other_vocabulary,
}


@pytest.mark.parametrize("part", OTHER_MODELS)
def test_another_model_under_the_same_name_is_refused(part, folder, tmp_path, unbroken):
    name = tiny_llama(tmp_path / "model")
    moved = shutil.copytree(name, tmp_path / "moved")
    with tenuto.Engine(name, store=folder) as engine:
        say(engine.session("a"), TEXTS[0])
        engine.session("a").save(tmp_path / "a")
    shutil.rmtree(name)
    with tenuto.Engine(OTHER_MODELS[part](name), store=folder) as engine:
        for opening in (lambda: engine.session("a"), lambda: engine.load(tmp_path / "a")):
            with pytest.raises(CorruptSnapshot, match=f"different {part};"):
                opening()
        assert engine.session().send(TEXTS[0], **OPTIONS).usage.cached_tokens == 0
    with tenuto.Engine(moved, store=folder) as engine:
        assert say(engine.session("a"), TEXTS[1]) == unbroken[1]


def test_a_model_may_gain_a_state_object_but_not_lose_one(folder):
    class Later(Hybrid):
        identity = Hybrid().identity

        def new_state(self, pool):
            return State(**objects_of(super().new_state(pool)), gained=FixedState(5))

    with tenuto.Engine(Hybrid(), store=folder) as engine:
        engine.session("a").send(1)
        expected = engine.session("a").fork().send(2)
    with tenuto.Engine(Later(), store=folder) as engine:
        session = engine.session("a")
        assert (session.view("gained"), session.send(2)) == (5, expected)
        session.suspend()
        assert session.fork("b", at=1).view("gained") == 5
    with tenuto.Engine(Hybrid(), store=folder) as engine, pytest.raises(CorruptSnapshot):
        engine.session("a")


def test_with_no_store_spills_are_private_and_go_with_the_engine(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with tenuto.Engine(tiny_model) as engine, tenuto.Engine(tiny_model) as later:
        engine.session("a", system="Secret.").suspend()
        (private,) = tmp_path.iterdir()
        assert private.stat().st_mode & 0o077 == 0
        of_a_killed_engine = Path(shutil.copytree(private, f"{private}-killed"))
        of_another_host = Path(shutil.copytree(private, tmp_path / "tenuto-spill-00000000-a"))
        later.session().suspend()
        assert not of_a_killed_engine.exists()
        assert of_another_host.exists()
        shutil.rmtree(of_another_host)
        assert engine.session("a").messages[0]["content"] == "Secret."
    assert not any(tmp_path.iterdir())


def test_200_chats_of_ten_times_the_budget_finish_within_it(tmp_path):
    budget = 24 * 2**20
    # Wide attention makes a page 192 KiB, so that state dwarfs what else a process allocates.
    model = tiny_llama(tmp_path, num_hidden_layers=3, num_key_value_heads=4, head_dim=128)
    seen = elsewhere.run(elsewhere.crowd, model, budget, 200)
    assert seen["right"] == 2 * 200
    assert seen["state"] >= 10 * budget
    assert seen["wakes"] > 180
    assert 0.9 * budget < seen["resident"] <= budget
    # Write buffers and Python's own objects are outside the budget.
    assert 0.8 * budget < seen["real"] < budget + 12 * 2**20
