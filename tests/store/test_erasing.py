"""After an erase nothing is left of a session, and everything is left of the others."""

import asyncio
import os
import time

import pytest
from typer.testing import CliRunner

import tenuto
from tenuto.cli import app
from tenuto.errors import Conflict, InvalidInput, StoreError
from tenuto.ops import Call, Model
from tenuto.state import FixedState, State
from tenuto.store import Store
from tenuto.store.backend import CHUNKS, HEADS, PREFIXES, SERVER
from tenuto.store.head import head_key
from tests.store.chats import OPTIONS, say, store_of
from tests.store.support import (
    chunk_names,
    files_mentioning,
    flip,
    following,
    mentions,
    overwrite,
    page,
    watch,
)
from tests.store.test_released_sessions import FILES, opened

WORD = b"xylophone"
SECRET = "My password is xylophone. " * 5
LONG_SECRET = SECRET * 20
"""Too long to ride in a head."""
OTHER = "Something that may be kept, and is longer than a page. " * 3
OPENING = len("1user\n")
"""The tokens that any two chats share."""


def hits(engine, text, **settings):
    with engine.session(**settings) as chat:
        return chat.send(text, **OPTIONS).usage.cached_tokens


def to_disk(engine):
    engine._runtime.pool.trim()


@pytest.mark.parametrize("where", ["resident", "suspended", "evicted", "restarted"])
def test_no_file_and_no_cache_has_the_session(tiny_model, folder, where):
    engine = tenuto.Engine(tiny_model, store=folder, keep_turns=1)
    chat = engine.session("ada")
    say(chat, undone := "Undone: " + SECRET)
    chat.rewind()
    for text in (SECRET, LONG_SECRET, SECRET):
        say(chat, text)
    if where in ("suspended", "evicted"):
        chat.suspend()
    if where == "evicted":
        to_disk(engine)
    if where == "restarted":
        engine.close()
        engine = tenuto.Engine(tiny_model, store=folder)
    assert len(files_mentioning(WORD, folder)) > 1
    with engine:
        engine.session("ada").delete(erase=True)
        assert (engine.stats().cached_bytes, engine.stats().stored_prefix_bytes) == (0, 0)
        engine._runtime.pool.audit()
    assert files_mentioning(WORD, folder) == []
    assert [Store(folder).backend.names(area) for area in (HEADS, CHUNKS, PREFIXES)] == [[]] * 3
    with tenuto.Engine(tiny_model, store=folder) as engine:
        assert (hits(engine, SECRET), hits(engine, undone)) == (0, OPENING)


def test_forks_neighbours_and_other_tenants_keep_what_they_have(tiny_model, location):
    with tenuto.Engine(tiny_model, store=location) as engine:
        hits(engine, OTHER, tenant="stored")
        to_disk(engine)
        hits(engine, OTHER, tenant="cached")
        say(chat := engine.session("ada"), OTHER)
        twin, spilled = chat.fork("twin"), chat.fork("spilled")
        spilled.suspend()
        held = len(twin.view("tokens"))
        with chat.fork() as trial:
            messages = trial.messages
            say(chat, SECRET)
            expected = say(trial, "Go on.")
        chat.delete(erase=True)
        # The fork's last page has rows of the erased turn too.
        assert held - 32 <= hits(engine, SECRET, messages=messages) <= held
        for tenant in ("stored", "cached"):
            assert hits(engine, OTHER, tenant=tenant) >= 160
        assert say(twin, "Go on.") == say(spilled, "Go on.") == expected
        engine._runtime.pool.audit()


@pytest.mark.parametrize("name", ["llama", "gemma3", "lfm2", "qwen3_5"])
def test_with_no_store_a_spilled_temporary_session_goes_too(name):
    with tenuto.Engine(FILES / "models" / name) as engine:
        say(chat := engine.session(), SECRET)
        chat.suspend()
        with chat.stream("Cancelled: " + SECRET, **OPTIONS) as stream:
            next(stream)
            with pytest.raises(Conflict):
                chat.delete(erase=True)
        spills = store_of(engine).backend.root
        assert files_mentioning(WORD, spills) and hits(engine, SECRET) > 100
        chat.delete(erase=True)
        assert (files_mentioning(WORD, spills), engine.stats().cached_bytes) == ([], 0)
        assert hits(engine, SECRET) == 0


