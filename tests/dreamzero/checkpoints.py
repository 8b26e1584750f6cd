"""Checkpoints in DreamZero-DROID's layout with random weights: tiny, or at the real size."""

import json
import re
import shutil
import string
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import yaml
from diffusers.models.autoencoders.autoencoder_kl_wan import AutoencoderKLWan
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, processors

LEFT = "observation/exterior_image_0_left"
RIGHT = "observation/exterior_image_1_left"
WRIST = "observation/wrist_image_left"
JOINTS = "observation/joint_position"
GRIPPER = "observation/gripper_position"


class Size(NamedTuple):
    view: tuple[int, int]
    text_tokens: int
    dit: tuple[int, int, int, int]  # Width, feed-forward width, heads and layers.
    umt5: tuple[int, int, int, int]
    vocabulary: int
    clip: tuple[int, int]  # Width and layers.
    vae: int


TINY = Size((8, 8), 64, (48, 80, 2, 3), (32, 56, 4, 1), 128, (16, 2), 4)
REAL = Size(
    (176, 320), 512, (5120, 13_824, 40, 40), (4096, 10_240, 64, 24), 256_384, (1280, 32), 96
)


def observe(call, **changes):
    """A robot's observation at this call. From call 6 on, it has another instruction."""
    random = np.random.default_rng(call)
    views = random.integers(0, 256, (3, 4 if call else 1, 9, 16, 3), np.uint8)
    return {
        **dict(zip((LEFT, RIGHT, WRIST), views.repeat(20, 2).repeat(20, 3), strict=True)),
        JOINTS: random.uniform(-1, 1, 7),
        GRIPPER: random.uniform(0, 1, 1),
        "prompt": "Put the brush into the pan" if call < 6 else "Lift the cup",
        **changes,
    }


def tiny_checkpoint(folder):
    write_settings(folder, TINY)
    generator = torch.Generator().manual_seed(0)
    tensors = {name: draw(name, shape, generator) for name, shape in shapes(TINY).items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


def copy_checkpoint(source, folder, edit=lambda _: None):
    """A writable copy; `edit` changes the action head's config."""
    shutil.copytree(source, folder, copy_function=shutil.copyfile)
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755)
    config = json.loads((folder / "config.json").read_text())
    edit(config["action_head_cfg"]["config"])
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@contextmanager
def drawn_as_read(folder, size, device):
    """Meanwhile `folder` loads as a checkpoint whose tensors are made on `device`, unhashed."""
    write_settings(folder, size)
    (folder / "model.safetensors").touch()
    known = shapes(size)

    @contextmanager
    def open_file(*_):
        yield SimpleNamespace(
            keys=known.keys,
            get_tensor=lambda name: draw(name, known[name], device=device),
            get_slice=lambda name: SimpleNamespace(get_shape=partial(list, known[name])),
        )

    module = "tenuto.models.dreamzero.checkpoint"
    with patch.multiple(module, safe_open=open_file, digest=lambda _: b""):
        yield folder


def draw(name, shape, generator=None, device="cpu"):
    noise = torch.randn(shape, generator=generator, device=device)
    if name.endswith("gamma") or (name.endswith("weight") and len(shape) == 1):
        noise = 1 + noise / 10
    elif name.endswith(("weight", ".W")):
        noise /= (shape[1] if name.endswith(".W") else np.prod(shape[1:])) ** 0.5
    else:
        noise /= 10
    return noise.bfloat16()


def write_settings(folder, size):
    dit = {"model_type": "i2v", "num_heads": size.dit[2], "max_chunk_size": 4}
    head = {"num_frames": 33, "num_frame_per_block": 2, "action_horizon": 24}
    head["diffusion_model_cfg"] = dit | {"text_len": size.text_tokens}
    conf = {
        "image_resolution_height": size.view[0],
        "image_resolution_width": size.view[1],
        "crop_cfg": {"scale": 0.95},
        "relative_action": True,
        "relative_action_keys": ["joint_position"],
    }
    cameras = ("exterior_image_1_left", "exterior_image_2_left", "wrist_image_left")
    ranges = {
        "joint_position": {"q01": [-1.0] * 7, "q99": [1.0] * 7},
        "gripper_position": {"q01": [0.0], "q99": [1.0]},
    }
    robot = {
        "modalities": {"video": {name: {"resolution": [320, 180]} for name in cameras}},
        "statistics": {"state": ranges, "action": ranges},
    }
    files = {
        "config.json": json.dumps({"action_head_cfg": {"config": head}}),
        "prompts.json": json.dumps({"template": "Task: {instruction}", "negative": "A blur."}),
        "experiment_cfg/conf.yaml": yaml.safe_dump(conf),
        "experiment_cfg/metadata.json": json.dumps({"oxe_droid": robot}),
        "tokenizer/tokenizer.json": tokenizer().to_str(),
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def tokenizer():
    """A token for each character."""
    pieces = ["<pad>", "</s>", "<unk>", *string.printable]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.5) for piece in pieces], unk_id=2))
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", 1)])
    return tokenizer


