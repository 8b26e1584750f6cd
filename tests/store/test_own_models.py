"""Derived state, identity and migration, for a model that a user wrote."""

import importlib.util
import sys

import pytest
import torch

import tenuto
from tenuto.errors import CorruptSnapshot, InvalidInput
from tenuto.ops import Call, Model, verb
from tenuto.state import CacheGroup, FixedState, LatentBuffer, PagedKV, State
from tenuto.store import Store
from tests.store.chats import Hybrid, store_of
from tests.store.support import bytes_in, watch

TABLE_BYTES = 64 * 1024


class Echo(Model):
    """Its table is large, and follows from its few readings."""

    def __init__(self, seed=0):
        self.weights = torch.randn(TABLE_BYTES // 4, generator=torch.Generator().manual_seed(seed))
        self.steps = self.largest_batch = 0

    def new_state(self, pool):
        return State(readings=LatentBuffer(), table=FixedState(), label=FixedState())

    def start(self, state, label=None):
        state.label.commit(label)

    def derived(self, state):
        return ["table"]

    def turn(self, state, reading):
        state.readings.append(reading)
        table = state.table.view()
        for each in state.readings.view() if table is None else [reading]:
            table = yield Call(self.step, (table, each))
        state.table.commit(table)
        return table[:4].tolist()

    def step(self, items):
        self.steps += len(items)
        self.largest_batch = max(self.largest_batch, len(items))
        return [torch.tanh(self.weights * each + (0 if t is None else t)) for t, each in items]

    @verb
    def rename(self, state, label):
        state.label.commit(label)


def replies(model, readings):
    with tenuto.Engine(model) as engine, engine.session() as session:
        return [session.send(each) for each in readings]


def stored_by(model, folder, readings=(1, 2, 3), **options):
    with tenuto.Engine(model, store=folder, **options) as engine:
        session = engine.session("a", label="first")
        for each in readings:
            session.send(each)


@pytest.mark.parametrize("durability", ["turn", "suspend"])
@pytest.mark.parametrize("then", [True, False])
def test_what_is_derived_is_not_written_and_comes_back_the_same(folder, tmp_path, durability, then):
    stored_by(Echo(), folder, store_cache=False, durability=durability)
    assert bytes_in(folder) < TABLE_BYTES / 8
    with tenuto.Engine(Echo(), store=folder, store_cache=then) as engine:
        session = engine.session("a")
        assert session.view("table") is None
        assert session.send(4) == replies(Echo(), [1, 2, 3, 4])[-1]
        session.save(tmp_path / "a")
        assert ((tmp_path / "a").stat().st_size > TABLE_BYTES) == then
        for each in (engine.load(tmp_path / "a"), session):
            each.rewind(to=2)
            assert each.send(5) == replies(Echo(), [1, 2, 5])[-1]


def test_the_model_decides_unless_the_engine_is_told(tmp_path):
    frugal = Echo()
    frugal.store_cache = False
    for name, model, option, writes in [
        ("default", Echo(), None, True),
        ("frugal", frugal, None, False),
        ("told", frugal, True, True),
    ]:
        stored_by(model, tmp_path / name, store_cache=option)
        assert (bytes_in(tmp_path / name) > TABLE_BYTES) == writes
    for option in ({"store_cache": "no"}, {"migrate": None}):
        with pytest.raises(InvalidInput, match="True or False"):
            tenuto.Engine(Echo(), **option)


def test_old_caches_go_before_any_session_and_with_no_write():
    model = Echo()
    with tenuto.Engine(model, memory=5 * TABLE_BYTES, store_cache=False) as engine:
        sessions = [engine.session(id) for id in "ab"]
        for reading in range(10):
            for session in sessions:
                session.send(reading)
        assert (model.steps, engine.stats().spills) == (20, 0)
        assert not engine._runtime.storage.is_open
        sessions[0].rewind(to=2)
        assert sessions[0].send(7) == replies(Echo(), [0, 1, 7])[-1]


def test_a_spill_writes_only_inputs(folder):
    with tenuto.Engine(
        Echo(), memory=3 * TABLE_BYTES, store=folder, durability="suspend", store_cache=False
    ) as engine:
        sessions = [engine.session(id) for id in "abcd"]
        for reading, expected in zip((1, 2), replies(Echo(), [1, 2]), strict=True):
            assert [session.send(reading) for session in sessions] == [expected] * 4
        assert engine.stats().spills > 0
        assert bytes_in(folder) < TABLE_BYTES / 2


def test_turns_wait_for_room_to_rebuild_also_after_one_that_did_not(folder):
    with tenuto.Engine(Echo(), store=folder, store_cache=False) as engine:
        for id in "abcdef":
            (session := engine.session(id)).send(1)
            session.suspend()
            session.rename("second")
    model = Echo()
    memory = int(2.5 * TABLE_BYTES)
    with tenuto.Engine(model, store=folder, store_cache=False, memory=memory) as engine:
        results = engine.send_all([(engine.session(id), 2) for id in "abcdef"])
    assert results == replies(Echo(), [1, 2])[-1:] * 6
    assert model.largest_batch <= 2


def test_a_name_that_the_state_lacks_is_an_error():
    model = Echo()
    model.derived = lambda state: ["tabel"]
    with (
        tenuto.Engine(model, store_cache=False) as engine,
        pytest.raises(InvalidInput, match="'tabel'"),
    ):
        engine.session()


@pytest.mark.parametrize("store_cache", [True, False])
def test_new_weights_are_refused_or_else_rebuild_from_the_inputs(folder, store_cache):
    stored_by(Echo(), folder, store_cache=store_cache)
    with (
        tenuto.Engine(Echo(1), store=folder) as engine,
        pytest.raises(CorruptSnapshot, match=r"different model weights;.*migrate=True"),
    ):
        engine.session("a")
    before = Store(folder).read("", "a").version
    with tenuto.Engine(Echo(1), store=folder, migrate=True) as engine:
        session = engine.session("a", label="first")
        assert session.view("readings") == [1, 2, 3]
        with pytest.raises(TypeError):
            session.send("four")
        session.suspend()
        assert Store(folder).read("", "a").version == before
        assert session.send(4) == replies(Echo(1), [1, 2, 3, 4])[-1]
    with tenuto.Engine(Echo(1), store=folder) as engine:
        session = engine.session("a")
        session.rewind()
        assert session.send(5) == replies(Echo(1), [1, 2, 3, 5])[-1]
        with pytest.raises(CorruptSnapshot, match="migrate=True"):
            session.rewind(to=2)
    with tenuto.Engine(Echo(1), store=folder, migrate=True) as engine:
        assert engine.session("a").fork(at=1).send(6) == replies(Echo(1), [1, 6])[-1]
    with tenuto.Engine(Echo(), store=folder) as engine:
        earlier = engine.session("a", create=False).fork(at=2)
        assert earlier.send(3) == replies(Echo(), [1, 2, 3])[-1]


class Opaque(Echo):
    def derived(self, state):
        return []


class Forgetful(Echo):
    def new_state(self, pool):
        return State(table=FixedState(), label=FixedState())


class Attentive(Echo):
    cache_groups = (CacheGroup(1, 1, 4),)

    def new_state(self, pool):
        objects = {"readings": LatentBuffer(), "table": FixedState(), "label": FixedState()}
        return State(kv=PagedKV(pool), **objects)

    def turn(self, state, reading):
        state.kv.commit([[torch.ones(1, 1, 4)]] * 2)
        return (yield from super().turn(state, reading))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (Opaque, Opaque, "names nothing"),
        (Echo, Forgetful, "holds 'readings'"),
        (Attentive, Attentive, "'kv' cannot be rebuilt"),
    ],
)
def test_what_cannot_be_rebuilt_is_refused_and_left_as_it_was(folder, old, new, cause):
    stored_by(old(), folder)
    with (
        tenuto.Engine(new(1), store=folder, migrate=True) as engine,
        pytest.raises(CorruptSnapshot, match=cause),
    ):
        engine.session("a").send(4)
    with tenuto.Engine(old(), store=folder) as engine:
        assert engine.session("a").send(4) == replies(old(), [1, 2, 3, 4])[-1]


