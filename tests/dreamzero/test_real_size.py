"""The real checkpoint's names and shapes, loaded without its 43 GiB: on the meta device."""

import re
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import tenuto
from tenuto.memory.layout import PAGE_TOKENS
from tenuto.models.dreamzero import checkpoint
from tests.dreamzero.vectors import resize_views

GIB = 2**30
WIDENED = {  # For each part: its layers, and the real size for each of the tiny one's.
    "text_encoder": (24, {160: 256_384, 32: 4096, 56: 10_240}),
    "image_encoder": (32, {48: 1280, 144: 3840, 192: 5120}),
    "vae": (0, {size: 16 * size for size in (6, 12, 24, 48, 72)}),
    "model": (40, {64: 5120, 128: 10_240, 384: 30_720, 112: 13_824, 48: 1280}),
}
OTHERWISE = {
    "pos_embedding.embedding.weight": (32, 64),
    "text_embedding.0.weight": (5120, 4096),
    "state_encoder.layer1.W": (1, 64, 1024),
    "head.head.weight": (64, 5120),
    "head.head.bias": (64,),
}


def real_tensors(folder):
    tensors = {}
    for shard in folder.glob("*.safetensors"):
        for name, tiny in load_file(shard).items():
            layers, sizes = WIDENED[name.split(".")[1]]
            shape = [sizes.get(size, size) for size in tiny.shape]
            shape = next((real for end, real in OTHERWISE.items() if name.endswith(end)), shape)
            for layer in range(max(layers, 1)):
                numbered = re.sub(r"(blocks|transformer)\.\d+", rf"\1.{layer}", name)
                tensors[numbered] = shape
    return {k: torch.empty(v, dtype=torch.bfloat16, device="meta") for k, v in tensors.items()}


def test_the_real_layout_loads_and_has_the_documented_sizes(vectors, tmp_path, monkeypatch):
    def widen(head):
        head["diffusion_model_cfg"].update(dim=5120, num_heads=40, num_layers=40, frame_seqlen=880)

    folder = vectors.copy_checkpoint(tmp_path / "real", widen)
    resize_views(folder, 176, 320)
    tensors = real_tensors(folder)

    @contextmanager
    def open_shard(*_):
        yield SimpleNamespace(
            keys=tensors.keys,
            get_tensor=tensors.get,
            get_slice=lambda name: SimpleNamespace(get_shape=lambda: list(tensors[name].shape)),
        )

    monkeypatch.setattr(checkpoint, "safe_open", open_shard)
    monkeypatch.setattr(checkpoint, "digest", lambda _: b"")
    monkeypatch.setattr(
        "tenuto.models.dreamzero.networks.Weights",
        lambda folder, dtype, _: checkpoint.Weights(folder, dtype, torch.device("meta")),
    )
    with tenuto.Engine(folder, dtype="bfloat16", memory="14GiB", keep_turns=1) as engine:
        networks, (cache,) = engine.model._networks, engine.model.cache_groups
        assert networks.config.block_shape == (16, 2, 44, 80)
        request = engine.model.prepare(vectors.observation(1))
        assert request.seen.frames.shape[1:] == (352, 640, 3)
        assert engine.model.turn_bytes(request) / GIB == pytest.approx(2.7 + 2.7, abs=0.2)

    text, image = networks.text_encoder.model.encoder, networks.image_encoder.model
    parts = [list(part.parameters()) for part in (networks.dit, text, image, networks.vae.model)]
    billions = [sum(each.numel() for each in part) / 1e9 for part in parts]
    assert billions == pytest.approx([16.5, 5.7, 0.6, 0.1], abs=0.05)
    assert round(sum(each.nbytes for part in parts for each in part) / GIB) == 43
    frame_bytes = cache.page_bytes / PAGE_TOKENS * networks.config.frame_tokens
    assert round(2 * 7 * frame_bytes / GIB, 1) == 9.4
