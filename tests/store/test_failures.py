import errno
import os
import resource
import shutil
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import pytest

import tenuto
from tenuto.errors import CorruptSnapshot, NotFound, OverBudget, StoreError
from tenuto.state import codec
from tenuto.store import Store, Unsettled, inspection, open_snapshot, writing_snapshot
from tenuto.store.backend import CHUNKS
from tests.store import elsewhere
from tests.store.chats import TEXTS, Hybrid, say, store_of
from tests.store.small_disk import no_space, writes_through
from tests.store.support import files_mentioning, flip, overwrite, watch
from tests.tiny_models import tiny_llama


def test_killed_at_100_moments_it_loses_no_turn_and_shows_no_half(tiny_folder, folder):
    seen = elsewhere.run(elsewhere.kills, tiny_folder, folder, 100)
    assert seen["turns"] > 60
    assert seen["mid_write"] > 0


def test_killed_while_it_makes_room_on_a_full_disk_it_loses_no_turn(tiny_folder, folder):
    assert elsewhere.run(elsewhere.kills, tiny_folder, folder, 25, 2**20)["turns"] > 12


def test_killed_while_it_migrates_rebuilds_and_erases_it_loses_no_turn(
    tiny_folder, folder, tmp_path
):
    other = tiny_llama(tmp_path / "other", seed=1)
    assert elsewhere.run(elsewhere.kills_while_moving, tiny_folder, other, folder, 16) > 8


def fork(engine, held):
    held["a"].fork("b")


def delete(engine, held):
    engine.session("b").delete()


def erase(engine, held):
    engine.erase("a")
    assert not files_mentioning(b"Question 2", engine.store)


STEPS = [
    lambda engine, held: held.setdefault("a", engine.session("a")).turns,
    lambda engine, held: say(held["a"], TEXTS[0]),
    lambda engine, held: held["a"].suspend(),
    lambda engine, held: say(held["a"], TEXTS[1]),
    fork,
    lambda engine, held: held["a"].rewind(to=1),
    delete,
    lambda engine, held: store_of(engine).gc() and None,
    lambda engine, held: say(held["a"], TEXTS[2]),
]
MOVING_STEPS = [
    lambda engine, held: held.setdefault("a", engine.session("a")).turns,
    lambda engine, held: say(held["a"], TEXTS[1]),
    fork,
    lambda engine, held: held["a"].rewind(to=0),
    lambda engine, held: held["a"].suspend(),
    lambda engine, held: say(held["a"], TEXTS[2] * 50),
    erase,
    lambda engine, held: say(held.get("b") or held.setdefault("b", engine.session("b")), "Well?"),
]


def stored(location):
    """Every byte of every checkpoint, as another process would find it."""
    store = Store(location)
    return {
        each.id: [
            (point.turn, list(store.get_all(list(point.refs()))))
            for point in store.read("", each.id).manifest.savepoints
        ]
        for each in store.sessions()
    }


class Fault:
    """Fails the operation with a number, before or after it acts, and perhaps all that follow."""

    def __init__(self, at, *, lands, lasts):
        self.at, self.lands, self.lasts = at, lands, lasts
        self.numbers, self.armed, self.struck = count(), False, False

    def __call__(self, call, error):
        if not self.armed:
            return call()
        if next(self.numbers) == self.at:
            self.struck = True
            if self.lands:
                call()
            raise error
        if self.struck and self.lasts:
            raise error
        return call()


def run_with_faults(model, place, install, steps, options=None, **kind):
    """Take the steps once for each operation, failing it, and return how many there were."""
    options = options or {"prefix_cache": False}
    with tenuto.Engine(model, store=place("clean"), **options) as engine:
        held, results, states = {}, [], [stored(place("clean"))]
        for step in steps:
            results.append(step(engine, held))
            states.append(stored(place("clean")))
    for at in count():
        fault, location, held = Fault(at, **kind), place(at), {}
        with tenuto.Engine(model, store=location, **options) as engine:
            install(engine, fault)
            for number, step in enumerate(steps):
                fault.armed = not fault.struck
                try:
                    assert step(engine, held) == results[number]
                except StoreError as error:
                    fault.armed = False
                    landed = stored(location) != states[number]
                    if landed:
                        assert stored(location) == states[number + 1]
                        assert isinstance(error, Unsettled) or step in (delete, erase)
                    # Retried as a client would, a step that had landed must not count twice.
                    if not (landed and step in (fork, delete)):
                        assert step(engine, held) == results[number]
                fault.armed = False
            assert stored(location) == states[-1]
            engine._runtime.pool.audit()
        if not fault.struck:
            break
    return at


