"""A language model's tensors by their roles, and the digests that identify it."""

import json
import math
from abc import ABC, abstractmethod
from dataclasses import fields, is_dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import torch
from blake3 import blake3
from safetensors import SafetensorError, safe_open

from tenuto.errors import InvalidInput, NotFound
from tenuto.identity import tensor_bytes
from tenuto.kernels.architecture import Architecture
from tenuto.kernels.batch import Lora
from tenuto.kernels.quantised import Quantised
from tenuto.kernels.roles import EXPERTS, ReadStored, ReadWeight, Role, Scaled
from tenuto.models.fused import fp8
from tenuto.models.fused.config import architecture, language_model
from tenuto.models.fused.families import BARE, Family
from tenuto.models.fused.kv_range import KVRange
from tenuto.models.fused.settings import NotFusable
from tenuto.models.fused.wrappers import Nesting
from tenuto.models.hub import read_json, weight_files

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class Checkpoint(ABC):
    """A model's weights, in whatever files."""

    architecture: Architecture
    _family: Family
    _nestings: tuple[Nesting, ...]
    _digests: dict[str, bytes]
    """Of each tensor that has been read, by its name."""

    @abstractmethod
    def read(self, role: Role, layer: int, *, bias: bool = False) -> torch.Tensor: ...

    @abstractmethod
    def read_stored(
        self, role: Role, layer: int, *, bias: bool = False
    ) -> torch.Tensor | Scaled | Quantised: ...

    @abstractmethod
    def gpu_readers(self) -> tuple[ReadWeight, ReadStored]:
        """`read` and `read_stored`, in the formats that a GPU's kernels have."""

    @abstractmethod
    def kv_range(self) -> KVRange: ...

    def projections(self) -> dict[str, tuple[Role, int, int]]:
        """The role, layer and expert of each module that an adapter may change, by its name.

        PEFT names modules as its version of transformers nested them, not as the files do.
        """
        places: dict[str, tuple[Role, int, int]] = {}
        for nesting, (role, layer) in product(self._nestings, self.architecture.linears):
            module = nesting.decoder + self._family.names[role].format(layer)
            if role in EXPERTS:
                experts = range(self.architecture.shape(role)[0])
                places |= {_expert_name(module, i, role): (role, layer, i) for i in experts}
            else:
                places[module] = role, layer, 0
        return places

    def never_runs(self, module: str) -> bool:
        """Whether it is in a part that is left out, such as Gemma 3's vision tower."""
        return any(module.startswith(n.others) and not n.runs_others for n in self._nestings)

    def fit(self, lora: Lora) -> Lora:
        """From Hugging Face's order of inputs and outputs to that of these weights."""
        return lora

    def identity(self) -> dict[str, str]:
        """Digests of the settings and of every tensor that has been read, wherever it lies."""
        weights = b"".join(self._digests[name] for name in sorted(self._digests))
        settings = _settings(self.architecture)
        del settings["max_context"]
        return {
            "weights": blake3(weights).hexdigest(),
            "config": blake3(json.dumps(settings, sort_keys=True).encode()).hexdigest(),
        }