class Remembering(Model):
    def __init__(self):
        self.calls = self.erasures = 0

    def new_state(self, pool):
        return State(last=FixedState())

    def turn(self, state, text):
        state.last.commit((yield Call(self.shout, text, key=text, cached=True)))

    def shout(self, texts):
        self.calls += len(texts)
        return [text.upper() for text in texts]

    def erase_caches(self, among):
        self.erasures += 1


def test_cached_results_go_and_the_model_is_told():
    async def main():
        async with tenuto.AsyncEngine(model := Remembering()) as engine:
            for erase, calls in [(False, 2), (False, 2), (True, 2), (False, 3)]:
                async with await engine.session(tenant="other") as other:
                    await other.send(SECRET)
                await (session := await engine.session("ada")).send(SECRET)
                await session.delete(erase=erase)
                assert model.calls == calls
            await engine.erase("ada")
            assert model.erasures == 2
            with pytest.raises(InvalidInput, match="True or False"):
                await (await engine.session()).delete(erase="no")

    asyncio.run(main())


@pytest.mark.parametrize("how", ["deleted", "damaged", "failed", "another model's"])
def test_an_id_can_be_erased_whatever_became_of_its_session(tiny_model, folder, how):
    with tenuto.Engine(tiny_model, store=folder) as engine:
        say(engine.session("ada"), LONG_SECRET)
    key = head_key("", "ada")
    # As a killed writer would, and as release 0.1.0 named its prefixes.
    (folder / "staging" / f"{key[:16]}{'0' * 16}").write_bytes(WORD)
    (folder / "prefixes" / f"{'1' * 64}-{'2' * 64}").write_bytes(WORD)
    model = Remembering() if how == "another model's" else tiny_model
    with tenuto.Engine(model, store=folder) as engine:
        if how == "deleted":
            engine.session("ada").delete()
        if how == "damaged":
            overwrite(store_of(engine), HEADS, key, lambda data: flip(data, 20))
        if how == "failed":
            failures = [StoreError("down")]

            def fail_once(name, arguments, call):
                if name == "remove" and arguments[0] == CHUNKS and failures:
                    raise failures.pop()
                return call()

            watch(store_of(engine), fail_once)
            with pytest.raises(StoreError, match="erase it again"):
                engine.session("ada").delete(erase=True)
        assert files_mentioning(WORD, folder)
        engine.erase("ada")
    assert files_mentioning(WORD, folder) == Store(folder).backend.names(PREFIXES) == []


def test_a_write_that_never_finished_in_a_bucket_is_erased_at_once(bucket):
    store = Store(bucket)
    store.backend.batch_bytes = 1
    with store.writing("", "ada", None) as ada, store.writing("", "bob", None) as bob:
        erased = following(None, [ada.add(lambda: WORD * 1000)])
        kept = following(None, [bob.add(lambda: page(1))])
        CliRunner().invoke(app, ["sessions", "rm", "--store", bucket, "--erase", "ada"])
        assert [store.backend.get(CHUNKS, name) for name in chunk_names(store)] == [page(1)]
        bob.commit(kept)
        with pytest.raises(Conflict):
            ada.commit(erased)


def test_the_command_erases_with_no_model(tiny_model, folder):
    with tenuto.Engine(tiny_model, store=folder) as engine:
        say(engine.session("ada"), LONG_SECRET)
        say(engine.session("bob", tenant="other"), OTHER)
    command = ["sessions", "rm", "--store", str(folder), "--erase", "ada", "gone"]
    result = CliRunner().invoke(app, command)
    assert (result.exit_code, result.stdout) == (0, "Erased 1 session.\n")
    assert files_mentioning(WORD, folder) == []
    with tenuto.Engine(tiny_model, store=folder) as engine:
        assert hits(engine, LONG_SECRET) == 0 < hits(engine, OTHER, tenant="other")


@pytest.mark.parametrize("where", ["resident", "suspended"])
def test_a_running_engine_does_not_write_back_what_another_process_erased(
    tiny_model, location, where
):
    with tenuto.Engine(tiny_model, store=location) as engine:
        say(chat := engine.session("ada"), SECRET)
        hits(engine, OTHER, tenant="other")
        if where == "suspended":
            chat.suspend()
        for _ in range(2):
            CliRunner().invoke(app, ["sessions", "rm", "--store", str(location), "--erase", "ada"])
        hits(engine, "Later.", tenant="third")
    assert len(Store(location).backend.names(SERVER)) == 1
    with tenuto.Engine(tiny_model, store=location) as engine:
        assert hits(engine, SECRET) == 0 < hits(engine, OTHER, tenant="other")
        engine.erase("someone")
        hits(engine, OTHER)
    with tenuto.Engine(tiny_model, store=location) as engine:
        assert hits(engine, OTHER) >= 160


