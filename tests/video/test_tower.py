import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import SmolVLMForConditionalGeneration
from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil

from tenuto import InvalidInput
from tenuto.models.video.pixels import Preprocessing
from tenuto.models.video.tower import Tower
from tests.video.tiny import tiny_smolvlm

# No size fills a vector or a tile, pixels are left over, and the layers' inputs take two passes.
AWKWARD = {
    "hidden_size": 108,
    "num_attention_heads": 3,
    "intermediate_size": 790,
    "image_size": 83,
    "patch_size": 3,
    "scale_factor": 3,
    "text": {"hidden_size": 40},
}


def picture(height=30, width=50, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def processed(folder, pixels):
    processor = SmolVLMImageProcessorPil.from_pretrained(folder, do_image_splitting=False)
    return processor([Image.fromarray(pixels)], return_tensors="pt")["pixel_values"]


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    return tiny_smolvlm(tmp_path_factory.mktemp("awkward"), **AWKWARD)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"size": {"longest_edge": 4201}, "resample": 2},
        {"do_resize": False, "do_normalize": False},
    ],
)
def test_preprocessing_equals_transformers_to_the_bit(tmp_path, settings):
    edit(tiny_smolvlm(tmp_path) / "preprocessor_config.json", lambda found: found.update(settings))
    preprocessing = Preprocessing.read(tmp_path, 32)
    sizes = [(7, 333), (301, 11), (1, 500)] + ([] if settings else [(45, 45), (180, 320), (1, 1)])
    for size in sizes:
        fitted = preprocessing.fit(picture(*size))
        inputs = preprocessing.levels[np.arange(3), fitted].transpose(2, 0, 1)
        assert np.array_equal(inputs, processed(tmp_path, picture(*size))[0, 0]), size


@pytest.mark.parametrize("kind", ["plain", "awkward", "bfloat16"])
def test_features_equal_transformers(tmp_path, awkward, kind):
    folder = awkward if kind == "awkward" else tiny_smolvlm(tmp_path)
    if kind == "bfloat16":
        weights = load_file(folder / "model.safetensors")
        save_file({k: v.bfloat16() for k, v in weights.items()}, folder / "model.safetensors")
    peer = SmolVLMForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    with torch.inference_mode():
        wanted = peer.get_image_features(processed(folder, picture())).pooler_output[0]
    # Any device but the plain "cpu" gets the PyTorch encoder, as a GPU does.
    fused, plain = Tower(folder), Tower(folder, "cpu:0")
    assert fused.identity == plain.identity and fused.arithmetic != plain.arithmetic
    for tower in (fused, plain):
        (features,) = tower.encode([tower.fit(picture())])
        assert features.shape == (tower.tokens, tower.hidden)
        torch.testing.assert_close(features, wanted, atol=5e-5, rtol=0)


def test_an_images_bits_depend_on_neither_its_batch_nor_the_threads(awkward):
    tower, threads = Tower(awkward), torch.get_num_threads()
    images = [tower.fit(picture(seed=seed)) for seed in range(3)]
    alone = [tower.encode([image])[0] for image in images]
    try:
        torch.set_num_threads(threads + 2)
        together = tower.encode(images[::-1])[::-1]
    finally:
        torch.set_num_threads(threads)
    assert all(map(torch.equal, alone, together)) and not torch.equal(alone[0], alone[1])
    with pytest.raises(InvalidInput, match="83"):
        tower.encode([picture()])


def test_identity_follows_content_and_not_place(tmp_path):
    folder = tiny_smolvlm(tmp_path / "first")
    identities = {Tower(folder).identity}
    assert Tower(shutil.copytree(folder, tmp_path / "copy")).identity in identities
    weights = load_file(folder / "model.safetensors")
    weights["model.vision_model.encoder.layers.1.mlp.fc2.bias"][3] += 1e-3
    save_file(weights, folder / "model.safetensors")
    identities.add(Tower(folder).identity)
    edit(folder / "preprocessor_config.json", lambda found: found.update(resample=3))
    identities.add(Tower(folder).identity)
    edit(folder / "config.json", lambda found: found["vision_config"].update(num_attention_heads=4))
    assert len(identities | {Tower(folder).identity}) == 4


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config", {"hidden_act": "relu"}, "hidden_act"),
        ("config", {"num_hidden_layers": 3}, "lacks tensor"),
        ("config", {"intermediate_size": 65}, "implies"),
        ("config", {"num_attention_heads": 5}, "divisor"),
        ("config", {"patch_size": 6}, "scale_factor"),
        ("preprocessor_config", {"max_image_size": {"longest_edge": 64}}, "32 pixels"),
        ("preprocessor_config", {"size": 5}, "does not describe"),
    ],
)
def test_a_checkpoint_that_contradicts_itself_is_refused(tmp_path, file, change, message):
    path = tiny_smolvlm(tmp_path) / f"{file}.json"
    edit(path, lambda found: found.get("vision_config", found).update(change))
    with pytest.raises(InvalidInput, match=message):
        Tower(tmp_path)
