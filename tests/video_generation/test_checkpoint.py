"""Weights as they are published, and mistakes in naming them."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tenuto import Engine, InvalidInput, NotFound
from tenuto.models.video_generation import load
from tests.video_generation import tiny


@pytest.fixture
def base(folder, tmp_path):
    """Wan's own folder, whose transformer is not causal."""
    base = shutil.copytree(folder, tmp_path / "base")
    (base / "model_index.json").write_text('{"_class_name": "WanPipeline"}')
    return base


def assert_holds(model, transformer):
    found = model._networks.transformer.model.state_dict()
    torch.testing.assert_close(found, transformer.state_dict())


def test_self_forcings_file_replaces_the_transformer(base, model):
    trained = tiny.transformer(seed=1)
    loaded = load(base, generator=tiny.write_generator(base / "dmd.pt", trained))
    assert_holds(loaded, trained)
    assert loaded.identity["weights"] != model.identity["weights"]
    assert (loaded.identity["size"], loaded.identity["window"]) == ("832x480", "21")


def test_longlives_lora_is_merged_and_chooses_its_recipe(base):
    trained, lora = tiny.transformer(seed=1), {}
    generator = tiny.write_generator(base / "longlive_base.pt", trained, "generator", "model.")
    for name, layer in trained.blocks.named_modules(prefix="blocks"):
        if isinstance(layer, torch.nn.Linear):
            down, up = torch.randn(2, layer.in_features), torch.randn(layer.out_features, 2)
            layer.weight += up @ down
            name = f"base_model.model.{tiny.original_name(name)}"
            lora |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
    torch.save({"generator_lora": lora, "critic_lora": {}, "step": 1}, base / "lora.pt")
    loaded = load(base, generator=generator, lora=base / "lora.pt")
    assert_holds(loaded, trained)
    assert loaded.identity["window"] == "12"


def test_causvid_takes_three_passes_and_bfloat16_stays_close(folder):
    made = []
    for dtype in ("float32", torch.bfloat16):
        with Engine(folder, recipe="causvid", size="16x16", dtype=dtype) as engine:
            session = engine.session()
            session.send("a cat", chunks=2, seed=0)
            assert engine.stats().steps == 1 + 2 * (3 + 2)  # With the text, the cache, the decoder.
            made.append(session.view("latents"))
    torch.testing.assert_close(*made, atol=0.2, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "cannot make video chunk by chunk"),
        ({"size": "830x480"}, "multiple of 16"),
        ({"size": (832, 480)}, "width by height"),
        ({"sink": 1}, "multiple of 3"),
        ({"window": 6}, "must be 9 or more"),
        ({"recipe": "wan"}, "one of self-forcing"),
        ({"dtype": "int8"}, "dtype must be"),
        ({"generator": 5}, "path of a .pt file"),
        ({"kv_dtype": "float16"}, "unknown engine option"),
    ],
)
def test_a_bad_option_is_refused(base, options, message):
    with pytest.raises(InvalidInput, match=message):
        Engine(base, **options)


def test_a_wrong_file_is_named(base):
    with pytest.raises(NotFound, match=r"dmd\.pt is missing"):
        load(base, generator=base / "dmd.pt")
    with pytest.raises(InvalidInput, match=r"cannot use .*model_index\.json"):
        load(base, generator=base / "model_index.json")
    small = tiny.write_generator(base / "small.pt", tiny.transformer(layers=1))
    with pytest.raises(InvalidInput, match=r"blocks\.1\..* not missing"):
        load(base, generator=small)
    with pytest.raises(InvalidInput, match="so it is not a lora"):
        load(base, generator=small, lora=small)

    file = base / "vae" / "diffusion_pytorch_model.safetensors"
    tensors = {name: each.clone() for name, each in load_file(file).items()}
    del tensors["decoder.conv_in.bias"]
    save_file(tensors, file)
    with pytest.raises(InvalidInput, match=r"no tensor decoder\.conv_in\.bias"):
        load(base, generator=tiny.write_generator(base / "dmd.pt", tiny.transformer()))

    (base / "model_index.json").write_text('{"_class_name": "FluxPipeline"}')
    with pytest.raises(InvalidInput, match="holds a FluxPipeline"):
        Engine(base)