class Weights(Checkpoint):
    """A folder's config.json and safetensors files, checked against each other."""

    def __init__(self, folder: Path) -> None:
        settings = read_json(folder / "config.json")
        self._family, config, nestings = language_model(settings)
        self._block = fp8.block_size(settings)
        files = locate_tensors(folder)
        self._nestings = nestings
        found = (each for each in nestings if any(name.startswith(each.decoder) for name in files))
        self._nesting = next(found, nestings[0])
        self._files = {
            name: path
            for name, path in files.items()
            # Old checkpoints store the rotary frequencies, which follow from the config.
            if not name.startswith(self._nesting.others)
            and not name.endswith(("rotary_emb.inv_freq", *fp8.ROUNDING_SCALES))
        }
        self._digests = {}
        self.architecture = architecture(self._family, config, len(files))
        (head,) = self._names("head", 0)
        stored_twice = self.architecture.tied and head in self._files
        self._check_names(folder, has_head=stored_twice or not self.architecture.tied)
        if stored_twice:
            # As in transformers, a stored head that differs from the embedding is used.
            tied = torch.equal(self.read("head", 0), self.read("embedding", 0))
            self.architecture = replace(self.architecture, tied=tied)
            if tied:
                del self._files[head], self._digests[head]

    def read(self, role: Role, layer: int, *, bias: bool = False) -> torch.Tensor:
        """A matrix is a view of the file, which leaves memory when the tensor is dropped.

        An FP8 one is multiplied by its scales, and rounded to bfloat16.
        """
        tensor = self.read_stored(role, layer, bias=bias)
        if isinstance(tensor, Scaled):
            return fp8.widen(tensor)
        if role == "router_norm":
            return tensor.float() / math.sqrt(self.architecture.hidden)
        if role.endswith("norm") and self._family.gain_offset:
            return tensor.float() + self._family.gain_offset
        return tensor

    def read_stored(self, role: Role, layer: int, *, bias: bool = False) -> torch.Tensor | Scaled:
        """A matrix as the checkpoint has it, for kernels that keep FP8 at a byte a weight."""
        names, shape = self._names(role, layer, bias), self.architecture.shape(role, layer)
        if role not in EXPERTS:
            return self._load(names, shape[:1] if bias else shape)[0]
        if names[0].endswith(".weight"):
            return _stack(self._load(names, shape[1:]))
        if role == "expert_down":
            return self._load(names, shape)[0]
        count, ffn, hidden = shape
        (both,) = self._load(names, (count, 2 * ffn, hidden))
        start = ffn if role == "expert_up" else 0
        if isinstance(both, Scaled):
            return fp8.outputs(both, start, start + ffn)
        return both[:, start : start + ffn]

    def gpu_readers(self) -> tuple[ReadWeight, ReadStored]:
        return self.read, self.read_stored

    def kv_range(self) -> KVRange:
        """What this reads does not count for `identity`, which covers what a decoder was given."""
        counted = self._digests.copy()
        found, self._digests = KVRange(self.architecture, self.read, self.read), counted
        return found

    def _load(self, names: list[str], shape: tuple[int, ...]) -> list[torch.Tensor | Scaled]:
        scales = {name: scale for name in names if (scale := self._scale_of(name))}
        tensors = self._tensors([*names, *scales.values()])
        loaded: list[torch.Tensor | Scaled] = []
        for name in names:
            tensor = tensors[name]
            if name in scales and not (
                tensor.dtype == torch.float8_e4m3fn and tensors[scales[name]].dtype in _FLOATS
            ):
                raise NotFusable(f"{name} is quantised, and not as float8_e4m3fn with plain scales")
            if tensor.shape != shape:
                found = tuple(tensor.shape)
                raise InvalidInput(f"{name} is {found}, but config.json implies {shape}")
            if name in scales:
                loaded.append(fp8.scaled(name, tensor, tensors[scales[name]], self._block))
            elif tensor.dtype in _FLOATS:
                loaded.append(tensor)
            else:
                refusal = NotFusable if tensor.is_floating_point() else InvalidInput
                raise refusal(f"{name} is {tensor.dtype}, not bfloat16, float16 or float32")
        return loaded

    def _tensors(self, names: list[str]) -> dict[str, torch.Tensor]:
        """Each file is opened once, since its header may list thousands of experts' tensors."""
        tensors: dict[str, torch.Tensor] = {}
        for path in {self._files[name] for name in names}:
            with safe_open(path, "pt") as file:
                tensors |= {n: file.get_tensor(n) for n in names if self._files[n] == path}
        for name in tensors.keys() - self._digests.keys():
            tensor = tensors[name]
            digest = blake3(f"{name} {tensor.dtype} {tuple(tensor.shape)}\n".encode())
            self._digests[name] = digest.update(tensor_bytes(tensor).data).digest()
        return tensors

    def _scale_of(self, name: str) -> str | None:
        return next((name + end for end in fp8.SCALES if name + end in self._files), None)

    def _names(self, role: Role, layer: int, bias: bool = False) -> list[str]:
        """Experts are stored one by one, or all together with each `up` after its `gate`."""
        if role == "head":
            return [f"{self._nesting.head}.weight"]
        module = self._nesting.decoder + self._family.names[role].format(layer)
        if role not in EXPERTS:
            return [module if role in BARE else f"{module}.{'bias' if bias else 'weight'}"]
        if f"{module}.down_proj" in self._files:
            return [f"{module}.{'down' if role == 'expert_down' else 'gate_up'}_proj"]
        count = min(self.architecture.shape(role)[0], len(self._files))
        return [f"{_expert_name(module, i, role)}.weight" for i in range(count)]

    def _check_names(self, folder: Path, has_head: bool) -> None:
        shape, found = self.architecture, self._files.keys()
        expected = {*self._names("embedding", 0), *self._names("final_norm", 0)}
        if has_head:
            expected.update(self._names("head", 0))
        for layer in range(shape.layers):
            for role in shape.roles(layer):
                expected.update(self._names(role, layer))
                expected.update(self._names(role, layer, bias=True) if role in shape.biased else ())
        # Checkpoints keep these for the layers that read another's keys and values.
        unused: tuple[Role, ...] = ("key", "value", "key_norm")
        known = expected | {
            self._names(role, layer)[0]
            for layer in range(shape.kv_layers, shape.layers)
            for role in unused
        }
        if unknown := found - known - set(map(self._scale_of, known)):
            raise NotFusable(f"the tensor {min(unknown)} is unknown to the fused decoder")
        if lacking := expected - found:
            raise InvalidInput(
                f"{folder} lacks tensor {min(lacking)}; its weights and its config.json must "
                "describe the same model"
            )


def _expert_name(experts: str, number: int, role: Role) -> str:
    return f"{experts}.{number}.{role.removeprefix('expert_')}_proj"


def _stack(matrices: list[torch.Tensor | Scaled]) -> torch.Tensor | Scaled:
    scaled = [each for each in matrices if isinstance(each, Scaled)]
    if len(scaled) == len(matrices) and len({each.block for each in scaled}) == 1:
        return fp8.stack(scaled)
    return torch.stack([fp8.widen(m) if isinstance(m, Scaled) else m for m in matrices])


def _settings(value: Any) -> Any:
    """Plain data. Stored sessions hold its digest, so fields that are left at their defaults do
    not count, and can be added. The two that always count are in every such digest."""
    if isinstance(value, tuple):
        return list(map(_settings, value))
    if not is_dataclass(value):
        return value
    return {
        field.name: _settings(getattr(value, field.name))
        for field in fields(value)
        if getattr(value, field.name) != field.default or field.name in ("factor", "ramp")
    }


def locate_tensors(folder: Path) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for path in weight_files(folder):
        try:
            with safe_open(path, "pt") as file:
                files |= dict.fromkeys(file.keys(), path)
        except OSError as error:
            raise NotFound(f"cannot read {path}; the weights must be safetensors files") from error
        except SafetensorError as error:
            raise InvalidInput(f"{path} is damaged ({error}); download it again") from error
    return files
