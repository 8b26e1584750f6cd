"""Chats and raw sessions that outlive their caches and their models."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

import tenuto
from tenuto.api import load_model
from tenuto.errors import CorruptSnapshot
from tenuto.store import Store
from tests.store.chats import OPTIONS, TEXTS, Hybrid, say
from tests.store.support import bytes_in
from tests.store.test_released_sessions import FILES, GREEDY, ask, opened, picture
from tests.tiny_models import tiny_checkpoint, tiny_llama
from tests.video.tiny import tiny_smolvlm

MODELS = FILES / "models"
CACHES = ("kv", "recurrent", "checkpoints", "positions")


def cache_chunks(folder):
    """For each savepoint."""
    savepoints = Store(folder).read("", "ada").manifest.savepoints
    return [sum(len(each.chunks_of(name)) for name in CACHES) for each in savepoints]


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    """Another family, shape of cache and vocabulary."""
    path = tiny_checkpoint(tmp_path_factory.mktemp("other"), "qwen3", seed=1) / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["e"] = vocabulary["e"], vocabulary["a"]
    path.write_text(json.dumps(tokenizer))
    return load_model(path.parent)


def test_a_real_chat_stores_under_a_hundredth_and_goes_on_with_the_same_bits(smollm, tmp_path):
    replies = {}
    for store_cache in (True, False):
        store = tmp_path / str(store_cache)
        with tenuto.Engine(smollm, store=store, store_cache=store_cache) as engine:
            for text in TEXTS[:2]:
                engine.session("ada").send(text, max_tokens=2, temperature=0)
        with tenuto.Engine(smollm, store=store, store_cache=store_cache) as engine:
            engine.session("ada").rewind()
            replies[store_cache] = engine.session("ada").send("Why?", **OPTIONS)
    assert replies[False].logprobs == replies[True].logprobs
    assert replies[False].usage.cached_tokens == 0 < replies[True].usage.cached_tokens
    assert bytes_in(tmp_path / "False") < bytes_in(tmp_path / "True" / "chunks") / 100


KINDS = {
    "raw": ("llama", {"raw": True}),
    "adapter": ("llama", {"adapter": MODELS / "adapter"}),
    "sliding": ("gemma3", {}),
    "a window with room": ("llama", {"system": "Be brief.", "window": 1024}),
    "window": ("llama", {"system": "Be brief.", "window": 128}),
    "video": ("smolvlm", {}),
    "hybrid": ("lfm2", {}),
    "fused hybrid": ("qwen3_5", {}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_goes_on_without_its_cache(kind, folder):
    model, settings = load_model(MODELS / KINDS[kind][0]), KINDS[kind][1]
    with tenuto.Engine(model) as engine:
        chat = engine.session(**settings)
        unbroken = [ask(chat, kind, turn) for turn in range(5)]
    for rewind_to, turns in [(0, (0,)), (1, (1, 2, 3)), (3, (3, 4)), (1, (1,))]:
        with tenuto.Engine(model, store=folder, store_cache=False) as engine:
            chat = engine.session("ada", **settings)
            chat.rewind(to=rewind_to)
            for turn in turns:
                reply, expected = ask(chat, kind, turn), unbroken[turn]
                tolerance = 1e-4 if kind == "hybrid" else 0
                assert reply.logprobs == pytest.approx(expected.logprobs, abs=tolerance, rel=0)
                assert reply.dropped_tokens == expected.dropped_tokens
        # Only a window that has left messages behind has rows that nothing could rebuild.
        assert any(cache_chunks(folder)) == (kind == "window" and max(turns) >= 2)
        assert not any((folder / "prefixes").iterdir())


def test_a_released_window_keeps_its_size_without_its_cache(tmp_path):
    store, expected = opened("window", tmp_path)
    with tenuto.Engine(MODELS / "llama", store=store, store_cache=False) as engine:
        engine.session("ada").rewind(to=0)
        ask(engine.session("ada"), "window", 0)
    assert cache_chunks(store) == [0, 0]
    with tenuto.Engine(MODELS / "llama", store=store, store_cache=False) as engine:
        reply = [ask(engine.session("ada"), "window", turn) for turn in (1, 2, 3)][-1]
    assert reply.dropped_tokens > 0
    assert reply.logprobs == pytest.approx(expected["replies"][3]["logprobs"], abs=0.02)


@pytest.mark.parametrize("settings", [{}, {"window": 160}], ids=["whole", "window"])
def test_a_chat_moves_and_replies_as_a_new_one_would(tiny_model, other_model, folder, settings):
    with tenuto.Engine(tiny_model, store=folder) as engine:
        chat = engine.session("ada", system="Be brief.", **settings)
        first = chat.send(TEXTS[0], idempotency_key="first", **OPTIONS)
        early = chat.messages
        for text in TEXTS[1:]:
            say(chat, text)
        late = chat.messages
    with tenuto.Engine(other_model) as engine:
        new = [say(engine.session(messages=each, **settings), "Why?") for each in (early, late)]
    with tenuto.Engine(other_model, store=folder, migrate=True) as engine:
        chat = engine.session("ada", system="Be brief.")
        assert chat.send(TEXTS[0], idempotency_key="first", **OPTIONS) == first
        assert (chat.turns, say(chat, "Why?")) == (4, new[1])
        assert say(chat.fork(at=1), "Why?") == new[0]
    with tenuto.Engine(other_model, store=folder, prefix_cache=False) as engine:
        assert engine.session("ada").send("And?", **OPTIONS).usage.cached_tokens > 100
        engine.session("ada").reset()
        assert engine.session("ada").messages == early[:1]


@pytest.mark.parametrize("kind", ["hybrid", "sliding", "window", "keys"])
def test_a_released_chat_of_any_cache_moves(kind, tiny_model, tmp_path):
    store, expected = opened(kind, tmp_path)
    settings = {"window": 128} if kind == "window" else {}
    with tenuto.Engine(tiny_model, store=store, migrate=True) as engine:
        new = engine.session(messages=expected["messages"], **settings)
        assert say(engine.session("ada"), "Why?") == say(new, "Why?")


def test_a_model_takes_over_its_former_sessions_unasked(tiny_folder, tiny_model, folder):
    with tenuto.Engine(tiny_model, store=folder) as engine:
        say(engine.session("ada"), TEXTS[0])
    model = load_model(tiny_folder, kv_dtype="float32")
    model._former_identities = lambda: [tiny_model.identity]
    with tenuto.Engine(model, store=folder) as engine:
        chat = engine.session("ada")
        new = engine.session(messages=chat.messages)
        assert say(chat, "Why?") == say(new, "Why?")


def test_a_raw_session_moves_only_with_its_tokenizer(tiny_model, other_model, folder, tmp_path):
    with tenuto.Engine(tiny_model, store=folder) as engine:
        say(engine.session("ada", raw=True), TEXTS[0])
        ids = engine.session("ada").token_ids
    with tenuto.Engine(other_model, store=folder, migrate=True) as engine:
        with pytest.raises(CorruptSnapshot, match="another tokenizer's"):
            say(engine.session("ada"), "More")
        assert engine.session("ada").token_ids == ids
    with tenuto.Engine(tiny_llama(tmp_path / "new", seed=1), store=folder, migrate=True) as engine:
        moved = say(engine.session("ada"), [5, 6])
        assert moved == say(engine.session(raw=True), [*ids, 5, 6])


def test_images_move_with_their_tower_or_are_refused(tiny_model, folder, tmp_path):
    def watch(chat):
        for turn in range(3):
            chat.observe(picture(turn))
        return chat

    settings = {"window": 512, "recall": 4}
    with tenuto.Engine(MODELS / "smolvlm", store=folder) as engine:
        watch(engine.session("ada", **settings))
        watch(engine.session("plain"))
    for model, cause in [(tiny_model, "only text"), (tiny_smolvlm(tmp_path / "new"), "tower")]:
        with (
            tenuto.Engine(model, store=folder, migrate=True) as engine,
            pytest.raises(CorruptSnapshot, match=cause),
        ):
            engine.session("plain").send("What?", **GREEDY)
    with tenuto.Engine(MODELS / "smolvlm", store=folder, kv_dtype="float32", migrate=True) as e:
        moved, new = e.session("ada"), watch(e.session(tenant="apart", **settings))
        assert say(moved, "What?") == say(new, "What?")
        assert len(moved.view("frames")) == 3


def test_what_is_no_chat_or_lacks_its_adapter_is_refused(tiny_model, tmp_path):
    store, expected = opened("adapter", tmp_path)
    with tenuto.Engine(Hybrid(), store=store) as engine:
        engine.session("other").send(1)
    with tenuto.Engine(tiny_model, store=store, migrate=True) as engine:
        for id, cause in [("other", "not a chat"), ("ada", "tuned")]:
            with pytest.raises(CorruptSnapshot, match=cause):
                say(engine.session(id), "Why?")
        assert engine.session("ada").messages == expected["messages"]


def test_an_engine_that_migrates_does_not_expire_another_models_session(tiny_model, folder):
    with tenuto.Engine(Hybrid(), store=folder) as engine:
        engine.session("robot").send(1)
    with tenuto.Engine(tiny_model, store=folder, migrate=True, expire_after=1e-6) as engine:
        assert engine.session("robot", create=False).turns == 1
    assert [each.id for each in Store(folder).sessions()] == ["robot"]


def saved_again(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.backend_tokenizer.enable_truncation(8)
    tokenizer.backend_tokenizer.enable_padding(length=16)
    before = json.loads((folder / "tokenizer.json").read_text())
    tokenizer.save_pretrained(folder)
    assert json.loads((folder / "tokenizer.json").read_text()) != before
    return folder


def test_a_tokenizer_that_was_only_saved_again_keeps_the_cache(tmp_path):
    store, _ = opened("chat", tmp_path)
    model = shutil.copytree(MODELS / "llama", tmp_path / "model")
    with tenuto.Engine(model, store=store) as engine:
        before = ask(engine.session("ada"), "chat", 3)
    with tenuto.Engine(saved_again(model), store=store, prefix_cache=False) as engine:
        assert (
            ask(engine.session("ada"), "chat", 4).usage.cached_tokens > before.usage.prompt_tokens
        )


def test_a_tokenizer_that_splits_text_otherwise_is_another(tiny_folder, tiny_model, tmp_path):
    path = shutil.copytree(tiny_folder, tmp_path / "model") / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"normalizer": {"type": "NFKC"}}))
    assert load_model(path.parent).identity["tokenizer"] != tiny_model.identity["tokenizer"]