def test_a_model_may_convert_the_state_itself(folder):
    class Renamed(Model):
        def new_state(self, pool):
            return State(total=FixedState(0))

        def start(self, state, label):
            pass

        def migrate(self, state, stored):
            assert "model" in stored.changed
            state.total.commit(sum(stored.view("readings")))

        def turn(self, state, reading):
            yield None
            state.total.commit(state.total.view() + reading)
            return state.total.view()

    stored_by(Echo(), folder)
    with tenuto.Engine(Renamed(), store=folder, migrate=True) as engine:
        assert engine.session("a").send(4) == 10


def test_any_models_session_can_be_read_saved_and_deleted(tiny_model, location, tmp_path):
    stored_by(Echo(), location)
    with tenuto.Engine(tiny_model, store=location) as engine:
        engine.session("chat").send("Hello.", max_tokens=2)
    with tenuto.Engine(Hybrid(), store=location, expire_after=1e-6) as engine:
        session, chat = (engine.session(id, create=False) for id in ("a", "chat"))
        assert (session.turns, session.view("readings")) == (3, [1, 2, 3])
        assert chat.messages[0] == {"role": "user", "content": "Hello."}
        with pytest.raises(InvalidInput, match="only the model that stored"):
            chat.view("kv")
        with pytest.raises(CorruptSnapshot, match="different"):
            session.send(4)
        session.save(tmp_path / "a")
        session.delete()
        chat.delete()
    assert Store(location).sessions() == []
    with tenuto.Engine(Echo()) as engine:
        assert engine.load(tmp_path / "a").send(4) == replies(Echo(), [1, 2, 3, 4])[-1]
    with tenuto.Engine(Echo(1), migrate=True) as engine:
        assert engine.load(tmp_path / "a").send(4) == replies(Echo(1), [1, 2, 3, 4])[-1]