def shapes(size):
    parts = {
        "model": _dit(size),
        "text_encoder": _umt5(size),
        "image_encoder.model.visual": _clip(*size.clip),
        "vae.model": _vae(size.vae),
    }
    return {f"action_head.{p}.{name}": s for p, part in parts.items() for name, s in part.items()}


def _layers(weights, bias=True):
    kinds = {"weight": slice(None), "bias": slice(1)} if bias else {"weight": slice(None)}
    return {f"{name}.{kind}": s[cut] for name, s in weights.items() for kind, cut in kinds.items()}


def _repeated(prefix, count, tensors):
    return {f"{prefix}.{i}.{name}": s for i in range(count) for name, s in tensors.items()}


def _dit(size):
    (width, hidden, _, layers), text, image = size.dit, size.umt5[0], size.clip[0]
    squares = [f"{kind}_attn.{part}" for kind in ("self", "cross") for part in "qkvo"]
    squares += ["cross_attn.k_img", "cross_attn.v_img"]
    norms = [f"{kind}_attn.norm_{part}" for kind in ("self", "cross") for part in "qk"]
    block = {
        "modulation": (1, 6, width),
        **_layers(dict.fromkeys(squares, (width, width))),
        **_layers(dict.fromkeys([*norms, "cross_attn.norm_k_img"], (width,)), bias=False),
        **_layers({"norm3": (width,), "ffn.0": (hidden, width), "ffn.2": (width, hidden)}),
    }
    around = {
        "patch_embedding": (width, 36, 1, 2, 2),
        "time_embedding.0": (width, 256),
        "time_embedding.2": (width, width),
        "time_projection.1": (6 * width, width),
        "text_embedding.0": (width, text),
        "text_embedding.2": (width, width),
        "img_emb.proj.0": (image,),
        "img_emb.proj.1": (image, image),
        "img_emb.proj.3": (width, image),
        "img_emb.proj.4": (width,),
        "head.head": (64, width),
    }
    registers = {
        "action_encoder.W1": (32, width),
        "action_encoder.W2": (2 * width, width),
        "action_encoder.W3": (width, width),
        "action_decoder.layer1": (width, 1024),
        "action_decoder.layer2": (1024, 32),
        "state_encoder.layer1": (64, 1024),
        "state_encoder.layer2": (1024, width),
    }
    return {
        **_repeated("blocks", layers, block),
        **_layers(around),
        **{f"{name}.W": (1, *shape) for name, shape in registers.items()},
        **{f"{name}.b": (1, shape[1]) for name, shape in registers.items()},
        "head.modulation": (1, 2, width),
    }


def _umt5(size):
    width, hidden, heads, layers = size.umt5
    block = {f"attn.{part}": (width, width) for part in "qkvo"}
    block |= {"norm1": (width,), "norm2": (width,), "pos_embedding.embedding": (32, heads)}
    block |= {"ffn.gate.0": (hidden, width), "ffn.fc1": (hidden, width), "ffn.fc2": (width, hidden)}
    around = {"token_embedding": (size.vocabulary, width), "norm": (width,)}
    return _layers(_repeated("blocks", layers, block) | around, bias=False)


def _clip(width, layers):
    block = {"attn.to_qkv": (3 * width, width), "attn.proj": (width, width)}
    block |= {"mlp.0": (4 * width, width), "mlp.2": (width, 4 * width)}
    block |= {"norm1": (width,), "norm2": (width,)}
    return {
        **_layers(_repeated("transformer", layers, block)),
        **_layers({"pre_norm": (width,), "post_norm": (width,)}),
        "patch_embedding.weight": (width, 3, 14, 14),
        "cls_embedding": (1, 1, width),
        "pos_embedding": (1, 257, width),
    }


_VAE_NAMES = [  # From diffusers' names back to upstream's.
    (r"\.norm1", ".residual.0"),
    (r"\.conv1", ".residual.2"),
    (r"\.norm2", ".residual.3"),
    (r"\.conv2", ".residual.6"),
    ("conv_shortcut", "shortcut"),
    (r"up_blocks\.(\d)\.resnets\.(\d)", lambda m: f"upsamples.{4 * int(m[1]) + int(m[2])}"),
    (r"up_blocks\.(\d)\.upsamplers\.0", lambda m: f"upsamples.{4 * int(m[1]) + 3}"),
    ("down_blocks", "downsamples"),
    (r"mid_block\.resnets\.(\d)", lambda m: f"middle.{2 * int(m[1])}"),
    (r"mid_block\.attentions\.0", "middle.1"),
    ("norm_out", "head.0"),
    ("conv_out", "head.2"),
    ("post_quant_conv", "conv2"),
    ("quant_conv|conv_in", "conv1"),
]


def _vae(width):
    with torch.device("meta"):
        tensors = AutoencoderKLWan(base_dim=width).state_dict()
    renamed = {}
    for name, tensor in tensors.items():
        for pattern, replacement in _VAE_NAMES:
            name = re.sub(pattern, replacement, name)
        renamed[name] = tuple(tensor.shape)
    return renamed
