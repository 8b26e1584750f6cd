"""Keys and values that float16 cannot hold, and checkpoints that are stored quantised."""

import shutil
from unittest.mock import Mock

import pytest
import torch
from transformers.integrations import hub_kernels

from tenuto import Engine, InvalidInput
from tenuto.api import load_model
from tenuto.state import CacheGroup, PagedKV, PagePool
from tests.engine.support import cold
from tests.families.checkpoints import (
    assert_follows,
    edit_json,
    save_adapter,
    tiny_general,
    transformers_model,
)
from tests.kernels.extended import quantise_fp8
from tests.kernels.harness import edit_tensors
from tests.tiny_models import tiny_checkpoint

GREEDY = {"temperature": 0, "max_tokens": 3, "ignore_eos": True}


@pytest.mark.parametrize(
    ("family", "grown", "shrunk"),
    [
        ("llama", "k_proj", "q_proj"),
        ("llama", "q_proj", "k_proj"),
        ("qwen2", "v_proj", "o_proj"),
        ("qwen3", "k_norm", "q_norm"),
    ],
)
def test_the_default_holds_keys_and_values_of_any_size(tmp_path, family, grown, shrunk):
    def rescale(tensors):
        for name, tensor in tensors.items():
            tensor *= 2**20 if grown in name else 2**-20 if shrunk in name else 1

    folder = tiny_checkpoint(tmp_path, family)
    assert load_model(folder).cache_groups[0].dtype == torch.float16
    with Engine(edit_tensors(folder, rescale)) as engine:
        chat = engine.session(raw=True)
        assert_follows(transformers_model(folder), chat, chat.send("Name a river.", **GREEDY))


def test_a_chat_that_was_stored_with_saturated_keys_is_computed_again(tmp_path):
    folder = tiny_checkpoint(tmp_path / "model", "llama")
    edit_tensors(folder, lambda found: found["model.layers.0.self_attn.k_proj.weight"].mul_(2**20))
    with Engine(folder, kv_dtype="float16", store=tmp_path / "store") as engine:
        engine.session("a").send("Hi", **GREEDY)
    with Engine(folder, store=tmp_path / "store") as engine:
        chat = engine.session("a", create=False)
        assert (chat.send("More", **GREEDY).usage.cached_tokens, chat.turns) == (0, 2)


def test_an_adapter_that_could_overflow_float16_is_refused(tiny_folder, tiny_model, tmp_path):
    save_adapter(tiny_folder, tmp_path, target_modules=["v_proj"])
    with Engine(tiny_model) as engine, pytest.raises(InvalidInput, match='kv_dtype="float32"'):
        engine.session().send("Hi", adapter=tmp_path, adapter_scale=9e5)


def test_float16_pages_saturate():
    kv, huge = PagedKV(PagePool(CacheGroup(1, 1, 2, torch.float16))), torch.tensor([[[1e9, -1e9]]])
    kv.commit(([huge], [huge]))
    assert [each.tolist() for each in kv.view()[0]] == [[[[65504, -65504]]]] * 2


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setattr(hub_kernels, "get_kernel_hub", fetch := Mock(), raising=False)
    return fetch


def test_fp8_loads_on_the_general_path(tmp_path, hub):
    narrow = tiny_general(tmp_path / "a", "gemma2", dtype=torch.bfloat16)
    wide = shutil.copytree(narrow, tmp_path / "b")
    meant = quantise_fp8(narrow, (16, 16))
    edit_tensors(wide, lambda tensors: tensors.update(meant))
    assert cold(narrow, ["Hi"]) == cold(wide, ["Hi"]) and not hub.called


def test_mxfp4_loads_with_no_code_from_the_hub(tmp_path, hub):
    sizes = {"intermediate_size": 32, "head_dim": 8, "num_local_experts": 4}
    narrow = tiny_general(tmp_path / "a", "gpt_oss", dtype=torch.bfloat16, **sizes)
    wide, meant = shutil.copytree(narrow, tmp_path / "b"), {}
    numbers = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])

    def quantise(tensors):
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(name).shape
            codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
            tensors[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
            tensors[f"{name}_scales"] = torch.full(codes.shape[:-1], 127 - 4, dtype=torch.uint8)
            values = torch.cat([numbers, -numbers])[codes.long()] / 16
            meant[name] = values.flatten(2).mT.bfloat16().contiguous()

    edit_tensors(narrow, quantise)
    edit_json(narrow / "config.json", quantization_config={"quant_method": "mxfp4"})
    edit_tensors(wide, lambda tensors: tensors.update(meant))
    assert cold(narrow, ["Hi"]) == cold(wide, ["Hi"]) and not hub.called


def test_a_layer_that_asks_the_hub_for_a_kernel_is_refused(general, hub, monkeypatch):
    from transformers import GPT2LMHeadModel

    folder = general("gpt2").folder
    monkeypatch.setattr(hub_kernels, "is_kernels_available", lambda: True)
    monkeypatch.setattr(GPT2LMHeadModel, "post_init", lambda _: hub_kernels.get_kernel("a/b"))
    with pytest.raises(InvalidInput, match="never fetches code"):
        load_model(folder)
    assert not hub.called
