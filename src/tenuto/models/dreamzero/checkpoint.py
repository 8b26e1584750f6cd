"""A DreamZero-DROID folder as upstream publishes it: its settings and its tensors."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import yaml
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from tenuto.errors import InvalidInput, NotFound
from tenuto.identity import digest
from tenuto.memory.devices import CPU
from tenuto.models.hub import weight_files

Module = TypeVar("Module", bound=nn.Module)
Renames = Sequence[tuple[str, str | Callable[[re.Match[str]], str]]]

LATENT_CHANNELS = 16
STATE_PARTS = {"joint_position": 7, "gripper_position": 1}
_CAMERAS = ("exterior_image_1_left", "exterior_image_2_left", "wrist_image_left")
_SUPPORTED = {"tiled": False, "decouple_inference_noise": False, "train_architecture": "full"}


@dataclass(frozen=True)
class Config:
    """The settings that no tensor's shape gives."""

    heads: int
    eps: float
    block_frames: int
    """Latent frames predicted by one call."""
    window_frames: int
    """Latent frames after which the attention cache starts again."""
    guide_frames: int
    """Pixel frames in the clip that is encoded from a window's first frame."""
    horizon: int
    text_tokens: int
    camera_size: tuple[int, int]
    view_size: tuple[int, int]
    crop: float
    state_range: tuple[list[float], list[float]]
    action_range: tuple[list[float], list[float]]
    relative: list[bool]
    """For each column of an action, whether it is an offset from the arm's state."""

    @property
    def block_shape(self) -> tuple[int, int, int, int]:
        """Of one call's latents: two views each way, shrunk 8 times by the VAE."""
        height, width = (2 * side // 8 for side in self.view_size)
        return LATENT_CHANNELS, self.block_frames, height, width

    @property
    def frame_tokens(self) -> int:
        """Patches of 2 x 2 in a latent frame."""
        return self.block_shape[2] * self.block_shape[3] // 4


def read_config(folder: Path) -> Config:
    with reading(folder / "config.json") as path:
        head = json.loads(path.read_bytes())["action_head_cfg"]["config"]
        dit = head["diffusion_model_cfg"]
        for key, supported in _SUPPORTED.items():
            _require(key, head.get(key, supported), supported)
        _require("model_type", dit["model_type"], "i2v")
        _require("patch_size", list(dit.get("patch_size", (1, 2, 2))), [1, 2, 2])
        _require("num_frame_per_block", head["num_frame_per_block"], 2)
        if dit["max_chunk_size"] < 1:
            raise ValueError("max_chunk_size must be at least 1")
        sizes = {
            "heads": dit["num_heads"],
            "eps": dit.get("eps", 1e-6),
            "block_frames": head["num_frame_per_block"],
            "window_frames": dit["max_chunk_size"] * head["num_frame_per_block"] + 1,
            "guide_frames": head["num_frames"],
            "horizon": head["action_horizon"],
            "text_tokens": dit.get("text_len", 512),
        }
    with reading(folder / "experiment_cfg" / "conf.yaml") as path:
        conf = yaml.safe_load(path.read_bytes())
        relative = conf["relative_action_keys"] if conf["relative_action"] else []
        view_size = (conf["image_resolution_height"], conf["image_resolution_width"])
        crop = conf["crop_cfg"]["scale"]
    with reading(folder / "experiment_cfg" / "metadata.json") as path:
        robot = json.loads(path.read_bytes())["oxe_droid"]
        cameras = robot["modalities"]["video"]
        width, height = cameras[_CAMERAS[0]]["resolution"]
        for name in _CAMERAS:
            _require(f"the resolution of {name}", cameras[name]["resolution"], [width, height])
        return Config(
            **sizes,
            camera_size=(height, width),
            view_size=view_size,
            crop=crop,
            state_range=_range(robot["statistics"]["state"]),
            action_range=_range(robot["statistics"]["action"]),
            relative=[part in relative for part, size in STATE_PARTS.items() for _ in range(size)],
        )


def _require(name: str, value: object, supported: object) -> None:
    if value != supported:
        raise ValueError(f"{name} is {value!r}, and only {supported!r} is supported")


def _range(statistics: Mapping[str, Any]) -> tuple[list[float], list[float]]:
    low, high = ([x for part in STATE_PARTS for x in statistics[part][q]] for q in ("q01", "q99"))
    return low, high


@contextmanager
def reading(path: Path) -> Iterator[Path]:
    """Turn whatever is wrong with one of a checkpoint's files into an error that names it."""
    remedy = "use a complete DreamZero-DROID checkpoint"
    if not path.is_file():
        raise NotFound(f"{path} is missing; {remedy}")
    try:
        yield path
    except KeyError as error:
        raise InvalidInput(f"{path} has no {error}; {remedy}") from error
    except (OSError, TypeError, ValueError, SafetensorError, yaml.YAMLError) as error:
        raise InvalidInput(f"cannot use {path}: {error}; {remedy}") from error


class Weights:
    """The checkpoint's tensors, read one at a time so that memory holds a single copy."""

    def __init__(self, folder: Path, dtype: torch.dtype, device: torch.device = CPU) -> None:
        self.dtype, self.device = dtype, device
        self._folder = folder
        self._places: dict[str, tuple[Path, str]] = {}
        self._shapes: dict[str, list[int]] = {}
        self._digests: dict[str, bytes] = {}
        for path in weight_files(folder):
            with reading(path), safe_open(path, "pt") as file:
                for stored in file.keys():  # noqa: SIM118 (not a dictionary)
                    name = stored.removeprefix("action_head.").replace(".base_layer", "")
                    self._places[name] = (path, stored)
                    self._shapes[name] = file.get_slice(stored).get_shape()

    def shape(self, name: str) -> list[int]:
        if name not in self._shapes:
            raise self._misfit(f"it has no tensor action_head.{name}")
        return self._shapes[name]

    def count(self, prefix: str) -> int:
        """How many numbered layers there are under `prefix`."""
        names = (name.removeprefix(prefix) for name in self._shapes if name.startswith(prefix))
        return len({name.partition(".")[0] for name in names})

    def read(self, prefix: str, renames: Renames = ()) -> dict[str, Tensor]:
        """The tensors under `prefix`, each name passed through the `re.sub` pairs in order."""
        tensors = {}
        for name, (path, stored) in self._places.items():
            if not name.startswith(prefix):
                continue
            # Opened for each tensor, or the file's pages would stay mapped beside their copies.
            with reading(path), safe_open(path, "pt") as file:
                tensor = file.get_tensor(stored)
                self._digests[name] = digest(tensor)
                tensor = tensor.to(self.device, self.dtype, copy=True)
            renamed = name.removeprefix(prefix)
            for pattern, replacement in renames:
                renamed = re.sub(pattern, replacement, renamed)
            tensors[renamed] = tensor
        return tensors

    def take(self, tensors: dict[str, Tensor], names: Sequence[str]) -> list[Tensor]:
        """Remove tensors of one shape, to be joined."""
        for name in names:
            if name not in tensors or tensors[name].shape != tensors[names[0]].shape:
                raise self._misfit(f"{name} is missing or has the wrong shape")
        return [tensors.pop(name) for name in names]

    def fill(self, module: Module, tensors: Mapping[str, Tensor]) -> Module:
        """Give `tensors` to a module that was built on the meta device. Extra ones are dropped."""
        for name, wanted in module.state_dict().items():
            found = list(tensors[name].shape) if name in tensors else "missing"
            if found != list(wanted.shape):
                part = type(module).__name__
                raise self._misfit(f"{part}'s {name} should be {list(wanted.shape)}, not {found}")
        module.load_state_dict(tensors, strict=False, assign=True)
        return module.eval().requires_grad_(False)

    def digest(self) -> bytes:
        """Of all that has been read, however it was sharded."""
        return digest(self._digests)

    def _misfit(self, cause: str) -> InvalidInput:
        return InvalidInput(
            f"cannot load {self._folder}: {cause}; use a complete DreamZero-DROID checkpoint "
            "(one that holds only LoRA weights is not)"
        )