def in_backend(engine, fault):
    def around(name, arguments, call):
        if name in ("release", "stream"):  # neither raises for itself
            return call()
        return fault(call, StoreError("No space left on device"))

    watch(store_of(engine), around)


@pytest.mark.parametrize(("lands", "lasts"), [(False, False), (True, True)])
def test_a_failure_at_every_operation_loses_nothing(tiny_model, location, lands, lasts):
    steps, least = (STEPS, 40) if isinstance(location, Path) else (STEPS[:2], 8)
    place = lambda name: f"{location}/{name}"  # noqa: E731
    assert run_with_faults(tiny_model, place, in_backend, steps, lands=lands, lasts=lasts) >= least


@pytest.mark.parametrize("lasts", [False, True])
def test_a_failure_of_every_sync_and_rename_loses_nothing(tiny_model, folder, lasts, monkeypatch):
    real = {"fsync": os.fsync, "replace": os.replace}

    def in_system(engine, fault):
        for name, call in real.items():
            error = OSError(errno.EIO, os.strerror(errno.EIO))
            monkeypatch.setattr(os, name, lambda *a, c=call, e=error: fault(lambda: c(*a), e))

    place = lambda name: f"{folder}/{name}"  # noqa: E731
    assert run_with_faults(tiny_model, place, in_system, STEPS[:2], lands=False, lasts=lasts) >= 9


@pytest.mark.parametrize("lasts", [False, True])
def test_a_disk_that_fills_at_every_write_loses_nothing(tiny_model, folder, lasts):
    faults = []

    def write(call, nbytes):
        return faults[-1](call, no_space()) if faults and nbytes else call()

    place = lambda name: f"{folder}/{name}"  # noqa: E731
    with writes_through(folder, write):
        install = lambda engine, fault: faults.append(fault)  # noqa: E731
        assert run_with_faults(tiny_model, place, install, STEPS, lands=True, lasts=lasts) >= 15


@pytest.mark.parametrize("how", ["each operation", "and all after it", "a full disk"])
def test_a_failure_while_migrating_rebuilding_or_erasing_loses_nothing(tiny_model, tmp_path, how):
    with tenuto.Engine(tiny_llama(tmp_path / "old", seed=1), store=tmp_path / "first") as engine:
        say(engine.session("a"), TEXTS[0])
    faults, stores = [], tmp_path / "stores"

    def place(name):
        path = stores / str(name)
        return path if path.exists() else shutil.copytree(tmp_path / "first", path)

    def write(call, nbytes):
        return faults[-1](call, no_space()) if faults and nbytes else call()

    install = (lambda _, fault: faults.append(fault)) if how == "a full disk" else in_backend
    options, lasts = {"store_cache": False, "migrate": True}, how != "each operation"
    with writes_through(stores, write):
        failed = run_with_faults(
            tiny_model, place, install, MOVING_STEPS, options, lands=lasts, lasts=lasts
        )
    assert failed >= (8 if how == "a full disk" else 40)


