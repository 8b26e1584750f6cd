"""A language model's tensors by their roles, and the digests that identify it."""

import json
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any

import torch
from blake3 import blake3
from safetensors import SafetensorError, safe_open

from tenuto.errors import InvalidInput, NotFound
from tenuto.kernels.architecture import PROJECTIONS, Role
from tenuto.models.fused.config import architecture, language_model
from tenuto.models.fused.settings import NotFusable
from tenuto.models.hub import read_json, weight_files


class Weights:
    """A folder's config.json and safetensors files, checked against each other."""

    def __init__(self, folder: Path) -> None:
        self._family, config, nestings = language_model(read_json(folder / "config.json"))
        files = locate_tensors(folder)
        self._nestings = nestings
        self._nesting = max(nestings, key=lambda n: sum(k.startswith(n.decoder) for k in files))
        self._files = {
            name: path
            for name, path in files.items()
            # Old checkpoints store the rotary frequencies, which follow from the config.
            if not name.startswith(self._nesting.others)
            and not name.endswith("rotary_emb.inv_freq")
        }
        self._digests: dict[str, bytes] = {}
        self.architecture = architecture(self._family, config, len(files))
        head = self._name("head", 0)
        stored_twice = self.architecture.tied and head in self._files
        self._check_names(folder, has_head=stored_twice or not self.architecture.tied)
        if stored_twice:
            # As in transformers, a stored head that differs from the embedding is used.
            tied = torch.equal(self.read("head", 0), self.read("embedding", 0))
            self.architecture = replace(self.architecture, tied=tied)
            if tied:
                del self._files[head], self._digests[head]

    def projections(self) -> dict[str, tuple[Role, int]]:
        """The role and layer of each module that an adapter may change, by the module's name.

        PEFT names modules as its version of transformers nested them, not as the files do.
        """
        return {
            nesting.decoder + self._family.names[role].format(layer): (role, layer)
            for nesting in self._nestings
            for role in PROJECTIONS
            for layer in range(self.architecture.layers)
        }

    def never_runs(self, module: str) -> bool:
        """Whether it is in a part that is left out, such as Gemma 3's vision tower."""
        return any(module.startswith(n.others) and not n.runs_others for n in self._nestings)

    def read(self, role: Role, layer: int, *, bias: bool = False) -> torch.Tensor:
        """A matrix is a view of the file, which leaves memory when the tensor is dropped."""
        name, shape = self._name(role, layer, bias), self.architecture.shape(role)
        shape = shape[:1] if bias else shape
        with safe_open(self._files[name], "pt") as file:
            tensor: torch.Tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise InvalidInput(f"{name} is {tuple(tensor.shape)}, but config.json implies {shape}")
        if tensor.dtype not in (torch.bfloat16, torch.float16, torch.float32):
            refusal = NotFusable if tensor.is_floating_point() else InvalidInput
            raise refusal(f"{name} is {tensor.dtype}, not bfloat16, float16 or float32")
        digest = blake3(f"{name} {tensor.dtype} {shape}\n".encode())
        self._digests[name] = digest.update(tensor.view(torch.uint8).numpy().data).digest()
        if role.endswith("norm") and self._family.gain_offset:
            return tensor.float() + self._family.gain_offset
        return tensor

    def identity(self) -> dict[str, str]:
        """Digests of the settings and of every tensor that has been read, wherever it lies."""
        weights = b"".join(self._digests[name] for name in sorted(self._digests))
        settings = _settings(self.architecture)
        del settings["max_context"]
        return {
            "weights": blake3(weights).hexdigest(),
            "config": blake3(json.dumps(settings, sort_keys=True).encode()).hexdigest(),
        }

    def _module(self, role: Role, layer: int) -> str:
        if role == "head":
            return self._nesting.head
        return self._nesting.decoder + self._family.names[role].format(layer)

    def _name(self, role: Role, layer: int, bias: bool = False) -> str:
        return f"{self._module(role, layer)}.{'bias' if bias else 'weight'}"

    def _check_names(self, folder: Path, has_head: bool) -> None:
        shape, found = self.architecture, self._files.keys()
        expected = {self._name("embedding", 0), self._name("final_norm", 0)}
        if has_head:
            expected.add(self._name("head", 0))
        for layer in range(shape.layers):
            expected.update(self._name(role, layer) for role in shape.layer_roles)
            expected.update(self._name(role, layer, bias=True) for role in shape.biased)
        if unknown := found - expected:
            raise NotFusable(f"the tensor {min(unknown)} is unknown to the fused decoder")
        if lacking := expected - found:
            raise InvalidInput(
                f"{folder} lacks tensor {min(lacking)}; its weights and its config.json must "
                "describe the same model"
            )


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
