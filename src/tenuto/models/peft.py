"""Reads a LoRA adapter in PEFT's layout, without PEFT."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load

from tenuto.errors import InvalidInput, NotFound
from tenuto.identity import digest
from tenuto.models.hub import read_json

CONFIG, WEIGHTS = FILES = "adapter_config.json", "adapter_model.safetensors"
TEMPLATE_FILES = "chat_template.jinja", "tokenizer_config.json"

_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")

# Any other setting must be unset, so that a variant of LoRA newer than this list is refused.
_UNDERSTOOD = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    # It describes the base layer; A and B are stored the same way round regardless.
    "fan_in_fan_out",
    # These matter only to training, or are only for the record.
    *("lora_dropout", "inference_mode", "eva_config", "corda_config", "loftq_config"),
    *("megatron_core", "qalora_group_size", "ensure_weight_tying", "runtime_config"),
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
}
_ALLOWED: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # The other ways to start, such as PiSSA, change the base model's weights too.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "mica", "nora"),
}


class Adapter(NamedTuple):
    folder: Path
    updates: Mapping[str, tuple[torch.Tensor, torch.Tensor]]
    """For each module's name, float32 `A [rank, inputs]` and `B [outputs, rank]`. The module's
    output grows by `x @ A.T @ B.T`: alpha and rank are folded into B."""
    digest: str

    @property
    def nbytes(self) -> int:
        return sum(a.nbytes + b.nbytes for a, b in self.updates.values())

    def require_fit(self, module: str, shape: tuple[int, ...] | None) -> None:
        """`shape` is the module's (outputs, inputs), or None if it cannot take an update."""
        a, b = self.updates[module]
        if shape != (len(b), a.shape[1]):
            has = f"its shape is {shape}" if shape else "it has no such layer that can be adapted"
            raise InvalidInput(
                f"the adapter in {self.folder} changes {module} of shape {len(b), a.shape[1]}, "
                f"but in this model {has}; use an adapter that was trained for this model"
            )


def read_adapter(folder: Path) -> Adapter:
    config = read_json(folder / CONFIG)
    for name, value in ({"peft_type": None} | config).items():
        if value not in _ALLOWED[name] if name in _ALLOWED else value and name not in _UNDERSTOOD:
            raise _not_plain(folder, f"{name} = {value!r:.100}")
    pairs: dict[str, dict[str, torch.Tensor]] = {}
    for name, tensor in sorted(_read_tensors(folder / WEIGHTS).items()):
        if not (match := _TENSOR.fullmatch(name)) or tensor.ndim != 2:
            raise _not_plain(folder, f"the tensor {name}")
        if not (tensor.is_floating_point() and tensor.float().isfinite().all()):
            raise InvalidInput(f"{name} in {folder} is not all finite numbers; save it again")
        pairs.setdefault(match[1], {})[match[2]] = tensor.float()
    try:
        updates = {m: _update(config, m, **p) for m, p in pairs.items() if _is_target(config, m)}
    except (ArithmeticError, AttributeError, TypeError, ValueError, re.error) as error:
        raise InvalidInput(
            f"{folder / CONFIG} does not describe its weights ({error}); save the adapter again"
        ) from error
    if not updates:
        raise InvalidInput(f"the adapter in {folder} changes no layer; save it again")
    return Adapter(folder, updates, digest(updates).hex())


def read_template(folder: Path) -> str | None:
    """The chat template, if a tokenizer was saved with the adapter."""
    own, settings = (folder / name for name in TEMPLATE_FILES)
    if own.exists():
        try:
            return own.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise InvalidInput(f"cannot read {own} ({error}); save it as UTF-8") from error
    template = read_json(settings).get("chat_template") if settings.exists() else None
    return template if isinstance(template, str) else None


def _read_tensors(path: Path) -> dict[str, torch.Tensor]:
    try:
        return load(path.read_bytes())  # Not mapped, since a trainer may write over the file.
    except OSError as error:
        raise NotFound(f"cannot read {path}; save the adapter as safetensors") from error
    except SafetensorError as error:
        raise InvalidInput(f"{path} is damaged ({error}); save or download it again") from error


def _update(
    config: dict[str, Any], module: str, **pair: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    def setting(patterns: str, default: str) -> Any:
        given = (config.get(patterns) or {}).items()
        found = (value for key, value in given if re.fullmatch(rf"(.*\.)?({key})", module))
        return next(found, config.get(default, 8))

    rank, alpha = setting("rank_pattern", "r"), setting("alpha_pattern", "lora_alpha")
    if len(pair) != 2 or not len(pair["A"]) == pair["B"].shape[1] == rank:
        raise ValueError(f"{module} needs an A and a B of rank {rank!r}")
    if not math.isfinite(alpha):
        raise ValueError(f"the alpha of {module} is {alpha}")
    return pair["A"], pair["B"] * (alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))


def _is_target(config: dict[str, Any], module: str) -> bool:
    """As in PEFT, weights for a module that the config leaves out are ignored."""

    def is_among(names: str | list[str]) -> bool:
        if isinstance(names, str):
            return names == "all-linear" or bool(re.fullmatch(names, module))
        return any(f".{module}".endswith(f".{name}") for name in names)

    targets, layers = config.get("target_modules"), config.get("layers_to_transform")
    if is_among(config.get("exclude_modules") or []) or not is_among(targets or ".*"):
        return False
    if layers in (None, []) or module in (targets or []):
        return True
    stacks = config.get("layers_pattern") or "[^.]*"
    stack = stacks if isinstance(stacks, str) else "|".join(stacks)
    index = re.search(rf"(?:^|\.)(?:{stack})\.(?P<layer>\d+)\.", module)
    return index is not None and int(index["layer"]) in (
        [layers] if isinstance(layers, int) else layers
    )


def _not_plain(folder: Path, what: str) -> InvalidInput:
    return InvalidInput(
        f"the adapter in {folder} has {what}, and only plain LoRA on linear layers can be applied "
        "exactly; merge it into the model with PEFT's merge_and_unload(), and run that"
    )