def test_a_migration_that_cannot_be_written_changes_nothing(folder):
    def full(name, _, call):
        if name == "put":
            raise tenuto.StoreError("No space left on device")
        return call()

    stored_by(Echo(), folder)
    with tenuto.Engine(Echo(1), store=folder, migrate=True) as engine:
        watch(store_of(engine), full)
        with pytest.raises(tenuto.StoreError):
            engine.session("a").send(4)
    with tenuto.Engine(model := Echo(), store=folder) as engine:
        assert engine.session("a").send(4) == replies(Echo(), [1, 2, 3, 4])[-1]
        assert model.steps == 1


def test_what_was_stored_under_a_class_name_opens_once_and_is_then_guarded(folder, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(Model, "identity", {"model": "Echo"})
        stored_by(Echo(), folder)
    with tenuto.Engine(model := Echo(), store=folder) as engine:
        assert engine.session("a").send(4) == replies(Echo(), [1, 2, 3, 4])[-1]
        assert model.steps == 1
    with (
        tenuto.Engine(Echo(1), store=folder) as engine,
        pytest.raises(CorruptSnapshot, match="weights"),
    ):
        engine.session("a")


SOURCE = '''
import threading
import numpy as np
import torch
from tenuto.ops import Model
from tenuto.state import FixedState, State

STRIDE = 2
OFFSETS = np.zeros(3)

def squash(x):
    return x / 3

class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(1, 1)
        self.register_buffer("scratch", torch.rand(1), persistent=False)

    def forward(self, x):
        return self.linear(x) + 1

class Tracker(Model):
    def __init__(self):
        torch.manual_seed(0)
        self.parts = {"block": Block()}
        self.decay = 0.5
        self.calls, self.folder, self.lock = 0, "/models", threading.Lock()

    def new_state(self, pool):
        return State(total=FixedState(0.0))

    def turn_bytes(self, request):
        return 64

    def turn(self, state, reading):
        """Add a reading."""
        yield None
        state.total.commit(state.total.view() + squash(reading * STRIDE + OFFSETS[0]))
        return state.total.view()
'''
EDITS = {
    ("Add a reading.", "Adds one."): set(),
    ("        yield None\n", "        # Ask.\n\n        yield (None)\n"): set(),
    ('0, "/models"', '0,  "/models"'): set(),
    ("return 64", "return 128"): set(),
    ("view() + squash", "view() - squash"): {"model code"},
    ("x / 3", "x / 4"): {"model code"},
    ("(x) + 1", "(x) + 2"): {"model code"},
    ("STRIDE = 2", "STRIDE = 3"): {"model code"},
    ("np.zeros(3)", "np.ones(3)"): {"model weights"},
}


def tracker(path, source, monkeypatch):
    path.write_text(source)
    spec = importlib.util.spec_from_file_location("trackers", path)
    monkeypatch.setitem(sys.modules, "trackers", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module.Tracker()


def differences(identity, model):
    return {name for name, value in model.identity.items() if identity[name] != value}


def test_an_identity_follows_code_and_weights_and_nothing_else(tmp_path, monkeypatch):
    model = tracker(tmp_path / "first.py", SOURCE, monkeypatch)
    identity = model.identity
    for number, (edit, expected) in enumerate(EDITS.items()):
        edited = tracker(tmp_path / f"{number}.py", SOURCE.replace(*edit), monkeypatch)
        assert differences(identity, edited) == expected, edit
    model.calls, model.folder = 9, "/elsewhere"
    model.parts["block"].scratch += 1
    assert differences(identity, model) == set()
    model.decay = 0.25
    assert differences(identity, model) == {"model weights"}
    model.decay = 0.5
    model.parts["block"].linear.bias.data += 1
    assert differences(identity, model) == {"model weights"}


def test_a_transformers_network_counts_by_its_weights(tiny_folder):
    from transformers import AutoModel, AutoTokenizer

    def load():
        model = Echo()
        model.network = AutoModel.from_pretrained(tiny_folder)
        model.tokenizer = AutoTokenizer.from_pretrained(tiny_folder)
        return model

    identity, model = load().identity, load()
    model.network(torch.tensor([[5, 6]]))
    assert differences(identity, model) == set()
    model.network.norm.weight.data += 1
    assert differences(identity, model) == {"model weights"}


def test_code_with_no_source_file_has_an_identity_too():
    def identity(source):
        exec(source, scope := {"__name__": "typed"})
        return scope["Tracker"]().identity

    assert identity(SOURCE) == identity(SOURCE) != identity(SOURCE.replace("x / 3", "x / 4"))


def test_edited_code_is_refused_until_it_is_told_to_go_on(folder, tmp_path, monkeypatch):
    with tenuto.Engine(tracker(tmp_path / "old.py", SOURCE, monkeypatch), store=folder) as engine:
        engine.session("a").send(3)
    edited = tracker(tmp_path / "new.py", SOURCE.replace("x / 3", "x / 4"), monkeypatch)
    with (
        tenuto.Engine(edited, store=folder) as engine,
        pytest.raises(CorruptSnapshot, match="different model code;"),
    ):
        engine.session("a")
    with tenuto.Engine(edited, store=folder, migrate=True) as engine:
        assert engine.session("a").send(4) == 2 + 2
