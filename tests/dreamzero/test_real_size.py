"""The real checkpoint's names and shapes, loaded without its 43 GiB: on the meta device."""

import pytest
import torch

import tenuto
from tenuto.memory.layout import PAGE_TOKENS
from tenuto.models.dreamzero import checkpoint
from tests.dreamzero.checkpoints import REAL, drawn_as_read, observe

GIB = 2**30


def test_the_real_layout_loads_and_has_the_documented_sizes(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "tenuto.models.dreamzero.networks.Weights",
        lambda folder, dtype, _: checkpoint.Weights(folder, dtype, torch.device("meta")),
    )
    with drawn_as_read(tmp_path, REAL, "meta"), tenuto.Engine(tmp_path, dtype="bfloat16") as engine:
        networks, (cache,) = engine.model._networks, engine.model.cache_groups
        assert networks.config.block_shape == (16, 2, 44, 80)
        request = engine.model.prepare(observe(1))
        assert request.seen.frames.shape[1:] == (352, 640, 3)
        assert engine.model.turn_bytes(request) / GIB == pytest.approx(2.7 + 1.0, abs=0.2)

    text, image = networks.text_encoder.model.encoder, networks.image_encoder.model
    parts = [list(part.parameters()) for part in (networks.dit, text, image, networks.vae.model)]
    billions = [sum(each.numel() for each in part) / 1e9 for part in parts]
    assert billions == pytest.approx([16.5, 5.7, 0.6, 0.1], abs=0.05)
    assert round(sum(each.nbytes for part in parts for each in part) / GIB) == 43
    frame_bytes = cache.page_bytes / PAGE_TOKENS * networks.config.frame_tokens
    assert round(2 * 7 * frame_bytes / GIB, 1) == 9.4
