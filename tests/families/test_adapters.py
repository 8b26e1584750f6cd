"""LoRA adapters on both paths: PEFT's replies, and a cache that knows them only by content."""

import contextvars
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tenuto import Engine, InvalidInput, NotFound
from tenuto.api import load_model
from tenuto.models import adapters
from tenuto.models.adapters import Adapters
from tenuto.models.peft import CONFIG, WEIGHTS
from tests.families.checkpoints import (
    assert_follows,
    edit_json,
    save_adapter,
    tiny_general,
    transformers_model,
)
from tests.tiny_models import tiny_llama

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out is set", "ignore:Found unexpected")

GREEDY = {"temperature": 0, "max_tokens": 5, "ignore_eos": True}
TEXT = "Name a river in a country that you like. " * 2
TARGETS = {"fused": ("q_proj", "down_proj"), "general": ("c_attn", "c_fc")}


@pytest.fixture(scope="module", params=TARGETS)
def case(request, tmp_path_factory):
    root = tmp_path_factory.mktemp(request.param)
    is_fused = request.param == "fused"
    folder = tiny_llama(root / "base") if is_fused else tiny_general(root / "base", "gpt2")
    peft = {name: save_adapter(folder, root / name, seed=i) for i, name in enumerate("ab")}
    shutil.copytree(root / "a", root / "copy")
    named = {name: root / name for name in ("a", "b", "copy")}
    model = load_model(folder, device="cpu", kv_dtype="float32", adapters=named)
    peft[None] = transformers_model(folder)
    return SimpleNamespace(
        folder=folder, named=named, model=model, peft=peft, targets=TARGETS[request.param]
    )


@pytest.fixture
def engine(case):
    with Engine(case.model) as engine:
        yield engine


def cached(engine, **options):
    return engine.session().send(TEXT, **GREEDY, **options).usage.cached_tokens


@pytest.mark.parametrize(
    "settings",
    [
        lambda one, other: {"r": 3, "lora_alpha": 7},
        lambda one, other: {"use_rslora": True, "lora_alpha": 3},
        lambda one, other: {"rank_pattern": {one: 2}, "alpha_pattern": {rf"1\..*{other}": 20}},
        lambda one, other: {"target_modules": [one, other], "layers_to_transform": [1]},
        lambda one, other: {"target_modules": f".*{other}", "lora_dropout": 0.5},
    ],
    ids=["alpha", "rslora", "patterns", "one layer", "regex"],
)
def test_replies_match_pefts(case, engine, settings, tmp_path):
    reference = save_adapter(case.folder, tmp_path, **settings(*case.targets))
    chat = engine.session(adapter=str(tmp_path))
    for text in (TEXT, "Why?"):
        reply = chat.send(text, **GREEDY)
        assert_follows(reference, chat, reply)
    with pytest.raises(AssertionError):
        assert_follows(case.peft[None], chat, reply)


def test_weights_for_layers_that_the_config_leaves_out_are_ignored(case, engine, tmp_path):
    from peft import PeftModel

    save_adapter(case.folder, tmp_path, target_modules=list(case.targets))
    edit_json(tmp_path / CONFIG, layers_to_transform=0, target_modules=case.targets[:1])
    reference = PeftModel.from_pretrained(transformers_model(case.folder), tmp_path)
    chat = engine.session()
    assert_follows(reference, chat, chat.send(TEXT, adapter=tmp_path, **GREEDY))


def test_a_scale_multiplies_the_change(case, engine, tmp_path):
    halved = save_adapter(case.folder, tmp_path, lora_alpha=4)  # Adapter "a" has 8.
    chat = engine.session()
    assert_follows(halved, chat, chat.send(TEXT, adapter="a", adapter_scale=0.5, **GREEDY))


def test_different_adapters_share_a_batch(case, engine):
    chats = {name: engine.session() for name in case.peft}
    turns = [(chat, "Hello", {"adapter": name}) for name, chat in chats.items()]
    replies = engine.send_all(turns, **GREEDY)
    assert engine.stats().steps == GREEDY["max_tokens"]
    for (name, chat), reply in zip(chats.items(), replies, strict=True):
        assert_follows(case.peft[name], chat, reply)


def test_a_session_that_changes_its_adapter_computes_its_history_again(case, engine):
    chat = engine.session()
    for name in ("a", "b", None, "a"):
        assert_follows(case.peft[name], chat, chat.send("Hello", adapter=name, **GREEDY))