@contextmanager
def no_room_past(nbytes):
    """The system itself cuts writes short."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("room", [0, 500, 5000])
def test_on_a_full_disk_a_turn_fails_whole(tiny_model, folder, room):
    with tenuto.Engine(tiny_model, store=folder) as engine:
        chat = engine.session("a")
        say(chat, TEXTS[0])
        before, expected = stored(folder), say(chat.fork(), TEXTS[1])
        with pytest.raises(StoreError, match="free space"), no_room_past(room):
            say(chat, TEXTS[1])
        with no_room_past(room):
            store_of(engine).gc()
        assert (chat.turns, stored(folder)) == (1, before)
        assert len(store_of(engine).backend.names(CHUNKS)) == len(
            {ref.name for ref in store_of(engine).read("", "a").manifest.refs().values()} - {""}
        )
        assert say(chat, TEXTS[1]) == expected


def test_with_nowhere_to_spill_newcomers_are_refused_and_no_state_is_lost():
    with tenuto.Engine(Hybrid(), memory="64KiB") as engine:
        paused = engine.session("paused")
        paused.send(1)
        with paused.fork() as twin:
            expected = twin.send(2)
        with pytest.raises(StoreError), no_room_past(0):
            for number in range(20):
                engine.session(str(number)).send(number)
        assert paused.resident
        assert paused.send(2) == expected


def test_a_write_in_doubt_does_not_lock_its_own_session_out(tiny_model, folder):
    with tenuto.Engine(tiny_model, store=folder, durability="suspend") as engine:
        chat, down = engine.session("a"), []

        def lose_the_answer(name, _, call):
            if down == [True] and name != "release":
                raise StoreError("unreachable")
            result = call()
            if name == "swap" and not down:
                down.append(True)
                raise StoreError("unreachable")
            return result

        watch(store_of(engine), lose_the_answer)
        say(chat, TEXTS[0])
        with pytest.raises(StoreError, match="may or may not"):
            chat.suspend()
        down.append(False)
        say(chat, TEXTS[1])
    assert Store(folder).sessions()[0].turns == 2


@pytest.mark.parametrize(
    ("damage", "cause"),
    [(flip, "checksum"), (lambda data: data[:-1], "truncated"), (lambda data: None, "missing")],
)
def test_a_damaged_session_is_refused_and_harms_no_other(tiny_model, location, damage, cause):
    with tenuto.Engine(tiny_model, store=location, prefix_cache=False) as engine:
        for id in "ab":
            say(engine.session(id), id * 100)
        expected = say(engine.session("b").fork(), "More.")
    store = Store(location)
    pages = store.read("", "a").manifest.savepoints[-1].objects["kv"].chunks
    overwrite(store, CHUNKS, pages[2].name, damage)
    with tenuto.Engine(tiny_model, store=location, prefix_cache=False) as engine:
        chats = [engine.session(id) for id in "ab"]
        turns = [(chat, "More.") for chat in chats]
        refused, _ = engine.send_all(turns, return_exceptions=True, max_tokens=4)
        assert isinstance(refused, CorruptSnapshot)
        assert cause in str(refused)
        chats[1].rewind()
        assert say(chats[1], "More.") == expected
        assert (chats[0].turns, chats[0].resident) == (1, False)
        assert engine.stats().resident_bytes == chats[1].nbytes
        assert chats[0].messages[0]["content"] == "a" * 100
        chats[0].rewind()
        say(chats[0], "The turn before the damage is whole.")
    assert not any(verdict.problems for verdict in inspection.verify(store))


def test_a_bad_snapshot_changes_nothing(tiny_model, folder, tmp_path):
    path = tmp_path / "a"
    with tenuto.Engine(tiny_model, store=folder) as engine:
        chat = engine.session("a")
        say(chat, TEXTS[0])
        say(chat, TEXTS[1])
        chat.save(path)
        whole, before, resident = path.read_bytes(), stored(folder), engine.stats().resident_bytes
        for at in range(0, len(whole), len(whole) // 20):
            for damaged in (flip(whole, at), whole[:at]):
                path.write_bytes(damaged)
                with pytest.raises(CorruptSnapshot):
                    engine.load(path, id="b")
        with pytest.raises(NotFound):
            engine.load(tmp_path / "missing", id="b")
        assert (stored(folder), engine.stats().resident_bytes) == (before, resident)


def document(header):
    return len(header).to_bytes(8, "little") + header.encode()


def tensor_of(shape):
    return document(
        '{"__metadata__":{"tenuto":"{\\"$tensor\\":0}"},"0":{"dtype":"F32","shape":' + shape + "}}"
    )


CLAIMS = {
    "a huge tensor": (
        "carry",
        lambda each, add: each._replace(chunks=(add(tensor_of("[2147483648,1024]")),)),
    ),
    "a huge empty tensor": (
        "carry",
        lambda each, add: each._replace(chunks=(add(tensor_of(f"{[0] + [2**31] * 4}")),)),
    ),
    "a huge header": ("carry", lambda each, add: each._replace(chunks=(add(b"\xff" * 16),))),
    "endless nesting": (
        "carry",
        lambda each, add: each._replace(chunks=(add(document("[" * 50_000)),)),
    ),
    "rows it lacks": ("kv", lambda each, add: each._replace(meta=each.meta | {"seen": 2**40})),
    "pages it lacks": (
        "kv",
        lambda each, add: each._replace(meta=each.meta | {"pages": [2**40] * 2}),
    ),
    "rows past a page": (
        "kv",
        lambda each, add: each._replace(
            chunks=(add(codec.pack({"group": 0, "rows": [0, 2**40]}, {})),)
        ),
    ),
    "one frame over and over": (
        "frames",
        lambda each, add: each._replace(chunks=each.chunks * 2000),
    ),
}


def forge(original, path, name, change):
    """Copy a snapshot with one object changed, and every checksum true."""
    with open_snapshot(original) as source, writing_snapshot(path) as writer:
        (point,) = source.manifest.savepoints
        for ref in point.refs():
            writer.add(lambda ref=ref: source.get(ref))
        changed = change(point.objects[name], lambda data: writer.add(lambda: data))
        point = point._replace(objects=point.objects | {name: changed})
        writer.commit(source.manifest._replace(savepoints=(point,)))


@pytest.mark.parametrize("claim", CLAIMS)
def test_a_snapshot_with_true_checksums_and_absurd_claims_is_refused(claim, tmp_path):
    name, change = CLAIMS[claim]
    with tenuto.Engine(Hybrid(), memory="1MiB", keep_turns=0) as engine:
        with engine.session() as session:
            session.send(1)
            session.save(tmp_path / "a")
        forge(tmp_path / "a", tmp_path / "b", name, change)
        with pytest.raises(OverBudget if name == "frames" else CorruptSnapshot):
            engine.load(tmp_path / "b")
        assert engine.stats().resident_bytes == 0


def holding(value):
    return lambda each, add: each._replace(chunks=(add(codec.pack(value, {})),))


def described(**meta):
    return lambda each, add: each._replace(meta=each.meta | meta)


def without_origin(each, add):
    return each._replace(meta={key: each.meta[key] for key in each.meta.keys() - {"origin"}})


NOT_A_CHAT = {
    "no origin": ("kv", without_origin),
    "a context that is text": ("kv", described(max_context="")),
    "pages to spare": ("kv", lambda each, add: each._replace(chunks=each.chunks * 2)),
    "dropped rows": ("kv", described(start=40)),
    "no attention": ("kv", lambda each, add: each._replace(meta={"reset": True}, chunks=())),
    "reset, with chunks": ("tokens", lambda each, add: each._replace(meta={"reset": True})),
    "a number for a message": ("messages", holding(5)),
    "a message without content": ("messages", holding({"role": "assistant"})),
    "a tag of the wrong shape": ("messages", holding({"$dict": 5})),
    "text for tokens": ("tokens", holding("abc")),
    "a number for a tool": ("tools", holding([1])),
    "an empty receipt": ("receipts", holding(["key", "request", {}])),
}


@pytest.mark.parametrize("fault", NOT_A_CHAT)
def test_a_snapshot_with_true_checksums_that_no_chat_made_is_refused(fault, tiny_model, tmp_path):
    with tenuto.Engine(tiny_model, keep_turns=0) as engine:
        with engine.session() as chat:
            say(chat, TEXTS[0])
            chat.save(tmp_path / "a")
        forge(tmp_path / "a", tmp_path / "b", *NOT_A_CHAT[fault])
        with pytest.raises(CorruptSnapshot):
            engine.load(tmp_path / "b", id="b")
        assert (engine.sessions(), engine.stats().resident_bytes) == ([], 0)
