import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tenuto.errors import InvalidInput, NotFound
from tenuto.models import dreamzero
from tests.dreamzero.checkpoints import copy_checkpoint


@pytest.fixture
def folder(checkpoint, tmp_path):
    return copy_checkpoint(checkpoint, tmp_path / "checkpoint")


@pytest.fixture
def model(quick_model):
    return quick_model


def load(folder, prompts=None, **options):
    return dreamzero.load(folder, prompts=prompts, **options)


def shard(folder, edit=dict):
    whole = folder / "model.safetensors"
    tensors = edit({name: tensor.clone() for name, tensor in load_file(whole).items()})
    whole.unlink()
    files = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def differences(one, other):
    return {part for part, value in one.identity.items() if other.identity[part] != value}


def test_path_sharding_and_wrapped_names_leave_the_identity_alone(model, folder):
    def wrap(tensors):
        return {k.replace("attn.q.", "attn.q.base_layer."): v for k, v in tensors.items()}

    shard(folder, wrap)
    assert load(folder).identity == model.identity


def test_the_identity_names_what_differs(model, folder):
    assert differences(model, load(folder, dtype=torch.bfloat16)) == {"dtype"}
    assert differences(model, load(folder, kv_dtype="float16")) == {"dtype"}
    assert differences(model, load(folder, streaming_vae=True)) == {"config"}
    prompts = {"template": "{instruction}", "negative": ""}
    assert differences(model, load(folder, prompts)) == {"config"}

    def nudge(tensors):
        tensors["action_head.model.head.head.bias"][0] += 1
        return tensors

    shard(folder, nudge)
    tokenizer = folder / "tokenizer" / "tokenizer.json"
    tokenizer.write_bytes(tokenizer.read_bytes().replace(b"-1.5", b"-1.6"))
    assert differences(model, load(folder)) == {"weights", "tokenizer"}


def test_files_saved_with_a_bom_and_crlf_load(model, folder):
    for path in [*folder.rglob("*.json"), *folder.rglob("*.yaml")]:
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert load(folder).identity == model.identity


@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "prompts.json",
        "experiment_cfg/conf.yaml",
        "experiment_cfg/metadata.json",
        "tokenizer/tokenizer.json",
        "model-00002-of-00002.safetensors",
    ],
)
def test_a_truncated_or_missing_file_is_named(folder, name):
    shard(folder)
    (folder / name).write_bytes((folder / name).read_bytes()[:40])
    with pytest.raises(InvalidInput, match=name):
        load(folder)
    (folder / name).unlink()
    with pytest.raises(NotFound, match=name):
        load(folder)


@pytest.mark.parametrize("name", ["blocks.1.norm3.weight", "blocks.2.self_attn.k.bias"])
def test_a_missing_tensor_is_named(folder, name):
    shard(folder, lambda tensors: {k: v for k, v in tensors.items() if not k.endswith(name)})
    with pytest.raises(InvalidInput, match=f"{name}.* missing"):
        load(folder)


@pytest.mark.parametrize(
    ("key", "value"),
    [("tiled", True), ("decouple_inference_noise", True), ("train_architecture", "lora")],
)
def test_settings_that_would_give_other_actions_are_refused(checkpoint, tmp_path, key, value):
    folder = copy_checkpoint(checkpoint, tmp_path / "copy", lambda head: head.update({key: value}))
    with pytest.raises(InvalidInput, match=f"{key} is {value!r}"):
        load(folder)


def test_given_prompts_win_over_the_folders(folder, tmp_path):
    path = tmp_path / "mine.json"
    path.write_text(json.dumps({"template": "{a} {instruction}", "negative": "blur"}))
    assert load(folder, path).identity == load(folder, json.loads(path.read_text())).identity
    assert load(folder, path).identity != load(folder).identity


@pytest.mark.parametrize(
    ("prompts", "cause"),
    [
        ({"template": "Do {task}.", "negative": ""}, "template has no {instruction}"),
        ({"template": "{instruction}", "negative": None}, 'no string named "negative"'),
        ({"Template": "{instruction}", "negative": ""}, 'no string named "template"'),
    ],
)
def test_what_is_wrong_with_the_prompts_is_named(checkpoint, prompts, cause):
    with pytest.raises(InvalidInput, match=cause):
        load(checkpoint, prompts)
