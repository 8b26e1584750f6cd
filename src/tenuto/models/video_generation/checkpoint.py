"""Wan in diffusers' layout, with causal weights as their authors publish them."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from diffusers import AutoencoderKLWan, WanTransformer3DModel
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers
from torch import Tensor
from transformers import UMT5EncoderModel

from tenuto.errors import InvalidInput, NotFound
from tenuto.identity import digest
from tenuto.models.video_generation.transformer import CausalTransformer
from tenuto.models.wan.text import PromptTokenizer
from tenuto.models.wan.vae import VideoVAE

TEXT_TOKENS = 512

_BASE = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
_SELF_FORCING = "gdhe17/Self-Forcing:checkpoints/self_forcing_dmd.pt"
_WRAPPERS = re.compile(r"^(base_model\.)?model\.")


class Networks(NamedTuple):
    tokenize: PromptTokenizer
    text_encoder: Any
    transformer: CausalTransformer
    vae: VideoVAE
    digest: bytes
    """Of all their weights."""


def read_networks(
    folder: Path, generator: object, lora: object, dtype: torch.dtype, device: str
) -> Networks:
    # What can fail quickly comes before the text encoder's 21 GiB.
    _check_pipeline(folder, has_generator=generator is not None)
    if lora is not None and generator is None:
        raise InvalidInput("a lora adapts a generator; give generator= the file that goes with it")
    tokenize = PromptTokenizer(folder / "tokenizer" / "tokenizer.json", TEXT_TOKENS)
    causal = None
    if generator is not None:
        causal = _read_tensors("generator", generator, "generator_ema", "generator")
        if lora is not None:
            _merge(_read_tensors("lora", lora, "generator_lora"), causal)

    transformer = _read_part(WanTransformer3DModel, folder / "transformer", torch_dtype=dtype)
    if causal is not None:
        _replace_weights(transformer, convert_wan_transformer_to_diffusers(causal))
    vae = _read_part(AutoencoderKLWan, folder / "vae", torch_dtype=dtype)
    config = transformer.config
    is_plain = config.in_channels == vae.config.z_dim and list(config.patch_size) == [1, 2, 2]
    if not is_plain or config.image_dim or vae.config.get("patch_size"):
        raise InvalidInput(f"{folder} is not a Wan 2.1 text-to-video model, such as {_BASE}")
    encoder = _read_part(UMT5EncoderModel, folder / "text_encoder", dtype=dtype)

    parts = (encoder, transformer, vae)
    weights = digest([dict(part.state_dict()) for part in parts])
    for part in parts:
        part.requires_grad_(False).to(device)
    return Networks(tokenize, encoder, CausalTransformer(transformer), VideoVAE(vae), weights)


def _check_pipeline(folder: Path, has_generator: bool) -> None:
    with _reading(folder / "model_index.json") as path:
        index = json.loads(path.read_bytes())
        name = index["_class_name"]
    if not str(name).startswith("Wan") or any(index.get("transformer_2") or ()):
        raise InvalidInput(
            f"{folder} holds a {name}, and of diffusers' pipelines tenuto runs only Wan 2.1 "
            f"text-to-video, such as {_BASE}"
        )
    # Wan's own weights would run, and make noise.
    if name != "WanCausalDMDPipeline" and not has_generator:
        raise InvalidInput(
            f"{folder} holds a {name}, whose weights cannot make video chunk by chunk; give "
            f"generator= a causal checkpoint, such as {_SELF_FORCING}"
        )


def _read_part(kind: Any, path: Path, **dtype: torch.dtype) -> Any:
    with _reading(path):
        part, report = kind.from_pretrained(
            path, use_safetensors=True, local_files_only=True, output_loading_info=True, **dtype
        )
        if missing := report["missing_keys"]:  # The libraries only warn.
            raise ValueError(f"it has no tensor {min(missing)}")
    return part


def _read_tensors(option: str, file: object, *entries: str) -> dict[str, Tensor]:
    """The first of these entries that a trainer's file has, under Wan's own names."""
    if not isinstance(file, str | os.PathLike):
        raise InvalidInput(f"{option} must be the path of a .pt file, not {file!r:.80}")
    with _reading(Path(file).expanduser()) as path:
        saved = torch.load(path, "cpu", weights_only=True, mmap=True)
        entry = next((entry for entry in entries if entry in saved), None)
        if entry is None:
            raise ValueError(f"it has no {' or '.join(entries)}, so it is not a {option}")
        return {
            _WRAPPERS.sub("", name.replace("_fsdp_wrapped_module.", "")): tensor
            for name, tensor in saved[entry].items()
        }


def _merge(lora: dict[str, Tensor], weights: dict[str, Tensor]) -> None:
    """LongLive's alpha equals its rank, so its products need no scale."""
    for layer in {name.partition(".lora_")[0] for name in lora}:
        try:
            down, up = (lora[f"{layer}.lora_{side}.weight"].float() for side in "AB")
            weights[f"{layer}.weight"] = weights[f"{layer}.weight"].float().addmm(up, down)
        except (KeyError, RuntimeError) as error:
            raise InvalidInput(f"the lora does not fit the generator at {layer}") from error


def _replace_weights(transformer: Any, tensors: dict[str, Tensor]) -> None:
    for name, wanted in transformer.state_dict().items():
        found = list(tensors[name].shape) if name in tensors else "missing"
        if found != list(wanted.shape):
            raise InvalidInput(
                f"the generator does not fit the folder's transformer: {name} should be "
                f"{list(wanted.shape)}, not {found}; use the size of Wan that it was trained from"
            )
    transformer.load_state_dict(tensors, strict=False)


@contextmanager
def _reading(path: Path) -> Iterator[Path]:
    if not path.exists():
        raise NotFound(f"{path} is missing; check the path, or download it again")
    try:
        yield path
    except Exception as error:  # Four libraries read these, each with errors of its own.
        raise InvalidInput(f"cannot use {path}: {error!s:.300}") from error