def test_only_the_same_content_and_scale_hit_the_cache(case, engine):
    assert cached(engine, adapter="a") == 0
    for same in ("a", "copy", case.named["a"]):
        assert cached(engine, adapter=same, adapter_scale=1) > len(TEXT)
    others = [{"adapter": "b"}, {"adapter": "a", "adapter_scale": 0.5}, {}, {"cache_salt": "a"}]
    others += [
        {"cache_salt": case.model.adapters.get("a").key},
        {"adapter": "a", "cache_salt": "a"},
    ]
    assert [cached(engine, **options) for options in others] == [0] * len(others)


@pytest.mark.parametrize("settling", [0, adapters.SETTLING_NS], ids=["old files", "new files"])
def test_new_weights_under_an_old_name_miss_every_cache(case, tmp_path, monkeypatch, settling):
    monkeypatch.setattr(adapters, "SETTLING_NS", settling)
    folder = shutil.copytree(case.named["a"], tmp_path / "adapter")
    with Engine(case.folder, kv_dtype="float32", adapters={"tuned": folder}) as engine:
        chat = engine.session(adapter="tuned")
        chat.send(TEXT, **GREEDY)
        shutil.copyfile(case.named["b"] / WEIGHTS, folder / WEIGHTS)
        reply = chat.send("Why?", **GREEDY)
        assert reply.usage.cached_tokens == 0
        assert_follows(case.peft["b"], chat, reply)


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("use_dora", True),
        ("modules_to_save", ["lm_head"]),
        ("bias", "all"),
        ("peft_type", "IA3"),
        ("init_lora_weights", "pissa"),
        ("alora_invocation_tokens", [5]),
        ("use_something_new", True),
        ("r", 5),
    ],
)
def test_what_cannot_be_applied_exactly_is_refused_by_name(case, engine, tmp_path, setting, value):
    folder = shutil.copytree(case.named["a"], tmp_path / "adapter")
    edit_json(folder / CONFIG, **{setting: value})
    with pytest.raises(InvalidInput, match="rank 5" if setting == "r" else setting):
        engine.session().send("Hi", adapter=folder)


def test_bad_adapters_and_arguments_are_refused(case, engine, tmp_path):
    chat, folder = engine.session(), shutil.copytree(case.named["a"], tmp_path / "adapter")
    tensors = load_file(case.named["a"] / WEIGHTS)
    name = min(tensors)
    edit_json(folder / CONFIG, target_modules=".*")
    damage = {
        "trained for this model": tensors | {name: torch.ones(4, 5)},
        "no such layer": {key.replace(".1.", ".9."): value for key, value in tensors.items()},
        "finite": tensors | {name: tensors[name] * torch.inf},
        "lora_magnitude_vector": tensors | {"x.lora_magnitude_vector": torch.ones(4)},
    }
    for named, damaged in damage.items():
        save_file(damaged, folder / WEIGHTS)
        with pytest.raises(InvalidInput, match=named):
            chat.send("Hi", adapter=folder)
    (folder / WEIGHTS).write_bytes(b"cut short")
    with pytest.raises(InvalidInput, match="damaged"):
        Engine(case.folder, adapters={"bad": folder})
    for missing, named in (("c", "has a, b, copy"), (tmp_path, CONFIG), ("./nowhere", "nowhere")):
        with pytest.raises(NotFound, match=named):
            chat.send("Hi", adapter=missing)
    for options in ({"adapter": 5}, *({"adapter_scale": bad} for bad in ("1", torch.nan, True))):
        with pytest.raises(InvalidInput, match="adapter"):
            chat.send("Hi", **{"adapter": "a"} | options)
    assert chat.turns == 0


def test_a_registry_can_be_limited_to_its_names(case):
    registry = Adapters({"a": case.named["a"]}, lambda adapter, scale: adapter.folder)
    context = contextvars.copy_context()
    context.run(adapters.names_only.set, True)
    assert context.run(registry.get, "a").weights == case.named["a"]
    for path in (case.named["a"], str(case.named["b"])):
        with pytest.raises(NotFound, match=r"has a$"):
            context.run(registry.get, path)


def test_only_the_latest_few_stay_loaded(case, monkeypatch):
    monkeypatch.setattr(adapters, "SETTLING_NS", 0)
    monkeypatch.setattr(adapters, "KEPT_ADAPTERS", 2)
    bound = []
    registry = Adapters(None, lambda adapter, scale: bound.append(scale))
    for scale in (1, 2, 1, 3, 1, 2):
        registry.get(case.named["a"], scale)
    assert bound == [1, 2, 3, 2]