def test_an_erase_between_an_engines_look_and_its_write_still_holds(tiny_model, folder):
    with tenuto.Engine(tiny_model, store=folder) as engine:
        say(engine.session("ada"), SECRET)
        tier = store_of(engine).prefixes
        put_all = tier.put_all

        def erase_first(chunks):
            tier.put_all = put_all
            CliRunner().invoke(app, ["sessions", "rm", "--store", str(folder), "--erase", "ada"])
            put_all(chunks)

        tier.put_all = erase_first
    assert Store(folder).sessions() == Store(folder).backend.names(PREFIXES) == []


def test_the_command_erases_from_a_released_store(tmp_path):
    store, _ = opened("chat", tmp_path)
    assert files_mentioning(b"about the sea", store)
    result = CliRunner().invoke(app, ["sessions", "rm", "--store", str(store), "--erase", "ada"])
    assert (result.exit_code, files_mentioning(b"about the sea", store)) == (0, [])


@pytest.mark.parametrize("durability", ["turn", "suspend"])
@pytest.mark.parametrize("where", ["resident", "suspended", "evicted"])
@pytest.mark.parametrize("verb", ["delete", "reset"])
def test_a_plain_delete_leaves_no_page_among_the_prefixes(
    tiny_model, folder, durability, where, verb
):
    with tenuto.Engine(tiny_model, store=folder, durability=durability) as engine:
        say(chat := engine.session("ada"), SECRET)
        if where != "resident":
            chat.suspend()
        if where == "evicted":
            to_disk(engine)
            assert any((folder / "prefixes").iterdir())
        getattr(chat, verb)()
    assert not any((folder / "prefixes").iterdir())


@pytest.mark.parametrize("how", ["reset", "rewind", "adopt"])
def test_undone_text_leaves_the_head_though_the_session_has_gone_on(folder, how):
    with tenuto.Engine(Remembering(), store=folder, durability="suspend") as engine:
        session = engine.session("ada")
        other = session.fork() if how == "adopt" else session
        session.send(SECRET)
        session.suspend()
        assert files_mentioning(WORD.upper(), folder)
        if how != "adopt":
            getattr(session, how)()
        other.send("One.")
        other.send("Two.")
        if how == "adopt":
            session.adopt(other)
    Store(folder).gc()
    assert files_mentioning(WORD.upper(), folder) == []


def test_pages_that_someone_sends_again_are_stored_for_a_month(tiny_model, folder):
    with tenuto.Engine(tiny_model, store=folder) as engine:
        say(engine.session("ada"), OTHER)
        engine.session("ada").delete()
        assert hits(engine, OTHER) >= 160
    for days, least, most in [(29, 160, 200), (31, 0, 0)]:
        for path in (folder / "prefixes").iterdir():
            os.utime(path, (time.time() - days * 86400,) * 2)
        with tenuto.Engine(tiny_model, store=folder) as engine:
            assert any((folder / "prefixes").iterdir()) == bool(most)
            assert least <= hits(engine, OTHER) <= most


def test_a_bucket_with_versioning_keeps_no_old_version(tiny_model, bucket):
    client = Store(bucket).backend.client
    name = f"versioned-{bucket.rpartition('/')[2]}"
    client.create_bucket(Bucket=name)
    client.put_bucket_versioning(Bucket=name, VersioningConfiguration={"Status": "Enabled"})

    def versions():
        listed = client.list_object_versions(Bucket=name)["Versions"]
        where = ({"Key": each["Key"], "VersionId": each["VersionId"]} for each in listed)
        return [(at["Key"], client.get_object(Bucket=name, **at)["Body"].read()) for at in where]

    with tenuto.Engine(tiny_model, store=f"s3://{name}/store") as engine:
        say(kept := engine.session("bob"), "Hi.")
        say(chat := engine.session("ada"), SECRET)
        assert any(mentions(WORD, data) for _, data in versions())
        chat.delete(erase=True)
        assert not any(mentions(WORD, data) for _, data in versions())
        own = f"store/chunks/{head_key('', 'ada')[:8]}"
        assert not any(key.startswith(own) for key, _ in versions())
        kept.suspend()
        say(kept, "Still there?")
